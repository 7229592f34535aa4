//! The docker-save format, of which containerd makes a manifest for each image.

use imgverify_engine::{
    Digest, Limit, Result,
    fs::path,
    layer::Compression,
    oci::{
        image::{BlobType, Descriptor},
        name::Reference,
    },
    run::{error, limit},
};
use serde::Deserialize;

use super::{Catalog, Entry, Problem};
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
    let mut import = Import { contents, refusals: &mut catalog.refusals };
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
    contents: &'a mut Contents,
    refusals: &'a mut Vec<Problem>,
}

impl Import<'_> {
    fn refuse(&mut self, problem: Problem) {
        if self.refusals.len() < MOST_REFUSALS {
            self.refusals.push(problem);
        }
    }

    /// Byte for byte what containerd writes, so that a node's damaged copy can be mended from it.
    fn manifest(&mut self, image: &Saved) -> String {
        let config = self.descriptor(&image.config, BlobType::Config);
        let layers: Vec<_> =
            image.layers.iter().map(|path| self.descriptor(path, BlobType::Layer)).collect();
        let layers = layers.join(",");
        format!(
            r#"{{"schemaVersion":2,"mediaType":"{MANIFEST}","config":{config},"layers":[{layers}]}}"#
        )
    }

    /// The JSON descriptor of the member that `manifest.json` calls `path`.
    fn descriptor(&mut self, path: &str, kind: BlobType) -> String {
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
        if let Some(obstacle) = obstacle {
            self.refuse(Problem::NotFound { kind, path: path.into(), obstacle });
        }
        let media_type = match compression {
            _ if kind == BlobType::Config => "container.image.v1+json",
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
                None => self.refuse(Problem::InvalidTag(tag.clone())),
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
            self.refuse(Problem::DanglingLink { link, target });
        }
    }
}

/// docker save names a config after its digest. containerd ignores the name, and some tools edit
/// the file and keep it, so other bytes are neither proven damage nor a pass.
fn renamed_config(contents: &Contents, path: &str) -> Option<Problem> {
    let named = Digest::from_hex(path.strip_suffix(".json")?)?;
    let found = contents.file(path)?.scan.digest;
    (named != found).then_some(Problem::RenamedConfig { named, found })
}

fn link_target(name: &[u8], text: &[u8]) -> Vec<u8> {
    path::clean(&[name, b"/../", text].concat())
}

/// Why containerd does not find a file that is there.
#[derive(Clone, Copy)]
pub enum Obstacle {
    Spelling,
    LinkSpelling,
    HardLink,
}

/// The file that `path` means, and why containerd would not find it, if it would not.
fn find<'a>(contents: &'a Contents, path: &str) -> Option<(&'a File, Option<Obstacle>)> {
    let mut name = path::clean(path.as_bytes());
    let mut obstacle = None;
    if name != path.as_bytes() {
        obstacle = Some(Obstacle::Spelling);
    }
    for _ in 0..8 {
        let member = contents.member(&name)?;
        name = match &member.body {
            Body::File(file) => return Some((file, obstacle)),
            Body::Symlink(text) => {
                if obstacle.is_none() && member.name != name {
                    obstacle = Some(Obstacle::LinkSpelling);
                }
                link_target(&member.name, text)
            }
            Body::HardLink(target) => {
                obstacle = Some(Obstacle::HardLink);
                path::clean(target)
            }
            Body::Other => return None,
        };
    }
    None
}
