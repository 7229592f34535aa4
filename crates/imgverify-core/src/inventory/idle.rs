//! The images that no container uses.

use std::collections::{BTreeMap, HashMap, HashSet};

use imgverify_engine::Digest;

use super::{ImageId, Inventory, records::ImageRecord};

impl Inventory {
    /// By id, the images of `namespace` that no container was made from.
    pub fn idle_images(&self, namespace: &str) -> BTreeMap<Digest, Vec<ImageId>> {
        let images = || self.images.iter().filter(|(_, image)| image.namespace == namespace);
        let mut used = HashSet::new();
        for container in self.containers.values().iter().filter(|own| own.namespace == namespace) {
            used.extend(container.image.map(|id| self.images[id].content.id));
        }
        // The records also have the containers of the snapshotters that are not checked.
        let records = self.records.namespaces.get(namespace).into_iter();
        let named: HashSet<_> =
            records.flat_map(|own| &own.containers).map(|own| &own.image).collect();
        for (_, image) in images() {
            if image.records.iter().any(|record| named.contains(&record.name)) {
                used.insert(image.content.id);
            }
        }
        let mut idle: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, image) in images().filter(|(_, image)| !used.contains(&image.content.id)) {
            idle.entry(image.content.id).or_default().push(id);
        }
        idle
    }

    /// Whether the kubelet spares it.
    pub fn is_pinned(&self, image: ImageId) -> bool {
        self.is_sandbox_image(image) || self.images[image].records.iter().any(|own| own.is_pinned)
    }

    /// Whether CRI starts each pod's sandbox from it.
    pub(crate) fn is_sandbox_image(&self, image: ImageId) -> bool {
        let has_name = |own: &ImageRecord| Some(&own.name) == self.runtime.sandbox_image.as_ref();
        self.images[image].records.iter().any(has_name)
    }

    /// The bytes of the blobs and snapshots that `images` have, and no other image.
    pub fn bytes_only_of(&self, images: &[ImageId]) -> u64 {
        let images: HashSet<_> = images.iter().collect();
        let (mut own, mut shared) = (HashMap::new(), HashSet::new());
        for (id, image) in self.images.iter() {
            let recorded = &self.namespace(&image.namespace).content;
            for blob in image.content.blobs().filter(|blob| recorded.contains_key(&blob.digest)) {
                if images.contains(&id) {
                    own.insert(blob.digest, blob.size);
                } else {
                    shared.insert(blob.digest);
                }
            }
        }
        own.retain(|digest, _| !shared.contains(digest));
        let mut bytes = own.into_values().fold(0, u64::saturating_add);
        for snapshot in self.snapshots.values().iter().filter(|own| !own.images.is_empty()) {
            if snapshot.images.iter().all(|id| images.contains(id)) {
                bytes = bytes.saturating_add(snapshot.backend.as_ref().map_or(0, |own| own.bytes));
            }
        }
        bytes
    }
}
