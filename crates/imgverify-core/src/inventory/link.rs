//! Links images, snapshots and containers to each other. It reads nothing but the records.

use std::collections::{BTreeMap, HashMap};

use imgverify_engine::Digest;

use super::{
    SnapshotterId,
    ids::{ContainerId, ImageId, SnapshotId},
    model::{Container, Image, Inventory, Snapshot},
};

/// A snapshot's namespace, snapshotter and chain ID.
pub(crate) type SnapshotKey = (String, SnapshotterId, Digest);

pub(crate) fn snapshot_index(inventory: &Inventory) -> HashMap<SnapshotKey, SnapshotId> {
    let mut index = HashMap::new();
    for (id, snapshot) in inventory.snapshots.iter() {
        index.insert((snapshot.namespace.clone(), snapshot.snapshotter, snapshot.chain_id), id);
    }
    index
}

/// Adds `images`, and the snapshots that their layers have.
pub(crate) fn add_images(inventory: &mut Inventory, images: Vec<Image>) {
    let mut known = snapshot_index(inventory);
    for image in images {
        let id = inventory.images.push(image);
        for snapshotter in inventory.snapshotters.ids() {
            let chain = add_chain(inventory, &mut known, id, snapshotter);
            inventory.images[id].chains.push(chain);
        }
    }
}

fn add_chain(
    inventory: &mut Inventory,
    known: &mut HashMap<SnapshotKey, SnapshotId>,
    image: ImageId,
    snapshotter: SnapshotterId,
) -> Vec<SnapshotId> {
    let Inventory { records, snapshotters, images, snapshots, .. } = inventory;
    let name = &snapshotters[snapshotter].name;
    let namespace = &images[image].namespace;
    let mut chain = Vec::new();
    for layer in &images[image].content.layers {
        let key = layer.chain_id.to_string();
        let Some(record) = records.namespaces[namespace].snapshot(name, &key) else { break };
        let id =
            *known.entry((namespace.clone(), snapshotter, layer.chain_id)).or_insert_with(|| {
                snapshots.push(Snapshot {
                    namespace: namespace.clone(),
                    snapshotter,
                    chain_id: layer.chain_id,
                    diff_id: layer.diff_id,
                    blob: Some(layer.blob),
                    parent: chain.last().copied(),
                    record: record.clone(),
                    backend: records.backend(name, record).cloned(),
                    images: Vec::new(),
                    containers: Vec::new(),
                })
            });
        snapshots[id].images.push(image);
        chain.push(id);
    }
    chain
}

/// Adds those of `containers` that are in the scope. `of_images` says that the user named images,
/// which selects their containers too.
pub(crate) fn add_containers(
    inventory: &mut Inventory,
    containers: Vec<Container>,
    of_images: bool,
) {
    let snapshots = snapshot_index(inventory);
    let images = ImageIndex::new(inventory);
    for mut container in containers {
        if let Some(own) = &container.snapshot {
            let mut snapshotters = inventory.snapshotters.iter();
            let found = snapshotters.find(|(_, snapshotter)| snapshotter.name == own.snapshotter);
            container.snapshotter = found.map(|(id, _)| id);
            if container.snapshotter.is_none() && inventory.scope.snapshotter.is_some() {
                continue;
            }
        }
        container.base = base_of(inventory, &snapshots, &container);
        container.image = images.image_of(inventory, &container);

        let scope = &inventory.scope;
        let has_named_image = of_images && container.image.is_some();
        if !scope.some_images || has_named_image || scope.names_pod_of(&container) {
            inventory.containers.push(container);
        }
    }
    link_attempts(inventory);
    inventory.snapshots.shrink_to_fit();
    inventory.containers.shrink_to_fit();

    for id in inventory.containers.ids() {
        let container = &inventory.containers[id];
        if !container.is_current() {
            continue;
        }
        if let Some(image) = container.image {
            inventory.images[image].containers.push(id);
        }
        if let Some(base) = container.base {
            for snapshot in inventory.visible_from(base) {
                inventory.snapshots[snapshot].containers.push(id);
            }
        }
    }
}

fn base_of(
    inventory: &Inventory,
    snapshots: &HashMap<SnapshotKey, SnapshotId>,
    container: &Container,
) -> Option<SnapshotId> {
    let (own, snapshotter) = (container.snapshot.as_ref()?, container.snapshotter?);
    for (key, _) in inventory.namespace(&container.namespace).ancestry(&own.snapshotter, &own.key) {
        if let Ok(chain_id) = key.parse()
            && let Some(id) = snapshots.get(&(container.namespace.clone(), snapshotter, chain_id))
        {
            return Some(*id);
        }
    }
    None
}

