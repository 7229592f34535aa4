//! Whether the node has every blob that it needs, intact.

pub mod findings;
pub(super) mod images;
#[cfg(test)]
mod tests;

use imgverify_engine::oci::image::Blob;

use self::findings::BlobProblem;
use super::problem::{Kind, Problem};
use crate::{
    evidence::Evidence,
    inventory::{BlobFault, Image, Inventory, records::CRI_NAMESPACE},
    snapshotter::Storage,
};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (id, image) in inventory.images.iter() {
        let mut add = |blob, fault, is_document| {
            let problem = BlobProblem { blob, fault, is_document };
            problems.push(Problem::of_image(id, Kind::Blob(problem)));
        };
        for (blob, fault) in &image.bad_documents {
            add(*blob, *fault, true);
        }
        let recorded = &inventory.namespace(&image.namespace).content;
        for blob in blobs_to_unpack(inventory, image) {
            if !recorded.contains_key(&blob.digest) {
                add(*blob, BlobFault::Unrecorded, false);
            }
        }
    }
    for bad in evidence.layers.bad_blobs.values() {
        let problem = BlobProblem { blob: bad.blob, fault: bad.fault, is_document: false };
        problems.push(Problem::of_images(bad.images.clone(), Kind::Blob(problem)));
    }
    problems
}

/// The blobs that have no snapshot yet. The others may be discarded.
fn blobs_to_unpack<'a>(inventory: &Inventory, image: &'a Image) -> Vec<&'a Blob> {
    let first = inventory.snapshotters.values().first();
    if first.is_some_and(|snapshotter| snapshotter.format.storage == Storage::Remote) {
        return Vec::new();
    }
    // A pod uses CRI's snapshotter, whichever others have the layer.
    let unpacked = if image.namespace == CRI_NAMESPACE && inventory.runtime.has_cri_snapshotter {
        image.chains.values().first().map_or(0, Vec::len)
    } else {
        image.unpacked_layers()
    };
    image.content.blobs().skip(unpacked).collect()
}
