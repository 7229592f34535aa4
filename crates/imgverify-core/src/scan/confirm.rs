//! Live nodes move. Before anything is reported, the records are read again, and the problems
//! whose subject has gone from them in the meantime are withdrawn.

use std::collections::{BTreeSet, HashMap, HashSet};

use imgverify_engine::Result;

use crate::{
    checks::{
        coverage::findings::Gap,
        databases::read::GRACE,
        problem::{Kind, Problem, Subject},
    },
    containerd::{Containerd, inventory, transactions},
    inventory::{
        ContainerId, Image, ImageId, Inventory, SnapshotId,
        records::{ImageRecord, Records, SnapshotRecord},
    },
};

/// What has become of an inventory since it was read.
#[derive(Debug, Default)]
pub struct RecordChanges {
    pub(crate) removed_images: HashSet<ImageId>,
    pub(crate) removed_containers: HashSet<ContainerId>,
    /// Those that are gone, or that only removed or changed images had.
    pub removed_snapshots: HashSet<SnapshotId>,
    /// Images that have problems, and whose blobs or snapshots have come or gone.
    pub(crate) changed_images: BTreeSet<ImageId>,
}

/// The records are read only if a problem depends on them.
pub(crate) fn changes(
    containerd: &Containerd,
    inventory: &Inventory,
    problems: &[Problem],
) -> Result<RecordChanges> {
    if inventory.is_inferred() || !problems.iter().any(needs_confirming) {
        return Ok(RecordChanges::default());
    }
    // A container's snapshot is removed just before its record.
    let is_of_own_snapshot = |problem: &Problem| matches!(&problem.kind, Kind::Container(_, own) if own.is_of_own_snapshot());
    if problems.iter().any(is_of_own_snapshot) {
        std::thread::sleep(GRACE);
    }
    if transactions::are_current(&inventory.records) {
        return Ok(compare(inventory, problems, &inventory.records));
    }
    let now = inventory::fresh_records(containerd, inventory)?;
    Ok(compare(inventory, problems, &now))
}

fn needs_confirming(problem: &Problem) -> bool {
    match problem.subject {
        Subject::Node => false,
        Subject::Containers(_) => true,
        Subject::Images(_) | Subject::Snapshot(_) => !problem.kind.is_note(),
    }
}

fn compare(inventory: &Inventory, problems: &[Problem], now: &Records) -> RecordChanges {
    let mut images: HashMap<(&str, &str), &ImageRecord> = HashMap::new();
    let mut containers = HashSet::new();
    for (name, namespace) in &now.namespaces {
        images.extend(namespace.images.iter().map(|own| ((&**name, &*own.name), own)));
        containers.extend(namespace.containers.iter().map(|own| (name, &own.id, own.created)));
    }

    let mut changes = RecordChanges::default();
    for (id, image) in inventory.images.iter() {
        let remains = |record: &ImageRecord| {
            images.get(&(&*image.namespace, &*record.name)).is_some_and(|own| own.is(record))
        };
        if !image.records.iter().any(remains) {
            changes.removed_images.insert(id);
        }
    }
    for (id, own) in inventory.containers.iter() {
        if !containers.contains(&(&own.namespace, &own.id, own.recorded_at)) {
            changes.removed_containers.insert(id);
        }
    }

    let confirmed = problems.iter().filter(|problem| needs_confirming(problem));
    let suspects: BTreeSet<_> = confirmed.flat_map(|problem| problem.images(inventory)).collect();
    for id in suspects {
        if !changes.removed_images.contains(&id)
            && has_changed(inventory, &inventory.images[id], now)
        {
            changes.changed_images.insert(id);
        }
    }
    for (id, snapshot) in inventory.snapshots.iter() {
        let is_removed = if snapshot.images.is_empty() {
            let name = &inventory.snapshotter_of(id).name;
            let key = snapshot.chain_id.to_string();
            snapshot_state(now, &snapshot.namespace, name, &key) != Some((&*snapshot.record, true))
        } else {
            !snapshot.images.iter().any(|image| changes.is_steady(*image))
        };
        if is_removed {
            changes.removed_snapshots.insert(id);
        }
    }
    changes
}

