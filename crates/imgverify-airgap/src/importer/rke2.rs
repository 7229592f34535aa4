//! rke2 takes containerd and the kubelet out of its runtime image, so containerd cannot import that
//! one for it. It reads the archives itself, through `manifest.json`, and otherwise pulls the image.

use std::{collections::BTreeMap, os::unix::ffi::OsStrExt};

use imgverify_engine::{Digest, oci::name::Reference, report::Draft};

use super::refused;
use crate::{catalog::Catalog, folder::Item};

/// The runtime images of a bundle, by repository and tag. One copy that rke2 can read is enough.
#[derive(Default)]
pub struct RuntimeImages(BTreeMap<String, Option<Draft>>);

impl RuntimeImages {
    /// Notes that `item` has the image `id` under `names`.
    pub fn add(&mut self, item: &Item, catalog: &Catalog, names: &[String], id: Digest) {
        for reference in names.iter().filter_map(|name| Reference::parse(name)) {
            if !reference.repository.ends_with("/rancher/rke2-runtime") || reference.tag.is_none() {
                continue;
            }
            let name = reference.to_string();
            let Some((cause, fix)) = obstacle(item, catalog, &name) else {
                self.0.insert(name, None);
                continue;
            };
            let archive = item.input.name();
            let draft = refused(format!(
                "rke2 does not find its runtime image {name} in {archive}, and pulls it"
            ))
            .cause(cause)
            .symptom("failed to get runtime image")
            .fix(fix);
            self.0.entry(name).or_insert(Some(draft.images([id]).location(archive)));
        }
    }

    pub fn findings(self) -> impl Iterator<Item = Draft> {
        self.0.into_values().flatten()
    }
}

/// Why rke2 would not find `name` in `item`, and what to do.
fn obstacle(item: &Item, catalog: &Catalog, name: &str) -> Option<(&'static str, &'static str)> {
    let file_name = item.input.path().and_then(|path| path.file_name()).unwrap_or_default();
    if !catalog.saved_tags.iter().any(|tag| tag == name) {
        let fix = "save it with docker save, ctr images export or skopeo copy to docker-archive:";
        Some(("it reads only manifest.json, which does not list that image", fix))
    } else if file_name.as_bytes().starts_with(b".") {
        Some(("it skips a file whose name starts with a dot", "rename the file"))
    } else if item.behind_link {
        Some(("it follows no link to a folder", "move the file into agent/images"))
    } else {
        None
    }
}
