//! Which images an archive offers, by the rules of containerd's importer.

use std::collections::HashMap;

use imgverify_core::{
    Code, Digest, Limit, Platform, Result, Severity,
    image::{Descriptor, Document, json},
    layer::Compression,
    limit,
    name::Reference,
    path,
    report::Draft,
};
use serde::Deserialize;

use crate::{
    contents::{self, Contents, File},
    input::{Body, Input},
    remedy::{self, Change},
};

const NAME_ANNOTATIONS: [&str; 2] =
    ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// Marks a signature or an attestation of another entry.
const SUBJECT_ANNOTATION: &str = "io.containerd.manifest.subject";
const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

/// A target, with the names that the importer would give it.
pub struct Entry {
    pub target: Descriptor,
    pub names: Vec<String>,
}

#[derive(Default)]
pub struct Catalog {
    pub entries: Vec<Entry>,
    /// Whether the targets are the registry's own, so that a pod can ask for one by digest.
    pub oci: bool,
    /// Whether `manifest.json` has tags that `index.json` displaces.
    pub displaced_tags: bool,
    /// Why containerd would refuse the archive, although its images can be read.
    pub refusals: Vec<Draft>,
    /// What is wrong with the files that list the images.
    pub problems: Vec<Draft>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Layout {
    imagelayoutversion: String,
}

/// An element of `manifest.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Saved {
    pub config: String,
    repotags: Vec<String>,
    pub layers: Vec<String>,
}

impl Catalog {
    /// Reads the index of the archive, and adds to `contents` the manifests that it implies.
    pub fn read(input: &Input, contents: &mut Contents, wanted: &[Platform]) -> Result<Self> {
        let (name, mut catalog) = (&input.name(), Self::default());
        let layout: Option<Layout> =
            catalog.parse(name, contents, "oci-layout", json::decode_first)?;
        let saved: Option<Option<Vec<Saved>>> =
            catalog.parse(name, contents, "manifest.json", json::decode_first)?;
        let saved = saved.flatten().unwrap_or_default();
        let version =
            layout.map(|layout| layout.imagelayoutversion).filter(|version| !version.is_empty());
        // Without oci-layout, index.json plays no part unless there is nothing else to verify.
        let index: Option<Document> = match version.is_some() || saved.is_empty() {
            true => catalog.parse(name, contents, "index.json", json::decode)?,
            false => None,
        };
        let targets = index.map(|index| index.manifests).unwrap_or_default();

        let mut refuse = |why: &str, symptom: String, change| {
            let fix = remedy::repack(input, change);
            catalog.refusals.push(
                Draft::new(Code::ArchiveImportRefused, format!("{name} {why}"))
                    .symptom(symptom)
                    .fix(fix),
            );
        };
        match version.as_deref() {
            Some("1.0.0") if targets.is_empty() && !saved.is_empty() => {
                match contents.file("index.json") {
                    Some(_) => refuse(
                        "has an index.json with no images, which overrides its manifest.json",
                        "no image is imported".into(),
                        Change::RemoveLayout,
                    ),
                    None => refuse(
                        "has an oci-layout but no index.json",
                        "missing index.json in OCI layout 1.0.0".into(),
                        Change::RemoveLayout,
                    ),
                }
            }
            Some("1.0.0") => {}
            Some(other) => refuse(
                &format!("is an OCI layout of version {other:?}"),
                format!("unsupported OCI version {other}"),
                Change::WriteLayout,
            ),
            None if !targets.is_empty() => refuse(
                "has an index.json but no oci-layout",
                "unrecognized image format".into(),
                Change::WriteLayout,
            ),
            None => {}
        }

        let index = if targets.is_empty() { "manifest.json" } else { "index.json" };
        catalog.problems.extend(repeated_index(name, contents, index));
        if targets.is_empty() {
            catalog.add_saved(name, contents, &saved);
        } else {
            catalog.displaced_tags = saved.iter().any(|image| !image.repotags.is_empty());
            catalog.add_targets(targets, wanted);
        }
        Ok(catalog)
    }

