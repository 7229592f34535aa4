//! What differs between snapshotters. Each kind fills in one [`Format`], in a file of its own.

use std::{path::Path, sync::Arc};

use imgverify_engine::{fs::disk::Folder, rootfs::Rules};

use crate::inventory::records::BackendRecord;

pub const TRUSTED_OPAQUE: &[u8] = b"trusted.overlay.opaque";
pub const USER_OPAQUE: &[u8] = b"user.overlay.opaque";
pub const FUSE_OPAQUE: &[u8] = b"user.fuseoverlayfs.opaque";
/// A whiteout that fuse-overlayfs leaves in some opaque directories. It has no effect.
pub const FUSE_OPAQUE_WHITEOUT: &[u8] = b".wh..opq";

/// How one kind of snapshotter keeps its snapshots.
#[derive(Debug)]
pub struct Format {
    /// Whether a snapshotter of this name is of this kind.
    pub(super) is_named: fn(&str) -> bool,
    pub(crate) storage: Storage,
    /// The directory of a snapshot, given the snapshotter's `snapshots` folder.
    pub(super) directory: fn(Arc<Path>, &BackendRecord) -> Folder,
    /// How a rootful containerd applies a layer to it.
    pub(super) rootful_rules: Rules,
    pub marks: Marks,
    pub(crate) container_root: ContainerRoot,
    /// Modes besides 0755 that a directory can get if its layer does not list it.
    pub(crate) implicit_directory_modes: &'static [u32],
    /// Whether a directory loses setuid and setgid when an upper layer writes into it.
    pub(crate) copy_up_drops_set_id: bool,
    /// Whether a repair can write files into a committed snapshot.
    pub writable: bool,
    /// Whether garbage collection removes a directory that has no record.
    pub(crate) collects_unrecorded: bool,
    /// Whether the kernel's overlayfs mounts its directories, and so limits their filesystem.
    pub(crate) kernel_overlay: bool,
    /// Whether it is a proxy plugin, unless it keeps its data in containerd's root.
    pub(super) usually_proxy: bool,
}

/// What a committed snapshot is on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    /// A directory with one layer's changes.
    Diff,
    /// A directory with the whole tree.
    FullCopy,
    /// A directory with this filesystem image, which only a mount can read.
    ImageFile(&'static str),
    /// Something unknown, which only a mount can read.
    Unknown,
    /// Files that are downloaded when they are first read.
    Remote,
}

/// Where the mode of a container's `/` comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ContainerRoot {
    /// The snapshotter makes a directory, under its umask.
    NewDirectory,
    /// It is copied from the image's top snapshot.
    Copied,
    Unknown,
}

/// How deletions are marked in a `Storage::Diff` snapshot, besides by 0:0 devices.
#[derive(Debug)]
pub struct Marks {
    /// The xattrs that make a directory opaque under a rootful daemon. The first that is set counts.
    pub(super) rootful_opaque: &'static [&'static [u8]],
    /// The same under a rootless one.
    pub(super) rootless_opaque: &'static [&'static [u8]],
    /// Whether a file `.wh.NAME` is a whiteout, and a file `.wh..wh..opq` an opaque mark.
    pub marker_files: bool,
    pub(super) marked: Marked,
}

/// Which of the directories that a layer starts afresh get an opaque mark when it is unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Marked {
    None,
    /// Those that hide a lower one, and only under a rootful daemon.
    Hiding,
    /// Those that no lower layer has.
    New,
}

impl Marks {
    pub(super) const NONE: Self = Self {
        rootful_opaque: &[],
        rootless_opaque: &[],
        marker_files: false,
        marked: Marked::None,
    };

    pub(crate) fn opaque_xattrs(&self, rootless: bool) -> &'static [&'static [u8]] {
        if rootless { self.rootless_opaque } else { self.rootful_opaque }
    }

    /// Whether unpacking marks a directory that an upper layer starts afresh.
    pub(crate) fn marks_fresh_directory(&self, rootless: bool, hides_lower: bool) -> bool {
        match self.marked {
            Marked::None => false,
            Marked::Hiding => hides_lower && !rootless,
            Marked::New => !hides_lower,
        }
    }

    /// Whether an opaque directory can only be recognised with CAP_SYS_ADMIN.
    pub(crate) fn need_sys_admin(&self, rootless: bool) -> bool {
        !self.marker_files && self.opaque_xattrs(rootless) == [TRUSTED_OPAQUE]
    }
}

impl Format {
    /// Whether a snapshot's directory holds only what its layer changed.
    pub fn is_layered(&self) -> bool {
        self.storage == Storage::Diff
    }

    /// Whether a snapshot's files can be read without a mount.
    pub(crate) fn is_readable(&self) -> bool {
        matches!(self.storage, Storage::Diff | Storage::FullCopy)
    }

    /// Whether a mounted view is the way to read a snapshot.
    pub(crate) fn needs_view(&self) -> bool {
        matches!(self.storage, Storage::ImageFile(_) | Storage::Unknown)
    }

    pub(crate) fn rules(&self, rootless: bool) -> Rules {
        if rootless { Rules::Rootless } else { self.rootful_rules }
    }
}

/// `snapshots/N`.
pub(super) fn numbered(snapshots: Arc<Path>, record: &BackendRecord) -> Folder {
    Folder::Below(snapshots, format!("/{}", record.id).into())
}

/// `snapshots/N/fs`.
pub(super) fn numbered_fs(snapshots: Arc<Path>, record: &BackendRecord) -> Folder {
    Folder::Below(snapshots, format!("/{}/fs", record.id).into())
}
