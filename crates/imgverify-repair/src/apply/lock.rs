//! Keeps two repairs of one store apart.

use std::{fs::File, path::Path, time::SystemTime};

use imgverify_engine::{Result, fs::disk::links, run::error};
use rustix::{
    fs::{self, FlockOperation},
    io::Errno,
};

/// A lock on the containerd root. containerd never takes it, and the kernel drops it when the
/// process ends, however it ends.
pub(crate) struct Lock(File);

impl Lock {
    pub(crate) fn take(root: &Path) -> Result<Self> {
        let folder = links::open_directory(root).map_err(error::reading(root))?;
        match fs::flock(&folder, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Self(folder.into())),
            Err(Errno::WOULDBLOCK) => Err(error::repair_running(root)),
            Err(errno) => Err(error::writing(root)(errno)),
        }
    }

    /// Sets the time of the root folder, so that plans made until now are known to be stale.
    pub(crate) fn mark_changed(&self) {
        // If this fails, a stale plan at worst replaces good files with good files.
        let _ = self.0.set_modified(SystemTime::now());
    }

    /// Whether a repair may have changed the store at or after `time`.
    pub(crate) fn changed_since(&self, time: SystemTime) -> bool {
        match self.0.metadata().and_then(|folder| folder.modified()) {
            Ok(modified) => modified >= time,
            Err(_) => true,
        }
    }
}
