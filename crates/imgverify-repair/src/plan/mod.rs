//! Turns a scan into work, and into advice for what a repair cannot do.

mod accepted;
pub(crate) mod advice;
mod blobs;
pub(crate) mod by_hand;
mod dependents;
mod fit;
pub(crate) mod ingest;
mod leave;
mod links;
pub(crate) mod other_copy;
mod peer;
mod room;
mod snapshots;
mod sources;
pub(crate) mod steps;
pub(crate) mod work;

use std::collections::{BTreeMap, HashSet};

use imgverify_core::{
    checks::{databases::findings::StoreProblem, problem::Kind},
    containerd::{Containerd, content},
    inventory::SnapshotId,
    scan::Scan,
    settings::Settings,
};
use imgverify_engine::{Result, Run, report::repair::Advice};

use self::{
    accepted::Accepted,
    advice::Advisor,
    blobs::DamagedBlob,
    dependents::Dependents,
    room::Room,
    snapshots::{Sites, Verdict},
    sources::SourceFinder,
    work::{SnapshotJob, Work},
};
use crate::{
    quarantine::{
        self,
        unattended::{History, Unattended},
    },
    records,
};

pub(super) use self::links::links_of;

/// The damage that may be mended, as far as is known yet.
#[derive(Default)]
struct Wanted {
    blobs: Vec<DamagedBlob>,
    snapshots: Vec<SnapshotJob>,
}

/// The damage of which there is no good copy.
#[derive(Default)]
struct Lost {
    blobs: Vec<DamagedBlob>,
    snapshots: Vec<SnapshotId>,
}

/// Good bytes are looked for last, because that can mean a download: only for what may be mended,
/// and fits.
pub(crate) fn plan(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    scan: &mut Scan,
    unattended: Option<&Unattended>,
) -> Result<(Work, Vec<Advice>)> {
    let mut work = Work { sources: scan.inventory.scope.sources.clone(), ..Work::default() };
    for snapshotter in scan.inventory.snapshotters.values() {
        work.homes.extend(snapshotter.root.clone());
    }
    work.homes.push(containerd.root.join(content::FOLDER));

    let mut advice = Vec::new();
    if let Some(inferred) = &scan.inventory.records.inferred {
        work.needs_records = true;
        if records::is_accepted(run) {
            return Ok((work, advice));
        }
        advice = records::advice::of_plan(containerd, &scan.inventory, inferred);
        if inferred.is_in_use || inferred.refusal.is_some() {
            return Ok((work, advice));
        }
    }

    for problem in &scan.problems {
        if let Kind::Store(StoreProblem::BadState(state)) = &problem.kind
            && !run.allowed().contains(&(state.code(), None))
        {
            work.removals.push(state.path.clone());
        }
    }
    let (mut wanted, mut lost, more_advice) = survey(containerd, run, scan)?;
    advice.extend(more_advice);
    if !settings.force {
        advice.extend(leave::running(containerd, settings, &mut wanted.snapshots)?);
    }
    advice.extend(leave::immutable(settings, &mut wanted.snapshots));
    if !wanted.blobs.is_empty() || !wanted.snapshots.is_empty() {
        let quarantine = quarantine::folder(containerd, settings, &work.homes)?;
        let mut limit = None;
        if let Some(unattended) = unattended {
            let history = History::read(&quarantine)?;
            work.halts.extend(leave::damaged_again(containerd, settings, &history, &mut wanted));
            limit = Some(unattended.room(&containerd.root, &quarantine)?);
        }
        let room = Room::measure(&containerd.root, &wanted, &quarantine, limit)?;
        let mut search = SourceFinder::new(containerd, settings, run);
        // What proves to have no source leaves its room to the rest.
        let chosen = loop {
            let chosen = fit::choose(&containerd.root, &wanted, room.clone());
            if search.find_all(scan, &mut wanted, &chosen, &mut lost)? {
                break chosen;
            }
        };
        chosen.enter(settings, scan, wanted, &mut work);
    }
    let needed = peer::needed_images(scan, run, &lost);
    advice.extend(peer::advice(&scan.inventory, &needed));
    work.needed_images = dependents::image_ids(&scan.inventory, &needed);
    advice.extend(ask_for_sources(containerd, scan, lost));
    Ok((work, advice::without_repeats(advice)))
}

fn survey(containerd: &Containerd, run: &Run, scan: &Scan) -> Result<(Wanted, Lost, Vec<Advice>)> {
    let inventory = &scan.inventory;
    let dependents = Dependents::new(inventory);
    let advisor = Advisor::new(containerd, scan, &dependents);
    let mut accepted = Accepted::new(scan, run);
    // These come first, because an import that other advice asks for depends on them.
    let mut advice = advisor.for_the_rest(&accepted);

    // A job is large, and a list that grows is copied. Room that is not used takes no memory.
    let jobs = Vec::with_capacity(inventory.snapshots.values().len());
    let mut wanted = Wanted { blobs: blobs::damaged(scan, &accepted), snapshots: jobs };
    let mut lost = Lost::default();
    let mut sites = Sites::new();
    let mut unpacked_again = HashSet::new();
    for (id, snapshot) in inventory.snapshots.iter() {
        if scan.changes.removed_snapshots.contains(&id) {
            continue;
        }
        match snapshots::judge(scan, &mut sites, &dependents, &mut accepted, run, id)? {
            Verdict::Sound => {}
            Verdict::Mend(job) => wanted.snapshots.push(*job),
            Verdict::NoSource => lost.snapshots.push(id),
            Verdict::UnknownOwners => advice.push(advice::unknown_owners(snapshot.diff_id)),
            Verdict::HoldsAccepted => advice.push(accepted::would_be_undone(snapshot.diff_id)),
            Verdict::Unwritable => {
                // The steps for a lower layer remove all that holds this one too.
                if !inventory.ancestry(id).any(|lower| unpacked_again.contains(&lower)) {
                    unpacked_again.insert(id);
                    advice.push(advisor.unpack_again(id));
                }
            }
        }
    }
    advice.extend(accepted.advice());
    Ok((wanted, lost, advice))
}

fn ask_for_sources(containerd: &Containerd, scan: &Scan, mut lost: Lost) -> Vec<Advice> {
    if lost.blobs.is_empty() && lost.snapshots.is_empty() {
        return Vec::new();
    }
    let dependents = Dependents::new(&scan.inventory);
    let advisor = Advisor::new(containerd, scan, &dependents);
    let mut advice = Vec::new();
    for lost in lost.blobs {
        advice.push(advisor.no_blob(&lost.blob, &lost.images));
    }
    // By the images that have them.
    let mut layers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    lost.snapshots.sort_unstable();
    for id in lost.snapshots {
        let snapshot = &scan.inventory.snapshots[id];
        layers.entry(&snapshot.images).or_default().push(snapshot.diff_id);
    }
    for (images, layers) in layers {
        advice.push(advisor.no_layers(&layers, images));
    }
    advice
}
