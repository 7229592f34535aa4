//! Opens the blob of each layer that is unpacked. An open file outlasts the garbage collection
//! that discards it, which can come milliseconds after the last commit of a pull.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    path::Path,
    time::{Duration, Instant},
};

use imgverify_engine::{
    Digest,
    oci::image::{Document, json},
};

use super::MOST_TRACKED;
use crate::containerd::content::{self, ManifestLayer};

/// An unpack that takes longer may have lost its client. If it ends after all, its blob is opened then.
const LONGEST_UNPACK: Duration = Duration::from_secs(600);
/// It allows 2 KiB for each of 127 layers. Decoding a large SBOM would cost the watch its small size.
const LARGEST_MANIFEST: u64 = 256 << 10;

pub struct HeldLayer {
    pub diff_id: Digest,
    pub blob: File,
}

struct Unpack {
    chain_id: Digest,
    began: Instant,
    /// A pull prepares the snapshot while the blob is still on its way.
    layer: Option<HeldLayer>,
}

pub(super) struct Unpacks<'a> {
    root: &'a Path,
    /// Without a cache to fill, no blob is opened.
    holds_layers: bool,
    /// By the key of the active snapshot.
    under_way: HashMap<String, Unpack>,
    /// Each blob of the store that has been inspected, with its layers if it is a manifest.
    blobs: HashMap<Digest, Vec<ManifestLayer>>,
}

impl<'a> Unpacks<'a> {
    pub(super) fn new(root: &'a Path, holds_layers: bool) -> Self {
        Self { root, holds_layers, under_way: HashMap::new(), blobs: HashMap::new() }
    }

    /// Inspects the blobs that have come since the last call. An event names only a chain ID, and
    /// an image may get its record after its unpack, so only the manifests lead to the blob.
    pub(super) fn read_manifests(&mut self) {
        if !self.holds_layers {
            return;
        }
        let present: HashSet<Digest> = content::files(self.root).into_iter().collect();
        self.blobs.retain(|digest, _| present.contains(digest));
        for digest in present {
            if self.blobs.contains_key(&digest) {
                continue;
            }
            let document = small_document(self.root, digest).unwrap_or_default();
            if document.layers.is_empty() {
                self.blobs.insert(digest, Vec::new());
            } else if let Some(layers) = content::layers_of(self.root, &document) {
                // One whose config has not come yet is read again.
                self.blobs.insert(digest, layers);
            }
        }
    }

    /// The key of an unpack is `extract-UNIQUE CHAIN_ID`.
    pub(super) fn prepared(&mut self, key: String, now: Instant) {
        let chain_id = key.rsplit_once(' ').and_then(|(_, last)| last.parse().ok());
        if let Some(chain_id) = chain_id
            && self.under_way.len() < MOST_TRACKED
        {
            self.read_manifests();
            let layer = open(self.root, &self.blobs, chain_id);
            self.under_way.insert(key, Unpack { chain_id, began: now, layer });
        }
    }

    pub(super) fn removed(&mut self, key: &str) {
        self.under_way.remove(key);
    }

    /// The layer of the snapshot `name`, which was prepared as `key`.
    pub(super) fn committed(&mut self, key: &str, name: &str) -> Option<HeldLayer> {
        let held = self.under_way.remove(key).and_then(|unpack| unpack.layer);
        let chain_id = name.parse().ok()?;
        held.or_else(|| open(self.root, &self.blobs, chain_id)).or_else(|| {
            self.read_manifests();
            open(self.root, &self.blobs, chain_id)
        })
    }

    pub(super) fn tick(&mut self, now: Instant) {
        self.under_way.retain(|_, unpack| now < unpack.began + LONGEST_UNPACK);
        for unpack in self.under_way.values_mut().filter(|unpack| unpack.layer.is_none()) {
            unpack.layer = open(self.root, &self.blobs, unpack.chain_id);
        }
    }
}

fn small_document(root: &Path, digest: Digest) -> Option<Document> {
    if content::blob_path(root, digest).symlink_metadata().ok()?.len() > LARGEST_MANIFEST {
        return None;
    }
    json::decode(&content::read_json(root, digest)?).ok()
}

/// Manifests may have one layer in different compressions. Any that is there will do.
fn open(
    root: &Path,
    blobs: &HashMap<Digest, Vec<ManifestLayer>>,
    chain_id: Digest,
) -> Option<HeldLayer> {
    for layer in blobs.values().flatten().filter(|layer| layer.chain_id == chain_id) {
        if let Some(blob) = &layer.blob
            && layer.is_tar
            && let Ok((blob, _)) = content::open(root, blob.digest)
        {
            return Some(HeldLayer { diff_id: layer.diff_id, blob });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::{fs, io::read_to_string};

    use serde_json::json;

    use super::*;

    #[test]
    fn a_blob_that_was_there_for_one_tick_is_held() {
        let root = tempfile::tempdir().unwrap();
        let path = |text: &str| content::blob_path(root.path(), Digest::of(text.as_bytes()));
        let put = |text: &str| fs::write(path(text), text).unwrap();
        let descriptor = |text: &str| {
            let (digest, kind) =
                (Digest::of(text.as_bytes()), "application/vnd.oci.image.layer.v1.tar");
            json!({"digest": digest.to_string(), "size": text.len(), "mediaType": kind})
        };
        let chain_id = Digest::of(b"layer").to_string();
        let config = json!({"rootfs": {"diff_ids": [chain_id]}}).to_string();
        fs::create_dir_all(path("").parent().unwrap()).unwrap();
        put(&json!({"config": descriptor(&config), "layers": [descriptor("layer")]}).to_string());

        let (mut unpacks, now) = (Unpacks::new(root.path(), true), Instant::now());
        unpacks.read_manifests();
        put(&config);
        let [done, failed] = [1, 2].map(|number| format!("extract-{number} {chain_id}"));
        for key in [&done, &failed, &format!("extract-3 {chain_id}"), "a-container"] {
            unpacks.prepared(key.into(), now);
        }
        put("layer");
        unpacks.tick(now);
        fs::remove_file(path("layer")).unwrap();

        let held = unpacks.committed(&done, &chain_id).unwrap();
        assert_eq!(read_to_string(held.blob).unwrap(), "layer");
        unpacks.removed(&failed);
        assert_eq!(unpacks.under_way.len(), 1);
        unpacks.tick(now + LONGEST_UNPACK);
        assert!(unpacks.under_way.is_empty());

        put("layer");
        assert!(Unpacks::new(root.path(), true).committed("unseen", &chain_id).is_some());
        assert!(Unpacks::new(root.path(), false).committed("unseen", &chain_id).is_none());
    }
}
