//! Takes out of a plan what a repair may not touch now, before any bytes are fetched for it.

use std::collections::{HashMap, HashSet};

use imgverify_core::{
    containerd::{Containerd, content, tasks},
    diff::difference::Remedy,
    settings::Settings,
};
use imgverify_engine::{
    Result,
    fs::{disk::LastDirectory, path},
    report::{
        Container,
        repair::{Advice, Halt},
    },
};
use rustix::fs::{self, AtFlags, StatxAttributes, StatxFlags};

use super::Wanted;
use crate::{
    apply::in_use::CRASH_GRACE,
    plan::{
        advice,
        work::{Change, SnapshotJob},
    },
    quarantine::unattended::{self, History},
};

/// Takes out each blob and snapshot in which something that was mended before is damaged again.
pub(super) fn damaged_again(
    containerd: &Containerd,
    settings: &Settings,
    history: &History,
    wanted: &mut Wanted,
) -> Option<(Halt, Advice)> {
    let mut locations = Vec::new();
    wanted.blobs.retain(|damaged| {
        let path = content::blob_path(&containerd.root, damaged.blob.digest);
        let is_again = history.has_blob(damaged.blob.digest, damaged.imported, &path);
        if is_again {
            locations.push(path.display().to_string());
        }
        !is_again
    });
    wanted.snapshots.retain(|job| {
        let before = locations.len();
        for (path, _) in &job.changes {
            if history.has_path(job, path) {
                locations.push(job.location(path));
            }
        }
        locations.len() == before
    });
    locations.dedup();
    if locations.is_empty() {
        return None;
    }
    Some((Halt::DamagedAgain, unattended::blame_the_disk(settings, &locations)))
}

/// Takes out the jobs that are under a running container.
pub(super) fn running(
    containerd: &Containerd,
    settings: &Settings,
    jobs: &mut Vec<SnapshotJob>,
) -> Result<Vec<Advice>> {
    let running = lasting_tasks(containerd, jobs)?;
    let mut advice = Vec::new();
    jobs.retain(|job| {
        let users = running_on(job, &running);
        if !users.is_empty() {
            advice.push(advice::in_use(settings, job, &users));
        }
        users.is_empty()
    });
    Ok(advice)
}

/// Takes out the changes that the kernel would refuse even to root.
pub(super) fn immutable(settings: &Settings, jobs: &mut Vec<SnapshotJob>) -> Option<Advice> {
    let mut locations = Vec::new();
    for job in jobs.iter_mut().filter(|job| !job.rebuild) {
        // A path that cannot be restored, below which nothing can be either.
        let mut above: Option<Box<[u8]>> = None;
        let mut last = LastDirectory::default();
        let mut changes = std::mem::take(&mut job.changes);
        changes.retain(|change @ (path, remedy)| {
            if above.as_ref().is_some_and(|above| path::within(path, above)) {
                return false;
            }
            if !is_immutable(job, &mut last, change) {
                return true;
            }
            locations.push(job.location(path));
            if *remedy == Remedy::Restore {
                above = Some(path.clone());
            }
            false
        });
        job.changes = changes;
    }
    jobs.retain(|job| job.rebuild || !job.changes.is_empty());
    (!locations.is_empty()).then(|| advice::not_permitted(settings, &locations))
}

fn is_immutable(job: &SnapshotJob, last: &mut LastDirectory, (path, remedy): &Change) -> bool {
    let (parent, name) = path::split(path);
    let Ok(folder) = last.open(&job.folder, parent) else { return false };
    let has = |name: &[u8], attributes| {
        let stat = fs::statx(&folder, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
        stat.is_ok_and(|stat| stat.stx_attributes.intersects(attributes))
    };
    let changes_folder = matches!(remedy, Remedy::Restore | Remedy::Remove | Remedy::Hide);
    has(name, StatxAttributes::IMMUTABLE | StatxAttributes::APPEND)
        || (changes_folder && has(b".", StatxAttributes::IMMUTABLE))
}

/// By namespace, the ids of containers.
type Tasks = HashMap<String, HashSet<String>>;

/// The containers that run now. If any is on one of `jobs`, those that still run a moment later.
fn lasting_tasks(containerd: &Containerd, jobs: &[SnapshotJob]) -> Result<Tasks> {
    let mut running = Tasks::new();
    for job in jobs {
        let namespace = &job.site.namespace;
        if !job.containers.is_empty() && !running.contains_key(namespace) {
            running.insert(namespace.clone(), tasks::running(containerd, namespace)?);
        }
    }
    if jobs.iter().any(|job| !running_on(job, &running).is_empty()) {
        std::thread::sleep(CRASH_GRACE);
        for (namespace, ids) in &mut running {
            let later = tasks::running(containerd, namespace)?;
            ids.retain(|id| later.contains(id));
        }
    }
    Ok(running)
}

fn running_on(job: &SnapshotJob, running: &Tasks) -> Vec<Container> {
    let Some(ids) = running.get(&job.site.namespace) else { return Vec::new() };
    let runs = |container: &&Container| container.id.as_ref().is_some_and(|id| ids.contains(id));
    job.containers.iter().map(|container| &**container).filter(runs).cloned().collect()
}
