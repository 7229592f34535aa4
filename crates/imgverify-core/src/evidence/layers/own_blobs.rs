//! Checks the blobs that the node's manifests name.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use imgverify_engine::{
    Digest, Result,
    fs::disk::ReadFailure,
    layer::{Scan, cached::CachedBlob},
    oci::image::{Blob, Problem},
    source::Received,
};

use super::{BadBlob, LayerReader, needed::Needed};
use crate::{
    containerd::content,
    evidence::{
        blobs::{BlobCopy, Unread},
        context::Context,
        history::Skipped,
    },
    inventory::{BlobFault, ImageId},
};

/// A blob that containerd has a record of.
pub(crate) struct RecordedBlob {
    pub(crate) blob: Blob,
    /// That of its layer, if it is one.
    pub(crate) diff_id: Option<Digest>,
    images: Vec<ImageId>,
}

/// Where a blob's record and its file agree on a size, a descriptor with another is the one at
/// fault. That gives a warning in `misstated`.
pub(crate) fn recorded_blobs(
    context: &Context<'_>,
    misstated: &mut Vec<(ImageId, Problem)>,
) -> BTreeMap<Digest, RecordedBlob> {
    let inventory = context.inventory;
    let root = &inventory.runtime.root;
    let mut blobs = BTreeMap::new();
    for (id, image) in inventory.images.iter() {
        let namespace = inventory.namespace(&image.namespace);
        for blob in image.content.blobs() {
            let Some(record) = namespace.content.get(&blob.digest) else { continue };
            let mut blob = *blob;
            if let Some(warning) = blob.misstated_size(record.size)
                && content::open(root, blob.digest).is_ok_and(|(_, size)| size == record.size)
            {
                blob.size = record.size;
                misstated.push((id, warning));
            }
            let new = || RecordedBlob { blob, diff_id: None, images: Vec::new() };
            blobs.entry(blob.digest).or_insert_with(new).images.push(id);
        }
    }
    for layer in inventory.images.values().iter().flat_map(|image| &image.content.layers) {
        if let Some(recorded) = blobs.get_mut(&layer.blob.digest) {
            recorded.diff_id.get_or_insert(layer.diff_id);
        }
    }
    blobs
}

