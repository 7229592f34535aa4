//! Compares each snapshot with the tree that it should hold, or else measures it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use imgverify_engine::{
    Digest, Result,
    fs::disk::{Folder, ReadFailure},
    layer::Pass,
    run::parallel,
};
use rustix::thread::CapabilitySet;

use super::{
    context::Context,
    layers::{Bodies, Layers},
    rootfs::Filesystems,
};
use crate::{
    diff::{
        bodies::{Comparer, Places},
        compare::{Comparison, Outcome, PendingFile},
        difference::{Difference, Fault},
        usage::{self, Usage},
    },
    evidence::blobs::{BlobCopy, Unread},
    host::process::Process,
    inventory::{Inventory, SnapshotId, Table},
};

/// Looking at one entry takes about as long as reading this many bytes.
const ENTRY_COST: u64 = 16 << 10;

pub enum Contents {
    /// It was compared with its layer.
    Compared(Arc<Vec<Difference>>),
    /// Its layer could not be had, or was not read. A view has no usage.
    Uncompared(Option<Result<Usage, ReadFailure>>),
    /// An earlier scan found it intact, or this one has not reached it.
    Skipped,
    /// Its files cannot be read.
    Unread,
}

impl Contents {
    pub(crate) fn has_fault(&self) -> bool {
        self.differences().iter().any(|difference| difference.fault.is_some())
    }

    pub fn differences(&self) -> &[Difference] {
        match self {
            Self::Compared(differences) => differences,
            Self::Uncompared(_) | Self::Skipped | Self::Unread => &[],
        }
    }
}

/// Whether all that a container on `top` sees has been found to be as its layers say.
pub(crate) fn are_intact(
    inventory: &Inventory,
    contents: &Table<SnapshotId, Contents>,
    top: SnapshotId,
) -> bool {
    inventory.ancestry(top).all(|id| match &contents[id] {
        Contents::Compared(differences) => differences.iter().all(|own| own.fault.is_none()),
        Contents::Skipped => true,
        Contents::Uncompared(_) | Contents::Unread => false,
    })
}

/// What a second pass over one layer is to compare.
struct SecondPass {
    copy: BlobCopy,
    snapshots: Vec<SnapshotId>,
    places: Places,
    /// Each with its snapshot's position in `snapshots`.
    files: Vec<(usize, PendingFile)>,
}

pub(crate) fn marks_are_hidden(is_rootless: bool) -> bool {
    if is_rootless {
        return false;
    }
    let is_admin = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
    !is_admin || Process::own().id_maps().is_some()
}

/// Fills in `contents` for the snapshots `ids`, and drops their `bodies`.
pub(crate) fn compare(
    context: &Context<'_>,
    filesystems: &Filesystems<'_>,
    bodies: &mut Bodies,
    marks_hidden: bool,
    ids: &[SnapshotId],
    contents: &mut Table<SnapshotId, Contents>,
) -> Result<()> {
    let Context { inventory, run, .. } = *context;
    let mut queue = Vec::new();
    for id in ids {
        let bytes = bytes_to_hash(inventory, filesystems.layers, *id);
        run.plan(bytes);
        let layer = filesystems.layers.good.get(&inventory.snapshots[*id].diff_id);
        let entries = layer.map_or(0, |layer| u64::from(layer.listing.count()));
        queue.push((*id, bytes, bytes.saturating_add(entries * ENTRY_COST)));
    }
    let cost_of = |&(.., cost): &(SnapshotId, u64, u64)| cost;
    let first_passes = parallel::map_by_size(run, &queue, cost_of, |&(id, bytes, _), threads| {
        let first = first_pass(context, filesystems, bodies, marks_hidden, id, threads)?;
        if bytes > 0 {
            run.add_progress(bytes);
        }
        Ok((id, first))
    })?;
    let done: HashSet<_> = ids.iter().collect();
    bodies.retain(|(id, _), _| !done.contains(id));

    let mut pending = Vec::new();
    for (id, (found, files)) in first_passes {
        contents[id] = found;
        pending.extend(files.into_iter().map(|file| (id, file)));
    }
    for (id, by_path) in second_passes(context, filesystems, pending)? {
        if let Contents::Compared(differences) = &mut contents[id] {
            // Wrong bytes take the place of wrong metadata, so that one path is one finding.
            let differences = Arc::make_mut(differences);
            differences.retain(|difference| !by_path.contains_key(&difference.path));
            differences.extend(by_path.into_values());
        }
    }
    Ok(())
}

/// About how much of a snapshot is compared with hashes from the cache.
pub(super) fn bytes_to_hash(inventory: &Inventory, layers: &Layers, id: SnapshotId) -> u64 {
    match layers.good.get(&inventory.snapshots[id].diff_id) {
        Some(layer) if layer.hashes.is_some() => layer.unpacked_size,
        _ => 0,
    }
}

