//! Enters what a scan found in the cache, for `--new`, and prunes the cache.

use std::collections::HashSet;

use imgverify_engine::{
    Digest,
    cache::{
        Cache,
        holders::Hold,
        intact::{Identity, State},
    },
    run::memory,
};

use crate::{
    checks::{
        problem::{Kind, Problem, Subject},
        starts::read::DryRun,
    },
    evidence::{
        Context, Evidence, SoFar,
        contents::{self, Contents},
        history,
    },
    inventory::{ImageId, Inventory, SnapshotId},
};

type Entries = Vec<(Identity, State)>;

/// Enters what the batches so far have shown, in case the scan is stopped.
pub(crate) fn remember_so_far(context: &Context<'_>, so_far: &SoFar<'_>) {
    let Context { inventory, run, .. } = *context;
    let Some(cache) = run.cache() else { return };
    let mut found = snapshots(inventory, so_far, &[]);
    found.extend(blobs(so_far));
    so_far.history.record.update(cache, &found, run.reading().is_direct());
}

pub(crate) fn remember(context: &Context<'_>, evidence: &Evidence, problems: &[Problem]) {
    let Context { inventory, run, .. } = *context;
    let Some(cache) = run.cache() else { return };
    let mut found = snapshots(inventory, &evidence.so_far(), problems);
    found.extend(blobs(&evidence.so_far()));
    if !inventory.scope.quick {
        found.extend(packed_images(inventory, evidence, problems));
        found.extend(stopped_containers(inventory, evidence));
        found.extend(own_failures(inventory, evidence));
        for diff_id in &evidence.layers.absent {
            let identity = evidence.history.of_absent_layer(*diff_id);
            found.extend(identity.map(|identity| (identity, State::Intact)));
        }
    }
    evidence.history.record.update(cache, &found, run.reading().is_direct());
    drop(found);
    memory::release_freed();
    prune(cache, inventory);
    cache.sync();
}

fn snapshots(inventory: &Inventory, evidence: &SoFar<'_>, problems: &[Problem]) -> Entries {
    let mut damaged = HashSet::new();
    for problem in problems {
        if let Kind::Differences(id, _) | Kind::Snapshot(id, _) = problem.kind {
            damaged.insert(id);
        }
    }
    let mut found = Entries::new();
    for (&id, &identity) in &evidence.history.snapshots {
        let state = if damaged.contains(&id) || evidence.contents[id].has_fault() {
            State::Damaged
        } else if evidence.history.record.contains(&identity)
            || !is_fully_compared(inventory, evidence, id)
        {
            State::Unchecked
        } else if evidence.synced.snapshotters.contains(&inventory.snapshots[id].snapshotter) {
            State::Intact
        } else {
            // What was compared may be only in memory, where a power cut would take it.
            State::Unchecked
        };
        found.push((identity, state));
    }
    found
}

fn is_fully_compared(inventory: &Inventory, evidence: &SoFar<'_>, id: SnapshotId) -> bool {
    if !matches!(evidence.contents[id], Contents::Compared(_)) {
        return false;
    }
    let format = inventory.format_of(id);
    if evidence.marks_hidden && format.marks.need_sys_admin(false) {
        return inventory.snapshots[id].parent.is_none();
    }
    // A full copy also holds the files of the layers below.
    format.is_layered()
        || inventory.diff_ids(id).iter().all(|diff_id| evidence.layers.good.contains_key(diff_id))
}

fn blobs(evidence: &SoFar<'_>) -> Entries {
    let mut found = Entries::new();
    for (digest, &identity) in &evidence.history.blobs {
        let is_news = evidence.layers.sound_blobs.contains(digest)
            && !evidence.history.record.contains(&identity);
        let state = if evidence.layers.bad_blobs.contains_key(digest) {
            State::Damaged
        } else if is_news && evidence.synced.blobs {
            State::Intact
        } else {
            State::Unchecked
        };
        found.push((identity, state));
    }
    found
}

fn packed_images(inventory: &Inventory, evidence: &Evidence, problems: &[Problem]) -> Entries {
    let mut faulty: HashSet<&ImageId> = HashSet::new();
    for problem in problems {
        if let Subject::Images(images) = &problem.subject {
            faulty.extend(images);
        }
    }
    let mut found = Entries::new();
    for start in evidence.starts.images.iter().filter(|start| start.top.is_none()) {
        let state = match start.dry_run {
            _ if faulty.contains(&start.image) => State::Damaged,
            DryRun::OnLayers(_) => State::Intact,
            _ => State::Unchecked,
        };
        found.push((history::of_packed_image(&inventory.images[start.image]), state));
    }
    found
}

fn stopped_containers(inventory: &Inventory, evidence: &Evidence) -> Entries {
    let mut found = Entries::new();
    for container in inventory.containers.values() {
        if let (Some(base), false) = (container.base, container.is_running) {
            let is_skipped = evidence.history.skips_any(inventory, base);
            let state = if is_skipped { State::Unchecked } else { State::Intact };
            found.push((history::of_stopped_container(container), state));
        }
    }
    found
}

/// The starts that fail on intact snapshots. They give `--new` no reason to compare those again.
fn own_failures(inventory: &Inventory, evidence: &Evidence) -> Entries {
    let mut found = Entries::new();
    for (top, failure) in history::failures_on_disk(inventory, &evidence.starts) {
        let Some(identity) = evidence.history.of_failure(top, failure) else { continue };
        let is_intact = contents::are_intact(inventory, &evidence.contents, top);
        found.push((identity, if is_intact { State::Intact } else { State::Unchecked }));
    }
    found
}

/// Holds the entries of this store's snapshots, and releases those whose snapshots are gone.
fn prune(cache: &Cache, inventory: &Inventory) {
    let Some(store) = history::of_store(&inventory.runtime.root) else { return };
    let mut holds = Vec::new();
    for snapshot in inventory.snapshots.values() {
        let chain_id = snapshot.chain_id;
        holds.push(Hold { chain_id, entry: snapshot.diff_id });
        holds.extend(snapshot.blob.map(|blob| Hold { chain_id, entry: blob.digest }));
    }
    // The records also have the snapshots that this scan has left out.
    let mut present = HashSet::new();
    for namespace in inventory.records.namespaces.values() {
        for snapshots in namespace.snapshots.values() {
            present.extend(snapshots.keys().filter_map(|key| key.parse::<Digest>().ok()));
        }
    }
    let is_gone = |chain_id| !inventory.is_inferred() && !present.contains(&chain_id);
    cache.prune(|holders| holders.hold(store, holds, is_gone));
}
