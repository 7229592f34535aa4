//! Disk usage, counted as containerd counts it when it commits a snapshot. Where a layer has been
//! discarded, that count is the only trace of what its snapshot held.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    os::fd::AsFd,
};

use bstr::ByteSlice;
use imgverify_engine::fs::{
    disk::{self, Folder},
    path,
};
use rustix::fs::{self, AtFlags, FileType, StatxFlags};

use super::directory_size::{self, Packing};
use crate::inventory::records::{BackendRecord, Time};

/// How many empty files are named.
const NAMED_FILES: usize = 10;
/// The usual size of a filesystem's blocks.
const PAGE: u64 = 4 << 10;
/// The largest block of a filesystem whose counts are multiples of it.
const LARGE_PAGE: u64 = 64 << 10;
/// ZFS counts in sectors, and rounds large files up to this.
const ZFS_RECORD: u64 = 128 << 10;
/// More than any directory entry takes.
const DIRECTORY_ENTRY: u64 = 512;
/// A file of this size can have had a block that lists its blocks, which fsck has freed.
const LARGE_FILE: u64 = 16 << 20;
/// By `statfs` type: btrfs, ZFS, bcachefs and F2FS. Their counts can drop after a file is written.
const COMPRESSING: [u32; 4] = [0x9123_683E, 0x2FC1_2FC1, 0xCA45_1A4E, 0xF2F5_2010];
/// File times come from a coarser clock than containerd's.
const CLOCK_SLACK: Time = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub(crate) bytes: u64,
    pub(crate) inodes: u64,
    /// How many names can have had inodes of their own, before something linked equal files.
    pub(crate) linked_since: u64,
    /// The fewest bytes that containerd can have counted for these files, on this filesystem.
    pub(crate) least_bytes: u64,
    /// How much more it can have taken before fsck packed its directories and its lists of blocks.
    pub(crate) slack: u64,
    /// The most bytes that any filesystem would have counted for these files.
    pub(crate) most_bytes: u64,
    /// Whether the files still have the blocks that were counted at the commit: they have not
    /// been copied since, and their filesystem does not make them smaller.
    pub(crate) has_original_blocks: bool,
    pub(crate) empty_files: u64,
    /// The rooted paths of the empty files that are least likely to be meant so.
    pub(crate) suspect_files: Vec<Vec<u8>>,
}

impl Usage {
    pub(crate) fn has_lost_bytes(&self, record: &BackendRecord) -> bool {
        if self.has_original_blocks {
            return self.bytes.saturating_add(self.slack) < record.bytes;
        }
        self.most_bytes < record.bytes
    }

    pub(crate) fn has_lost_files(&self, record: &BackendRecord) -> bool {
        self.inodes + self.linked_since < record.inodes
    }

    /// A copy can have more of both: it may split hard links, and fill holes.
    pub(crate) fn has_grown(&self, record: &BackendRecord) -> bool {
        // A snapshotter that does not count records no inode.
        let is_counted = record.inodes > 0;
        is_counted
            && self.has_original_blocks
            && (self.inodes > record.inodes || self.least_bytes > record.bytes)
    }
}

/// Counts the distinct inodes of the snapshot that has `record`. No link is followed.
pub(crate) fn measure(folder: &Folder, record: &BackendRecord) -> io::Result<Usage> {
    let top = folder.open(b"")?;
    let is_in_place = birth(&top).is_some_and(|born| born <= record.created + CLOCK_SLACK);
    #[allow(clippy::unnecessary_cast)] // The type differs between architectures.
    let compresses = COMPRESSING.contains(&(fs::fstatfs(&top)?.f_type as u32));
    drop(top);

    let counter = count(folder, block_size(record.bytes), record.created)?;
    // An empty program or library is far likelier to be damage than a directory is to be repacked.
    let has_empty_code = counter.suspects.first().is_some_and(|(odd, _)| *odd != Suspicion::Other);
    let slack = if has_empty_code || counter.has_changed_empty_file {
        0
    } else if counter.has_loose_directory {
        // fsck packs all directories or none.
        counter.usage.slack
    } else {
        counter.usage.slack.saturating_add(counter.directory_slack)
    };
    Ok(Usage {
        slack,
        has_original_blocks: is_in_place && !compresses && !counter.has_holes,
        suspect_files: counter.suspects.into_iter().map(|(_, path)| path).collect(),
        ..counter.usage
    })
}

/// The bytes and inodes that the files in `folder` take now.
pub(crate) fn count_all(folder: &Folder) -> io::Result<Usage> {
    Ok(count(folder, PAGE, Time::MAX)?.usage)
}

