//! Finds a way to read the files of each snapshot.

use std::{collections::BTreeSet, io, path::Path};

use imgverify_engine::{
    Result,
    fs::disk::{self, Folder, ReadFailure},
};

use super::context::Context;
use crate::{
    containerd::docker,
    diff::views::{self, Lease},
    inventory::{Inventory, SnapshotId, Table},
    snapshotter::Storage,
};

pub enum Files {
    /// Its directory, or a mounted view.
    Open(Folder),
    /// It has no directory to read, and views of the top snapshots cover it.
    InViews,
    Lost(Loss),
    /// Its directory is there, and cannot be opened.
    Unreadable {
        location: String,
        failure: ReadFailure,
    },
    Unopened(Unopened),
    OutOfReach(Obstacle),
}

/// What a snapshot has lost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Its record in the snapshotter's database.
    Record,
    /// That record names another parent than meta.db does.
    Parent,
    /// The filesystem image in its directory.
    ImageFile {
        location: String,
        name: &'static str,
    },
    Directory {
        location: String,
    },
}

/// Why one snapshot is not read, although nothing of it is known to be lost.
#[derive(Clone, Debug)]
pub enum Unopened {
    /// It is a full copy that also holds files of Docker's own.
    MixedByDocker,
    MountFails {
        kind: io::ErrorKind,
        error: String,
    },
}

/// Why none of a snapshotter's snapshots is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Only a mount can read them, and none was asked for or can be made.
    NeedsView,
    /// Reading them could start a download.
    Remote,
    FolderNotFound,
}

impl Files {
    pub fn folder(&self) -> Option<&Folder> {
        match self {
            Self::Open(folder) => Some(folder),
            _ => None,
        }
    }

    pub fn loss(&self) -> Option<&Loss> {
        match self {
            Self::Lost(loss) => Some(loss),
            _ => None,
        }
    }
}

/// Whether `snapshot`, or one below it, has lost something.
pub(crate) fn chain_has_loss(
    inventory: &Inventory,
    files: &Table<SnapshotId, Files>,
    snapshot: SnapshotId,
) -> bool {
    inventory.ancestry(snapshot).any(|id| files[id].loss().is_some())
}

/// The leases keep the mounted views in containerd's records.
pub(crate) fn open<'a>(
    context: &Context<'a>,
) -> Result<(Table<SnapshotId, Files>, Vec<Lease<'a>>)> {
    let inventory = context.inventory;
    let mounts_views = context.settings.mount_views && inventory.runtime.is_running;
    let folders = inventory.snapshotters.map(|_, snapshotter| snapshotter.folders());
    let mut files = inventory.snapshots.map(|id, snapshot| {
        let folder = snapshot.backend.as_deref().and_then(&folders[snapshot.snapshotter]);
        locate(inventory, id, folder, mounts_views)
    });
    let leases = if mounts_views { mount_views(context, &mut files)? } else { Vec::new() };
    Ok((files, leases))
}

/// Closes the views first, because containerd cannot remove one that is mounted.
pub(super) fn unmount(files: &mut Table<SnapshotId, Files>, leases: Vec<Lease<'_>>) {
    for id in files.ids() {
        if matches!(files[id], Files::Open(Folder::Detached(_))) {
            files[id] = Files::InViews;
        }
    }
    drop(leases);
}

fn locate(
    inventory: &Inventory,
    id: SnapshotId,
    folder: Option<Folder>,
    mounts_views: bool,
) -> Files {
    let snapshot = &inventory.snapshots[id];
    let snapshotter = inventory.snapshotter_of(id);
    let storage = snapshotter.format.storage;
    let through_view =
        if mounts_views { Files::InViews } else { Files::OutOfReach(Obstacle::NeedsView) };

    if !inventory.records.backends.contains_key(&snapshotter.name) {
        return match storage {
            Storage::Remote => Files::OutOfReach(Obstacle::Remote),
            Storage::Unknown => through_view,
            _ => Files::OutOfReach(Obstacle::FolderNotFound),
        };
    }
    let Some(backend) = &snapshot.backend else { return Files::Lost(Loss::Record) };
    let init = docker::init_snapshot_below(inventory, id);
    let parent = init.or(snapshot.parent.map(|parent| &inventory.snapshots[parent].record));
    if &*backend.parent != parent.map_or("", |record| &record.backend_key) {
        return Files::Lost(Loss::Parent);
    }
    if !snapshotter.format.is_layered()
        && inventory.ancestry(id).any(|own| docker::init_snapshot_below(inventory, own).is_some())
    {
        return Files::Unopened(Unopened::MixedByDocker);
    }

    let Some(folder) = folder else { return through_view };
    let location = folder.locate(b"").unwrap_or_default();
    match (is_present(&folder, storage), storage) {
        (Err(error), _) => Files::Unreadable { location, failure: ReadFailure::of(&error) },
        (Ok(true), Storage::ImageFile(_)) => through_view,
        (Ok(true), _) => Files::Open(folder),
        (Ok(false), Storage::ImageFile(name)) => Files::Lost(Loss::ImageFile { location, name }),
        (Ok(false), _) => Files::Lost(Loss::Directory { location }),
    }
}

/// Whether the directory is there, with its filesystem image if it should have one.
fn is_present(folder: &Folder, storage: Storage) -> io::Result<bool> {
    let present = folder.open(b"").and_then(|top| match storage {
        Storage::ImageFile(name) => Ok(disk::open_file(top, name.as_bytes())?.1.size > 0),
        _ => Ok(true),
    });
    match present {
        Err(error) if disk::is_absence(&error) => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(false),
        present => present,
    }
}

/// A view shows a whole tree, so one for each image's top snapshot covers all that a container sees.
fn mount_views<'a>(
    context: &Context<'a>,
    files: &mut Table<SnapshotId, Files>,
) -> Result<Vec<Lease<'a>>> {
    let Context { containerd, inventory, .. } = *context;
    let mut leases = Vec::new();
    let Some(daemon) = &containerd.daemon else { return Ok(leases) };
    let reach = |path: &Path| containerd.reach(containerd.process.as_ref(), path);
    let tops: BTreeSet<_> =
        inventory.images.values().iter().flat_map(|image| image.tops()).collect();
    for top in tops {
        context.run.proceed()?;
        if !inventory.format_of(top).needs_view() || chain_has_loss(inventory, files, top) {
            continue;
        }
        let snapshot = &inventory.snapshots[top];
        let (name, key) = (&inventory.snapshotter_of(top).name, snapshot.chain_id.to_string());
        match views::mount_view(daemon, &snapshot.namespace, name, &key, &reach)? {
            Ok((folder, lease)) => {
                files[top] = Files::Open(folder);
                leases.push(lease);
            }
            Err(error) => {
                let (kind, error) = (error.kind(), error.to_string());
                files[top] = Files::Unopened(Unopened::MountFails { kind, error });
            }
        }
    }
    Ok(leases)
}
