//! The blobs that make up a node's images, for a copy of them. No snapshot is looked at.

use imgverify_engine::{
    Platform, Result, Run,
    oci::image::{self, Blob, Descriptor},
};

use super::select;
use crate::{
    containerd::{Containerd, content::Content, rebuild::Survey},
    inventory::{BlobFault, Inventory, model::Image},
    settings::Settings,
};

/// The records of one namespace that share a target.
pub struct StoredImage {
    pub namespace: String,
    pub names: Vec<String>,
    pub target: Descriptor,
    /// A document of the node's own platform that cannot be read.
    pub bad_document: Option<(Blob, BlobFault)>,
    pub variants: Vec<Variant>,
}

/// One platform of an image.
pub struct Variant {
    /// Absent if it is the one that the node runs.
    pub other_platform: Option<Platform>,
    /// Its documents, and then its layers.
    pub blobs: Vec<Blob>,
}

/// The images that `settings` select. If the databases are faulty, they are those that a rebuild
/// would record.
pub fn images(containerd: &Containerd, settings: &Settings, run: &Run) -> Result<Vec<StoredImage>> {
    let survey = Survey::take(containerd, settings, run)?;
    let records = if survey.is_sound() {
        containerd.records()?
    } else {
        survey.inferred_records(containerd, settings, run)?
    };
    let inventory = super::from_records(containerd, settings, run, records, Vec::new())?;
    let images = inventory.images.values();
    for typed in &settings.images {
        if !images.iter().any(|image| select::names_image(typed, image)) {
            let namespaces = inventory.records.namespaces.values();
            return Err(select::unknown_image(typed, namespaces.flat_map(|own| &own.images)));
        }
    }

    let mut stored = Vec::new();
    let is_one = |one: &Image, other: &Image| {
        one.namespace == other.namespace && one.names() == other.names()
    };
    for platforms in images.chunk_by(is_one) {
        stored.extend(of_platforms(&inventory, run, platforms)?);
    }
    Ok(stored)
}

fn of_platforms(inventory: &Inventory, run: &Run, own: &[Image]) -> Result<Option<StoredImage>> {
    let Some((first, record)) = own.first().and_then(|first| Some((first, first.records.first()?)))
    else {
        return Ok(None);
    };
    let blobs =
        |image: &image::Image| image.documents.iter().chain(image.blobs()).copied().collect();
    let is_readable = |image: &image::Image| image.config.is_some() || image.artifact.is_some();
    let mut variants = Vec::new();
    for image in own.iter().filter(|image| is_readable(&image.content)) {
        variants.push(Variant { other_platform: None, blobs: blobs(&image.content) });
    }

    let namespace = inventory.namespace(&first.namespace);
    let store = Content::new(&inventory.runtime.root, run.reading(), namespace, &|_| None);
    for other in image::present(&store, &record.target)? {
        // A pull may fetch the manifests of all platforms, and the layers of one.
        let was_pulled = other.blobs().all(|blob| namespace.content.contains_key(&blob.digest));
        if let Some(config) = &other.config
            && was_pulled
            && !own.iter().any(|image| image.content.id == other.id)
        {
            let other_platform = Some(config.platform.clone());
            variants.push(Variant { other_platform, blobs: blobs(&other) });
        }
    }
    Ok(Some(StoredImage {
        namespace: first.namespace.clone(),
        names: first.names(),
        target: record.target.clone(),
        bad_document: own.iter().find_map(|image| image.bad_documents.first().copied()),
        variants,
    }))
}
