//! What tells a file or a directory from a later one of the same name.

use std::{
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use crate::{containerd::bolt::Bucket, inventory::records::Time};

const SECOND: Time = 1_000_000_000;

#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp {
    pub(super) inode: u64,
    /// 0 if its filesystem does not say.
    pub(super) born: Time,
    pub(super) modified: Time,
}

impl Stamp {
    /// No link is followed.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let found = path.symlink_metadata().ok()?;
        let born =
            found.created().ok().and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        Some(Self {
            inode: found.ino(),
            born: born.as_ref().map_or(0, Duration::as_nanos) as Time,
            modified: Time::from(found.mtime()) * SECOND + Time::from(found.mtime_nsec()),
        })
    }

    /// The stamp that [`write`](Self::write) has put in `record`.
    pub(super) fn read(record: &Bucket) -> Option<Self> {
        let stamp = record.get("stamp")?;
        let inode = stamp.unsigned("inode")?;
        Some(Self { inode, born: stamp.time("born"), modified: stamp.time("modified") })
    }

    pub(super) fn write(&self, record: &mut Bucket) {
        let stamp = record.bucket_mut("stamp");
        stamp.put_unsigned("inode", self.inode);
        stamp.put_time("born", self.born);
        stamp.put_time("modified", self.modified);
    }

    /// Whether both are of one inode. Inode numbers alone are used again at once.
    pub(super) fn is_same_inode(&self, other: &Self) -> bool {
        self.born != 0 && (self.inode, self.born) == (other.inode, other.born)
    }

    /// Whether one is the other, or a copy of it. Only for what is written once, when it is made.
    pub(super) fn is_same_or_copy(&self, other: &Self) -> bool {
        // tar, and some filesystems, keep whole seconds.
        let is_coarse = self.modified % SECOND == 0 || other.modified % SECOND == 0;
        let unit = if is_coarse { SECOND } else { 1 };
        self.is_same_inode(other) || self.modified / unit == other.modified / unit
    }
}