impl LayerReader<'_> {
    /// A wrong size needs no hash to prove it.
    pub(crate) fn has_right_size(&mut self, recorded: &RecordedBlob) -> bool {
        let fault = match content::open(&self.context.containerd.root, recorded.blob.digest) {
            Ok((_, size)) => BlobFault::of_file(&recorded.blob, size, None),
            Err(error) => Some(BlobFault::of_error(&error)),
        };
        self.passes(recorded, fault)
    }

    /// Notes the blob's `fault`, or says that it has none.
    fn passes(&mut self, recorded: &RecordedBlob, fault: Option<BlobFault>) -> bool {
        let Some(fault) = fault else { return true };
        let bad = BadBlob { blob: recorded.blob, fault, images: recorded.images.clone() };
        self.layers.bad_blobs.insert(recorded.blob.digest, bad);
        false
    }

    /// Hashes `blobs`, and returns the scans of those that are intact.
    pub(crate) fn read_own_blobs(
        &mut self,
        blobs: &BTreeMap<Digest, RecordedBlob>,
        needed: &Needed,
        skipped: &Skipped,
    ) -> Result<HashMap<Digest, Scan>> {
        let mut intact = HashMap::new();
        let mut to_hash = Vec::new();
        let mut to_decode = Vec::new();
        // Of several blobs with one diff ID, only the first is compared with the snapshots.
        let mut diff_ids = HashMap::new();
        let mut covered = BTreeSet::new();
        for (digest, recorded) in blobs {
            let is_skipped = skipped.blobs.contains(digest);
            let Some(diff_id) = recorded.diff_id else {
                if !is_skipped {
                    to_decode.push(recorded);
                }
                continue;
            };
            match self.known_scan(&recorded.blob, diff_id, needed) {
                // A repair of a snapshot must not rely on a blob that has rotted since.
                Some(scan) if is_skipped && !needed.compared.contains(&diff_id) => {
                    intact.insert(*digest, scan);
                }
                Some(scan) if !self.lacks_headers(diff_id) => to_hash.push((recorded, scan)),
                Some(_) | None => {
                    to_decode.push(recorded);
                    if covered.insert(diff_id) {
                        diff_ids.insert(*digest, diff_id);
                    }
                }
            }
        }
        intact.extend(self.hash_known_blobs(to_hash)?);
        for (&digest, scan) in &intact {
            if let Some(layer) = scan.diff_id.and_then(|diff_id| self.layers.good.get_mut(&diff_id))
                && (layer.copy.is_none() || digest < layer.digest)
            {
                layer.copy = Some(BlobCopy::Node { digest, size: scan.size });
                layer.digest = digest;
            }
        }
        intact.extend(self.hash_blobs(&to_decode, &diff_ids)?);
        Ok(intact)
    }

    /// What decoding `blob` would give if it has its digest, as far as the cache can tell.
    fn known_scan(&self, blob: &Blob, diff_id: Digest, needed: &Needed) -> Option<Scan> {
        let cache = self.context.run.cache()?;
        let (listing, unpacked_size) = match self.layers.good.get(&diff_id) {
            Some(layer) => (layer.listing.clone(), layer.unpacked_size),
            None if needed.listed.contains(&diff_id) => return None,
            // The blob is skipped, and nothing reads its listing.
            None => (Arc::default(), 0),
        };
        let compression = CachedBlob::compression_of(cache, blob.digest, diff_id)?;
        Some(Scan {
            digest: blob.digest,
            size: blob.size,
            compression,
            diff_id: Some(diff_id),
            unpacked_size,
            listing: Ok(listing),
        })
    }

    /// Hashes blobs without decoding them, and returns the scans of those that are intact.
    fn hash_known_blobs(
        &mut self,
        blobs: Vec<(&RecordedBlob, Scan)>,
    ) -> Result<HashMap<Digest, Scan>> {
        let copy = |scan: &Scan| BlobCopy::Node { digest: scan.digest, size: scan.size };
        let copies: Vec<_> = blobs.iter().map(|(_, scan)| copy(scan)).collect();
        let hashes = self.context.blobs().read_each(&copies, |_, pass, bytes| {
            Ok(pass.hash(bytes)?.map_or_else(Received::Broken, Received::Accepted))
        })?;
        let mut intact = HashMap::new();
        for ((recorded, scan), found) in blobs.into_iter().zip(hashes) {
            if self.is_intact(recorded, found.as_ref().copied()) {
                intact.insert(scan.digest, scan);
            }
        }
        Ok(intact)
    }

    /// `found` is the digest and the size of the blob's file. If they are wrong, that is noted.
    fn is_intact(
        &mut self,
        recorded: &RecordedBlob,
        found: Result<(Digest, u64), &Unread>,
    ) -> bool {
        let fault = match found {
            Ok((digest, size)) => BlobFault::of_file(&recorded.blob, size, Some(digest)),
            Err(Unread::Failed(error)) => Some(BlobFault::of_error(error)),
            Err(Unread::Changed) => Some(BlobFault::Unreadable(ReadFailure::Changed)),
        };
        self.passes(recorded, fault)
    }

    /// `diff_ids` says which layer a blob should prove to be.
    fn hash_blobs(
        &mut self,
        blobs: &[&RecordedBlob],
        diff_ids: &HashMap<Digest, Digest>,
    ) -> Result<HashMap<Digest, Scan>> {
        let mut jobs = Vec::new();
        for RecordedBlob { blob, .. } in blobs {
            jobs.push((blob.digest, blob.size, diff_ids.get(&blob.digest).copied()));
        }
        let mut intact = HashMap::new();
        for (recorded, scan) in blobs.iter().zip(self.read_files(&jobs)?) {
            if self.is_intact(recorded, scan.as_ref().map(|scan| (scan.digest, scan.size))) {
                intact.extend(scan.map(|scan| (scan.digest, scan)));
            }
        }
        Ok(intact)
    }

    pub(crate) fn check_against_manifests(&mut self, intact: &HashMap<Digest, Scan>) -> Result<()> {
        self.layers.sound_blobs.extend(intact.keys());
        for (id, image) in self.context.inventory.images.iter() {
            for layer in &image.content.layers {
                if let Some(scan) = intact.get(&layer.blob.digest)
                    && let Some(finding) = layer.check(scan)?
                {
                    self.layers.sound_blobs.remove(&scan.digest);
                    self.layers.invalid.push((id, finding));
                }
            }
        }
        Ok(())
    }
}
