//! Frees the space that nothing can use again.
//!
//! containerd's collector deletes all that has no record, and cannot be told to spare anything. So
//! one doubt about the store holds the whole of it back.

mod advice;
pub(crate) mod free;

use std::{collections::HashSet, path::PathBuf};

use imgverify_core::{
    checks::{databases::findings::StoreProblem, problem::Kind},
    containerd::{
        Containerd,
        holdings::{self, Holding, Item, Owner},
        rebuild::{Doubt, Survey},
    },
    evidence::files::Files,
    scan::Scan,
    settings::Settings,
};
use imgverify_engine::{
    Digest, Result, Run,
    report::repair::{Action, Advice, Step},
};

/// What is to be freed.
#[derive(Default)]
pub(crate) struct Reclaim {
    waste: Vec<Holding>,
    /// A namespace that exists, for the lease of a collection.
    namespace: String,
}

/// Why nothing is freed.
enum Obstacle {
    Databases(Doubt),
    JustRebuilt,
    /// A daemon has the store, and this run was not given its socket.
    InUse,
    /// The scan has not looked at every image.
    PartialScan,
    /// This may be the good copy of something that is damaged.
    MayMend(PathBuf),
    /// An image that is not unpacked needs this blob, although no label says so.
    Needed {
        blob: Digest,
        image: String,
    },
    /// containerd 2 collects this image, whose own label says that it has expired.
    ExpiredImage(String),
    /// This download is still being written, although its lease has expired.
    Writing(PathBuf),
}

impl Reclaim {
    pub(crate) fn is_empty(&self) -> bool {
        self.waste.is_empty()
    }

    pub(crate) fn steps(&self) -> Vec<Step> {
        steps(&self.waste)
    }
}

/// One step for each expired lease, and for each other file or folder.
fn steps<'a>(waste: impl IntoIterator<Item = &'a Holding>) -> Vec<Step> {
    let mut steps = Vec::new();
    for (name, bytes) in holdings::by_name(waste) {
        let mut step = Step::new(Action::Reclaim, name, Vec::new());
        step.bytes_freed = Some(bytes);
        steps.push(step);
    }
    steps
}

pub(crate) fn plan(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    scan: &Scan,
) -> Result<(Reclaim, Vec<Advice>)> {
    // A repair that mends as it goes ends with a plan for the whole node.
    if !settings.reclaim || scan.evidence.ended_early {
        return Ok(Default::default());
    }
    let inventory = &scan.inventory;
    let held_back =
        |obstacle| Ok((Reclaim::default(), vec![advice::held_back(settings, &obstacle)]));
    if inventory.is_inferred() {
        return held_back(Obstacle::Databases(Doubt::Faulty));
    }
    if scan.is_partial() {
        return held_back(Obstacle::PartialScan);
    }
    let survey = Survey::take(containerd, settings, run)?;
    if !inventory.runtime.is_running && containerd.is_in_use(&survey.databases()) {
        return held_back(Obstacle::InUse);
    }
    let all = holdings::read(containerd, &survey, settings, run)?;
    let in_store = obstacle(&survey, &all);
    if let Some(obstacle) = in_store.or_else(|| may_mend(scan, &all)).or_else(|| needed(scan, &all))
    {
        return held_back(obstacle);
    }

    let mut advice = advice::undecided(containerd, inventory, &all);
    if scan.is_disk_low() {
        advice.extend(advice::idle_images(scan));
    }
    let waste = all.into_iter().filter(Holding::is_waste);
    let (waste, waiting): (Vec<_>, Vec<_>) =
        waste.partition(|holding| can_be_freed(holding, inventory.runtime.is_running));
    advice.extend(advice::waiting(containerd, inventory, &waiting));
    let namespace = inventory.records.namespaces.keys().next().map_or("default", String::as_str);
    Ok((Reclaim { waste, namespace: namespace.into() }, advice))
}

/// Somebody should first see that records which were only just inferred have lost nothing.
pub(crate) fn after_rebuild(settings: &Settings) -> Advice {
    advice::held_back(settings, &Obstacle::JustRebuilt)
}

