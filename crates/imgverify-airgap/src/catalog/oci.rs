//! An archive as containerd's importer reads it: as an OCI layout if it says that it is one.

use imgverify_engine::{
    Platform, Result,
    fs::path,
    oci::{
        image::{Descriptor, Document, json},
        name::Reference,
    },
};
use serde::Deserialize;

use super::{Catalog, Format, IMAGE_NAME, Problem, REF_NAME, Saved, annotation, docker};
use crate::contents::Contents;

/// Marks a signature or an attestation of another entry.
const SUBJECT: &str = "io.containerd.manifest.subject";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Layout {
    imagelayoutversion: String,
}

pub fn read(name: &str, contents: &mut Contents, wanted: &[Platform]) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    let layout: Option<Layout> = catalog.parse(name, contents, "oci-layout", json::decode_first)?;
    let version = layout.unwrap_or_default().imagelayoutversion;
    let saved: Option<Option<Vec<Saved>>> =
        catalog.parse(name, contents, "manifest.json", json::decode_first)?;
    let saved = saved.flatten().unwrap_or_default();
    let tags = saved.iter().flat_map(|image| &image.repotags);
    catalog.saved_tags = tags.filter_map(|tag| Some(Reference::parse(tag)?.to_string())).collect();

    // Without oci-layout, index.json plays no part unless there is nothing else to verify.
    let mut targets = Vec::new();
    if !version.is_empty() || saved.is_empty() {
        let index: Option<Document> = catalog.parse(name, contents, "index.json", json::decode)?;
        targets = index.unwrap_or_default().manifests;
    }
    catalog.refusals.extend(layout_refusal(contents, &version, &targets, &saved));

    if targets.is_empty() {
        catalog.problems.extend(repeated_index(contents, "manifest.json"));
        docker::add_images(&mut catalog, name, contents, &saved)?;
    } else {
        catalog.format = Format::Oci;
        catalog.problems.extend(repeated_index(contents, "index.json"));
        add_targets(&mut catalog, targets, wanted);
    }
    Ok(catalog)
}

/// Why the `version` in `oci-layout` keeps containerd from the images. It is empty if there is none.
fn layout_refusal(
    contents: &Contents,
    version: &str,
    targets: &[Descriptor],
    saved: &[Saved],
) -> Option<Problem> {
    match version {
        "" if targets.is_empty() => None,
        "" => Some(Problem::NoLayout),
        "1.0.0" if saved.is_empty() || !targets.is_empty() => None,
        "1.0.0" if contents.file("index.json").is_some() => Some(Problem::EmptyIndex),
        "1.0.0" => Some(Problem::NoIndex),
        other => Some(Problem::LayoutVersion(other.into())),
    }
}

/// Adds each target with its name, which containerd does not normalise.
fn add_targets(catalog: &mut Catalog, targets: Vec<Descriptor>, wanted: &[Platform]) {
    let some_native = targets.iter().any(|target| !target.is_foreign(wanted));
    let mut named = Vec::new();
    for target in targets {
        let name = annotation(&target, &[IMAGE_NAME, REF_NAME]).map(String::from);
        // With no name, these are parts of another image and not images of their own.
        let is_part =
            target.annotations.contains_key(SUBJECT) || (some_native && target.is_foreign(wanted));
        if name.is_some() || !is_part {
            named.push((target, name));
        } else {
            catalog.parts.push(target);
        }
    }
    catalog.add_targets(named);
}

/// The problem, if the member `index` replaces an earlier one that differs.
fn repeated_index(contents: &Contents, index: &'static str) -> Option<Problem> {
    let last = contents.file(index)?.scan.digest;
    let copies =
        contents.members.iter().filter(|member| path::clean(&member.name) == index.as_bytes());
    if copies.filter_map(|member| member.file()).all(|file| file.scan.digest == last) {
        return None;
    }
    Some(Problem::Repeated(index))
}
