//! What holds each snapshot, whichever images or pods were asked for.

use std::{collections::HashMap, sync::Arc};

use imgverify_core::inventory::{ImageId, Inventory, SnapshotId, records::Lease};
use imgverify_engine::{Digest, report::Container};

use crate::apply::in_use::Users;

pub(crate) struct Dependents<'a> {
    inventory: &'a Inventory,
    users: Users,
    /// By namespace, snapshotter and chain ID.
    leases: HashMap<(&'a str, &'a str, Digest), Vec<&'a str>>,
}

impl<'a> Dependents<'a> {
    pub(crate) fn new(inventory: &'a Inventory) -> Self {
        let mut leases: HashMap<_, Vec<_>> = HashMap::new();
        for (name, namespace) in &inventory.records.namespaces {
            for Lease { id, snapshotter, key } in &namespace.leases {
                for (key, _) in namespace.ancestry(snapshotter, key) {
                    if let Ok(chain_id) = key.parse() {
                        leases.entry((&**name, &**snapshotter, chain_id)).or_default().push(&**id);
                    }
                }
            }
        }
        Self { inventory, users: Users::of(&inventory.records), leases }
    }

    /// Every container that has the snapshot below it.
    pub(crate) fn containers(&self, id: SnapshotId) -> Vec<Arc<Container>> {
        let snapshot = &self.inventory.snapshots[id];
        let snapshotter = &self.inventory.snapshotter_of(id).name;
        self.users.on(&snapshot.namespace, snapshotter, snapshot.chain_id).to_vec()
    }

    /// Every lease on the snapshot, or on one above it.
    pub(crate) fn leases(&self, id: SnapshotId) -> &[&'a str] {
        let snapshot = &self.inventory.snapshots[id];
        let key =
            (&*snapshot.namespace, &*self.inventory.snapshotter_of(id).name, snapshot.chain_id);
        self.leases.get(&key).map_or(&[], Vec::as_slice)
    }
}

/// The ids of `images`, each once.
pub(crate) fn image_ids(inventory: &Inventory, images: &[ImageId]) -> Vec<Digest> {
    let mut ids: Vec<_> = images.iter().map(|id| inventory.images[*id].content.id).collect();
    ids.sort();
    ids.dedup();
    ids
}
