//! From a manifest and its config to an image's layers.

use super::{
    Artifact, Blob, BlobType, Config, Descriptor, Document, Image, Layer, Problem,
    document::{ConfigDocument, Role},
    json,
};
use crate::{Digest, oci::digest, report::text};

/// Fills in `image`. `config_bytes` are absent if the config could not be read.
pub(super) fn read(
    manifest: &Document,
    config: &Descriptor,
    config_bytes: Option<&[u8]>,
    image: &mut Image,
) {
    let has = |role| manifest.layers.iter().any(|node| node.role() == role);
    let layers: Vec<&Descriptor> =
        manifest.layers.iter().filter(|node| has_diff_id(node)).collect();
    image.artifact = artifact(manifest, config, !layers.is_empty());

    let mut diff_ids = Vec::new();
    if has(Role::EncryptedLayer) {
        image.problems.push(Problem::Encrypted);
    } else if let (Some(bytes), None) = (config_bytes, image.artifact) {
        match read_config(bytes, layers.len()) {
            Ok((_, stated)) if has(Role::ErofsLayer) => check_erofs(&layers, &stated, image),
            Ok((config, stated)) => {
                image.config = Some(config);
                diff_ids = stated;
            }
            Err(why) => {
                let (kind, digest) = (BlobType::Config, image.id);
                image.problems.push(Problem::InvalidDocument { kind, digest, why });
            }
        }
    }
    add_blobs(manifest, diff_ids, image);
}

fn has_diff_id(node: &Descriptor) -> bool {
    node.is_layer() || matches!(node.role(), Role::ErofsLayer | Role::EncryptedLayer)
}

/// Charts and signatures are stored as images too. They have blobs to check, and nothing to run.
fn artifact(manifest: &Document, config: &Descriptor, has_layers: bool) -> Option<Artifact> {
    match (config.role() == Role::Config, has_layers) {
        (true, true) => None,
        (true, false) if manifest.layers.is_empty() => None,
        (false, false) => Some(Artifact::OwnTypes),
        _ => Some(Artifact::ImageTypes),
    }
}

fn check_erofs(layers: &[&Descriptor], diff_ids: &[Digest], image: &mut Image) {
    image.problems.push(Problem::Erofs);
    for (node, diff_id) in layers.iter().zip(diff_ids) {
        let is_compressed = node.media_type.contains('+');
        if node.role() == Role::ErofsLayer
            && !is_compressed
            && let Some(found) = node.sha256()
            && found != *diff_id
        {
            image.problems.push(Problem::ErofsDiffId { expected: *diff_id, found });
        }
    }
}

/// Pairs the layers with `diff_ids`. What has no partner is only a blob.
fn add_blobs(manifest: &Document, diff_ids: Vec<Digest>, image: &mut Image) {
    let mut diff_ids = diff_ids.into_iter();
    let mut all_valid = true;
    image.layers.reserve_exact(diff_ids.len());
    for node in &manifest.layers {
        let kind = if has_diff_id(node) { BlobType::Layer } else { BlobType::Other };
        let Some(blob) = blob(node, kind, image) else {
            all_valid = false;
            continue;
        };
        let diff_id = if node.is_layer() { diff_ids.next() } else { None };
        let Some(diff_id) = diff_id else {
            image.opaque.push(blob);
            continue;
        };
        let chain_id = digest::chain_id(image.layers.last().map(|below| below.chain_id), diff_id);
        let plain = node.role() == Role::PlainLayer;
        image.layers.push(Layer { blob, diff_id, chain_id, plain });
    }
    if !all_valid {
        image.opaque.extend(image.layers.drain(..).map(|layer| layer.blob));
        image.config = None;
    }
}

/// The blob that `node` names. If it names none, `image` has the problem.
pub(super) fn blob(node: &Descriptor, kind: BlobType, image: &mut Image) -> Option<Blob> {
    if let (Some(digest), Ok(size)) = (node.sha256(), node.size.try_into()) {
        return Some(Blob { digest, size, kind });
    }
    let digest = node.digest.clone();
    image.problems.push(if digest.starts_with("sha512:") && node.size >= 0 {
        Problem::NotSha256 { kind, digest }
    } else {
        Problem::InvalidDescriptor { kind, digest }
    });
    None
}

fn read_config(bytes: &[u8], layers: usize) -> Result<(Config, Vec<Digest>), String> {
    let document: ConfigDocument = json::decode(bytes)?;
    let diff_ids = document.rootfs.diff_ids.iter().map(|text| text.parse());
    let diff_ids: Vec<Digest> =
        diff_ids.collect::<Result<_, _>>().map_err(|error| format!("a diff ID is {error}"))?;
    if diff_ids.len() != layers {
        let stated = text::count(diff_ids.len(), "diff ID");
        return Err(format!("it has {stated} for {}", text::count(layers, "layer")));
    }
    Ok((Config { platform: document.platform.normalised(), process: document.config }, diff_ids))
}
