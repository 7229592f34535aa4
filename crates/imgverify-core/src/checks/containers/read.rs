//! Whether each container's own snapshot exists, and whether its mounts hold the layers of its chain.

use imgverify_engine::Result;

use crate::{
    containerd::api::Mount,
    evidence::{
        context::Context,
        files::{self, Files},
    },
    inventory::{
        Container, ContainerId, SnapshotId, Table,
        records::{Backend, BackendRecord},
    },
};

/// What is wrong with a container's own snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OwnSnapshot {
    /// meta.db has no record of it.
    Gone,
    /// Its snapshotter has no record of it.
    RecordLost,
    DirectoryLost,
    /// With the daemon's error.
    NoMounts(String),
    /// The ids of the snapshots that should be below it, and of those that are.
    WrongLayers {
        expected: Vec<String>,
        found: Vec<String>,
    },
}

pub(crate) fn inspect(
    context: &Context<'_>,
    files: &Table<SnapshotId, Files>,
) -> Result<Table<ContainerId, Option<OwnSnapshot>>> {
    let mut faults = Table::default();
    for container in context.inventory.containers.values() {
        context.run.proceed()?;
        if container.is_current() {
            faults.push(own_snapshot(context, files, container)?);
        } else {
            faults.push(None);
        }
    }
    Ok(faults)
}

fn own_snapshot(
    context: &Context<'_>,
    files: &Table<SnapshotId, Files>,
    container: &Container,
) -> Result<Option<OwnSnapshot>> {
    let inventory = context.inventory;
    let Some(name) = &container.snapshot else { return Ok(None) };
    let namespace = inventory.namespace(&container.namespace);
    let Some(record) = namespace.snapshot(&name.snapshotter, &name.key) else {
        return Ok(Some(OwnSnapshot::Gone));
    };
    let Some(snapshotter) = container.snapshotter else { return Ok(None) };
    let snapshotter = &inventory.snapshotters[snapshotter];
    let Some(database) = inventory.records.backends.get(&name.snapshotter) else { return Ok(None) };
    let Some(backend) = database.snapshots.get(&*record.backend_key) else {
        return Ok(Some(OwnSnapshot::RecordLost));
    };
    if snapshotter.format.is_readable()
        && snapshotter.folder(backend).is_some_and(|folder| folder.is_absent())
    {
        return Ok(Some(OwnSnapshot::DirectoryLost));
    }
    // Damage to the image's snapshots or to meta.db has its own finding, and would show here again.
    let has_loss = container.base.is_some_and(|base| files::chain_has_loss(inventory, files, base));
    if has_loss || inventory.is_inferred() {
        return Ok(None);
    }

    let mut expected = Vec::new();
    for (_, lower) in namespace.ancestry(&name.snapshotter, &record.parent) {
        expected.extend(database.snapshots.get(&*lower.backend_key).map(|own| own.id.to_string()));
    }
    let found = match &context.containerd.daemon {
        Some(daemon) if snapshotter.format.is_layered() => {
            match daemon.mounts(&container.namespace, &name.snapshotter, &name.key)? {
                Ok(mounts) => mounted_ids(&mounts, backend),
                Err(error) => return Ok(Some(OwnSnapshot::NoMounts(error))),
            }
        }
        // One more than expected is enough to tell, and ends a loop in a damaged database.
        _ => parent_ids(database, backend).take(expected.len() + 1).collect(),
    };
    if found == expected {
        return Ok(None);
    }
    Ok(Some(OwnSnapshot::WrongLayers { expected, found }))
}

fn parent_ids(database: &Backend, own: &BackendRecord) -> impl Iterator<Item = String> {
    let parent_of = |record: &BackendRecord| database.snapshots.get(&record.parent);
    std::iter::successors(parent_of(own), move |record| parent_of(record))
        .map(|record| record.id.to_string())
}

/// The ids in the lower directories of `mounts`, which are named `snapshots/ID/fs`.
fn mounted_ids(mounts: &[Mount], own: &BackendRecord) -> Vec<String> {
    let mut folders = Vec::new();
    for mount in mounts {
        for lower in mount.options.iter().filter_map(|option| option.strip_prefix("lowerdir=")) {
            folders.extend(lower.split(':'));
        }
        // A read-only view of a single layer is a bind mount of that layer.
        if mount.kind == "bind" && !own.parent.is_empty() {
            folders.push(&mount.source);
        }
    }
    folders.iter().filter_map(|folder| folder.rsplit('/').nth(1)).map(String::from).collect()
}
