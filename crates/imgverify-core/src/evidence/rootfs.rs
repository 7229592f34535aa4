//! The root filesystem of a snapshot or a container, as it is on disk and as its layers give it.

use imgverify_engine::{
    fs::{disk::Folder, idmap::IdMap},
    rootfs::{Tree, view::Stat},
};

use super::{files::Files, layers::Layers, trees::Trees};
use crate::{
    diff::{reader::Reader, stack::Stack},
    inventory::{Container, ImageId, Inventory, SnapshotId, SnapshotterId, Table},
};

#[derive(Clone, Copy)]
pub(crate) struct Filesystems<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) files: &'a Table<SnapshotId, Files>,
    pub(crate) layers: &'a Layers,
    pub(crate) trees: &'a Trees,
    pub(crate) idmap: &'a IdMap,
}

/// The directories that a mount would merge, the top one first.
pub(crate) struct OnDisk<'a> {
    reader: Reader<'a>,
    folders: Vec<Folder>,
}

impl OnDisk<'_> {
    /// `root` is what the container's `/` is like, which no layer decides.
    pub(crate) fn view(&self, root: Stat) -> Stack<'_> {
        Stack::new(self.reader, &self.folders, root)
    }
}

/// A container's root filesystem on disk, as far as it can be read.
pub(crate) struct ContainerOnDisk<'a> {
    /// With what the container has written.
    pub(crate) current: Option<OnDisk<'a>>,
    /// As a new container would get it.
    pub(crate) unwritten: Option<OnDisk<'a>>,
}

impl<'a> Filesystems<'a> {
    pub(crate) fn reader(&self, snapshotter: SnapshotterId) -> Reader<'a> {
        self.inventory.reader(snapshotter, self.idmap)
    }

    /// By position in the chain of `snapshot`, whether that layer has proved good.
    pub(super) fn has_layers(&self, snapshot: SnapshotId) -> Vec<bool> {
        let diff_ids = self.inventory.diff_ids(snapshot);
        diff_ids.iter().map(|diff_id| self.layers.good.contains_key(diff_id)).collect()
    }

    /// The tree of `top`, if no snapshot stands in for one of its layers.
    pub(crate) fn of_layers(&self, top: SnapshotId) -> Option<&'a Tree> {
        if self.has_layers(top).contains(&false) {
            return None;
        }
        self.trees.snapshots[top].as_deref()
    }

    /// The tree of an image's layers. `top` is absent if it is not unpacked.
    pub(crate) fn of_image(&self, image: ImageId, top: Option<SnapshotId>) -> Option<&'a Tree> {
        match top {
            Some(top) => self.of_layers(top),
            None => self.trees.images.get(&image)?.as_deref().ok(),
        }
    }

    pub(crate) fn on_disk(&self, top: SnapshotId) -> Option<OnDisk<'a>> {
        let mut folders = Vec::new();
        for id in self.inventory.visible_from(top) {
            folders.push(self.files[id].folder()?.clone());
        }
        Some(OnDisk { reader: self.reader(self.inventory.snapshots[top].snapshotter), folders })
    }

    pub(crate) fn of_container(&self, container: &Container) -> ContainerOnDisk<'a> {
        self.own_and_below(container).unwrap_or_else(|| ContainerOnDisk {
            current: None,
            unwritten: container.base.and_then(|base| self.on_disk(base)),
        })
    }

    fn own_and_below(&self, container: &Container) -> Option<ContainerOnDisk<'a>> {
        let reader = self.reader(container.snapshotter?);
        // Under a pod's own user namespace, its snapshots have shifted owners.
        if !reader.format.is_readable() || container.details.remapped {
            return None;
        }
        let mut folders = self.folders_of(container)?;
        if !reader.format.is_layered() {
            folders.truncate(2);
        }
        if folders.iter().any(|folder| folder.open(b"").is_err()) {
            return None;
        }
        let unwritten = match folders.split_first()? {
            (_, []) => None,
            (_, below) => Some(OnDisk { reader, folders: below.to_vec() }),
        };
        Some(ContainerOnDisk { current: Some(OnDisk { reader, folders }), unwritten })
    }

    /// The `/` that a container has.
    pub(crate) fn root_of(&self, container: &Container) -> Option<Stat> {
        self.reader(container.snapshotter?).top(self.folders_of(container)?.first()?).ok()
    }

    /// The directories of a container's own snapshot and of each below it, if all are on record.
    fn folders_of(&self, container: &Container) -> Option<Vec<Folder>> {
        let own = container.snapshot.as_ref()?;
        let snapshotter = &self.inventory.snapshotters[container.snapshotter?];
        let namespace = self.inventory.namespace(&container.namespace);
        let mut folders = Vec::new();
        for (_, record) in namespace.ancestry(&own.snapshotter, &own.key) {
            let backend = self.inventory.records.backend(&own.snapshotter, record)?;
            folders.push(snapshotter.folder(backend)?);
        }
        Some(folders)
    }
}
