//! Finds a good copy for each blob whose file is gone or wrong.

use std::collections::BTreeMap;

use imgverify_core::{
    checks::problem::Kind,
    containerd::content,
    evidence::blobs::{self, BlobCopy, Blobs},
    inventory::{ImageId, records::Time},
    scan::Scan,
};
use imgverify_engine::{
    Digest, Result,
    oci::image::Blob,
    report::repair::{Action, Step},
    source::{BlobKind, Delivery, Need},
};

use super::accepted::Accepted;
use crate::plan::{
    dependents::image_ids,
    work::{BlobJob, BlobSource},
};

pub(super) struct DamagedBlob {
    pub(super) blob: Blob,
    pub(super) images: Vec<ImageId>,
    /// See [`BlobJob::imported`].
    pub(super) imported: Time,
    /// A good copy with its description, once one is found.
    source: Option<(BlobSource, String)>,
}

/// The damaged blobs that `--allow` does not accept.
pub(super) fn damaged(scan: &Scan, accepted: &Accepted<'_>) -> Vec<DamagedBlob> {
    let mut found = BTreeMap::new();
    for problem in &scan.problems {
        if let Kind::Blob(own) = &problem.kind
            && own.fault.is_file_damage()
        {
            let (_, images) = found.entry(own.blob.digest).or_insert((own.blob, Vec::new()));
            images.extend(problem.images(&scan.inventory));
        }
    }
    let mut damaged = Vec::new();
    for (blob, images) in found.into_values() {
        if accepted.blob(blob.digest) {
            continue;
        }
        let records = images.iter().flat_map(|id| &scan.inventory.images[*id].records);
        let imported = records.map(|record| record.created).min().unwrap_or(0);
        damaged.push(DamagedBlob { blob, images, imported, source: None });
    }
    damaged
}

/// Looks for a good copy of each of `wanted` that has none yet.
pub(super) fn find_sources<'a>(
    scan: &Scan,
    sources: Blobs<'_>,
    wanted: impl Iterator<Item = &'a mut DamagedBlob>,
) -> Result<()> {
    let mut unknown = Vec::new();
    for damaged in wanted.filter(|damaged| !damaged.has_source()) {
        damaged.source = known_source(scan, damaged);
        if !damaged.has_source() {
            unknown.push(damaged);
        }
    }

    let needs: Vec<_> = unknown.iter().map(|damaged| need(scan, damaged)).collect();
    let deliveries = sources.fetch(&needs, |position, pass, bytes| {
        Ok(blobs::accept_for(&needs[position], pass.scan(bytes, None)?).map(drop))
    })?;
    for ((damaged, need), delivery) in unknown.into_iter().zip(needs).zip(deliveries) {
        if let Delivery::From(source, ()) = delivery {
            let copy = BlobCopy::Source { source, need: need.into() };
            let description = copy.describe(&scan.inventory.scope.sources);
            damaged.source = Some((BlobSource::Copy(copy), description));
        }
    }
    Ok(())
}

impl DamagedBlob {
    pub(super) fn has_source(&self) -> bool {
        self.source.is_some()
    }

    /// Absent unless it is a layer.
    pub(super) fn diff_id(&self, scan: &Scan) -> Option<Digest> {
        let layers = &scan.inventory.images[*self.images.first()?].content.layers;
        Some(layers.iter().find(|layer| layer.blob.digest == self.blob.digest)?.diff_id)
    }

    /// Absent if it has no source.
    pub(super) fn into_job(self, scan: &Scan) -> Option<BlobJob> {
        let (digest, (source, description)) = (self.blob.digest, self.source?);
        let mut step = Step::new(
            Action::ReplaceBlob,
            content::blob_path(&scan.inventory.runtime.root, digest).display().to_string(),
            image_ids(&scan.inventory, &self.images),
        );
        step.bytes = Some(self.blob.size);
        step.source = Some(description);
        Some(BlobJob { digest, imported: self.imported, source, step })
    }
}

/// A good copy that the scan has already read, with its description.
fn known_source(scan: &Scan, damaged: &DamagedBlob) -> Option<(BlobSource, String)> {
    let Scan { inventory, evidence, .. } = scan;
    let (digest, sources) = (damaged.blob.digest, &inventory.scope.sources);
    if let Some(document) = inventory.fetched_documents.get(&digest) {
        return Some((
            BlobSource::Document(document.bytes.clone()),
            sources[document.source].clone(),
        ));
    }
    // The digest of a plain layer is its diff ID, so any copy of the layer gives it.
    if let Some(copy) = evidence.layers.copy_of(digest) {
        return Some((BlobSource::Decompress(copy.clone()), copy.describe(sources)));
    }
    let layer = evidence.layers.good.get(&damaged.diff_id(scan)?)?;
    match layer.copy {
        Some(BlobCopy::Source { source, .. }) if layer.digest == digest => {
            let copy = BlobCopy::Source { source, need: need(scan, damaged).into() };
            Some((BlobSource::Copy(copy), sources[source].clone()))
        }
        _ => None,
    }
}

fn need(scan: &Scan, damaged: &DamagedBlob) -> Need {
    let images = damaged.images.iter().map(|id| &scan.inventory.images[*id]);
    Need {
        image_names: images.flat_map(|image| image.names()).collect(),
        ..Need::blob(BlobKind::Layer, damaged.blob.digest, damaged.blob.size)
    }
}
