//! Works out the changes that would mend one snapshot.

use std::cmp::Ordering;

use crate::{
    Result, Run,
    layer::listing::Action,
    node::{
        disk::{Folder, Inode},
        evidence::files::{Files, Loss},
        inventory::SnapshotId,
        scan::Scan,
        snapshot::{
            compare::Comparison,
            difference::{Difference, Fault, Remedy},
        },
    },
    path,
    repair::{
        dependents::{Dependents, image_ids},
        work::{Change, SnapshotJob, SnapshotName},
    },
    rootfs::tree::Node,
};

pub(super) enum Verdict {
    Sound,
    Mend(Box<SnapshotJob>),
    /// Only containerd can make it again.
    Unwritable,
    NoSource,
    /// The ids that its files need on this machine are not known.
    UnknownOwners,
}

#[derive(PartialEq)]
enum Damage {
    /// Single paths are wrong.
    Paths,
    /// Its directory is gone, or the disk has failed under it or under a directory in it.
    Directory,
    /// Its record, or its filesystem image.
    BeyondFiles,
}

pub(super) fn judge(
    scan: &Scan,
    dependents: &Dependents<'_>,
    run: &Run,
    id: SnapshotId,
) -> Result<Verdict> {
    let Scan { inventory, evidence, .. } = scan;
    let (snapshot, snapshotter) = (&inventory.snapshots[id], inventory.snapshotter_of(id));
    let differences = evidence.contents[id].differences();
    let Some(damage) = damage(&evidence.files[id], differences) else { return Ok(Verdict::Sound) };
    if damage == Damage::BeyondFiles || !snapshotter.format.writable {
        return Ok(Verdict::Unwritable);
    }
    let (Some(home), Some(backend)) = (&snapshotter.root, &snapshot.backend) else {
        return Ok(Verdict::Unwritable);
    };
    let Some(folder) = snapshotter.folder(backend) else { return Ok(Verdict::Unwritable) };
    let rebuild = damage == Damage::Directory;

    let mut copies = Vec::new();
    let mut has_layer = Vec::new();
    for diff_id in inventory.diff_ids(id) {
        copies.push(evidence.layers.copy_of(diff_id).cloned());
        has_layer.push(evidence.layers.good.contains_key(&diff_id));
    }
    // A full copy is rebuilt from every layer of its chain.
    let has_listings = if rebuild && !snapshotter.format.is_layered() {
        !has_layer.contains(&false)
    } else {
        has_layer.last() == Some(&true)
    };
    let Some(tree) = &evidence.trees.snapshots[id] else { return Ok(Verdict::NoSource) };
    if !has_listings {
        return Ok(Verdict::NoSource);
    }

    let changes = if rebuild {
        let comparison = Comparison {
            reader: inventory.reader(snapshot.snapshotter, &evidence.idmap),
            folder: None,
            tree,
            has_layer: &has_layer,
            bodies: &|_| None,
            hashes: &|_| None,
            marks_hidden: false,
        };
        changes(&comparison.run(run)?.differences)
    } else {
        changes(differences)
    };
    let mut job = SnapshotJob {
        name: SnapshotName {
            namespace: snapshot.namespace.clone(),
            snapshotter: snapshotter.name.clone(),
            key: snapshot.chain_id.to_string(),
        },
        backend_key: snapshot.record.backend_key.clone(),
        home: home.clone(),
        id: backend.id,
        folder,
        format: snapshotter.format,
        rootless: inventory.runtime.is_rootless,
        idmap: evidence.idmap.clone(),
        tree: tree.clone(),
        layer: snapshot.diff_id,
        copies,
        rebuild,
        changes,
        images: image_ids(inventory, &snapshot.images),
        containers: dependents.containers(id),
    };
    add_other_names(&mut job);
    job.changes.sort_unstable_by(parents_first);
    job.changes.dedup();

    if job.bodies().iter().any(|body| job.copies[usize::from(body.layer)].is_none()) {
        return Ok(Verdict::NoSource);
    }
    if has_unknown_owner(&job) {
        return Ok(Verdict::UnknownOwners);
    }
    Ok(Verdict::Mend(Box::new(job)))
}

fn damage(files: &Files, differences: &[Difference]) -> Option<Damage> {
    match files {
        Files::Lost(Loss::Directory { .. }) => return Some(Damage::Directory),
        Files::Lost(_) => return Some(Damage::BeyondFiles),
        Files::Unreadable { failure, .. } if failure.is_damage() => return Some(Damage::Directory),
        Files::Open(folder) if differences.iter().any(|own| is_in_bad_directory(folder, own)) => {
            return Some(Damage::Directory);
        }
        _ => {}
    }
    if differences.iter().any(Difference::is_damage) { Some(Damage::Paths) } else { None }
}

/// Whether the disk has failed at a directory or an inode, so that no rename can replace the path.
fn is_in_bad_directory(folder: &Folder, difference: &Difference) -> bool {
    if !matches!(difference.fault, Some(Fault::Unreadable(failure)) if failure.is_damage()) {
        return false;
    }
    let (parent, name) = path::split(&difference.path);
    difference.remedy.is_none()
        || folder.open(parent).and_then(|parent| Inode::at(parent, name)).is_err()
}

/// What this process only could not read is left alone.
fn changes(differences: &[Difference]) -> Vec<Change> {
    let mut changes = Vec::with_capacity(differences.len());
    for difference in differences {
        if let Some(remedy) = difference.remedy
            && (difference.fault.is_none() || difference.is_damage())
        {
            changes.push((difference.path[..].into(), remedy));
        }
    }
    changes
}

fn parents_first((one, first): &Change, (other, second): &Change) -> Ordering {
    path::names(one).cmp(path::names(other)).then((*first as u8).cmp(&(*second as u8)))
}

/// A new file has a new inode, so every other name of a file that is restored is linked again too.
fn add_other_names(job: &mut SnapshotJob) {
    let top = job.tree.layers.len().saturating_sub(1);
    let lowest = if job.format.is_layered() { top } else { 0 };
    let mut entries = job.tree.layers[lowest..].iter().flat_map(|layer| layer.entries());
    if !entries.any(|(_, entry)| entry.action == Action::HardLink) {
        return;
    }
    let bodies = job.bodies();
    let mut planned = std::mem::take(&mut job.changes);
    let is_restored =
        |path: &[u8]| job.body(path).is_some_and(|body| bodies.binary_search(&body).is_ok());
    planned.retain(|(path, remedy)| *remedy != Remedy::SetMetadata || !is_restored(path));
    planned.sort_unstable_by(parents_first);

    let mut added = Vec::new();
    job.tree.walk(|parent, name, node| {
        if let Node::Leaf { inode, placed } = node
            && usize::from(*placed) >= lowest
            && bodies.binary_search(inode).is_ok()
        {
            let change = (path::join(parent, name).into(), Remedy::Restore);
            if planned.binary_search_by(|own| parents_first(own, &change)).is_err() {
                added.push(change);
            }
        }
    });
    planned.reserve_exact(added.len());
    planned.extend(added);
    job.changes = planned;
}

fn has_unknown_owner(job: &SnapshotJob) -> bool {
    for (path, remedy) in &job.changes {
        if matches!(remedy, Remedy::Restore | Remedy::SetMetadata)
            && let Some(node) = job.tree.node(path)
            && job.idmap.outward(job.tree.meta(&node)).is_none()
        {
            return true;
        }
    }
    false
}
