//! Finds a good copy for each blob whose file is gone or wrong.

use std::collections::BTreeMap;

use crate::{
    Result,
    image::Blob,
    node::{
        blobs::{self, BlobCopy, Blobs},
        containerd::content,
        inventory::ImageId,
        problem::Kind,
        scan::Scan,
    },
    repair::{
        dependents::image_ids,
        outcome::{Action, Step},
        work::{BlobJob, BlobSource},
    },
    source::{BlobKind, Delivery, Need},
};

pub(super) struct DamagedBlob {
    pub(super) blob: Blob,
    pub(super) images: Vec<ImageId>,
}

/// The jobs, and the blobs of which there is no good copy.
pub(super) fn plan(scan: &Scan, sources: Blobs<'_>) -> Result<(Vec<BlobJob>, Vec<DamagedBlob>)> {
    let mut jobs = Vec::new();
    let mut unknown = Vec::new();
    for damaged in damaged_blobs(scan) {
        match known_source(scan, &damaged) {
            Some((source, description)) => jobs.push(job(scan, &damaged, source, description)),
            None => unknown.push(damaged),
        }
    }

    let needs: Vec<_> = unknown.iter().map(|damaged| need(scan, damaged)).collect();
    let deliveries = sources.fetch(&needs, |position, pass, bytes| {
        Ok(blobs::accept_for(&needs[position], pass.scan(bytes, None)?).map(drop))
    })?;
    let mut lost = Vec::new();
    for ((damaged, need), delivery) in unknown.into_iter().zip(needs).zip(deliveries) {
        match delivery {
            Delivery::From(source, ()) => {
                let copy = BlobCopy::Source { source, need: need.into() };
                let description = copy.describe(&scan.inventory.scope.sources);
                jobs.push(job(scan, &damaged, BlobSource::Copy(copy), description));
            }
            Delivery::Lacking(_) => lost.push(damaged),
        }
    }
    Ok((jobs, lost))
}

fn damaged_blobs(scan: &Scan) -> Vec<DamagedBlob> {
    let mut damaged = BTreeMap::new();
    for problem in &scan.problems {
        if let Kind::Blob(own) = &problem.kind
            && own.fault.is_file_damage()
        {
            let new = || DamagedBlob { blob: own.blob, images: Vec::new() };
            let images = problem.images(&scan.inventory);
            damaged.entry(own.blob.digest).or_insert_with(new).images.extend(images);
        }
    }
    damaged.into_values().collect()
}

fn job(scan: &Scan, damaged: &DamagedBlob, source: BlobSource, description: String) -> BlobJob {
    let digest = damaged.blob.digest;
    let step = Step {
        action: Action::ReplaceBlob,
        location: content::blob_path(&scan.inventory.runtime.root, digest).display().to_string(),
        path: None,
        paths: None,
        layer: None,
        source: Some(description),
        images: image_ids(&scan.inventory, &damaged.images),
        containers: Vec::new(),
    };
    BlobJob { digest, source, step }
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
    let layers = &inventory.images[*damaged.images.first()?].content.layers;
    let diff_id = layers.iter().find(|layer| layer.blob.digest == digest)?.diff_id;
    let layer = evidence.layers.good.get(&diff_id)?;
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