#[derive(Default)]
struct ImageIndex {
    by_id: HashMap<Digest, Vec<ImageId>>,
    by_name: HashMap<String, Vec<ImageId>>,
}

impl ImageIndex {
    fn new(inventory: &Inventory) -> Self {
        let mut index = Self::default();
        for (id, image) in inventory.images.iter() {
            index.by_id.entry(image.content.id).or_default().push(id);
            // What Docker calls an image's id is the digest of its index or manifest.
            if let Some(target) = image.records.first().and_then(|record| record.target.sha256())
                && target != image.content.id
            {
                index.by_id.entry(target).or_default().push(id);
            }
            for name in image.names() {
                index.by_name.entry(name).or_default().push(id);
            }
        }
        index
    }

    fn image_of(&self, inventory: &Inventory, container: &Container) -> Option<ImageId> {
        // A tag can move, so the name counts only where CRI has not recorded an id.
        let candidates = match container.details.image_id {
            Some(id) => self.by_id.get(&id)?,
            None => self.by_name.get(&container.image_name)?,
        };
        let mut candidates = candidates.clone();
        candidates.retain(|id| inventory.images[*id].namespace == container.namespace);
        // One name can have several platforms. The one whose snapshots the container has wins.
        candidates
            .into_iter()
            .max_by_key(|id| inventory.images[*id].tops().any(|top| Some(top) == container.base))
    }
}

/// Chains the attempts of each container of each pod, in order.
fn link_attempts(inventory: &mut Inventory) {
    let mut slots: BTreeMap<_, Vec<ContainerId>> = BTreeMap::new();
    for (id, container) in inventory.containers.iter() {
        let label = &container.details.label;
        if let Some(slot) = label.pod_uid.clone().zip(label.name.clone()) {
            slots.entry(slot).or_default().push(id);
        }
    }
    for mut attempts in slots.into_values() {
        attempts.sort_by_key(|id| {
            let details = &inventory.containers[*id].details;
            (details.attempt, details.created)
        });
        for pair in attempts.windows(2) {
            inventory.containers[pair[0]].next_attempt = Some(pair[1]);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::inventory::fixture::Fixture;

    #[test]
    fn a_shared_layer_is_one_snapshot_that_knows_all_above_it() {
        let mut fixture = Fixture::usual();
        fixture.add_container("job", 0, "sibling");
        let inventory = fixture.link();
        let images = ["app", "sibling"].map(|name| inventory.image_named(name));
        let containers = ["web-0", "job-0"].map(|id| inventory.container_named(id));
        let [base, app] = ["base", "app"].map(|layer| inventory.snapshot_of_layer(layer));

        assert_eq!(inventory.snapshots.values().len(), 2);
        assert_eq!(inventory.snapshots[base].images, images);
        assert_eq!(inventory.snapshots[base].containers, containers);
        assert_eq!(inventory.snapshots[app].parent, Some(base));
        assert_eq!(inventory.snapshots[app].containers, containers[..1]);
        assert_eq!(inventory.containers[containers[1]].image, Some(images[1]));
    }

    #[test]
    fn only_the_latest_attempt_counts() {
        let mut fixture = Fixture::usual();
        fixture.add_container("web", 2, "app");
        fixture.add_container("web", 1, "app");
        let inventory = fixture.link();
        let attempts = ["web-0", "web-1", "web-2"].map(|id| inventory.container_named(id));
        let next = attempts.map(|id| inventory.containers[id].next_attempt);
        assert_eq!(next, [Some(attempts[1]), Some(attempts[2]), None]);
        assert_eq!(inventory.images[inventory.image_named("app")].containers, attempts[2..]);
    }

    #[test]
    fn a_named_pod_leaves_the_others_out() {
        for (typed, expected) in
            [("web", &["web-0"][..]), ("default/job", &["job-0"]), ("other/web", &[])]
        {
            let mut fixture = Fixture::usual();
            fixture.add_container("job", 0, "app");
            fixture.inventory.scope.pods = vec![typed.into()];
            fixture.inventory.scope.some_images = true;
            let inventory = fixture.link();
            let ids: Vec<_> = inventory.containers.values().iter().map(|own| &own.id).collect();
            assert_eq!(ids, expected, "{typed}");
        }
    }
}