/// Also returns the files whose bytes are left for a second pass.
fn first_pass(
    context: &Context<'_>,
    filesystems: &Filesystems<'_>,
    bodies: &Bodies,
    marks_hidden: bool,
    id: SnapshotId,
    threads: usize,
) -> Result<(Contents, Vec<PendingFile>)> {
    let snapshot = &context.inventory.snapshots[id];
    let Some(folder) = filesystems.files[id].folder() else {
        return Ok((Contents::Unread, Vec::new()));
    };
    if filesystems.layers.good.contains_key(&snapshot.diff_id)
        && let Some(tree) = &filesystems.trees.snapshots[id]
    {
        let diff_ids = context.inventory.diff_ids(id);
        let reader = filesystems.reader(snapshot.snapshotter);
        let comparison = Comparison {
            reader,
            folder: Some(folder),
            tree,
            has_layer: &filesystems.has_layers(id),
            bodies: &|layer| bodies.get(&(id, *diff_ids.get(usize::from(layer))?)),
            hashes: &|layer| {
                filesystems.layers.good.get(diff_ids.get(usize::from(layer))?)?.hashes.as_ref()
            },
            marks_hidden: marks_hidden && reader.format.marks.need_sys_admin(reader.rootless),
        };
        let Outcome { differences, pending } = comparison.run(context.run, threads)?;
        return Ok((Contents::Compared(differences.into()), pending));
    }
    let usage = match (folder, &snapshot.backend) {
        (Folder::Detached(_), _) | (_, None) => None,
        (_, Some(record)) => {
            Some(usage::measure(folder, record).map_err(|error| ReadFailure::of(&error)))
        }
    };
    Ok((Contents::Uncompared(usage), Vec::new()))
}

/// Reads layers again for the files that were not compared as they first streamed past. Returns
/// the differences by snapshot and path.
fn second_passes(
    context: &Context<'_>,
    filesystems: &Filesystems<'_>,
    pending: Vec<(SnapshotId, PendingFile)>,
) -> Result<BTreeMap<SnapshotId, BTreeMap<Vec<u8>, Difference>>> {
    let passes = plan_second_passes(filesystems, pending);
    let copies: Vec<_> = passes.iter().map(|pass| pass.copy.clone()).collect();
    let results = context.blobs().read_each(&copies, |position, pass, bytes| {
        let SecondPass { copy, snapshots, places, .. } = &passes[position];
        let folders = snapshots.iter().filter_map(|id| filesystems.files[*id].folder());
        let mut comparer = Comparer::new(context.run, folders, Some(places));
        let scan = Pass { keeps: false, ..pass }.scan(bytes, Some(&mut comparer))?;
        Ok(copy.accept(scan).map(|_| comparer.finish()))
    })?;

    let mut differences: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for (pass, result) in passes.into_iter().zip(results) {
        for (position, file) in pass.files {
            let fault = match &result {
                Ok(compared) => match compared[position].verdict(file.entry.index, file.inode) {
                    Some(Ok(())) => continue,
                    Some(Err(fault)) => fault,
                    None => Fault::Unreadable(ReadFailure::Changed),
                },
                // Whatever is wrong with the layer's blob now, it says nothing against the file.
                Err(Unread::Failed(error)) if !ReadFailure::of(error).is_damage() => {
                    Fault::Unreadable(ReadFailure::of(error))
                }
                Err(_) => Fault::Unreadable(ReadFailure::Changed),
            };
            let by_path = differences.entry(pass.snapshots[position]).or_default();
            by_path.insert(file.path.clone(), file.into_difference(fault));
        }
    }
    Ok(differences)
}

/// `pending` has the files of each snapshot together.
fn plan_second_passes(
    filesystems: &Filesystems<'_>,
    pending: Vec<(SnapshotId, PendingFile)>,
) -> Vec<SecondPass> {
    let mut passes: BTreeMap<Digest, SecondPass> = BTreeMap::new();
    for (id, file) in pending {
        let diff_id = filesystems.inventory.diff_ids(id)[usize::from(file.entry.layer)];
        // A layer with no copy has come from the cache, and leaves no file pending.
        let Some(copy) = filesystems.layers.copy_of(diff_id) else { continue };
        let pass = passes.entry(diff_id).or_insert_with(|| SecondPass {
            copy: copy.clone(),
            snapshots: Vec::new(),
            places: Places::new(),
            files: Vec::new(),
        });
        if pass.snapshots.last() != Some(&id) {
            pass.snapshots.push(id);
        }
        let position = pass.snapshots.len() - 1;
        pass.places.entry(file.entry.index).or_default().push((position, file.path.clone()));
        pass.files.push((position, file));
    }
    passes.into_values().collect()
}
