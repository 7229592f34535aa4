//! Builds the tree that each snapshot should hold, and that of each image which is not unpacked.

use std::{collections::BTreeMap, sync::Arc};

use super::{context::Context, files::Files, layers::Layers, skipped::Skipped};
use crate::{
    idmap::IdMap,
    node::inventory::{ImageId, Inventory, SnapshotId, Table},
    rootfs::{Forest, Merged, Rules, Tree},
};

#[derive(Default)]
pub(crate) struct Trees {
    /// Where a lower layer cannot be had, the files of its snapshot stand in for it.
    pub(crate) snapshots: Table<SnapshotId, Option<Arc<Tree>>>,
    /// For the Linux images that are not unpacked.
    pub(crate) images: BTreeMap<ImageId, Merged>,
}

/// The mapping of a stopped rootless daemon is worked out from its snapshots.
pub(super) fn idmap(
    context: &Context<'_>,
    files: &Table<SnapshotId, Files>,
    layers: &Layers,
) -> IdMap {
    let Some(mut idmap) = context.containerd.idmap.clone() else { return IdMap::identity() };
    if !idmap.complete {
        let listed = context.inventory.snapshots.iter().filter_map(|(id, snapshot)| {
            Some((files[id].folder()?, &*layers.good.get(&snapshot.diff_id)?.listing))
        });
        idmap.learn(listed, &context.containerd.host);
    }
    idmap
}

pub(super) fn build(
    inventory: &Inventory,
    files: &Table<SnapshotId, Files>,
    layers: &Layers,
    idmap: &IdMap,
    skipped: &Skipped,
) -> Trees {
    // A snapshot needs a tree if it, or any above it, has a layer to be compared with.
    let mut is_needed = inventory.snapshots.map(|id, snapshot| {
        layers.good.contains_key(&snapshot.diff_id) && !skipped.snapshots.contains(&id)
    });
    for (id, snapshot) in inventory.snapshots.iter().rev() {
        if let Some(parent) = snapshot.parent {
            is_needed[parent] |= is_needed[id];
        }
    }

    let mut snapshots: Table<SnapshotId, Option<Arc<Tree>>> = Table::default();
    for (id, snapshot) in inventory.snapshots.iter() {
        let parent = snapshot.parent.and_then(|parent| snapshots[parent].clone());
        if !is_needed[id] || (snapshot.parent.is_some() && parent.is_none()) {
            snapshots.push(None);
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
        snapshots.push(tree.map(Arc::new));
    }
    Trees { snapshots, images: of_packed_images(inventory, layers, skipped) }
}

fn of_packed_images(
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
