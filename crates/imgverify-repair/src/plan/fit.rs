//! Chooses the steps that there is room for: the smallest files first, and blobs last, because no
//! container reads a layer's blob.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::Path,
};

use imgverify_core::{
    containerd::content, diff::difference::Remedy, scan::Scan, settings::Settings,
};
use imgverify_engine::fs::{
    disk::{Inode, LastDirectory, links},
    path,
};

use super::{
    Wanted,
    room::{Cost, Room},
};
use crate::{
    apply::write,
    plan::work::{Change, SnapshotJob, Work},
    quarantine,
};

/// The folders of an empty snapshot.
const SNAPSHOT_FOLDERS: u64 = 3;

pub(super) struct Chosen {
    /// Positions in [`Wanted::blobs`].
    pub(super) blobs: BTreeSet<usize>,
    /// For each wanted snapshot, whether each of its changes is chosen. Absent for a rebuild that is not.
    pub(super) changes: Vec<Option<Vec<bool>>>,
    room: Room,
}

/// Changes of one snapshot that are made together or not at all: all the names of one file, or a
/// whole rebuild.
struct Unit {
    job: usize,
    /// The position of its first change. A rebuild has all of them.
    first: usize,
    /// Those of a file's other names.
    others: Vec<usize>,
    cost: Cost,
}

pub(super) fn choose(root: &Path, wanted: &Wanted, room: Room) -> Chosen {
    let mut chosen = Chosen { blobs: BTreeSet::new(), changes: Vec::new(), room };
    let mut units = Vec::with_capacity(wanted.snapshots.len());
    for (position, job) in wanted.snapshots.iter().enumerate() {
        if job.rebuild {
            chosen.changes.push(None);
            let cost = rebuild_cost(job, &chosen.room);
            units.push(Unit { job: position, first: 0, others: Vec::new(), cost });
        } else {
            chosen.choose_all_but_files(position, job, &mut units);
        }
    }

    units.sort_unstable_by_key(|unit| (unit.cost.bytes, unit.job, unit.first));
    for unit in units {
        let job = &wanted.snapshots[unit.job];
        let path = if job.rebuild { &[][..] } else { &job.changes[unit.first].0 };
        if !chosen.room.take(&job.site.home, unit.cost, || job.location(path)) {
            continue;
        }
        match &mut chosen.changes[unit.job] {
            Some(changes) => {
                for index in unit.others.into_iter().chain([unit.first]) {
                    changes[index] = true;
                }
            }
            rebuild => *rebuild = Some(vec![true; job.changes.len()]),
        }
    }

    let home = root.join(content::FOLDER);
    let mut blobs = Vec::from_iter(wanted.blobs.iter().map(|damaged| damaged.blob).enumerate());
    blobs.sort_by_key(|(_, blob)| blob.size);
    for (position, blob) in blobs {
        let path = content::blob_path(root, blob.digest);
        let cost = chosen.room.new_file(&home, blob.size) + displacing_path(&path);
        if chosen.room.take(&home, cost, || path.display().to_string()) {
            chosen.blobs.insert(position);
        }
    }
    chosen
}

impl Chosen {
    /// Chooses among the changes that write no file's bytes, which the files may depend on. Adds
    /// the files to `units`, except those below a path that is left out.
    fn choose_all_but_files(&mut self, position: usize, job: &SnapshotJob, units: &mut Vec<Unit>) {
        let mut chosen = vec![false; job.changes.len()];
        let linked_bodies = job.linked_bodies();
        let mut linked: BTreeMap<_, Unit> = BTreeMap::new();
        let mut unreachable = HashSet::new();
        let mut left_out: Option<&[u8]> = None;
        let mut last = LastDirectory::default();
        for (index, change @ (path, remedy)) in job.changes.iter().enumerate() {
            let body = if *remedy == Remedy::Restore { job.body(path) } else { None };
            if left_out.is_some_and(|above| path::within(path, above)) {
                unreachable.extend(body);
                continue;
            }
            let displaced = displacing_change(job, &mut last, change);
            if let Some(body) = body {
                let name = displaced + Cost::NAME;
                if let Some(unit) = linked.get_mut(&body) {
                    unit.others.push(index);
                    unit.cost = unit.cost + name;
                    continue;
                }
                let cost = self.room.new_file(&job.site.home, job.tree.entry(body).size) + name;
                let unit = Unit { job: position, first: index, others: Vec::new(), cost };
                if linked_bodies.contains(&body) {
                    linked.insert(body, unit);
                } else {
                    units.push(unit);
                }
                continue;
            }
            let cost = displaced + self.other_cost(job, *remedy);
            chosen[index] = self.room.take(&job.site.home, cost, || job.location(path));
            if !chosen[index] && *remedy != Remedy::SetMetadata {
                left_out = Some(path);
            }
        }
        self.changes.push(Some(chosen));
        linked.retain(|body, _| !unreachable.contains(body));
        units.extend(linked.into_values());
    }

