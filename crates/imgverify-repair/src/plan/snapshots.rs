//! Works out the changes that would mend one snapshot.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use imgverify_core::{
    diff::{
        compare::Comparison,
        difference::{Difference, Fault, Remedy},
    },
    evidence::files::{Files, Loss},
    inventory::{SnapshotId, SnapshotterId},
    scan::Scan,
};
use imgverify_engine::{
    Result, Run,
    fs::{
        disk::{Folder, Inode},
        path,
    },
    run::small_map::SmallMap,
};

use super::{accepted::Accepted, links};
use crate::plan::{
    dependents::{Dependents, image_ids},
    work::{Change, Site, SnapshotJob, parents_first},
};

pub(super) enum Verdict {
    /// It has no damage but what `--allow` accepts.
    Sound,
    /// The copies of its layers are still to be found.
    Mend(Box<SnapshotJob>),
    /// Only containerd can make it again.
    Unwritable,
    NoSource,
    /// The ids that its files need on this machine are not known.
    UnknownOwners,
    /// It must be made anew, and that would undo what `--allow` accepts.
    HoldsAccepted,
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

/// By namespace and snapshotter, for the jobs to share.
pub(super) type Sites<'a> = HashMap<(&'a str, SnapshotterId), Arc<Site>>;

pub(super) fn judge<'a>(
    scan: &'a Scan,
    sites: &mut Sites<'a>,
    dependents: &Dependents<'_>,
    accepted: &mut Accepted<'_>,
    run: &Run,
    id: SnapshotId,
) -> Result<Verdict> {
    let Scan { inventory, evidence, .. } = scan;
    let (snapshot, snapshotter) = (&inventory.snapshots[id], inventory.snapshotter_of(id));
    if accepted.snapshot(id) {
        return Ok(Verdict::Sound);
    }
    let (differences, accepted_paths) = accepted.split(id);
    let Some(damage) = damage(&evidence.files[id], &differences) else { return Ok(Verdict::Sound) };
    if !accepted_paths.is_empty() && (damage != Damage::Paths || !snapshotter.format.writable) {
        return Ok(Verdict::HoldsAccepted);
    }
    if damage == Damage::BeyondFiles || !snapshotter.format.writable {
        return Ok(Verdict::Unwritable);
    }
    let (Some(home), Some(backend)) = (&snapshotter.root, &snapshot.backend) else {
        return Ok(Verdict::Unwritable);
    };
    let folder = evidence.files[id].folder().cloned().or_else(|| snapshotter.folder(backend));
    let Some(folder) = folder else { return Ok(Verdict::Unwritable) };
    let rebuild = damage == Damage::Directory;

    let mut has_layer = Vec::new();
    for diff_id in inventory.diff_ids(id) {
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
        changes(comparison.run(run, 1)?.differences.iter())
    } else {
        changes(differences.into_iter())
    };
    let site = sites.entry((&snapshot.namespace, snapshot.snapshotter)).or_insert_with(|| {
        Arc::new(Site {
            namespace: snapshot.namespace.clone(),
            snapshotter: snapshotter.name.clone(),
            home: home.clone(),
            format: snapshotter.format,
            rootless: inventory.runtime.is_rootless,
            idmap: evidence.idmap.clone(),
        })
    });
    let mut job = SnapshotJob {
        snapshot: id,
        site: site.clone(),
        chain_id: snapshot.chain_id,
        backend_key: snapshot.record.backend_key.clone(),
        id: backend.id,
        created: backend.created,
        folder,
        tree: tree.clone(),
        layer: snapshot.diff_id,
        copies: SmallMap::new(),
        files: BTreeMap::new(),
        rebuild,
        changes,
        own_links: HashMap::new(),
        images: image_ids(inventory, &snapshot.images),
        containers: dependents.containers(id),
    };
    links::replace_shared_files(&mut job);
    links::add_other_names(&mut job, &accepted_paths);
    job.changes.sort_unstable_by(parents_first);
    job.changes.dedup();

    if has_unknown_owner(&job) {
        return Ok(Verdict::UnknownOwners);
    }
    Ok(Verdict::Mend(Box::new(job)))
}

fn damage(files: &Files, differences: &[&Difference]) -> Option<Damage> {
    match files {
        Files::Lost(Loss::Directory { .. }) => return Some(Damage::Directory),
        Files::Lost(_) => return Some(Damage::BeyondFiles),
        Files::Unreadable { failure, .. } if failure.is_damage() => return Some(Damage::Directory),
        Files::Open(folder) if differences.iter().any(|own| is_in_bad_directory(folder, own)) => {
            return Some(Damage::Directory);
        }
        _ => {}
    }
    if differences.iter().any(|own| own.is_damage()) { Some(Damage::Paths) } else { None }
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
fn changes<'a>(differences: impl ExactSizeIterator<Item = &'a Difference>) -> Vec<Change> {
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

fn has_unknown_owner(job: &SnapshotJob) -> bool {
    for (path, remedy) in &job.changes {
        if matches!(remedy, Remedy::Restore | Remedy::SetMetadata)
            && let Some(node) = job.tree.node(path)
            && job.site.idmap.outward(job.tree.meta(&node)).is_none()
        {
            return true;
        }
    }
    false
}
