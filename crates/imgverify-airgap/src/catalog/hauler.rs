//! A Hauler store, or a haul of one: an OCI layout whose entries each have a `kind`.
//!
//! An image and its signatures share one name, and `ref.name` lacks the registry.

use imgverify_engine::{
    Result,
    oci::{
        image::{Descriptor, Document, json},
        name,
    },
};

use super::{Catalog, Format, IMAGE_NAME, REF_NAME, annotation};
use crate::contents::Contents;

/// Hauler 1 took its kinds from `cosign save`, which gives no names.
fn is_haulers(target: &Descriptor) -> bool {
    let kind = annotation(target, &["kind"]).unwrap_or_default();
    let is_known = kind.starts_with("dev.hauler/") || kind.starts_with("dev.cosignproject.cosign/");
    is_known && target.annotations.contains_key(REF_NAME)
}

/// The catalog, if Hauler wrote the archive `archive`.
pub fn read(archive: &str, contents: &Contents) -> Result<Option<Catalog>> {
    let mut catalog = Catalog { format: Format::Hauler, ..Catalog::default() };
    let index: Option<Document> = catalog.parse(archive, contents, "index.json", json::decode)?;
    let targets = index.unwrap_or_default().manifests;
    if !targets.iter().any(is_haulers) {
        return Ok(None);
    }
    catalog.add_targets(targets.into_iter().map(|target| {
        let name = annotation(&target, &[IMAGE_NAME, REF_NAME]).map(name::normalise);
        (target, name)
    }));
    Ok(Some(catalog))
}
