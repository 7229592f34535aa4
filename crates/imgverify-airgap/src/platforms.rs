//! The platforms of an archive beyond those that were asked for.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::Path,
};

use imgverify_engine::{
    Digest, Platform, Result,
    oci::image::{Image, Problem, Store},
};

use crate::contents::Contents;

/// One platform of an image, with the name of its entry in the archive's index.
pub struct Named<'a> {
    pub name: Option<&'a str>,
    pub image: Image,
}

/// Those of `images` that the archive was meant to hold. A pull of one platform also fetches the
/// manifests and configs of the others, and they can share layers, so only a layer of its own counts.
pub fn held<'a>(
    images: &'a [Named<'a>],
    contents: &Contents,
    checked: &HashSet<Digest>,
) -> Vec<&'a Named<'a>> {
    let (mut held, mut partial) = (Vec::new(), Vec::new());
    let mut explained = checked.clone();
    for named in images {
        let image = &named.image;
        let is_whole = image.blobs().all(|blob| contents.claims(blob.digest));
        if is_whole || checked.contains(&image.id) {
            explained.extend(image.blobs().map(|blob| blob.digest));
            held.push(named);
        } else {
            partial.push(named);
        }
    }
    for named in partial {
        let mut own = named.image.blobs().filter(|blob| !explained.contains(&blob.digest));
        if own.any(|blob| contents.claims(blob.digest)) {
            held.push(named);
        }
    }
    held
}

/// What is wrong with the layers of `image` that were not `checked` yet.
pub fn check(
    image: &Image,
    contents: &Contents,
    checked: &mut HashSet<Digest>,
) -> Result<Vec<Problem>> {
    let mut problems = Vec::new();
    for layer in &image.layers {
        if !checked.insert(layer.blob.digest) {
            continue;
        }
        let (file, problem) = contents.blob(&layer.blob);
        problems.extend(problem);
        if let Some(file) = file {
            problems.extend(layer.check(&file.scan)?);
        }
    }
    Ok(problems)
}

/// Images that lack every architecture that the file's name has.
pub struct Misnamed {
    pub promised: BTreeSet<&'static str>,
    pub images: Vec<Option<String>>,
    pub found: BTreeSet<Platform>,
}

/// The problem, if the file's name promises an architecture that some of its images lack.
pub fn against_name(path: &Path, held: &[&Named<'_>], wanted: &[Platform]) -> Option<Misnamed> {
    let promised = architectures_in(&path.file_name()?.to_string_lossy());
    // Each image is held to the wanted platforms already.
    if promised.is_empty() || wanted.iter().any(|own| promised.contains(own.architecture())) {
        return None;
    }
    let mut by_name: BTreeMap<_, BTreeSet<&Platform>> = BTreeMap::new();
    for named in held {
        if let Some(config) = &named.image.config {
            by_name.entry(named.name).or_default().insert(&config.platform);
        }
    }
    by_name
        .retain(|_, platforms| !platforms.iter().any(|own| promised.contains(own.architecture())));
    // An entry with no name may be the platform that a named one lacks.
    let has_nameless = held.iter().any(|named| named.name.is_none());
    if by_name.is_empty() || (has_nameless && !by_name.contains_key(&None)) {
        return None;
    }
    let images = by_name.keys().map(|name| name.map(String::from)).collect();
    Some(Misnamed { promised, images, found: by_name.into_values().flatten().cloned().collect() })
}

/// The architectures that are words of a file's `name`, as Go names them.
fn architectures_in(name: &str) -> BTreeSet<&'static str> {
    let name = name.to_lowercase().replace("x86_64", "amd64").replace("x86-64", "amd64");
    let mut found = BTreeSet::new();
    for word in name.split(|c: char| !c.is_ascii_alphanumeric()) {
        found.insert(match word {
            "amd64" => "amd64",
            "arm64" | "arm64v8" | "aarch64" => "arm64",
            "armhf" | "armv6" | "armv6l" | "armv7" | "armv7l" | "arm32v6" | "arm32v7" => "arm",
            // By itself it is a common word, as in robot-arm.tar.
            "arm" if name.contains("airgap") || name.contains("linux") => "arm",
            "ppc64le" => "ppc64le",
            "riscv64" => "riscv64",
            "s390x" => "s390x",
            _ => continue,
        });
    }
    found
}
