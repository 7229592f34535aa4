//! The blobs that make up a node's images, for a copy of them.

use std::collections::{HashMap, HashSet};

use imgverify_engine::{
    Digest, Error, Result, Run,
    oci::image::{self, Blob, BlobType, Descriptor, Document},
    run::error,
};

use super::select;
use crate::{
    containerd::{Containerd, content, rebuild::Survey},
    inventory::{BlobFault, Inventory, model::Image, records::Namespace},
    settings::Settings,
    supply::files::Directories,
};

/// The records of one namespace that share a target.
#[derive(Default)]
pub struct StoredImage {
    pub namespace: String,
    pub names: Vec<String>,
    pub target: Descriptor,
    /// Its id on the node's own platform.
    pub id: Option<Digest>,
    /// A document of the node's own platform that cannot be read.
    pub bad_document: Option<(Blob, BlobFault)>,
    pub variants: Vec<Variant>,
}

/// One platform of an image, or an attestation.
pub struct Variant {
    /// Absent if it is the one that the node runs.
    pub other_platform: Option<String>,
    /// Its documents, and then its layers.
    pub blobs: Vec<Blob>,
    /// By the digest of its blob, each layer that the node may have unpacked.
    pub diff_ids: HashMap<Digest, Digest>,
}

pub struct Stored {
    pub images: Vec<StoredImage>,
    /// The directories that may hold their files.
    pub directories: Directories,
    /// The names that select nothing. If all do, that is an error.
    pub absent: Vec<String>,
}

/// The images that `settings` select. If the databases are faulty, they are those that a rebuild
/// would record.
pub fn images(containerd: &Containerd, settings: &Settings, run: &Run) -> Result<Stored> {
    let survey = Survey::take(containerd, settings, run)?;
    let records = if survey.is_sound() {
        containerd.records()?
    } else {
        survey.inferred_records(containerd, settings, run)?
    };
    let mut known = settings.clone();
    let inventory = loop {
        let others = |name: &String| known.images.iter().any(|own| own != name);
        match super::from_records(containerd, &known, run, records.clone(), Vec::new()) {
            Err(Error::Unknown { name, .. }) if known.images.contains(&name) && others(&name) => {
                known.images.retain(|own| *own != name);
            }
            read => break read?,
        }
    };
    let images = inventory.images.values();
    let mut absent = settings.images.clone();
    absent.retain(|typed| !images.iter().any(|image| select::names_image(typed, image)));
    // With sound databases, this has been refused already.
    if let (Some(typed), []) = (absent.first(), images) {
        let problem = "the databases are faulty, and no image that survives has this name; give its id, or export all";
        return Err(error::input(typed, problem));
    }

    let mut stored = Vec::new();
    let is_one = |one: &Image, other: &Image| {
        one.namespace == other.namespace && one.names() == other.names()
    };
    for platforms in images.chunk_by(is_one) {
        stored.extend(of_platforms(&inventory, platforms));
    }
    if !inventory.scope.some_images {
        stored.extend(without_manifests(&inventory));
    }
    Ok(Stored { images: stored, directories: Directories::of(survey.snapshotters()), absent })
}

fn of_platforms(inventory: &Inventory, own: &[Image]) -> Option<StoredImage> {
    let first = own.first()?;
    let record = first.records.first()?;
    let blobs =
        |image: &image::Image| image.documents.iter().chain(image.blobs()).copied().collect();
    let is_readable = |image: &image::Image| image.config.is_some() || image.artifact.is_some();
    let mut variants = Vec::new();
    for image in own.iter().filter(|image| is_readable(&image.content)) {
        let layers = image.content.layers.iter();
        let diff_ids = layers.map(|layer| (layer.blob.digest, layer.diff_id)).collect();
        variants.push(Variant { other_platform: None, blobs: blobs(&image.content), diff_ids });
    }

    let mut seen: HashSet<_> = own
        .iter()
        .flat_map(|image| &image.content.documents)
        .filter(|blob| blob.kind == BlobType::Manifest)
        .map(|blob| blob.digest)
        .collect();
    let namespace = inventory.namespace(&first.namespace);
    let mut pending = vec![(record.target.clone(), Vec::new())];
    while let Some((descriptor, mut blobs)) = pending.pop() {
        let kind = if descriptor.is_manifest() { BlobType::Manifest } else { BlobType::Index };
        let Some(blob) =
            recorded(namespace, &descriptor, kind).filter(|own| seen.insert(own.digest))
        else {
            continue;
        };
        blobs.push(blob);
        // One that is damaged names nothing here, and the copy finds it.
        let bytes = content::read_json(&inventory.runtime.root, blob.digest).unwrap_or_default();
        let document: Document = image::json::decode(&bytes).unwrap_or_default();
        if !document.manifests.is_empty() {
            pending.extend(document.manifests.into_iter().map(|child| (child, blobs.clone())));
            continue;
        }
        let config = document.config.iter().map(|own| recorded(namespace, own, BlobType::Config));
        let layers = document.layers.iter().map(|own| recorded(namespace, own, BlobType::Layer));
        // A pull may fetch the manifests of all platforms, and the layers of one.
        if let Some(below) = config.chain(layers).collect::<Option<Vec<_>>>() {
            let platform =
                descriptor.platform().map_or("another platform".into(), |own| own.to_string());
            blobs.extend(below);
            variants.push(Variant {
                other_platform: Some(platform),
                blobs,
                diff_ids: HashMap::new(),
            });
        }
    }
    Some(StoredImage {
        namespace: first.namespace.clone(),
        names: first.names(),
        target: record.target.clone(),
        id: Some(first.content.id),
        bad_document: own.iter().find_map(|image| image.bad_documents.first().copied()),
        variants,
    })
}

fn recorded(namespace: &Namespace, descriptor: &Descriptor, kind: BlobType) -> Option<Blob> {
    let digest = descriptor.sha256().filter(|digest| namespace.content.contains_key(digest))?;
    Some(Blob { digest, size: descriptor.size.try_into().ok()?, kind })
}

/// The images of which a faulty store has the config, and no manifest that can be read.
fn without_manifests(inventory: &Inventory) -> Vec<StoredImage> {
    let mut images = Vec::new();
    for path in inventory.records.inferred.iter().flat_map(|inferred| &inferred.unrecorded) {
        if let Some(id) = Digest::from_hex(path.file_name().unwrap_or_default().as_encoded_bytes())
            && let Some(config) = content::read_json(&inventory.runtime.root, id)
            && !image::diff_ids(&config).is_empty()
        {
            images.push(StoredImage { names: vec![id.to_string()], ..StoredImage::default() });
        }
    }
    images
}
