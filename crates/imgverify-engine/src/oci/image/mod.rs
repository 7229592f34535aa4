//! The image model that archives and nodes share.

mod document;
mod findings;
pub mod json;
mod manifest;
mod problem;
mod walk;

use std::{borrow::Cow, fmt};

pub use self::{
    document::{Descriptor, Document, Process},
    problem::{LayerFault, Mismatch, PlatformProof, PlatformStop, Problem},
    walk::{first_absent, present, resolve},
};
use crate::{
    Digest, Platform, Result,
    layer::{Compression, Fault, Scan},
    run::error,
};

/// Where the blobs of an image come from.
pub trait Store {
    /// Whether the store claims to hold the blob, intact or not.
    fn claims(&self, digest: Digest) -> bool;

    /// The bytes of an index, manifest or config, or else why not.
    /// Damage can come with bytes too, where a second source supplies them.
    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<Problem>);
}

/// The diff IDs in an image config, or none if it is invalid.
pub fn diff_ids(config: &[u8]) -> Vec<Digest> {
    let config: document::ConfigDocument = json::decode(config).unwrap_or_default();
    config.rootfs.diff_ids.iter().map_while(|text| text.parse().ok()).collect()
}

/// The platform in an image config, if it names one.
pub fn platform(config: &[u8]) -> Option<Platform> {
    let config: document::ConfigDocument = json::decode(config).ok()?;
    Some(config.platform.normalised()).filter(|platform| !platform.architecture().is_empty())
}

/// A blob that an image needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blob {
    pub digest: Digest,
    /// The size in its descriptor.
    pub size: u64,
    /// What its descriptor says that it is.
    pub kind: BlobType,
}

/// What a blob is to its image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlobType {
    Index,
    Manifest,
    Config,
    Layer,
    Other,
}

impl fmt::Display for BlobType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Index => "index",
            Self::Manifest => "manifest",
            Self::Config => "config",
            Self::Layer => "layer",
            Self::Other => "blob",
        })
    }
}

impl fmt::Display for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.digest.short())
    }
}

impl Blob {
    /// The problem, if this very blob has `size` bytes and its descriptor says otherwise.
    pub fn misstated_size(&self, size: u64) -> Option<Problem> {
        (size != self.size).then_some(Problem::MisstatedSize(*self, size))
    }

    /// The problem, if a blob of `size` bytes is not this one. `digest` is absent if it was not hashed.
    pub fn mismatch(&self, size: u64, digest: Option<Digest>) -> Option<Problem> {
        if size != self.size {
            return Some(Problem::Corrupt(*self, Mismatch::Size(size)));
        }
        let found = digest.filter(|digest| *digest != self.digest)?;
        Some(Problem::Corrupt(*self, Mismatch::Digest(found)))
    }
}

/// One platform of one image, as far as it could be read.
#[derive(Clone, Debug)]
pub struct Image {
    /// The config's digest; where the manifest cannot be read, the target's.
    pub id: Digest,
    /// The config, if it could be read and describes something that runs.
    pub config: Option<Config>,
    /// The layers, lowest first. Empty unless they could be paired with the config's diff IDs.
    pub layers: Vec<Layer>,
    /// The other blobs below the manifest, which only have a size and a digest to check.
    pub opaque: Vec<Blob>,
    /// The indexes, manifest and config on the way to it.
    pub documents: Vec<Blob>,
    /// Whether it is for a platform that was not asked for.
    pub foreign: bool,
    /// Present if it is a chart, a signature or the like, and nothing that runs.
    pub artifact: Option<Artifact>,
    /// What is wrong with those documents.
    pub problems: Vec<Problem>,
}

/// Something other than an image that is stored as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Artifact {
    /// All its blobs have media types of their own, as a Helm chart's do.
    OwnTypes,
    /// Its config or a blob has an image's media type, as a cosign signature's config does.
    ImageTypes,
}

impl Image {
    /// Takes it for an image for `platform`, whatever its config says, and warns of the config.
    pub fn correct_platform(&mut self, platform: Platform, shown_by: PlatformProof) {
        self.problems.retain(|problem| !problem.is_of_platform());
        self.problems.extend(self.wrong_platform(&platform, shown_by));
        self.foreign = false;
        if let Some(config) = &mut self.config {
            config.platform = platform;
        }
    }

    /// The problem that it runs on `platform`, if its config names any other architecture.
    pub fn wrong_platform(&self, platform: &Platform, shown_by: PlatformProof) -> Option<Problem> {
        let in_config = self.config.as_ref()?.platform.clone();
        if in_config.architecture.is_empty() {
            return None;
        }
        Some(Problem::WrongPlatform { in_config, runs_on: platform.clone(), shown_by })
    }

    /// Its layers and other blobs, without its documents.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.layers.iter().map(|layer| &layer.blob).chain(&self.opaque)
    }
}

/// The parts of an image config that decide whether it starts.
#[derive(Clone, Debug)]
pub struct Config {
    pub platform: Platform,
    pub process: Process,
}

/// One layer of an image.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    /// The blob, which may be compressed.
    pub blob: Blob,
    /// The digest of the uncompressed tar.
    pub diff_id: Digest,
    /// The digest of this layer and all below it, which names its snapshot.
    pub chain_id: Digest,
    /// Its media type says plain OCI tar, which containerd never decompresses.
    plain: bool,
}

impl Layer {
    /// The problem, if the intact blob that gave `scan` does not unpack to this layer.
    pub fn check(&self, scan: &Scan) -> Result<Option<Problem>> {
        let fault = match (&scan.listing, scan.diff_id) {
            (Err(Fault::Limit(limit)), _) => {
                return Err(error::past_limit(*limit, format!("layer {}", self.diff_id.short())));
            }
            _ if self.plain && scan.compression != Compression::None => {
                LayerFault::NotPlain(scan.compression)
            }
            (_, Some(found)) if found != self.diff_id => LayerFault::DiffId(found),
            (Err(Fault::Invalid(why)), _) => LayerFault::Invalid(why.clone()),
            (Ok(_), _) => return Ok(None),
        };
        Ok(Some(Problem::Layer(*self, fault)))
    }
}
