//! Whether the scan looked at all that it was asked to. A pass must have checked something.

pub mod findings;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use self::findings::Gap;
use super::problem::{Kind, Problem};
use crate::{
    evidence::{
        Evidence,
        contents::Contents,
        files::{self, Files},
    },
    inventory::{Inventory, SnapshotId},
    snapshotter,
};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (id, snapshot) in inventory.snapshots.iter() {
        // One that no image has is checked if it can be, and nobody has asked for more.
        if snapshot.images.is_empty() {
            continue;
        }
        for gap in snapshot_gaps(inventory, evidence, id) {
            problems.push(Problem::of_snapshot(id, Kind::Gap(gap)));
        }
    }
    for error in &evidence.synced.failures {
        problems.push(Problem::of_node(Kind::Gap(Gap::Unsynced(error.to_string()))));
    }
    for start in &evidence.starts.containers {
        for why in &start.unseen_volumes {
            let gap = Kind::Gap(Gap::VolumesUnseen(*why));
            problems.push(Problem::of_container(start.container, gap));
        }
    }
    for id in &evidence.host.hidden_umasks {
        problems.push(Problem::of_node(Kind::Gap(Gap::UmaskHidden(*id))));
    }
    if let Some(gap) = empty_snapshotter(inventory) {
        problems.push(Problem::of_images(inventory.images.ids().collect(), Kind::Gap(gap)));
    }
    for pod in &inventory.scope.pods {
        let mut containers = inventory.containers.values().iter();
        if !containers.any(|container| container.is_in_pod(pod) && !container.details.is_sandbox) {
            problems.push(Problem::of_node(Kind::Gap(Gap::PodWithoutContainers(pod.clone()))));
        }
    }
    problems
}

fn snapshot_gaps(inventory: &Inventory, evidence: &Evidence, id: SnapshotId) -> Vec<Gap> {
    let snapshot = &inventory.snapshots[id];
    let mut gaps = Vec::new();
    if let Files::OutOfReach(obstacle) = evidence.files[id] {
        gaps.push(Gap::OutOfReach(snapshot.snapshotter, obstacle));
    }
    let can_have_marks = snapshot.parent.is_some() && evidence.files[id].folder().is_some();
    if evidence.marks_hidden
        && can_have_marks
        && inventory.format_of(id).marks.need_sys_admin(false)
    {
        gaps.push(Gap::OpaqueMarksHidden);
    }
    if matches!(evidence.contents[id], Contents::Uncompared(_)) && !inventory.scope.quick {
        gaps.extend(why_uncompared(inventory, evidence, id));
    }
    gaps
}

/// Nothing, if another finding says why: a damaged blob, a lost snapshot or a damaged database.
fn why_uncompared(inventory: &Inventory, evidence: &Evidence, id: SnapshotId) -> Vec<Gap> {
    let snapshot = &inventory.snapshots[id];
    let recorded = &inventory.namespace(&snapshot.namespace).content;
    let mut has_all_layers = true;
    let mut has_discarded_layer = false;
    let mut reasons = BTreeSet::new();
    let mut gaps = Vec::new();
    for lower in inventory.ancestry(id).map(|lower| &inventory.snapshots[lower]) {
        if evidence.layers.good.contains_key(&lower.diff_id) {
            continue;
        }
        has_all_layers = false;
        let damaged_entry = evidence.layers.damaged_entries.get(&lower.diff_id);
        gaps.extend(damaged_entry.cloned().map(Gap::CacheEntryDamaged));
        match evidence.layers.unfetched.get(&lower.diff_id) {
            Some(given) => reasons.extend(given.iter().cloned()),
            None => {
                let is_recorded =
                    lower.blob.is_some_and(|blob| recorded.contains_key(&blob.digest));
                has_discarded_layer |= !is_recorded && damaged_entry.is_none();
            }
        }
    }

    gaps.extend(reasons.into_iter().map(Gap::LayerUnfetched));
    if has_discarded_layer {
        gaps.push(Gap::LayerDiscarded);
    }
    if has_all_layers && !files::chain_has_loss(inventory, &evidence.files, id) {
        gaps.push(Gap::NoTree(snapshot.chain_id));
    }
    gaps
}

fn empty_snapshotter(inventory: &Inventory) -> Option<Gap> {
    let chosen = inventory.scope.snapshotter.clone()?;
    let counts = snapshotter::snapshot_counts(&inventory.records, &inventory.scope.namespaces);
    if counts.is_empty() || counts.contains_key(&*chosen) {
        return None;
    }
    Some(Gap::EmptySnapshotter { chosen, others: counts.into_keys().map(String::from).collect() })
}