    fn parse<T>(
        &mut self,
        name: &str,
        contents: &Contents,
        member: &str,
        decode: fn(&[u8]) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let Some(file) = contents.file(member) else { return Ok(None) };
        limit::check(Limit::DocumentSize, file.scan.size)
            .map_err(|limit| limit::passed(limit, format!("{member} in {name}")))?;
        let invalid = |why| {
            let draft = Draft::new(Code::ManifestInvalid, format!("{member} in {name} is invalid"));
            self.problems.push(match contents.file("version") {
                Some(_) if file.json().starts_with(b"{") => draft
                    .cause("it is in skopeo's dir: format, which no importer reads")
                    .fix("skopeo copy dir:FOLDER docker-archive:images.tar:NAME:TAG"),
                _ => draft.cause(why).fix("save the images again"),
            });
        };
        Ok(decode(file.json()).map_err(invalid).ok())
    }

    fn add_targets(&mut self, targets: Vec<Descriptor>, wanted: &[Platform]) {
        self.oci = true;
        let some_native = targets.iter().any(|target| !target.is_foreign(wanted));
        let mut positions = HashMap::new();
        for target in targets {
            let name = NAME_ANNOTATIONS
                .iter()
                .find_map(|key| target.annotations.get(*key).filter(|name| !name.is_empty()))
                .cloned();
            // With no name, these are parts of another image and not images of their own.
            let part = target.annotations.contains_key(SUBJECT_ANNOTATION)
                || (some_native && target.is_foreign(wanted));
            if name.is_some() || !part {
                let position =
                    *positions.entry(target.digest.clone()).or_insert(self.entries.len());
                if position == self.entries.len() {
                    self.entries.push(Entry { target, names: Vec::new() });
                }
                self.entries[position].names.extend(name);
            }
        }
    }

    fn add_saved(&mut self, name: &str, contents: &mut Contents, saved: &[Saved]) {
        let mut refusals = Vec::new();
        for image in saved {
            self.problems.extend(renamed_config(contents, &image.config));
            let config = describe(contents, &image.config, true, &mut refusals);
            let layers: Vec<_> = image
                .layers
                .iter()
                .map(|path| describe(contents, path, false, &mut refusals))
                .collect();
            // Byte for byte what containerd writes, so that a node's damaged copy can be mended from it.
            let layers = layers.join(",");
            let manifest = format!(
                r#"{{"schemaVersion":2,"mediaType":"{DOCKER_MANIFEST}","config":{config},"layers":[{layers}]}}"#
            );
            let digest = Digest::of(manifest.as_bytes());
            let target = Descriptor::new(DOCKER_MANIFEST, digest, manifest.len() as i64);
            contents.made.insert(digest, manifest.into_bytes().into());
            let normalise = |tag: &String| {
                let reference = Reference::parse(tag).map(|reference| reference.to_string());
                if reference.is_none() {
                    refusals.push((
                        format!("has the invalid tag {tag:?}"),
                        "invalid reference format".into(),
                    ));
                }
                reference
            };
            self.entries.push(Entry {
                target,
                names: image.repotags.iter().filter_map(normalise).collect(),
            });
        }
        for member in contents.members.iter().filter(|_| !saved.is_empty()) {
            let Body::Symlink(text) = &member.body else { continue };
            let (link, target) =
                (String::from_utf8_lossy(&member.name), link_target(&member.name, text));
            let target = String::from_utf8_lossy(&target);
            if contents.file(&target).is_none()
                && !contents.absent.values().any(|path| *path == link)
            {
                let symptom = format!("no target for symlink layer from {link:?} to {target:?}");
                refusals
                    .push((format!("has a link, {link}, that does not point to a file"), symptom));
            }
        }
        let refusal = |(why, symptom)| {
            Draft::new(Code::ArchiveImportRefused, format!("{name} {why}"))
                .symptom(symptom)
                .fix("save the images again, and do not repack the archive")
        };
        self.refusals.extend(refusals.into_iter().map(refusal));
    }
}

