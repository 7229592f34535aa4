//! What is on the node's disk, read once. Nothing here judges: that is for the checks.

pub(crate) mod containers;
pub(crate) mod contents;
mod context;
pub(crate) mod files;
pub(crate) mod history;
pub(crate) mod host;
pub(crate) mod layers;
mod rootfs;
pub(crate) mod roots;
mod skipped;
pub(crate) mod starts;
pub(crate) mod strays;
pub(crate) mod synced;
pub(crate) mod trees;

use std::collections::{BTreeSet, HashSet};

pub(crate) use self::context::Context;
use self::{
    containers::OwnSnapshot, contents::Contents, files::Files, history::History, host::HostState,
    layers::Layers, rootfs::Filesystems, roots::Root, starts::Starts, strays::Stray,
    synced::Synced, trees::Trees,
};
use super::inventory::{ContainerId, SnapshotId, SnapshotterId, Table};
use crate::{Result, idmap::IdMap};

pub(crate) struct Evidence {
    /// Whether and where each snapshot can be read.
    pub(crate) files: Table<SnapshotId, Files>,
    pub(crate) history: History,
    pub(crate) synced: Synced,
    pub(crate) layers: Layers,
    /// How the owners in an image look on disk.
    pub(crate) idmap: IdMap,
    /// What each snapshot should hold.
    pub(crate) trees: Trees,
    /// What each snapshot holds.
    pub(crate) contents: Table<SnapshotId, Contents>,
    /// Whether `trusted.*` xattrs, and so rootful overlayfs's opaque marks, are hidden from this process.
    pub(crate) marks_hidden: bool,
    /// What is wrong with each container's own snapshot, if anything is.
    pub(crate) containers: Table<ContainerId, Option<OwnSnapshot>>,
    /// The `/` that a new container would get, where that is not the usual one.
    pub(crate) next_roots: Table<SnapshotterId, Option<Root>>,
    pub(crate) starts: Starts,
    pub(crate) host: HostState,
    pub(crate) strays: BTreeSet<Stray>,
}

pub(crate) fn gather(context: &Context<'_>) -> Result<Evidence> {
    let evidence = gather_once(context, &HashSet::new())?;
    // A start that fails may be the first sign of damage to a snapshot that was skipped.
    let suspects = evidence.history.skipped_below_failures(context.inventory, &evidence.starts);
    if suspects.is_empty() {
        return Ok(evidence);
    }
    drop(evidence);
    gather_once(context, &suspects)
}

/// Finds where the [wanted](Layers::wanted) layers can be read, if that is not known yet.
pub(crate) fn find_copies(context: &Context<'_>, evidence: &mut Evidence) -> Result<()> {
    let diff_ids = std::mem::take(&mut evidence.layers.wanted);
    layers::find_copies(context, &mut evidence.layers, diff_ids)
}

/// `suspects` are compared even if an earlier scan found them intact.
fn gather_once(context: &Context<'_>, suspects: &HashSet<SnapshotId>) -> Result<Evidence> {
    let (mut files, leases) = files::open(context)?;
    let history = history::read(context, &files, suspects);
    let synced = synced::sync(context.inventory, &files, &history);
    let skipped = &history.skipped;
    let (layers, bodies) = layers::read(context, &files, skipped)?;
    let idmap = trees::idmap(context, &files, &layers);
    let trees = trees::build(context.inventory, &files, &layers, &idmap, skipped);
    let filesystems = Filesystems {
        inventory: context.inventory,
        files: &files,
        layers: &layers,
        trees: &trees,
        idmap: &idmap,
    };
    let marks_hidden = contents::marks_are_hidden(context.inventory);
    let contents = contents::compare(context, &filesystems, bodies, marks_hidden, skipped)?;
    let containers = containers::inspect(context, &files)?;
    let host = host::inspect(context, &files);
    let next_roots = roots::next_roots(&filesystems);
    let starts = starts::check(context, &filesystems, &contents, &next_roots, &host)?;
    files::unmount(&mut files, leases);
    let strays = strays::find(context, &layers)?;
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
        strays,
    })
}
