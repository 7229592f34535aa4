//! Turns a scan into work, and into advice for what a repair cannot do.

mod blobs;
mod snapshots;

use std::collections::{BTreeMap, HashMap, HashSet};

use self::snapshots::Verdict;
use super::{
    advice::{self, Advisor},
    dependents::Dependents,
    in_use::SECOND_LOOK,
    outcome::Advice,
    work::{SnapshotJob, Work},
};
use crate::{
    Digest, Result, Run,
    node::{
        blobs::Blobs,
        containerd::{Containerd, content, tasks},
        inventory::ImageId,
        scan::Scan,
        settings::Settings,
    },
    report::Container,
};

pub(super) fn plan(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    scan: &Scan,
) -> Result<(Work, Vec<Advice>)> {
    let inventory = &scan.inventory;
    let dependents = Dependents::new(inventory);
    let advisor = Advisor::new(containerd, scan, &dependents);
    // These come first, because an import that other advice asks for depends on them.
    let mut advice = advisor.for_the_rest();

    let sources = Blobs { root: &containerd.root, sources: &settings.against, run };
    let (blobs, lost_blobs) = blobs::plan(scan, sources)?;
    for lost in lost_blobs {
        advice.push(advisor.no_blob(&lost.blob, &lost.images));
    }

    let mut jobs = Vec::new();
    let mut unpacked_again = HashSet::new();
    // By the images that have them, the layers of which there is no good copy.
    let mut lost_layers: BTreeMap<&[ImageId], Vec<Digest>> = BTreeMap::new();
    for (id, snapshot) in inventory.snapshots.iter() {
        if scan.changes.removed_snapshots.contains(&id) {
            continue;
        }
        match snapshots::judge(scan, &dependents, run, id)? {
            Verdict::Sound => {}
            Verdict::Mend(job) => jobs.push(*job),
            Verdict::NoSource => {
                lost_layers.entry(&snapshot.images).or_default().push(snapshot.diff_id)
            }
            Verdict::UnknownOwners => advice.push(advice::unknown_owners(snapshot.diff_id)),
            Verdict::Unwritable => {
                // The steps for a lower layer remove all that holds this one too.
                if !inventory.ancestry(id).any(|lower| unpacked_again.contains(&lower)) {
                    unpacked_again.insert(id);
                    advice.push(advisor.unpack_again(id));
                }
            }
        }
    }
    for (images, layers) in lost_layers {
        advice.push(advisor.no_layers(&layers, images));
    }
    if !settings.force {
        let running = lasting_tasks(containerd, &jobs)?;
        jobs.retain(|job| {
            let users = running_on(job, &running);
            if !users.is_empty() {
                advice.push(advice::in_use(job, &users));
            }
            users.is_empty()
        });
    }

    let mut homes = Vec::new();
    for snapshotter in inventory.snapshotters.values() {
        homes.extend(snapshotter.root.clone());
    }
    homes.push(containerd.root.join(content::FOLDER));
    let work = Work { homes, sources: inventory.scope.sources.clone(), blobs, snapshots: jobs };
    Ok((work, advice::without_repeats(advice)))
}

/// By namespace, the ids of containers.
type Tasks = HashMap<String, HashSet<String>>;

/// The containers that run now. If any is on one of `jobs`, those that still run a moment later.
fn lasting_tasks(containerd: &Containerd, jobs: &[SnapshotJob]) -> Result<Tasks> {
    let mut running = Tasks::new();
    for job in jobs {
        let namespace = &job.name.namespace;
        if !job.containers.is_empty() && !running.contains_key(namespace) {
            running.insert(namespace.clone(), tasks::running(containerd, namespace)?);
        }
    }
    if jobs.iter().any(|job| !running_on(job, &running).is_empty()) {
        std::thread::sleep(SECOND_LOOK);
        for (namespace, ids) in &mut running {
            let later = tasks::running(containerd, namespace)?;
            ids.retain(|id| later.contains(id));
        }
    }
    Ok(running)
}

fn running_on(job: &SnapshotJob, running: &Tasks) -> Vec<Container> {
    let Some(ids) = running.get(&job.name.namespace) else { return Vec::new() };
    let runs = |container: &&Container| container.id.as_ref().is_some_and(|id| ids.contains(id));
    job.containers.iter().filter(runs).cloned().collect()
}
