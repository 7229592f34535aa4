//! The indexes and manifests in a content store, found with no record to name them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use imgverify_engine::{
    Digest, Platform,
    oci::{
        digest,
        image::{self, Descriptor, Document, json},
    },
};

use super::schema::CONTENT_LABEL;
use crate::containerd::content;

/// Only those that hash right.
#[derive(Default)]
pub(super) struct Documents {
    indexes: BTreeMap<Digest, Index>,
    manifests: BTreeMap<Digest, Manifest>,
}

struct Index {
    descriptor: Descriptor,
    children: Vec<Descriptor>,
}

pub(super) struct Manifest {
    descriptor: Descriptor,
    pub(super) config: Digest,
    /// Absent if the config is not there, or is no image's.
    pub(super) platform: Option<Platform>,
    /// Its layers and other blobs.
    blobs: Vec<Descriptor>,
    /// Lowest first. Empty if the config is not there.
    pub(super) layers: Vec<Layer>,
}

#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub(super) blob: Digest,
    pub(super) size: u64,
    pub(super) diff_id: Digest,
    pub(super) chain_id: Digest,
    pub(super) parent: Option<Digest>,
}

impl Documents {
    pub(super) fn read(root: &Path, blobs: &BTreeSet<Digest>) -> Self {
        let mut documents = Self::default();
        for digest in blobs.iter().copied() {
            let Some(bytes) = content::read_json(root, digest) else { continue };
            let Ok(document) = json::decode::<Document>(&bytes) else { continue };
            let describe = |usual: &str| {
                let stated = &document.media_type;
                let media_type = if stated.is_empty() { usual } else { stated };
                Descriptor::new(media_type, digest, bytes.len() as i64)
            };
            if !document.manifests.is_empty() {
                let descriptor = describe("application/vnd.oci.image.index.v1+json");
                documents
                    .indexes
                    .insert(digest, Index { descriptor, children: document.manifests });
            } else if let Some(config) = document.config.as_ref().and_then(Descriptor::sha256) {
                let descriptor = describe("application/vnd.oci.image.manifest.v1+json");
                let bytes = content::read_json(root, config).unwrap_or_default();
                let layers = layers(&document.layers, image::diff_ids(&bytes));
                let platform = image::platform(&bytes);
                let manifest =
                    Manifest { descriptor, config, platform, blobs: document.layers, layers };
                documents.manifests.insert(digest, manifest);
            }
        }
        documents
    }

    pub(super) fn manifests(&self) -> impl Iterator<Item = (&Digest, &Manifest)> {
        self.manifests.iter()
    }

    pub(super) fn manifest(&self, digest: Digest) -> Option<&Manifest> {
        self.manifests.get(&digest)
    }

    pub(super) fn descriptor(&self, digest: Digest) -> Option<&Descriptor> {
        let index = self.indexes.get(&digest).map(|index| &index.descriptor);
        index.or(self.manifest(digest).map(|manifest| &manifest.descriptor))
    }

    /// What a document names, each with the label by which containerd would keep it.
    pub(super) fn children(&self, digest: Digest) -> Vec<(String, Digest)> {
        let mut children = Vec::new();
        let mut add = |kind: &str, descriptors: &[Descriptor]| {
            for (position, descriptor) in descriptors.iter().enumerate() {
                let label = format!("{CONTENT_LABEL}.{kind}.{position}");
                children.extend(descriptor.sha256().map(|child| (label, child)));
            }
        };
        if let Some(index) = self.indexes.get(&digest) {
            add("m", &index.children);
        } else if let Some(manifest) = self.manifest(digest) {
            add("l", &manifest.blobs);
            children.push((format!("{CONTENT_LABEL}.config"), manifest.config));
        }
        children
    }

    /// `targets` and all that is below them, whether it is there or not.
    pub(super) fn below(&self, targets: impl IntoIterator<Item = Digest>) -> BTreeSet<Digest> {
        let mut pending = Vec::from_iter(targets);
        let mut reached = BTreeSet::new();
        while let Some(digest) = pending.pop() {
            if reached.insert(digest) {
                pending.extend(self.children(digest).into_iter().map(|(_, child)| child));
            }
        }
        reached
    }

    /// The manifests below `targets`.
    pub(super) fn manifests_below(
        &self,
        targets: impl IntoIterator<Item = Digest>,
    ) -> Vec<&Manifest> {
        self.below(targets).into_iter().filter_map(|digest| self.manifest(digest)).collect()
    }

    /// What an image could have as its target: each index of platforms, and then each manifest.
    /// The index of an archive lists several images, and names no platform or one twice.
    pub(super) fn targets(&self) -> Vec<Digest> {
        let mut targets = Vec::new();
        for (digest, index) in &self.indexes {
            let mut platforms = BTreeSet::new();
            let is_one_image = index.children.iter().all(|child| match child.platform() {
                Some(platform) => platform.is_attestation() || platforms.insert(platform),
                None => false,
            });
            if is_one_image {
                targets.push(*digest);
            }
        }
        targets.extend(self.manifests.keys());
        targets
    }
}

fn layers(blobs: &[Descriptor], diff_ids: Vec<Digest>) -> Vec<Layer> {
    let mut layers: Vec<Layer> = Vec::new();
    for (descriptor, diff_id) in blobs.iter().filter(|blob| blob.is_layer()).zip(diff_ids) {
        let (Some(blob), Ok(size)) = (descriptor.sha256(), descriptor.size.try_into()) else {
            break;
        };
        let parent = layers.last().map(|below| below.chain_id);
        let chain_id = digest::chain_id(parent, diff_id);
        layers.push(Layer { blob, size, diff_id, chain_id, parent });
    }
    layers
}
