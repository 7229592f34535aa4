//! The `urls` of descriptors. containerd asks them before any registry, and goes on only after a 404.

use std::collections::{BTreeMap, BTreeSet};

use imgverify_engine::{
    Digest,
    oci::image::{BlobType, Image, json},
};
use reqwest::Url;
use serde::Deserialize;

use crate::{config::endpoint::authority, documents::Documents, repository::Repository};

/// An index or a manifest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parent {
    manifests: Vec<Child>,
    config: Option<Child>,
    layers: Vec<Child>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Child {
    digest: String,
    urls: Vec<String>,
}

/// The blobs of `image` that have URLs which containerd would ask, each with their hosts.
pub fn hosts_by_blob(
    documents: &Documents<'_>,
    repository: &Repository,
    image: &Image,
) -> BTreeMap<Digest, BTreeSet<String>> {
    let needed: BTreeSet<_> =
        image.documents.iter().chain(image.blobs()).map(|blob| blob.digest).collect();
    let mut found: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for parent in image.documents.iter().filter(|blob| blob.kind != BlobType::Config) {
        let Some(Ok(bytes)) = documents.known(repository, parent) else { continue };
        let Ok(parent) = json::decode::<Parent>(&bytes) else { continue };
        for child in parent.manifests.iter().chain(&parent.config).chain(&parent.layers) {
            let Some(digest) = child.digest.parse().ok().filter(|own| needed.contains(own)) else {
                continue;
            };
            for url in child.urls.iter().filter_map(|url| Url::parse(url).ok()) {
                if ["http", "https"].contains(&url.scheme()) {
                    found.entry(digest).or_default().insert(authority(&url));
                }
            }
        }
    }
    found
}
