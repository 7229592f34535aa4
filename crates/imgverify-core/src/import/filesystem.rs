//! What files and unpacked layers take on one filesystem.

use std::{
    collections::HashSet,
    ops::{Add, AddAssign},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Result,
    fs::disk::links,
    layer::meta::Kind,
    rootfs::tree::{Directory, Node, Tree},
    run::error,
};
use rustix::{fs, ioctl};

use crate::host::space::Space;

/// By `statfs` type.
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;
const BTRFS: u32 = 0x9123_683E;
/// What a directory's entry takes besides its name, with the slack in its blocks.
const ENTRY: u64 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost {
    pub(super) bytes: u64,
    pub(super) inodes: u64,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            inodes: self.inodes.saturating_add(other.inodes),
        }
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

#[derive(Clone, Debug)]
pub(super) struct Filesystem {
    pub(super) folder: PathBuf,
    pub(super) device: u64,
    pub(super) space: Space,
    block: u64,
    /// What an inode takes of the free blocks. ext4 has set its inodes aside.
    inode: u64,
    /// The longest link target, and the longest list of entries, that take no block.
    inline_link: u64,
    inline_directory: Option<u64>,
    /// Whether a copy of a file shares the blocks of the original.
    shares_blocks: bool,
}

impl Filesystem {
    /// The filesystem on which `folder` is, or would be made.
    #[allow(clippy::unnecessary_cast)] // The types differ between architectures.
    pub(super) fn of(folder: &Path) -> Result<Self> {
        let folder = folder.ancestors().find(|own| own.exists()).unwrap_or(folder);
        let directory = links::open_directory(folder).map_err(error::reading(folder))?;
        let kind = fs::fstatfs(&directory).map_err(error::reading(folder))?;
        let (inode, inline_link, inline_directory, shares_blocks) = match kind.f_type as u32 {
            TMPFS => (0, 127, Some(u64::MAX), false),
            XFS => (512, 336, Some(336), has_reflinks(&directory)),
            BTRFS => (512, 4095, Some(u64::MAX), true),
            _ => (0, 59, None, false),
        };
        Ok(Self {
            folder: folder.into(),
            device: fs::fstat(&directory).map_err(error::reading(folder))?.st_dev as u64,
            space: Space::of(folder).unwrap_or_default(),
            // ZFS and network filesystems give the size of a transfer, and allocate far less.
            block: if (512..=65536).contains(&kind.f_bsize) { kind.f_bsize as u64 } else { 4096 },
            inode,
            inline_link,
            inline_directory,
            shares_blocks,
        })
    }

    pub(super) fn file(&self, size: u64) -> Cost {
        let blocks = size.div_ceil(self.block).saturating_mul(self.block);
        Cost { bytes: blocks.saturating_add(self.inode), inodes: 1 }
    }

    /// One whose entries take `size` bytes.
    pub(super) fn directory(&self, size: u64) -> Cost {
        let is_inline = self.inline_directory.is_some_and(|most| size <= most);
        self.file(if is_inline { 0 } else { size.max(1) })
    }

    /// The directory of the top layer of `tree`. With `is_full_copy` it has the lower layers' files too.
    pub(super) fn snapshot(&self, tree: &Tree, is_full_copy: bool) -> Cost {
        let is_own = |layer: u16| usize::from(layer) + 1 == tree.layers.len();
        let (mut cost, mut counted) = (Cost::default(), HashSet::new());
        let mut pending: Vec<&Directory> = vec![&tree.root];
        while let Some(directory) = pending.pop() {
            let mut entries = Vec::new();
            if is_full_copy {
                entries
                    .extend(directory.children().into_iter().map(|(name, own)| (name, Some(own))));
            } else if is_own(directory.layer) {
                entries.extend(directory.changes.iter().map(|(name, own)| (&**name, own.as_ref())));
            }
            cost += self.directory(entries.iter().map(|(name, _)| ENTRY + name.len() as u64).sum());
            for (_, node) in entries {
                match node {
                    // A whiteout.
                    None => cost += self.file(0),
                    Some(Node::Directory(below)) => pending.push(below),
                    Some(leaf @ Node::Leaf { inode, .. }) if counted.insert(*inode) => {
                        let entry = tree.entry(*inode);
                        let is_shared = is_full_copy && self.shares_blocks && !is_own(inode.layer);
                        let link = entry.link.len() as u64;
                        cost += self.file(match tree.kind(leaf) {
                            Kind::File if !is_shared => entry.size,
                            Kind::Symlink if link > self.inline_link => link,
                            _ => 0,
                        });
                    }
                    // Another name of a file.
                    Some(Node::Leaf { .. }) => {}
                }
            }
        }
        cost
    }
}

/// Whether this XFS was made with reflinks. Trying one would be a write.
#[allow(unsafe_code)]
fn has_reflinks(directory: &OwnedFd) -> bool {
    /// `struct xfs_fsop_geom`, in words.
    type Geometry = [u32; 64];
    const FSGEOMETRY: ioctl::Opcode = ioctl::opcode::read::<Geometry>(b'X', 126);
    const FLAGS: usize = 23;
    const REFLINK: u32 = 1 << 20;
    // SAFETY: the opcode holds the size of `Geometry`, so XFS writes just that much or refuses the
    // call. Any bytes are a valid `Geometry`.
    let geometry = unsafe { ioctl::ioctl(directory, ioctl::Getter::<FSGEOMETRY, Geometry>::new()) };
    geometry.is_ok_and(|geometry| geometry[FLAGS] & REFLINK != 0)
}
