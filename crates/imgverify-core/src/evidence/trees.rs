//! Builds the tree that each snapshot should hold, and that of each image which is not unpacked.

use std::{collections::BTreeMap, sync::Arc};

use imgverify_engine::{
    fs::idmap::IdMap,
    rootfs::{Forest, Merged, Rules, Tree},
};

use super::{context::Context, files::Files, history::Skipped, layers::Layers};
use crate::{
    diff::owners,
    inventory::{ImageId, Inventory, SnapshotId, Table},
};

#[derive(Default)]
pub struct Trees {
    /// Where a lower layer cannot be had, the files of its snapshot stand in for it.
    pub snapshots: Table<SnapshotId, Option<Arc<Tree>>>,
    /// For the Linux images that are not unpacked.
    pub(crate) images: BTreeMap<ImageId, Merged>,
}

impl Trees {
    pub(crate) fn none(inventory: &Inventory) -> Self {
        Self { snapshots: inventory.snapshots.map(|_, _| None), images: BTreeMap::new() }
    }
}

/// The mapping of owners, unless it must be worked out from the snapshots.
pub(super) fn known_idmap(context: &Context<'_>) -> Option<IdMap> {
    match &context.containerd.idmap {
        Some(idmap) => idmap.complete.then(|| idmap.clone()),
        None => Some(IdMap::identity()),
    }
}

/// The mapping of a stopped rootless daemon is worked out from its snapshots.
pub(crate) fn idmap(
    context: &Context<'_>,
    files: &Table<SnapshotId, Files>,
    layers: &Layers,
) -> IdMap {
    let Some(mut idmap) = context.containerd.idmap.clone() else { return IdMap::identity() };
    if !idmap.complete {
        let listed = context.inventory.snapshots.iter().filter_map(|(id, snapshot)| {
            Some((files[id].folder()?, &*layers.good.get(&snapshot.diff_id)?.listing))
        });
        owners::learn(&mut idmap, listed, &context.containerd.host);
    }
    idmap
}

/// Adds the trees that it takes to compare the snapshots `wanted`.
pub(super) fn add_snapshots(
    trees: &mut Trees,
    inventory: &Inventory,
    files: &Table<SnapshotId, Files>,
    layers: &Layers,
    idmap: &IdMap,
    wanted: &[SnapshotId],
) {
    // A snapshot needs a tree if it, or any above it, has a layer to be compared with.
    let mut is_needed = inventory.snapshots.map(|_, _| false);
    for id in wanted {
        is_needed[*id] = layers.good.contains_key(&inventory.snapshots[*id].diff_id);
    }
    for (id, snapshot) in inventory.snapshots.iter().rev() {
        if let Some(parent) = snapshot.parent {
            is_needed[parent] |= is_needed[id];
        }
    }

    let snapshots = &mut trees.snapshots;
    for (id, snapshot) in inventory.snapshots.iter() {
        let parent = snapshot.parent.and_then(|parent| snapshots[parent].clone());
        if !is_needed[id]
            || snapshots[id].is_some()
            || (snapshot.parent.is_some() && parent.is_none())
        {
            continue;
        }
        let reader = inventory.reader(snapshot.snapshotter, idmap);
        let apply = |listing, rules| Tree::apply(parent.clone(), listing, rules).ok();
        let tree = match (layers.good.get(&snapshot.diff_id), files[id].folder()) {
            // The snapshot exists, so if the usual way of unpacking refuses the layer, it went the other way.
            (Some(layer), _) => apply(layer.listing.clone(), reader.format.rules(reader.rootless))
                .or_else(|| apply(layer.listing.clone(), Rules::Mounted)),
            (None, Some(folder)) => {
                reader.stand_in(folder).ok().and_then(|own| apply(own.into(), Rules::Mounted))
            }
            (None, None) => None,
        };
        snapshots[id] = tree.map(Arc::new);
    }
}

pub(super) fn of_packed_images(
    inventory: &Inventory,
    layers: &Layers,
    skipped: &Skipped,
) -> BTreeMap<ImageId, Merged> {
    let rules = match inventory.snapshotters.values().first() {
        Some(snapshotter) => snapshotter.format.rules(inventory.runtime.is_rootless),
        None => Rules::Direct,
    };
    let mut forest = Forest::new(rules);
    let mut trees = BTreeMap::new();
    for (id, image) in inventory.images.iter() {
        let is_linux =
            image.content.config.as_ref().is_some_and(|config| config.platform.is_linux());
        if is_linux && !image.is_unpacked() && !skipped.images.contains(&id) {
            let merged = forest.merge(&image.content.layers, |layer| {
                layers.good.get(&layer.diff_id).map(|good| good.listing.clone())
            });
            trees.insert(id, merged);
        }
    }
    trees
}
