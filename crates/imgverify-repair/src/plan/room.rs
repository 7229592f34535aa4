//! The room that a repair has: on each filesystem that it writes to, and within the quarantine's limit.
//!
//! Nothing counts as freed. All new bytes are staged before the first is moved in, and what they
//! displace is kept.

use std::{
    collections::HashMap,
    io,
    ops::Add,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use imgverify_core::{
    checks::databases::read::STAGING_FOLDER, containerd::content, settings::Settings,
};
use imgverify_engine::{
    Result,
    fs::disk::{self, links},
    report::{
        repair::{Advice, Halt, Space},
        text,
    },
    run::error,
};
use rustix::fs::{self, AtFlags, StatxFlags};

use super::Wanted;
use crate::{apply::write, quarantine::unattended};

/// What a name in a folder, with a line in the quarantine's list, is taken to cost.
const ENTRY_SIZE: u64 = 512;
/// The blocks, and the inodes, for the staging folders and for this run's folder in the quarantine.
const OVERHEAD: u64 = 8;
/// One part in this many of the free space, up to [`MOST_SPARED`], is left to containerd.
const SPARED_PARTS: u64 = 20;
const MOST_SPARED: u64 = 64 << 20;

/// What some changes take.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    /// On the filesystem of the snapshot or blob.
    pub(super) bytes: u64,
    inodes: u64,
    /// What the quarantine must keep.
    displaced: u64,
    /// The lines that its list must get for that.
    kept_lines: u64,
    /// Those for metadata, which its limit does not hold up.
    noted_lines: u64,
}

impl Cost {
    const NONE: Self = Self { bytes: 0, inodes: 0, displaced: 0, kept_lines: 0, noted_lines: 0 };
    /// One more name. A tmpfs counts each as an inode.
    pub(super) const NAME: Self = Self { bytes: ENTRY_SIZE, inodes: 1, ..Self::NONE };
    /// Listing the metadata that is replaced.
    pub(super) const NOTE: Self = Self { noted_lines: 1, ..Self::NONE };

    pub(super) fn kept(bytes: u64) -> Self {
        Self { displaced: bytes, kept_lines: 1, ..Self::NONE }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            inodes: self.inodes + other.inodes,
            displaced: self.displaced.saturating_add(other.displaced),
            kept_lines: self.kept_lines + other.kept_lines,
            noted_lines: self.noted_lines + other.noted_lines,
        }
    }
}

#[derive(Clone)]
struct Filesystem {
    device: u64,
    location: PathBuf,
    block_size: u64,
    /// Absent if it has no bound.
    bytes_free: Option<u64>,
    /// What the repair may still take.
    bytes: u64,
    inodes: u64,
    /// What has been asked of it, also in vain.
    bytes_needed: u64,
    /// The locations of the steps that it has no room for.
    left_out: Vec<String>,
    lacks_inodes: bool,
}

/// Where a folder is.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    /// A position in [`Room::filesystems`].
    filesystem: usize,
    /// The id of its mount, if the kernel gives it.
    mount: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Room {
    filesystems: Vec<Filesystem>,
    /// The folders of the snapshotters and the content store, and the quarantine.
    places: HashMap<PathBuf, Place>,
    quarantine: PathBuf,
    /// How many more bytes the quarantine may take, if it has a limit.
    limit: Option<u64>,
    passes_limit: bool,
}

impl Room {
    pub(super) fn measure(
        root: &Path,
        wanted: &Wanted,
        quarantine: &Path,
        limit: Option<u64>,
    ) -> Result<Self> {
        let mut room = Self {
            filesystems: Vec::new(),
            places: HashMap::new(),
            quarantine: quarantine.into(),
            limit,
            passes_limit: false,
        };
        let mut folders: Vec<_> = wanted.snapshots.iter().map(|job| &*job.site.home).collect();
        let content = root.join(content::FOLDER);
        if !wanted.blobs.is_empty() {
            folders.push(&content);
        }
        folders.push(quarantine);
        for folder in folders {
            if !room.places.contains_key(folder) {
                let place = room.add(folder).map_err(error::writing(folder))?;
                room.places.insert(folder.into(), place);
            }
        }
        for filesystem in &mut room.filesystems {
            let Some(free) = filesystem.bytes_free else { continue };
            let spared = (free / SPARED_PARTS).min(MOST_SPARED);
            filesystem.bytes = free.saturating_sub(spared.max(OVERHEAD * filesystem.block_size));
        }
        Ok(room)
    }

    fn add(&mut self, path: &Path) -> io::Result<Place> {
        let folder = nearest_folder(path)?;
        let device = fs::fstat(&folder)?.st_dev;
        let position = match self.filesystems.iter().position(|own| own.device == device) {
            Some(position) => position,
            None => {
                self.filesystems.push(Filesystem::of(&folder, device, path)?);
                self.filesystems.len() - 1
            }
        };
        // What a killed repair has left is cleared away first.
        if let Some(free) = &mut self.filesystems[position].bytes_free {
            *free =
                free.saturating_add(write::tree_size(folder.as_fd(), STAGING_FOLDER.as_bytes()));
        }
        let stat = fs::statx(&folder, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID);
        Ok(Place { filesystem: position, mount: stat.ok().map(|stat| stat.stx_mnt_id) })
    }

    /// What a file of `size` bytes takes in `home`. A directory or a link counts as one byte.
    pub(super) fn new_file(&self, home: &Path, size: u64) -> Cost {
        let block_size = self.filesystems[self.places[home].filesystem].block_size;
        Cost {
            bytes: size.div_ceil(block_size).saturating_mul(block_size),
            inodes: 1,
            ..Cost::NONE
        }
    }

