//! How full a filesystem is.

use std::path::Path;

use rustix::fs;

/// As `df` and the kubelet count: what is reserved for root is not free.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub(crate) bytes: Amount,
    pub(crate) inodes: Amount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub(crate) free: u64,
    /// It is 0 if the filesystem has no fixed number.
    pub(crate) all: u64,
}

impl Space {
    pub fn of(folder: &Path) -> Option<Self> {
        let space = fs::statvfs(folder).ok()?;
        let bytes = |blocks: u64| blocks.saturating_mul(space.f_frsize);
        Some(Self {
            bytes: Amount { free: bytes(space.f_bavail), all: bytes(space.f_blocks) },
            inodes: Amount { free: space.f_favail, all: space.f_files },
        })
    }

    /// Whether fewer than `bytes`, or fewer than `inodes`, are free.
    pub fn is_below(&self, bytes: u64, inodes: u64) -> bool {
        self.bytes.is_below(bytes) || self.inodes.is_below(inodes)
    }
}

impl Amount {
    pub(crate) fn is_below(self, free: u64) -> bool {
        self.all > 0 && self.free < free
    }

    /// Rounded up, as the kubelet does.
    pub(crate) fn percent_used(self) -> u64 {
        let percent_free = (u128::from(self.free) * 100).checked_div(self.all.into());
        percent_free.map_or(0, |free| 100u64.saturating_sub(free as u64))
    }
}
