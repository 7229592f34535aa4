//! rke2 takes containerd and the kubelet out of its runtime image, so containerd cannot import that
//! one for it. It reads the archives itself, through `manifest.json`, and otherwise pulls the image.

use std::{collections::BTreeMap, os::unix::ffi::OsStrExt};

use imgverify_engine::{Digest, oci::name::Reference};

use crate::{catalog::Catalog, folder::Item};

/// The runtime images of a bundle, by repository and tag. One copy that rke2 can read is enough.
#[derive(Default)]
pub struct RuntimeImages(BTreeMap<String, Option<Unread>>);

/// A runtime image that rke2 does not find in the archive that has it.
pub struct Unread {
    pub name: String,
    pub id: Digest,
    pub archive: String,
    pub obstacle: Obstacle,
}

pub enum Obstacle {
    /// `manifest.json` does not list it.
    NotSaved,
    DotFile,
    BehindLink,
}

impl RuntimeImages {
    /// Notes that `item` has the image `id` under `names`.
    pub fn add(&mut self, item: &Item, catalog: &Catalog, names: &[String], id: Digest) {
        for reference in names.iter().filter_map(|name| Reference::parse(name)) {
            if !reference.repository.ends_with("/rancher/rke2-runtime") || reference.tag.is_none() {
                continue;
            }
            let name = reference.to_string();
            let Some(obstacle) = obstacle(item, catalog, &name) else {
                self.0.insert(name, None);
                continue;
            };
            let archive = item.input.name();
            self.0.entry(name.clone()).or_insert(Some(Unread { name, id, archive, obstacle }));
        }
    }

    pub fn unread(self) -> impl Iterator<Item = Unread> {
        self.0.into_values().flatten()
    }
}

/// Why rke2 would not find `name` in `item`.
fn obstacle(item: &Item, catalog: &Catalog, name: &str) -> Option<Obstacle> {
    let file_name = item.input.path().and_then(|path| path.file_name()).unwrap_or_default();
    if !catalog.saved_tags.iter().any(|tag| tag == name) {
        Some(Obstacle::NotSaved)
    } else if file_name.as_bytes().starts_with(b".") {
        Some(Obstacle::DotFile)
    } else if item.behind_link {
        Some(Obstacle::BehindLink)
    } else {
        None
    }
}
