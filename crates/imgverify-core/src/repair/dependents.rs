//! What holds each snapshot, whichever images or pods were asked for.

use std::collections::HashMap;

use crate::{
    Digest,
    node::{
        containerd::container,
        inventory::{ImageId, Inventory, SnapshotId},
    },
    report::Container,
};

pub(super) struct Dependents<'a> {
    labels: Vec<Container>,
    /// Positions in `labels`.
    containers: HashMap<SnapshotId, Vec<usize>>,
    leases: HashMap<SnapshotId, Vec<&'a str>>,
}

impl<'a> Dependents<'a> {
    pub(super) fn new(inventory: &'a Inventory) -> Self {
        let mut ids = HashMap::new();
        for (id, snapshot) in inventory.snapshots.iter() {
            let snapshotter = &*inventory.snapshotter_of(id).name;
            ids.insert((&*snapshot.namespace, snapshotter, snapshot.chain_id), id);
        }
        let mut dependents =
            Self { labels: Vec::new(), containers: HashMap::new(), leases: HashMap::new() };
        for (name, namespace) in &inventory.records.namespaces {
            let at_or_below = |snapshotter: &'a str, key: &'a str| {
                let mut found: Vec<SnapshotId> = Vec::new();
                for (key, _) in namespace.ancestry(snapshotter, key) {
                    if let Ok(chain_id) = key.parse() {
                        found.extend(ids.get(&(&**name, snapshotter, chain_id)));
                    }
                }
                found
            };
            for record in &namespace.containers {
                let Some((snapshotter, key)) = namespace.snapshot_of(record) else { continue };
                for id in at_or_below(snapshotter, key) {
                    dependents.containers.entry(id).or_default().push(dependents.labels.len());
                }
                dependents.labels.push(container::label(name, record));
            }
            for [lease, snapshotter, key] in &namespace.leases {
                for id in at_or_below(snapshotter, key) {
                    dependents.leases.entry(id).or_default().push(lease);
                }
            }
        }
        dependents
    }

    /// Every container that has the snapshot below it.
    pub(super) fn containers(&self, id: SnapshotId) -> Vec<Container> {
        let positions = self.containers.get(&id).into_iter().flatten();
        positions.map(|position| self.labels[*position].clone()).collect()
    }

    /// Every lease on the snapshot, or on one above it.
    pub(super) fn leases(&self, id: SnapshotId) -> &[&'a str] {
        self.leases.get(&id).map_or(&[], Vec::as_slice)
    }
}

/// The ids of `images`, each once.
pub(super) fn image_ids(inventory: &Inventory, images: &[ImageId]) -> Vec<Digest> {
    let mut ids: Vec<_> = images.iter().map(|id| inventory.images[*id].content.id).collect();
    ids.sort();
    ids.dedup();
    ids
}