/// The warning, if the member `index` replaces an earlier one that differs.
fn repeated_index(name: &str, contents: &Contents, index: &str) -> Option<Draft> {
    let last = contents.file(index)?.scan.digest;
    let repeated = contents.members.iter().any(|member| {
        matches!(&member.body, Body::File(file) if file.scan.digest != last)
            && path::clean(&member.name) == index.as_bytes()
    });
    repeated.then(|| {
        Draft::new(
            Code::ArchiveImportRefused,
            format!("{name} has more than one {index}, and importers use only the last"),
        )
        .severity(Severity::Warning)
        .symptom("none: the images of the others are just not there")
        .fix("if archives were joined with tar -A, keep them as separate files")
    })
}

/// docker save names a config after its digest. containerd ignores the name, and some tools edit
/// the file and keep it, so other bytes are neither proven damage nor a pass.
fn renamed_config(contents: &Contents, path: &str) -> Option<Draft> {
    let (named, found) =
        (Digest::from_hex(path.strip_suffix(".json")?)?, contents.file(path)?.scan.digest);
    let draft = Draft::new(
        Code::Unverified,
        format!("the config {} no longer has the digest in its name", named.short()),
    )
    .cause("it was edited or damaged after it was saved; containerd imports it under a new id")
    .fix("if nobody edited it, copy or save the archive again");
    (named != found).then(|| draft.expected(named).found(found).images([found]))
}

fn link_target(name: &[u8], text: &[u8]) -> Vec<u8> {
    path::clean(&[name, b"/../", text].concat())
}

/// The JSON descriptor of the member that `manifest.json` calls `path`.
fn describe(
    contents: &mut Contents,
    path: &str,
    is_config: bool,
    refusals: &mut Vec<(String, String)>,
) -> String {
    let found = find(contents, path);
    if let Some((_, Some(why))) = found {
        let noun = if is_config { "image config" } else { "layer" };
        refusals.push((
            format!("names {path} in manifest.json, {why}"),
            format!("{noun} {path:?} not found"),
        ));
    }
    let media_type = match found.map(|(file, _)| file.scan.compression) {
        _ if is_config => "container.image.v1+json",
        Some(Compression::None) => "image.rootfs.diff.tar",
        _ => "image.rootfs.diff.tar.gzip",
    };
    // Where the name is a digest, that is what the bytes are held to.
    let named = contents::digest_in_name(&path::clean(path.as_bytes()));
    let (digest, size) = match found {
        Some((file, _)) => (named.unwrap_or(file.scan.digest), file.scan.size),
        None => {
            let stand_in = Digest::of(path.as_bytes());
            contents.absent.insert(stand_in, path.into());
            (stand_in, 0)
        }
    };
    format!(
        r#"{{"mediaType":"application/vnd.docker.{media_type}","digest":"{digest}","size":{size}}}"#
    )
}

/// The file that `path` means, and why containerd would not find it, if it would not.
fn find<'a>(contents: &'a Contents, path: &str) -> Option<(&'a File, Option<&'static str>)> {
    let mut name = path::clean(path.as_bytes());
    let mut obstacle =
        (name != path.as_bytes()).then_some("which the importer matches letter for letter");
    for _ in 0..8 {
        let member = contents.member(&name)?;
        name = match &member.body {
            Body::File(file) => return Some((file, obstacle)),
            Body::Symlink(text) => {
                obstacle = obstacle.or((member.name != name)
                    .then_some("a link whose name is spelled another way in the tar"));
                link_target(&member.name, text)
            }
            Body::HardLink(target) => {
                obstacle = Some("a hard link, which the importer ignores");
                path::clean(target)
            }
            Body::Other => return None,
        };
    }
    None
}
