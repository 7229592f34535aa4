//! What is on the node's disk, read once. Nothing here judges: that is for the checks.

pub(crate) mod containers;
pub(crate) mod contents;
mod context;
pub(crate) mod files;
pub(crate) mod host;
pub(crate) mod layers;
mod rootfs;
pub(crate) mod roots;
pub(crate) mod starts;
pub(crate) mod strays;
pub(crate) mod trees;

use std::collections::BTreeSet;

pub(crate) use self::context::Context;
use self::{
    containers::OwnSnapshot, contents::Contents, files::Files, host::HostState, layers::Layers,
    rootfs::Filesystems, roots::Root, starts::Starts, strays::Stray, trees::Trees,
};
use super::inventory::{ContainerId, SnapshotId, SnapshotterId, Table};
use crate::{Result, idmap::IdMap};

pub(crate) struct Evidence {
    /// Whether and where each snapshot can be read.
    pub(crate) files: Table<SnapshotId, Files>,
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
    let (mut files, leases) = files::open(context)?;
    let (layers, bodies) = layers::read(context, &files)?;
    let idmap = trees::idmap(context, &files, &layers);
    let trees = trees::build(context.inventory, &files, &layers, &idmap);
    let filesystems = Filesystems {
        inventory: context.inventory,
        files: &files,
        layers: &layers,
        trees: &trees,
        idmap: &idmap,
    };
    let marks_hidden = contents::marks_are_hidden(context.inventory);
    let contents = contents::compare(context, &filesystems, bodies, marks_hidden)?;
    let containers = containers::inspect(context, &files)?;
    let host = host::inspect(context, &files);
    let next_roots = roots::next_roots(&filesystems);
    let starts = starts::check(context, &filesystems, &next_roots, &host)?;
    files::unmount(&mut files, leases);
    let strays = strays::find(context, &layers)?;
    Ok(Evidence {
        files,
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
