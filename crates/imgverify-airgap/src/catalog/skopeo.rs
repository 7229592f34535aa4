//! skopeo's `dir:` format: one manifest or index, with its blobs beside it and no name inside.

use std::path::Path;

use imgverify_engine::{
    Result,
    oci::{
        image::{Descriptor, Document, json},
        name::Reference,
    },
};

use super::{Catalog, Format};
use crate::{contents::Contents, folder::Item, input::Input};

pub fn is_dir(contents: &Contents) -> bool {
    let is_list = |bytes: &[u8]| bytes.trim_ascii_start().starts_with(b"[");
    let has_manifest = contents.file("manifest.json").is_some_and(|file| !is_list(file.json()));
    has_manifest && contents.file("version").is_some()
}

pub fn read(item: &Item, contents: &Contents) -> Result<Catalog> {
    let mut catalog = Catalog { format: Format::SkopeoDir, ..Catalog::default() };
    let document: Option<Document> =
        catalog.parse(&item.input.name(), contents, "manifest.json", json::decode)?;
    if let (Some(document), Some(file)) = (document, contents.file("manifest.json")) {
        let media_type = if document.manifests.is_empty() {
            "application/vnd.oci.image.manifest.v1+json"
        } else {
            "application/vnd.oci.image.index.v1+json"
        };
        let target = Descriptor::new(media_type, file.scan.digest, file.scan.size as i64);
        catalog.add_targets([(target, name_of(item))]);
    }
    Ok(catalog)
}

/// `skopeo sync` names each folder `IMAGE:TAG`, and with `--scoped` puts it below its registry.
fn name_of(item: &Item) -> Option<String> {
    let Input::Unpacked(folder) = &item.input else { return None };
    let last = folder.file_name()?.to_str()?;
    if !last.contains([':', '@']) {
        return None;
    }
    let path = if item.relative == Path::new("") { last } else { item.relative.to_str()? };
    Some(Reference::parse(path)?.to_string())
}
