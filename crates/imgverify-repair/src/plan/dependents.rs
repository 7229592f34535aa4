//! What holds each snapshot, whichever images or pods were asked for.

use std::{collections::HashMap, sync::Arc};

use imgverify_core::inventory::{ImageId, Inventory, SnapshotId, records::Lease};
use imgverify_engine::{Digest, report::Container};

use crate::apply::in_use::Users;

pub(crate) struct Dependents<'a> {
    inventory: &'a Inventory,
    users: Users,
    leases: HashMap<SnapshotId, Vec<&'a str>>,
}

impl<'a> Dependents<'a> {
    pub(crate) fn new(inventory: &'a Inventory) -> Self {
        let mut ids = HashMap::new();
        for (id, snapshot) in inventory.snapshots.iter() {
            let snapshotter = &*inventory.snapshotter_of(id).name;
            ids.insert((&*snapshot.namespace, snapshotter, snapshot.chain_id), id);
        }
        let mut dependents =
            Self { inventory, users: Users::of(&inventory.records), leases: HashMap::new() };
        for (name, namespace) in &inventory.records.namespaces {
            for Lease { id: lease, snapshotter, key } in &namespace.leases {
                for (key, _) in namespace.ancestry(snapshotter, key) {
                    if let Ok(chain_id) = key.parse()
                        && let Some(id) = ids.get(&(&**name, &**snapshotter, chain_id))
                    {
                        dependents.leases.entry(*id).or_default().push(lease);
                    }
                }
            }
        }
        dependents
    }

    /// Every container that has the snapshot below it.
    pub(crate) fn containers(&self, id: SnapshotId) -> Vec<Arc<Container>> {
        let snapshot = &self.inventory.snapshots[id];
        let snapshotter = &self.inventory.snapshotter_of(id).name;
        self.users.on(&snapshot.namespace, snapshotter, snapshot.chain_id).to_vec()
    }

    /// Every lease on the snapshot, or on one above it.
    pub(crate) fn leases(&self, id: SnapshotId) -> &[&'a str] {
        self.leases.get(&id).map_or(&[], Vec::as_slice)
    }
}

/// The ids of `images`, each once.
pub(crate) fn image_ids(inventory: &Inventory, images: &[ImageId]) -> Vec<Digest> {
    let mut ids: Vec<_> = images.iter().map(|id| inventory.images[*id].content.id).collect();
    ids.sort();
    ids.dedup();
    ids
}
