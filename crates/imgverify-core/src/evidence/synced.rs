//! Puts the store's files on the disk before they are judged.
//!
//! containerd does not sync what it unpacks. A file that is right only in memory is not intact:
//! a power cut would empty it.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use imgverify_engine::fs::disk::{Folder, links};

use super::{files::Files, history::History};
use crate::{
    containerd::content,
    inventory::{Inventory, SnapshotId, SnapshotterId, Table},
};

/// The filesystems that were synced after the records had been read.
#[derive(Default)]
pub(crate) struct Synced {
    pub(crate) snapshotters: HashSet<SnapshotterId>,
    pub(crate) blobs: bool,
    /// The errors of those that could not be.
    pub(crate) failures: Vec<io::Error>,
}

/// A filesystem on which everything is skipped is left alone, since a scan with `--new` may come every minute.
pub(crate) fn sync(
    inventory: &Inventory,
    files: &Table<SnapshotId, Files>,
    history: &History,
) -> Synced {
    let mut synced = Synced::default();
    let mut tried = HashSet::new();
    for (id, snapshot) in inventory.snapshots.iter() {
        if history.skipped.snapshots.contains(&id) || tried.contains(&snapshot.snapshotter) {
            continue;
        }
        // What cannot be opened is reported when it is read.
        let Some(folder) = open(&files[id], inventory.snapshotter_of(id).root.as_deref()) else {
            continue;
        };
        tried.insert(snapshot.snapshotter);
        if synced.filesystem_of(folder) {
            synced.snapshotters.insert(snapshot.snapshotter);
        }
    }

    let has_new_blob = history.blobs.keys().any(|blob| !history.skipped.blobs.contains(blob));
    let store = inventory.runtime.root.join(content::FOLDER).join("blobs/sha256");
    if (has_new_blob || !inventory.scope.only_new)
        && let Ok(folder) = links::open_directory(&store)
    {
        synced.blobs = synced.filesystem_of(folder);
    }
    synced
}

/// Syncs each filesystem that holds one of `folders` once, and gives the failures.
pub fn filesystems_of(folders: &BTreeSet<PathBuf>) -> Vec<(&Path, io::Error)> {
    let mut devices = HashSet::new();
    let mut sync = |path: &Path| {
        let folder = links::open_directory(path)?;
        if devices.insert(rustix::fs::fstat(&folder)?.st_dev) {
            rustix::fs::syncfs(folder)?;
        }
        Ok(())
    };
    folders.iter().filter_map(|path| Some((path.as_path(), sync(path).err()?))).collect()
}

/// A folder on the filesystem that holds a snapshot's bytes.
fn open(files: &Files, snapshotter_root: Option<&Path>) -> Option<OwnedFd> {
    match files.folder()? {
        folder @ Folder::Below(..) => folder.open(b"").ok(),
        // Syncing a view would not sync the file that it is mounted from.
        Folder::Detached(_) => links::open_directory(snapshotter_root?).ok(),
    }
}

impl Synced {
    fn filesystem_of(&mut self, folder: OwnedFd) -> bool {
        rustix::fs::syncfs(folder).map_err(|errno| self.failures.push(errno.into())).is_ok()
    }
}
