//! Enters what a scan found in the collector. Only here does a problem become words.

use std::collections::BTreeSet;

use imgverify_engine::report::{
    Mode, Scope,
    collector::{Affected, Collector},
};

use super::{Scan, confirm::RecordChanges};
use crate::{
    checks::{
        problem::{Kind, Problem},
        snapshots::findings::files::word_differences,
        starts::read::Starts,
    },
    evidence::contents::Contents,
    inventory::Inventory,
    snapshotter,
};

pub(crate) fn add_images(
    collector: &mut Collector,
    inventory: &Inventory,
    changes: &RecordChanges,
) {
    for (id, image) in inventory.images.iter() {
        if changes.removed_images.contains(&id) {
            continue;
        }
        let listed = collector.image(&image.content, &image.names());
        listed.namespaces.push(image.namespace.clone());
        // Without its config, an image's snapshots cannot be looked up.
        if image.content.config.is_some() {
            listed.unpacked = Some(image.is_unpacked() || listed.unpacked == Some(true));
        }
    }
}

/// Says how far the start of each image was followed.
pub(crate) fn add_starts(
    collector: &mut Collector,
    inventory: &Inventory,
    changes: &RecordChanges,
    starts: Starts,
) {
    for start in starts.images {
        if let Some(reach) = &start.dry_run.outcome().reach
            && !changes.removed_images.contains(&start.image)
        {
            let image = &inventory.images[start.image];
            collector.image(&image.content, &[]).start = Some(reach.clone());
        }
    }
}

pub(super) fn scope(inventory: &Inventory) -> Scope {
    let asked = &inventory.scope;
    let mut scope = Scope::default();
    scope.platforms = asked.platforms.iter().map(ToString::to_string).collect();
    scope.root = Some(inventory.runtime.own_root.display().to_string());
    scope.images = asked.images.clone();
    scope.pods = asked.pods.clone();
    scope.page_cache = !asked.direct;
    if inventory.records.namespaces.keys().any(|name| !asked.namespaces.contains(name)) {
        scope.namespaces = asked.namespaces.iter().cloned().collect();
    }
    let in_use = snapshotter::snapshot_counts(&inventory.records, &asked.namespaces);
    if let Some(chosen) = &asked.snapshotter
        && in_use.keys().any(|name| name != chosen)
    {
        scope.snapshotter = Some(chosen.clone());
    }
    scope
}

pub(crate) fn add_totals(collector: &mut Collector, scan: &Scan) {
    let Scan { inventory, evidence, changes, .. } = scan;
    collector.machine.clone_from(&inventory.runtime.machine);
    collector.scope = scope(inventory);
    collector.mode = if inventory.scope.quick {
        Mode::Quick
    } else if inventory.scope.only_new {
        Mode::New
    } else if collector.scope.is_partial() {
        Mode::Partial
    } else {
        Mode::Full
    };
    let mut diff_ids = BTreeSet::new();
    for (id, image) in inventory.images.iter() {
        if !changes.removed_images.contains(&id) {
            diff_ids.extend(image.content.layers.iter().map(|layer| layer.diff_id));
        }
    }
    let mut compared = 0;
    for (id, snapshot) in inventory.snapshots.iter() {
        if matches!(evidence.contents[id], Contents::Compared(_)) {
            compared += 1;
            if snapshot.images.is_empty() {
                diff_ids.insert(snapshot.diff_id);
            }
        }
    }
    let containers = inventory.containers.iter().filter(|(id, container)| {
        container.is_current() && !changes.removed_containers.contains(id)
    });

    let totals = &mut collector.totals;
    totals.layers = diff_ids.len() as u64;
    totals.snapshots = Some(compared);
    if inventory.scope.only_new {
        totals.skipped = Some(evidence.history.skipped.snapshots.len() as u64);
    }
    totals.containers = Some(containers.count() as u64);
    for layer in diff_ids.iter().filter_map(|diff_id| evidence.layers.good.get(diff_id)) {
        totals.files += u64::from(layer.listing.count());
        totals.bytes += layer.unpacked_size;
    }
}

pub(crate) fn add_problem(
    collector: &mut Collector,
    inventory: &Inventory,
    changes: &RecordChanges,
    problem: &Problem,
) {
    let mut affected = Affected::default();
    for id in problem.images(inventory) {
        if !changes.removed_images.contains(&id) {
            affected.images.push(inventory.images[id].content.id);
        }
    }
    for id in problem.containers(inventory) {
        if !changes.removed_containers.contains(&id) {
            affected.containers.push(inventory.containers[id].details.label.clone());
        }
    }
    if let Kind::Differences(snapshot, differences) = &problem.kind {
        collector.add_all(word_differences(inventory, *snapshot, differences), &affected);
    } else {
        collector.add_all(problem.kind.word(inventory), &affected);
    }
}