    /// What a change that writes no file's bytes takes, apart from what it displaces.
    fn other_cost(&self, job: &SnapshotJob, remedy: Remedy) -> Cost {
        match remedy {
            Remedy::Restore | Remedy::Hide | Remedy::SetOpaque => {
                self.room.new_file(&job.site.home, 1) + Cost::NAME
            }
            Remedy::Remove => Cost::NAME,
            Remedy::SetMetadata | Remedy::ClearOpaque => Cost::NOTE,
        }
    }

    /// Makes `work` of what is chosen. All of that must have a source.
    pub(super) fn enter(self, settings: &Settings, scan: &Scan, wanted: Wanted, work: &mut Work) {
        for (position, damaged) in wanted.blobs.into_iter().enumerate() {
            if self.blobs.contains(&position) {
                work.blobs.extend(damaged.into_job(scan));
            }
        }
        let mut chosen_changes = self.changes.into_iter();
        work.snapshots = wanted.snapshots;
        work.snapshots.retain_mut(|job| {
            let Some(chosen) = chosen_changes.next().flatten() else { return false };
            let mut chosen = chosen.into_iter();
            job.changes.retain(|_| chosen.next() == Some(true));
            add_copies(scan, job);
            job.rebuild || !job.changes.is_empty()
        });
        work.space = self.room.space();
        work.halts.extend(self.room.halts(settings));
    }
}

fn add_copies(scan: &Scan, job: &mut SnapshotJob) {
    let chain = scan.inventory.diff_ids(job.snapshot);
    let mut layers = BTreeSet::from([job.top_layer()]);
    layers.extend(job.bodies().iter().map(|body| body.layer));
    for layer in layers {
        if let Some(copy) = scan.evidence.layers.copy_of(chain[usize::from(layer)]) {
            job.copies.insert(layer, copy.clone());
        }
    }
}

fn rebuild_cost(job: &SnapshotJob, room: &Room) -> Cost {
    let mut cost = displacing_path(&job.site.home.join("snapshots").join(job.id.to_string()));
    for body in job.bodies() {
        cost = cost + room.new_file(&job.site.home, job.tree.entry(body).size);
    }
    let others = job.changes.iter().filter(|(path, _)| job.body(path).is_none()).count();
    for _ in 0..others as u64 + SNAPSHOT_FOLDERS {
        cost = cost + room.new_file(&job.site.home, 1);
    }
    cost
}

fn displacing_change(job: &SnapshotJob, last: &mut LastDirectory, (path, remedy): &Change) -> Cost {
    if !matches!(remedy, Remedy::Restore | Remedy::Remove | Remedy::Hide) {
        return Cost::default();
    }
    let (parent, name) = path::split(path);
    displacing(last.open(&job.folder, parent), name)
}

fn displacing_path(path: &Path) -> Cost {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => displacing(links::enter(parent), name.as_bytes()),
        _ => Cost::default(),
    }
}

/// What the quarantine must hold of `name`. That is nothing if it is absent or an empty file.
fn displacing(parent: io::Result<impl AsFd>, name: &[u8]) -> Cost {
    let Ok(parent) = parent else { return Cost::default() };
    match Inode::at(&parent, name) {
        Ok(Some(inode)) if !quarantine::is_empty_file(&inode) => {
            Cost::kept(write::tree_size(parent.as_fd(), name))
        }
        _ => Cost::default(),
    }
}