/// What speaks against a collection in the store itself.
fn obstacle(survey: &Survey, all: &[Holding]) -> Option<Obstacle> {
    if let Some(doubt) = survey.doubt() {
        return Some(Obstacle::Databases(doubt));
    }
    if let Some(name) = survey.expired_image() {
        return Some(Obstacle::ExpiredImage(name));
    }
    let is_written =
        |own: &&Holding| own.is_waste() && matches!(own.item, Item::Ingest { is_open: true, .. });
    all.iter().find(is_written).map(|holding| Obstacle::Writing(holding.path.clone()))
}

/// Only containerd removes a record. While it runs, nothing else may remove its files.
fn can_be_freed(holding: &Holding, is_running: bool) -> bool {
    match (&holding.owner, &holding.item) {
        (Owner::Unrecorded, Item::Directory { collects_unrecorded: false, .. }) => !is_running,
        (Owner::ExpiredLease(_) | Owner::Unreferenced, _) => is_running,
        _ => true,
    }
}

/// Waste that an image cannot be unpacked without.
fn needed(scan: &Scan, all: &[Holding]) -> Option<Obstacle> {
    let mut waste = HashSet::new();
    for holding in all.iter().filter(|holding| holding.is_waste()) {
        if let Item::Blob(digest) = holding.item {
            waste.insert(digest);
        }
    }
    for image in scan.inventory.images.values().iter().filter(|own| !own.is_unpacked()) {
        let mut blobs = image.content.blobs().chain(&image.content.documents);
        if let Some(blob) = blobs.find(|blob| waste.contains(&blob.digest)) {
            return Some(Obstacle::Needed { blob: blob.digest, image: image.names().join(", ") });
        }
    }
    None
}

/// Waste from which a repair could mend the damage that `scan` has found.
fn may_mend(scan: &Scan, all: &[Holding]) -> Option<Obstacle> {
    let inventory = &scan.inventory;
    let (mut digests, mut sizes) = (HashSet::new(), HashSet::new());
    let mut has_lost_directory = false;
    for problem in &scan.problems {
        match &problem.kind {
            Kind::Blob(own) => {
                digests.insert(own.blob.digest);
                sizes.insert(own.blob.size);
            }
            Kind::Snapshot(id, _) | Kind::Differences(id, _) => {
                has_lost_directory |= matches!(scan.evidence.files[*id], Files::Lost(_));
                // A full copy of a tree has the files of the layers below too.
                for snapshot in inventory.ancestry(*id).map(|own| &inventory.snapshots[own]) {
                    digests.insert(snapshot.diff_id);
                    digests.extend(snapshot.blob.map(|blob| blob.digest));
                    sizes.extend(snapshot.blob.map(|blob| blob.size));
                }
            }
            Kind::Container(_, own) => has_lost_directory |= own.is_of_own_snapshot(),
            Kind::Store(StoreProblem::UnusedSnapshotLost { .. }) => has_lost_directory = true,
            _ => {}
        }
    }
    // A layer can be had from any blob that unpacks to it.
    let mut layers = digests.clone();
    let records = || inventory.records.namespaces.values().flat_map(|own| &own.content);
    for (_, record) in records().filter(|(digest, _)| digests.contains(digest)) {
        layers.extend(record.diff_id);
    }
    for (digest, record) in records() {
        if layers.contains(digest) || record.diff_id.is_some_and(|own| layers.contains(&own)) {
            digests.insert(*digest);
        }
    }

    let is_wanted = |holding: &&Holding| match &holding.item {
        Item::Blob(digest) => digests.contains(digest),
        Item::Ingest { size, .. } => sizes.contains(size),
        Item::Directory { .. } => has_lost_directory && holding.owner == Owner::Unrecorded,
        Item::Foreign => false,
    };
    let wanted = all.iter().filter(|holding| holding.is_waste()).find(is_wanted)?;
    Some(Obstacle::MayMend(wanted.path.clone()))
}
