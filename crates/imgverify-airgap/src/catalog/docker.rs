//! The docker-save format, of which containerd makes a manifest for each image.

use imgverify_engine::{
    Code, Digest, Limit, Result,
    fs::path,
    layer::Compression,
    oci::{image::Descriptor, name::Reference},
    report::Draft,
    run::{error, limit},
};
use serde::Deserialize;

use super::{Catalog, Entry};
use crate::{
    contents::{self, Contents, File},
    input::Body,
};

const MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
/// One fault of form can repeat for every layer of every image.
const MOST_REFUSALS: usize = 100;

/// An element of `manifest.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Saved {
    pub config: String,
    pub repotags: Vec<String>,
    pub layers: Vec<String>,
}

/// Adds the `saved` images of the archive `name` to `catalog`, and their manifests to `contents`.
pub fn add_images(
    catalog: &mut Catalog,
    name: &str,
    contents: &mut Contents,
    saved: &[Saved],
) -> Result<()> {
    let mut import = Import { name, contents, refusals: &mut catalog.refusals };
    let mut total_size = 0;
    for image in saved {
        limit::check(Limit::Layers, image.layers.len() as u64)
            .and(limit::check(Limit::DocumentsTotal, total_size))
            .map_err(|limit| error::past_limit(limit, format!("manifest.json in {name}")))?;
        catalog.problems.extend(renamed_config(import.contents, &image.config));
        let manifest = import.manifest(image);
        total_size += manifest.len() as u64;
        let digest = Digest::of(manifest.as_bytes());
        let target = Descriptor::new(MANIFEST, digest, manifest.len() as i64);
        import.contents.made.insert(digest, manifest.into_bytes().into());
        catalog.entries.push(Entry { target, names: import.names(image) });
    }
    if !saved.is_empty() {
        import.check_links();
    }
    Ok(())
}

struct Import<'a> {
    name: &'a str,
    contents: &'a mut Contents,
    refusals: &'a mut Vec<Draft>,
}

impl Import<'_> {
    fn refuse(&mut self, why: String, symptom: String) {
        if self.refusals.len() < MOST_REFUSALS {
            let draft = Draft::new(Code::ArchiveImportRefused, format!("{} {why}", self.name));
            let fix = "save the images again, and do not repack the archive";
            self.refusals.push(draft.symptom(symptom).fix(fix));
        }
    }

    /// Byte for byte what containerd writes, so that a node's damaged copy can be mended from it.
    fn manifest(&mut self, image: &Saved) -> String {
        let config = self.descriptor(&image.config, true);
        let layers: Vec<_> = image.layers.iter().map(|path| self.descriptor(path, false)).collect();
        let layers = layers.join(",");
        format!(
            r#"{{"schemaVersion":2,"mediaType":"{MANIFEST}","config":{config},"layers":[{layers}]}}"#
        )
    }

    /// The JSON descriptor of the member that `manifest.json` calls `path`.
    fn descriptor(&mut self, path: &str, is_config: bool) -> String {
        let (digest, size, compression, obstacle) = match find(self.contents, path) {
            Some((file, obstacle)) => {
                // Where the name is a digest, that is what the bytes are held to.
                let named = contents::digest_in_name(&path::clean(path.as_bytes()));
                let scan = &file.scan;
                (named.unwrap_or(scan.digest), scan.size, scan.compression, obstacle)
            }
            None => {
                let stand_in = Digest::of(path.as_bytes());
                self.contents.absent.insert(stand_in, path.into());
                (stand_in, 0, Compression::Gzip, None)
            }
        };
        if let Some(why) = obstacle {
            let noun = if is_config { "image config" } else { "layer" };
            self.refuse(
                format!("names {path} in manifest.json, {why}"),
                format!("{noun} {path:?} not found"),
            );
        }
        let media_type = match compression {
            _ if is_config => "container.image.v1+json",
            Compression::None => "image.rootfs.diff.tar",
            _ => "image.rootfs.diff.tar.gzip",
        };
        format!(
            r#"{{"mediaType":"application/vnd.docker.{media_type}","digest":"{digest}","size":{size}}}"#
        )
    }

    fn names(&mut self, image: &Saved) -> Vec<String> {
        let mut names = Vec::new();
        for tag in &image.repotags {
            match Reference::parse(tag) {
                Some(reference) => names.push(reference.to_string()),
                None => self.refuse(
                    format!("has the invalid tag {tag:?}"),
                    "invalid reference format".into(),
                ),
            }
        }
        names
    }

    /// containerd fails on any link that does not point to a file, even if no image uses it.
    fn check_links(&mut self) {
        let mut dangling = Vec::new();
        for member in &self.contents.members {
            let Body::Symlink(text) = &member.body else { continue };
            let target = String::from_utf8_lossy(&link_target(&member.name, text)).into_owned();
            let is_reported = self.contents.absent.contains_key(&Digest::of(&member.name));
            if self.contents.file(&target).is_none() && !is_reported {
                dangling.push((String::from_utf8_lossy(&member.name).into_owned(), target));
            }
        }
        for (link, target) in dangling {
            let symptom = format!("no target for symlink layer from {link:?} to {target:?}");
            self.refuse(format!("has a link, {link}, that does not point to a file"), symptom);
        }
    }
}

/// docker save names a config after its digest. containerd ignores the name, and some tools edit
/// the file and keep it, so other bytes are neither proven damage nor a pass.
fn renamed_config(contents: &Contents, path: &str) -> Option<Draft> {
    let named = Digest::from_hex(path.strip_suffix(".json")?)?;
    let found = contents.file(path)?.scan.digest;
    if named == found {
        return None;
    }
    let message = format!("the config {} no longer has the digest in its name", named.short());
    let draft = Draft::new(Code::Unverified, message)
        .cause("it was edited or damaged after it was saved; containerd imports it under a new id")
        .fix("if nobody edited it, copy or save the archive again");
    Some(draft.expected(named).found(found).images([found]))
}

fn link_target(name: &[u8], text: &[u8]) -> Vec<u8> {
    path::clean(&[name, b"/../", text].concat())
}

/// The file that `path` means, and why containerd would not find it, if it would not.
fn find<'a>(contents: &'a Contents, path: &str) -> Option<(&'a File, Option<&'static str>)> {
    let mut name = path::clean(path.as_bytes());
    let mut obstacle = None;
    if name != path.as_bytes() {
        obstacle = Some("which the importer matches letter for letter");
    }
    for _ in 0..8 {
        let member = contents.member(&name)?;
        name = match &member.body {
            Body::File(file) => return Some((file, obstacle)),
            Body::Symlink(text) => {
                if obstacle.is_none() && member.name != name {
                    obstacle = Some("a link whose name is spelled another way in the tar");
                }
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