    /// Sets room aside for the step at `location`, which is in `home`. Says whether there was enough.
    pub(super) fn take(&mut self, home: &Path, cost: Cost, location: impl Fn() -> String) -> bool {
        let kept = cost.displaced.saturating_add(cost.kept_lines * ENTRY_SIZE);
        if self.limit.is_some_and(|limit| kept > limit) {
            self.passes_limit = true;
            return false;
        }
        let (store, quarantine) = (self.places[home], self.places[&self.quarantine]);
        // Within one mount, a link or a rename keeps a file at no cost.
        let copied = if store == quarantine { 0 } else { cost.displaced };
        let listed = (cost.kept_lines + cost.noted_lines) * ENTRY_SIZE;

        // For each filesystem, bytes and inodes.
        let mut needs = vec![(0u64, 0); self.filesystems.len()];
        needs[store.filesystem] = (cost.bytes, cost.inodes);
        let (bytes, inodes) = &mut needs[quarantine.filesystem];
        *bytes = bytes.saturating_add(copied).saturating_add(listed);
        *inodes += cost.kept_lines;

        let mut fits = true;
        for (filesystem, (bytes, inodes)) in self.filesystems.iter_mut().zip(&needs) {
            filesystem.bytes_needed = filesystem.bytes_needed.saturating_add(*bytes);
            if *bytes > filesystem.bytes || *inodes > filesystem.inodes {
                filesystem.lacks_inodes |= *inodes > filesystem.inodes;
                filesystem.left_out.push(location());
                fits = false;
            }
        }
        if fits {
            for (filesystem, (bytes, inodes)) in self.filesystems.iter_mut().zip(needs) {
                filesystem.bytes -= bytes;
                filesystem.inodes -= inodes;
            }
            self.limit = self.limit.map(|limit| limit - kept);
        }
        fits
    }

    pub(super) fn space(&self) -> Vec<Space> {
        self.filesystems.iter().filter(|own| own.bytes_needed > 0).map(Filesystem::space).collect()
    }

    /// Why steps are left out, if any are.
    pub(super) fn halts(&self, settings: &Settings) -> Vec<(Halt, Advice)> {
        let mut halts = Vec::new();
        if self.passes_limit {
            halts.push((
                Halt::QuarantineFull,
                unattended::empty_the_quarantine(settings, &self.quarantine),
            ));
        }
        for filesystem in self.filesystems.iter().filter(|own| !own.left_out.is_empty()) {
            halts.push((Halt::DiskFull, filesystem.ask_for_room()));
        }
        halts
    }
}

impl Filesystem {
    fn of(folder: &OwnedFd, device: u64, location: &Path) -> io::Result<Self> {
        let stat = fs::fstatvfs(folder)?;
        let block_size = stat.f_frsize.max(1);
        let mut blocks = stat.f_bavail;
        if links::is_host_root() {
            // Root may use the reserved blocks, except those that ext4 keeps for itself.
            let kept = kept_by_ext4(device).unwrap_or((stat.f_blocks / 32).min(4096));
            blocks = blocks.max(stat.f_bfree.saturating_sub(kept));
        }
        Ok(Self {
            device,
            location: location.into(),
            block_size,
            // A filesystem with no bound on its blocks or inodes says that it has none.
            bytes_free: (stat.f_blocks > 0).then(|| blocks.saturating_mul(block_size)),
            bytes: u64::MAX,
            inodes: if stat.f_files > 0 { stat.f_ffree.saturating_sub(OVERHEAD) } else { u64::MAX },
            bytes_needed: 0,
            left_out: Vec::new(),
            lacks_inodes: false,
        })
    }

    fn space(&self) -> Space {
        Space::new(
            self.location.display().to_string(),
            self.bytes_needed.saturating_add(OVERHEAD * self.block_size),
            self.bytes_free,
        )
    }

    fn ask_for_room(&self) -> Advice {
        let Space { location, bytes_needed, bytes_free, .. } = self.space();
        let problem = format!(
            "the filesystem of {location} has no room to mend {}",
            text::some_of(&self.left_out, 3)
        );
        let step = match bytes_free {
            Some(free) if !self.lacks_inodes => format!(
                "free some space there, and remove no image that cannot be had again: the repair needs {}, and {} is free, of which it spares {}%",
                text::size(bytes_needed),
                text::size(free),
                100 / SPARED_PARTS
            ),
            _ => "delete some files there that are not containerd's: it has too few free inodes"
                .into(),
        };
        Advice::new(problem, vec![step, "then run the same repair again".into()])
    }
}

/// The blocks that not even root can have. They are 2% of the device, up to 4,096, which is more
/// than 2% of the size that `statvfs` gives. Absent on another filesystem, or with no `/sys`.
fn kept_by_ext4(device: u64) -> Option<u64> {
    let link = format!("/sys/dev/block/{}:{}", fs::major(device), fs::minor(device));
    let settings = Path::new("/sys/fs/ext4").join(std::fs::read_link(link).ok()?.file_name()?);
    std::fs::read_to_string(settings.join("reserved_clusters")).ok()?.trim().parse().ok()
}

/// Opens `path` or, if that is still to be made, the nearest folder above it.
fn nearest_folder(path: &Path) -> io::Result<OwnedFd> {
    match (links::enter(path), path.parent()) {
        (Err(error), Some(parent)) if disk::is_absence(&error) => nearest_folder(parent),
        (opened, _) => opened,
    }
}
