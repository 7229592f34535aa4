//! Which layers a scan needs.

use std::collections::{BTreeSet, HashSet};

use imgverify_engine::Digest;

use crate::{
    evidence::{files::Files, history::Skipped},
    inventory::{Inventory, SnapshotId, Table},
};

/// Diff IDs. Unless something is skipped, these are all the layers of the images and snapshots.
#[derive(Default)]
pub(crate) struct Needed {
    /// The layers whose file lists are needed.
    pub(crate) listed: BTreeSet<Digest>,
    /// Those of them whose files are compared.
    pub(crate) compared: HashSet<Digest>,
    /// Those that are not taken from the cache. Only their programs tell whether an image for
    /// another platform is just mislabelled.
    pub(crate) read: HashSet<Digest>,
}

impl Needed {
    pub(crate) fn of(inventory: &Inventory, skipped: &Skipped) -> Self {
        let mut needed = Self::default();
        let mut needs_tree = inventory.snapshots.map(|id, _| !skipped.snapshots.contains(&id));
        for (id, snapshot) in inventory.snapshots.iter().rev() {
            if !skipped.snapshots.contains(&id) {
                needed.compared.insert(snapshot.diff_id);
            }
            if needs_tree[id] {
                needed.listed.insert(snapshot.diff_id);
                if let Some(parent) = snapshot.parent {
                    needs_tree[parent] = true;
                }
            }
        }
        for (id, image) in inventory.images.iter() {
            let needs_tree = !image.is_unpacked() && !skipped.images.contains(&id);
            let recorded = &inventory.namespace(&image.namespace).content;
            for layer in &image.content.layers {
                let digest = layer.blob.digest;
                let is_hashed = recorded.contains_key(&digest) && !skipped.blobs.contains(&digest);
                if needs_tree && image.content.foreign && recorded.contains_key(&digest) {
                    needed.read.insert(layer.diff_id);
                }
                if needs_tree || is_hashed {
                    needed.listed.insert(layer.diff_id);
                }
            }
        }
        needed
    }
}

/// The diff IDs of the images whose start is checked on their layers, as it cannot be on the disk.
pub(super) fn started(inventory: &Inventory, files: &Table<SnapshotId, Files>) -> HashSet<Digest> {
    let mut diff_ids = HashSet::new();
    for image in inventory.images.values() {
        let mut visible = image.tops().flat_map(|top| inventory.visible_from(top));
        if !image.is_unpacked() || visible.any(|id| files[id].folder().is_none()) {
            diff_ids.extend(image.content.layers.iter().map(|layer| layer.diff_id));
        }
    }
    diff_ids
}
