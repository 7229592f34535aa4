//! Changes that wait until what they displace, and what they put in its place, is on the disk.

use std::os::fd::AsFd;

use imgverify_engine::{
    Result,
    fs::{disk::LastDirectory, path},
    run::error,
};

use super::{
    mend::{Status, status_of},
    write,
};
use crate::{plan::work::SnapshotJob, staging::Staging};

/// One sync serves this many changes.
pub(super) const BATCH_SIZE: usize = 4096;

pub(super) struct Waiting {
    /// Its position among the job's changes.
    pub(super) index: usize,
    pub(super) step: LastStep,
}

/// What is left of a change once it has been prepared.
pub(super) enum LastStep {
    /// With the new file's name in the staging folder.
    MoveIn(Vec<u8>),
    /// What came of that.
    Moved(Status),
    Unlink,
    SetMetadata,
}

/// Syncs the filesystem, and then moves the new files of `batch` in. The quarantine must have been
/// synced. A power cut before the next sync leaves each path as it was or as it should be.
pub(super) fn move_in(job: &SnapshotJob, staging: &Staging, batch: &mut [Waiting]) -> Result<()> {
    staging.sync_filesystem()?;
    // A directory may have been moved while the disk was busy, so none is open yet.
    let mut last_directory = LastDirectory::default();
    let checks_mounts = job.checks_mounts();
    for waiting in batch {
        let LastStep::MoveIn(staged) = &waiting.step else { continue };
        let path = &job.changes[waiting.index].0;
        let (parent, name) = path::split(path);
        let moved = last_directory.open(&job.folder, parent).and_then(|parent| {
            if checks_mounts {
                write::require_same_mount(&staging.folder, &parent)?;
            }
            staging.rename(staged, parent.as_fd(), name)
        });
        let moved = moved.map_err(|source| error::writing(job.location(path))(source));
        waiting.step = LastStep::Moved(status_of(moved.map(|()| Status::Done))?);
    }
    Ok(())
}
