//! A Zarf package: an OCI layout in `images/`, among files that `checksums.txt` covers.
//! `zarf.yaml` has the checksum of that list, and names the images that each component needs.

use std::collections::{BTreeSet, HashSet};

use imgverify_engine::{
    Digest, Limit, Result,
    fs::path,
    oci::{
        image::{Document, json},
        name,
    },
    run::{error, limit},
};
use serde::Deserialize;
use serde_json::Value;

use super::{Catalog, Format, Problem, REF_NAME, annotation};
use crate::contents::{self, Contents};

/// Older packages have only this name.
const BASE_NAME: &str = "org.opencontainers.image.base.name";
/// The files that `checksums.txt` cannot cover.
const UNLISTED: [&str; 4] = ["zarf.yaml", "checksums.txt", "zarf.yaml.sig", "zarf.bundle.sig"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Package {
    metadata: Section,
    build: Section,
    components: Vec<Component>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Section {
    aggregate_checksum: Option<String>,
    /// More files that `checksums.txt` does not cover.
    provenance_files: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Component {
    /// Names, or in newer schemas objects with a name.
    images: Vec<Value>,
}

pub fn is_package(contents: &Contents) -> bool {
    contents.file("zarf.yaml").is_some() && contents.file("checksums.txt").is_some()
}

pub fn read(archive: &str, contents: &Contents) -> Result<Catalog> {
    let mut catalog = Catalog { format: Format::Zarf, ..Catalog::default() };
    let index: Option<Document> =
        catalog.parse(archive, contents, "images/index.json", json::decode)?;
    catalog.add_targets(index.unwrap_or_default().manifests.into_iter().map(|target| {
        let name = annotation(&target, &[REF_NAME, BASE_NAME]).map(name::normalise);
        (target, name)
    }));
    Ok(catalog)
}

/// Checks what Zarf checks before it deploys. The blobs in `checked` have their own findings.
pub fn check(
    archive: &str,
    contents: &Contents,
    catalog: &Catalog,
    checked: &HashSet<Digest>,
) -> Result<Vec<Problem>> {
    let definition = text_of(archive, contents, "zarf.yaml")?;
    // The parser's message would quote the file, whose variables can hold secrets.
    let Ok(package) = serde_saphyr::from_str::<Package>(&definition) else {
        return Ok(vec![Problem::ZarfDefinition]);
    };
    let list = text_of(archive, contents, "checksums.txt")?;
    let stated = package.metadata.aggregate_checksum.as_ref();
    let stated = stated.or(package.build.aggregate_checksum.as_ref());
    let found = contents.file("checksums.txt").map(|file| file.scan.digest);
    if stated.and_then(Digest::from_hex) != found {
        return Ok(vec![Problem::ZarfChecksums]);
    }
    let mut problems = check_files(contents, &list, &package, checked);
    if problems.is_empty() && catalog.problems.is_empty() {
        problems = check_images(&package, catalog);
    }
    Ok(problems)
}

fn text_of(archive: &str, contents: &Contents, member: &str) -> Result<String> {
    let Some(file) = contents.file(member) else { return Ok(String::new()) };
    limit::check(Limit::DocumentSize, file.scan.size)
        .map_err(|limit| error::past_limit(limit, format!("{member} in {archive}")))?;
    Ok(String::from_utf8_lossy(file.json()).into_owned())
}

/// How files differ from `checksums.txt`.
#[derive(Clone, Copy)]
pub enum Difference {
    Changed,
    Missing,
    Unlisted,
}

fn check_files(
    contents: &Contents,
    list: &str,
    package: &Package,
    checked: &HashSet<Digest>,
) -> Vec<Problem> {
    let files = contents.members.iter().filter(|member| member.file().is_some());
    let mut unlisted: BTreeSet<String> =
        files.map(|file| String::from_utf8_lossy(&path::clean(&file.name)).into_owned()).collect();
    for name in
        UNLISTED.into_iter().chain(package.build.provenance_files.iter().map(String::as_str))
    {
        unlisted.remove(name);
    }
    let (mut changed, mut missing) = (Vec::new(), Vec::new());
    for line in list.lines().filter(|line| !line.is_empty()) {
        let (hex, name) = line.split_once(' ').unwrap_or(("", line));
        unlisted.remove(name);
        let blob = contents::digest_in_name(name.as_bytes());
        match contents.file(name) {
            Some(file) if Digest::from_hex(hex) == Some(file.scan.digest) => {}
            // A changed blob is reported as such, whether or not an image needs it.
            Some(_) if blob.is_some() => {}
            Some(_) => changed.push(name.to_owned()),
            None if blob.is_some_and(|blob| checked.contains(&blob)) => {}
            None => missing.push(name.to_owned()),
        }
    }
    let mut problems = Vec::new();
    for (difference, names) in [
        (Difference::Changed, changed),
        (Difference::Missing, missing),
        (Difference::Unlisted, Vec::from_iter(unlisted)),
    ] {
        if !names.is_empty() {
            problems.push(Problem::ZarfFiles(difference, names));
        }
    }
    problems
}

fn check_images(package: &Package, catalog: &Catalog) -> Vec<Problem> {
    let present: HashSet<&String> = catalog.entries.iter().flat_map(|entry| &entry.names).collect();
    let listed = package.components.iter().flat_map(|component| &component.images);
    let listed = listed.filter_map(|image| image.as_str().or(image["name"].as_str()));
    let absent: BTreeSet<String> =
        listed.map(name::normalise).filter(|name| !present.contains(name)).collect();
    absent.into_iter().map(Problem::ZarfImage).collect()
}
