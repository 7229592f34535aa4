//! Files that have several names.

use std::collections::{HashMap, HashSet};

use imgverify_core::diff::difference::Remedy;
use imgverify_engine::{fs::path, layer::listing::Action, rootfs::tree::Node};
use rustix::fs::{self, AtFlags, Stat};

use super::accepted::AcceptedPaths;
use crate::plan::work::{Change, SnapshotJob, parents_first};

/// The inode number, and how many names the inode has.
// The types of these fields differ between architectures.
#[allow(clippy::unnecessary_cast)]
pub(crate) fn links_of(stat: &Stat) -> (u64, u64) {
    (stat.st_ino as u64, stat.st_nlink as u64)
}

/// A mode or an owner belongs to the inode. So a file with a name that its layer does not give it,
/// which may be in another snapshot or on the host, is replaced and not changed.
pub(super) fn replace_shared_files(job: &mut SnapshotJob) {
    let mut linked = Vec::new();
    for (index, (path, remedy)) in job.changes.iter().enumerate() {
        if *remedy == Remedy::SetMetadata
            && let Some(body) = job.body(path)
            && let Some((inode, links @ 2..)) = links_at(job, path)
        {
            linked.push((index, body, inode, links));
        }
    }
    if linked.is_empty() {
        return;
    }

    // The layer's number of names is not enough: one of them may lead to another inode by now.
    let bodies: HashSet<_> = linked.iter().map(|(_, body, ..)| *body).collect();
    let mut own_names: HashMap<_, u64> = HashMap::new();
    job.tree.walk(|parent, name, node| {
        if let Node::Leaf { inode: body, .. } = node
            && bodies.contains(body)
            && let Some((inode, _)) = links_at(job, &path::join(parent, name))
        {
            *own_names.entry((*body, inode)).or_default() += 1;
        }
    });

    let lowest = lowest_layer(job);
    for (index, body, inode, links) in linked {
        if own_names.get(&(body, inode)) == Some(&links) {
            job.own_links.insert(inode, links);
            continue;
        }
        let (path, remedy) = &mut job.changes[index];
        let is_inherited = job.tree.node(path).is_some_and(|own| usize::from(own.layer()) < lowest);
        *remedy = if is_inherited { Remedy::Remove } else { Remedy::Restore };
    }
}

fn links_at(job: &SnapshotJob, path: &[u8]) -> Option<(u64, u64)> {
    let (parent, name) = path::split(path);
    let stat = fs::statat(job.folder.open(parent).ok()?, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    Some(links_of(&stat))
}

/// The position of the lowest layer whose files are in the snapshot's own directory.
fn lowest_layer(job: &SnapshotJob) -> usize {
    if job.site.format.is_layered() { job.top_layer().into() } else { 0 }
}

/// A new file has a new inode, so every other name of a file that is restored is linked again too,
/// unless what is there now is `accepted`.
pub(super) fn add_other_names(job: &mut SnapshotJob, accepted: &AcceptedPaths<'_>) {
    let lowest = lowest_layer(job);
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
            let change: Change = (path::join(parent, name).into(), Remedy::Restore);
            if planned.binary_search_by(|own| parents_first(own, &change)).is_err()
                && !accepted.covers(&change.0)
            {
                added.push(change);
            }
        }
    });
    planned.reserve_exact(added.len());
    planned.extend(added);
    job.changes = planned;
}
