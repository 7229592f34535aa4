//! Gets the layers whose own blobs are discarded or damaged.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use imgverify_engine::{
    Digest, Result,
    oci::image::Blob,
    source::{self, BlobKind, Delivery, Need},
};

use super::LayerReader;
use crate::{
    containerd::content,
    evidence::{
        blobs::{self, BlobCopy, Blobs},
        context::Context,
    },
    inventory::Inventory,
};

/// What to ask a layer source for, to get the layers `diff_ids`.
pub(crate) fn needs(inventory: &Inventory, diff_ids: &BTreeSet<Digest>) -> Vec<Need> {
    let mut needs = BTreeMap::new();
    let mut add = |diff_id: Digest, blob: Option<Blob>, names: Vec<String>| {
        let need = needs.entry(diff_id).or_insert_with(|| Need {
            kind: BlobKind::Layer,
            digest: blob.map_or(diff_id, |blob| blob.digest),
            size: blob.map(|blob| blob.size),
            diff_id: Some(diff_id),
            image_names: Vec::new(),
        });
        need.image_names.extend(names);
    };
    for image in inventory.images.values() {
        for layer in image.content.layers.iter().filter(|own| diff_ids.contains(&own.diff_id)) {
            add(layer.diff_id, Some(layer.blob), image.names());
        }
    }
    for snapshot in inventory.snapshots.values() {
        if diff_ids.contains(&snapshot.diff_id) {
            add(snapshot.diff_id, snapshot.blob, Vec::new());
        }
    }
    needs.into_values().collect()
}

impl LayerReader<'_> {
    /// Gets the layers `lacking` from other blobs of the node, and the rest from the layer sources.
    /// `intact` has the blobs that were read, with their diff IDs. The sources are not asked for
    /// what is known to be `absent` from them.
    pub(crate) fn read_elsewhere(
        &mut self,
        mut lacking: BTreeSet<Digest>,
        intact: &[(Digest, Digest)],
        absent: &HashSet<Digest>,
    ) -> Result<()> {
        if lacking.is_empty() {
            return Ok(());
        }
        self.read_other_blobs(&lacking, intact)?;
        lacking
            .retain(|diff_id| self.layers.copy_of(*diff_id).is_none() && !absent.contains(diff_id));
        self.fetch(&lacking)
    }

    /// Reads the discarded layers whose tar headers the cache lacks, if a source can list them.
    /// A registry cannot, so nothing is downloaded for this.
    pub(crate) fn add_headers(&self) -> Result<()> {
        let Context { settings, inventory, run, .. } = *self.context;
        if settings.against.is_empty() || settings.is_repair || settings.only_new {
            return Ok(());
        }
        let mut lacking = BTreeSet::from_iter(self.layers.good.keys().copied());
        for source in &settings.against {
            lacking.retain(|diff_id| self.lacks_headers(*diff_id));
            if lacking.is_empty() {
                break;
            }
            let held = BTreeSet::from_iter(source.diff_ids(&source::empty_request(run))?);
            let needs = needs(inventory, &(&held & &lacking));
            let blobs = Blobs { sources: std::slice::from_ref(source), ..self.context.blobs() };
            blobs.fetch(&needs, |position, pass, bytes| {
                Ok(blobs::accept_for(&needs[position], pass.scan(bytes, None)?).map(drop))
            })?;
        }
        Ok(())
    }

    /// For each lacking layer, tries the node's other blobs that may have its diff ID, one by one.
    fn read_other_blobs(
        &mut self,
        lacking: &BTreeSet<Digest>,
        intact: &[(Digest, Digest)],
    ) -> Result<()> {
        let mut claims = Vec::new();
        for namespace in self.context.inventory.records.namespaces.values() {
            // The digest of a plain layer is its diff ID.
            for (digest, record) in &namespace.content {
                claims.push((*digest, record.diff_id.unwrap_or(*digest)));
            }
        }
        claims.extend(intact);
        for snapshot in self.context.inventory.snapshots.values() {
            if let (Some(blob), []) = (snapshot.blob, &snapshot.images[..]) {
                claims.push((blob.digest, snapshot.diff_id));
            }
        }

        let mut candidates: BTreeMap<Digest, BTreeSet<(Digest, u64)>> = BTreeMap::new();
        for (digest, diff_id) in claims {
            if lacking.contains(&diff_id)
                && !self.layers.bad_blobs.contains_key(&digest)
                && let Ok((_, size)) = content::open(&self.context.containerd.root, digest)
            {
                candidates.entry(diff_id).or_default().insert((digest, size));
            }
        }
        while !candidates.is_empty() {
            let mut jobs = Vec::new();
            for (diff_id, blobs) in &mut candidates {
                jobs.extend(blobs.pop_first().map(|(digest, size)| (digest, size, Some(*diff_id))));
            }
            self.read_files(&jobs)?;
            let layers = &self.layers;
            candidates
                .retain(|diff_id, blobs| !blobs.is_empty() && layers.copy_of(*diff_id).is_none());
        }
        Ok(())
    }

    fn fetch(&mut self, lacking: &BTreeSet<Digest>) -> Result<()> {
        if self.context.settings.against.is_empty() {
            return Ok(());
        }
        let needs = needs(self.context.inventory, lacking);
        let deliveries = self.context.blobs().fetch(&needs, |position, pass, bytes| {
            let need = &needs[position];
            let (scan, compared) = self.scan(need.diff_id, pass, bytes)?;
            Ok(blobs::accept_for(need, scan).map(|scan| (scan, compared)))
        })?;
        for (need, delivery) in needs.into_iter().zip(deliveries) {
            let Some(diff_id) = need.diff_id else { continue };
            match delivery {
                Delivery::From(source, reading) => {
                    self.accept(diff_id, BlobCopy::Source { source, need: need.into() }, reading);
                }
                Delivery::Lacking(reasons) if reasons.is_empty() => {
                    self.layers.absent.insert(diff_id);
                }
                Delivery::Lacking(reasons) => {
                    self.layers.unfetched.insert(diff_id, reasons);
                }
            }
        }
        Ok(())
    }
}
