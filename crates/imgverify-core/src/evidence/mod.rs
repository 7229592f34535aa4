//! What is on the node's disk, read once. Nothing here judges: that is for the checks.

pub mod batches;
pub mod blobs;
pub(crate) mod contents;
pub(crate) mod context;
pub mod files;
pub(crate) mod history;
pub(crate) mod layers;
pub(crate) mod rootfs;
pub mod synced;
#[cfg(test)]
mod tests;
pub(crate) mod trees;

use std::collections::{BTreeSet, HashSet};

use imgverify_engine::{Result, fs::idmap::IdMap, run::memory};

use self::{
    batches::{Batches, Stage},
    contents::Contents,
    files::Files,
    history::History,
    layers::{LayerQueue, Layers},
    rootfs::Filesystems,
    synced::Synced,
    trees::Trees,
};
use crate::{
    checks::{
        containers::{self, read::OwnSnapshot},
        databases::{self, read::Inconsistency},
        host::{self, read::HostState},
        starts::{self, read::Starts, roots::Root},
    },
    containerd::state::BadState,
    inventory::{ContainerId, SnapshotId, SnapshotterId, Table},
};

pub(crate) use self::{batches::SoFar, context::Context};

pub struct Evidence {
    /// Whether and where each snapshot can be read.
    pub files: Table<SnapshotId, Files>,
    pub(crate) history: History,
    pub(crate) synced: Synced,
    pub layers: Layers,
    /// How the owners in an image look on disk.
    pub idmap: IdMap,
    /// What each snapshot should hold.
    pub trees: Trees,
    /// What each snapshot holds.
    pub contents: Table<SnapshotId, Contents>,
    /// Whether `trusted.*` xattrs, and so rootful overlayfs's opaque marks, are hidden from this process.
    pub(crate) marks_hidden: bool,
    /// What is wrong with each container's own snapshot, if anything is.
    pub(crate) containers: Table<ContainerId, Option<OwnSnapshot>>,
    /// The `/` that a new container would get, where that is not the usual one.
    pub(crate) next_roots: Table<SnapshotterId, Option<Root>>,
    pub(crate) starts: Starts,
    pub(crate) host: HostState,
    pub(crate) inconsistencies: BTreeSet<Inconsistency>,
    pub(crate) bad_state: Vec<BadState>,
    /// Whether the scan has ended at a batch with damage. What it did not reach counts as skipped.
    pub ended_early: bool,
}

impl Evidence {
    pub(crate) fn so_far(&self) -> SoFar<'_> {
        let Self { history, synced, layers, contents, marks_hidden, .. } = self;
        SoFar { history, synced, layers, contents, marks_hidden: *marks_hidden }
    }
}

/// `record` is called after each batch of snapshots.
pub(crate) fn gather(
    context: &Context<'_>,
    batches: &mut Batches,
    record: &dyn Fn(&SoFar<'_>),
) -> Result<Evidence> {
    let evidence = gather_once(context, &HashSet::new(), batches, record)?;
    // A start that fails may be the first sign of damage to a snapshot that was skipped.
    let suspects = evidence.history.skipped_below_failures(context.inventory, &evidence.starts);
    if suspects.is_empty() {
        return Ok(evidence);
    }
    drop(evidence);
    gather_once(context, &suspects, batches, record)
}

/// `suspects` are compared even if an earlier scan found them intact.
fn gather_once(
    context: &Context<'_>,
    suspects: &HashSet<SnapshotId>,
    batches: &mut Batches,
    record: &dyn Fn(&SoFar<'_>),
) -> Result<Evidence> {
    let inventory = context.inventory;
    let (mut files, leases) = files::open(context)?;
    let mut history = history::read(context, &files, suspects);
    history.skipped.snapshots.extend(batches.passed(inventory));
    let synced = synced::sync(inventory, &files, &history);
    let marks_hidden = contents::marks_are_hidden(inventory.runtime.is_rootless);

    let mut queue = LayerQueue::new(context, &files, &history.skipped)?;
    let mut trees = Trees::none(inventory);
    let mut contents = inventory.snapshots.map(|_, _| Contents::Skipped);
    let stage = Stage { context, files: &files, history: &history, synced: &synced, marks_hidden };
    let ended_early = batches.compare(&stage, &mut queue, &mut trees, &mut contents, record)?;
    if !ended_early {
        queue.read_rest()?;
    }
    let (mut layers, mut bodies) = queue.into_parts();

    let mut rest = Vec::from_iter(inventory.snapshots.ids());
    rest.retain(|id| {
        matches!(contents[*id], Contents::Skipped) && !history.skipped.snapshots.contains(id)
    });
    if ended_early {
        history.skipped.snapshots.extend(rest.drain(..));
        history.skipped.images.extend(inventory.images.ids());
    }
    let idmap = trees::idmap(context, &files, &layers);
    trees::add_snapshots(&mut trees, inventory, &files, &layers, &idmap, &rest);
    trees.images = trees::of_packed_images(inventory, &layers, &history.skipped);
    let filesystems =
        Filesystems { inventory, files: &files, layers: &layers, trees: &trees, idmap: &idmap };
    contents::compare(context, &filesystems, &mut bodies, marks_hidden, &rest, &mut contents)?;
    context.run.forecast(0);
    drop(bodies);
    if context.settings.neighbours.is_empty() {
        layers.drop_hashes();
    }
    context.run.reading().free_buffers();
    memory::release_freed();
    let containers = containers::read::inspect(context, &files)?;
    let mut host = host::read::inspect(context, &files);
    let filesystems =
        Filesystems { inventory, files: &files, layers: &layers, trees: &trees, idmap: &idmap };
    let next_roots = starts::roots::next_roots(&filesystems);
    // A repair that has interrupted its scan makes a whole one at the end.
    let starts = if batches.were_interrupted() {
        Starts::default()
    } else {
        starts::read::check(context, &filesystems, &contents, &next_roots, &host)?
    };
    files::unmount(&mut files, leases);
    let inconsistencies = databases::read::find(context, &layers)?;
    host.add_archives(context)?;
    Ok(Evidence {
        files,
        history,
        synced,
        layers,
        idmap,
        trees,
        contents,
        marks_hidden,
        containers,
        next_roots,
        starts,
        host,
        inconsistencies,
        bad_state: databases::read::bad_state(context)?,
        ended_early,
    })
}