fn has_changed(inventory: &Inventory, image: &Image, now: &Records) -> bool {
    let before = inventory.namespace(&image.namespace);
    let Some(after) = now.namespaces.get(&image.namespace) else { return true };
    for blob in image.content.blobs().chain(&image.content.documents) {
        if before.content.contains_key(&blob.digest) != after.content.contains_key(&blob.digest) {
            return true;
        }
    }
    for snapshotter in inventory.snapshotters.values() {
        for layer in &image.content.layers {
            let key = layer.chain_id.to_string();
            let state =
                |records| snapshot_state(records, &image.namespace, &snapshotter.name, &key);
            if state(&inventory.records) != state(now) {
                return true;
            }
        }
    }
    false
}

/// A snapshot's record in meta.db, and whether its snapshotter has one too.
fn snapshot_state<'a>(
    records: &'a Records,
    namespace: &str,
    snapshotter: &str,
    key: &str,
) -> Option<(&'a SnapshotRecord, bool)> {
    let record = records.namespaces.get(namespace)?.snapshot(snapshotter, key)?;
    Some((record, records.backend(snapshotter, record).is_some()))
}

impl RecordChanges {
    /// Whether the image is still there, as it was when it was checked.
    pub(crate) fn is_steady(&self, image: ImageId) -> bool {
        !self.removed_images.contains(&image) && !self.changed_images.contains(&image)
    }

    /// Withdraws the problems whose subject is gone. What was found of a changed image cannot be
    /// trusted, so that image becomes a gap.
    pub(crate) fn confirm(
        &self,
        inventory: &Inventory,
        mut problems: Vec<Problem>,
    ) -> Vec<Problem> {
        problems.retain_mut(|problem| match &mut problem.subject {
            Subject::Node => true,
            Subject::Snapshot(id) => !self.removed_snapshots.contains(id),
            Subject::Images(ids) => {
                ids.retain(|id| self.is_steady(*id));
                !ids.is_empty()
            }
            Subject::Containers(ids) => {
                ids.retain(|id| {
                    let image = inventory.containers[*id].image;
                    let has_changed = image.is_some_and(|own| self.changed_images.contains(&own));
                    !has_changed && !self.removed_containers.contains(id)
                });
                !ids.is_empty()
            }
        });
        if !self.changed_images.is_empty() {
            let images = self.changed_images.iter().copied().collect();
            problems.push(Problem::of_images(images, Kind::Gap(Gap::ImagesKeptChanging)));
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        inventory::fixture::{Fixture, diff_id},
        inventory::records::{CRI_NAMESPACE, Namespace},
    };

    /// The subjects that stand, of one problem each for the image `app`, the layers `base` and
    /// `app`, and the pod `web`.
    fn confirmed(change: fn(&mut Namespace)) -> Vec<&'static str> {
        let inventory = Fixture::usual().link();
        let subjects = [
            ("image", Subject::Images(vec![inventory.image_named("app")])),
            ("base", Subject::Snapshot(inventory.snapshot_of_layer("base"))),
            ("top", Subject::Snapshot(inventory.snapshot_of_layer("app"))),
            ("pod", Subject::Containers(vec![inventory.container_named("web-0")])),
        ];
        let problem = |(_, subject): &(_, Subject)| Problem {
            kind: Kind::Gap(Gap::LayerDiscarded),
            subject: subject.clone(),
        };
        let problems: Vec<_> = subjects.iter().map(problem).collect();
        let mut now = inventory.records.clone();
        change(now.namespaces.get_mut(CRI_NAMESPACE).unwrap());

        let name = |problem: Problem| match problem.kind {
            Kind::Gap(Gap::ImagesKeptChanging) => "changing",
            _ => subjects.iter().find(|(_, subject)| *subject == problem.subject).unwrap().0,
        };
        let changes = compare(&inventory, &problems, &now);
        changes.confirm(&inventory, problems).into_iter().map(name).collect()
    }

    #[test]
    fn a_problem_goes_with_its_subject() {
        assert_eq!(confirmed(|_| {}), ["image", "base", "top", "pod"]);
        assert_eq!(confirmed(|now| now.containers.clear()), ["image", "base", "top"]);
        assert_eq!(confirmed(|now| now.containers[0].created += 1), ["image", "base", "top"]);
        assert_eq!(confirmed(|now| now.images[0].created += 1), ["base", "pod"]);
        assert_eq!(confirmed(|now| now.images.clear()), ["pod"]);
    }

    #[test]
    fn an_image_that_changes_becomes_a_gap() {
        let discard = |now: &mut Namespace| now.content.retain(|blob, _| *blob != diff_id("app"));
        assert_eq!(confirmed(discard), ["base", "changing"]);
    }
}