/// The largest block that the filesystem can have had on which containerd counted `recorded` bytes.
fn block_size(recorded: u64) -> u64 {
    if !recorded.is_multiple_of(PAGE) {
        return ZFS_RECORD;
    }
    let mut block = LARGE_PAGE;
    while !recorded.is_multiple_of(block) {
        block /= 2;
    }
    block
}

/// When a file was made, if its filesystem says. No tool that copies files can keep that time.
fn birth(file: impl AsFd) -> Option<Time> {
    let found = fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok()?;
    if found.stx_mask & StatxFlags::BTIME.bits() == 0 {
        return None;
    }
    Some(Time::from(found.stx_btime.tv_sec) * 1_000_000_000 + Time::from(found.stx_btime.tv_nsec))
}

#[derive(Default)]
struct Counter {
    usage: Usage,
    block: u64,
    committed: Time,
    directory_slack: u64,
    has_loose_directory: bool,
    /// Whether an empty file has been changed since the commit.
    has_changed_empty_file: bool,
    linked: HashSet<u64>,
    /// Whether a file takes less than its size.
    has_holes: bool,
    suspects: BTreeSet<(Suspicion, Vec<u8>)>,
}

/// How odd it is for a file to be empty. The oddest come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Suspicion {
    Program,
    Library,
    Other,
}

fn count(folder: &Folder, block: u64, committed: Time) -> io::Result<Counter> {
    let mut counter = Counter { block, committed, ..Counter::default() };
    let mut pending = vec![Vec::new()];
    while let Some(parent) = pending.pop() {
        let directory = folder.open(&parent)?;
        let (stat, names) = (fs::fstat(&directory)?, disk::names(&directory)?);
        counter.add(&stat, &parent, b"");
        #[allow(clippy::unnecessary_cast)] // The types differ between architectures.
        match directory_size::packing(&names, stat.st_size as u64, stat.st_blksize as u64) {
            Packing::Loose => counter.has_loose_directory = true,
            Packing::Tight(slack) => counter.directory_slack += slack,
        }
        for name in names {
            let stat = fs::statat(&directory, &*name, AtFlags::SYMLINK_NOFOLLOW)?;
            if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
                pending.push(path::join(&parent, &name));
            } else {
                counter.add(&stat, &parent, &name);
            }
        }
    }
    Ok(counter)
}

impl Counter {
    // The types of these fields differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    fn add(&mut self, stat: &fs::Stat, parent: &[u8], name: &[u8]) {
        let kind = FileType::from_raw_mode(stat.st_mode);
        let is_linked = kind != FileType::Directory && stat.st_nlink > 1;
        let has_changed = disk::change_time(stat) > self.committed;
        if is_linked && !self.linked.insert(stat.st_ino as u64) {
            self.usage.linked_since += u64::from(has_changed);
            return;
        }
        let (size, bytes) = (stat.st_size as u64, (stat.st_blocks as u64).saturating_mul(512));
        let usage = &mut self.usage;
        usage.inodes += 1;
        usage.bytes = usage.bytes.saturating_add(bytes);

        // A large file has blocks that list its blocks, and any inode can have one for its xattrs.
        let data = size.saturating_add(size / 256).div_ceil(self.block);
        let most = (data + 1).saturating_mul(self.block).saturating_add(DIRECTORY_ENTRY);
        usage.most_bytes = usage.most_bytes.saturating_add(most);
        let (block, is_file) =
            ((stat.st_blksize as u64).clamp(1, PAGE), kind == FileType::RegularFile);
        // A directory can grow in a repair, and a file gets blocks for its extents and its xattrs.
        let least = if is_file {
            size.next_multiple_of(block)
        } else {
            u64::from(kind == FileType::Directory) * block
        };
        usage.least_bytes = usage.least_bytes.saturating_add(least.min(bytes));
        if !is_file {
            return;
        }
        if size >= LARGE_FILE {
            usage.slack += PAGE;
        }
        self.has_holes |= size > PAGE && bytes < size;
        if size == 0 {
            usage.empty_files += 1;
            self.has_changed_empty_file |= has_changed;
            self.suspects.insert((suspicion(stat.st_mode, name), path::join(parent, name)));
            if self.suspects.len() > NAMED_FILES {
                self.suspects.pop_last();
            }
        }
    }
}

fn suspicion(mode: u32, name: &[u8]) -> Suspicion {
    if name.ends_with(b".so") || name.contains_str(".so.") {
        Suspicion::Library
    } else if mode & 0o111 != 0 {
        Suspicion::Program
    } else {
        Suspicion::Other
    }
}
