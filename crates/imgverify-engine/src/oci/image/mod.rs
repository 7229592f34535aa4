//! The image model that archives and nodes share.

mod document;
pub mod json;
mod manifest;
mod walk;

use std::borrow::Cow;

pub use self::{
    document::{Descriptor, Document, Process},
    walk::{first_absent, present, resolve},
};
use crate::{
    Code, Digest, Platform, Result, Severity,
    layer::{Compression, Fault, Scan},
    report::{Draft, Origin},
    run::error,
};

/// Where the blobs of an image come from.
pub trait Store {
    /// Whether the store claims to hold the blob, intact or not.
    fn claims(&self, digest: Digest) -> bool;

    /// The bytes of an index, manifest or config, or else the finding that says why not.
    /// Damage can come with bytes too, where a second source supplies them.
    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<Draft>);
}

/// The diff IDs in an image config, or none if it is invalid.
pub fn diff_ids(config: &[u8]) -> Vec<Digest> {
    let config: document::ConfigDocument = json::decode(config).unwrap_or_default();
    config.rootfs.diff_ids.iter().map_while(|text| text.parse().ok()).collect()
}

/// A blob that an image needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blob {
    /// Its digest.
    pub digest: Digest,
    /// The size in its descriptor.
    pub size: u64,
    /// `index`, `manifest`, `config`, `layer` or `blob`.
    pub noun: &'static str,
}

impl Blob {
    fn draft(&self, code: Code, state: &str) -> Draft {
        Draft::new(code, format!("{} {} {state}", self.noun, self.digest.short())).blob(self.digest)
    }

    /// The finding for its absence.
    pub fn missing(&self) -> Draft {
        self.draft(Code::BlobMissing, "is missing")
            .symptom(format!("content digest {}: not found", self.digest))
    }

    /// The warning, if this very blob has `size` bytes and its descriptor says otherwise.
    pub fn misstated_size(&self, size: u64) -> Option<Draft> {
        if size == self.size {
            return None;
        }
        let draft = self
            .draft(Code::ManifestInvalid, "is intact, but its descriptor states another size")
            .severity(Severity::Warning)
            .origin(Origin::Image)
            .cause("containerd imports and runs it, but a push or a pull compares the sizes")
            .expected(crate::report::text::count(self.size, "byte"))
            .found(crate::report::text::count(size, "byte"));
        Some(draft.fix("save the image again with a current tool"))
    }

    /// The finding, if a blob of `size` bytes is not this one. `digest` is absent if it was not hashed.
    pub fn mismatch(&self, size: u64, digest: Option<Digest>) -> Option<Draft> {
        let bytes = |size| crate::report::text::count(size, "byte");
        if size != self.size {
            let state = if size == 0 { "is empty" } else { "has the wrong size" };
            return Some(
                self.draft(Code::BlobCorrupt, state).expected(bytes(self.size)).found(bytes(size)),
            );
        }
        let found = digest.filter(|digest| *digest != self.digest)?;
        Some(self.draft(Code::BlobCorrupt, "has changed").expected(self.digest).found(found))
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
    pub problems: Vec<Draft>,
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
    /// Takes it for an image for `platform`, whatever its config says, and warns of the label.
    pub fn correct_platform(&mut self, platform: Platform, reason: &str) {
        self.problems.retain(|problem| problem.0.code != Code::PlatformMissing);
        self.problems.extend(self.wrong_label(&platform, reason));
        self.foreign = false;
        if let Some(config) = &mut self.config {
            config.platform = platform;
        }
    }

    /// The warning that it is run on `platform`, if its config names any other architecture.
    /// `reason` ends where the platform's name is to follow.
    pub fn wrong_label(&self, platform: &Platform, reason: &str) -> Option<Draft> {
        let label = &self.config.as_ref()?.platform;
        if label.architecture.is_empty() {
            return None;
        }
        let message = format!("the image is labelled {label}, and is run all the same");
        let warning = Draft::new(Code::PlatformMissing, message)
            .severity(Severity::Warning)
            .cause(format!("{reason} {platform}"))
            .expected(platform)
            .found(label);
        Some(
            warning.fix(format!("build it with --platform {platform}; some tools go by the label")),
        )
    }

    /// Its layers and other blobs, without its documents.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.layers.iter().map(|layer| &layer.blob).chain(&self.opaque)
    }
}

/// The parts of an image config that decide whether it starts.
#[derive(Clone, Debug)]
pub struct Config {
    /// The platform that it names.
    pub platform: Platform,
    /// Its process.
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
    /// The finding, if the intact blob that gave `scan` does not unpack to this layer.
    pub fn check(&self, scan: &Scan) -> Result<Option<Draft>> {
        let name = format!("layer {}", self.diff_id.short());
        let invalid = |why: &str| {
            Draft::new(Code::LayerInvalid, format!("{name} cannot be unpacked")).cause(why)
        };
        let draft = match (&scan.listing, scan.diff_id) {
            (Err(Fault::Limit(limit)), _) => return Err(error::past_limit(*limit, name)),
            _ if self.plain && scan.compression != Compression::None => {
                invalid(&format!("it is {}, and its media type says plain tar", scan.compression))
                    .symptom("archive/tar: invalid tar header")
            }
            (_, Some(found)) if found != self.diff_id => wrong_diff_id(self.diff_id, found),
            (Err(Fault::Invalid(why)), _) => invalid(why).symptom("failed to extract layer"),
            (Ok(_), _) => return Ok(None),
        };
        let fix = "copy or save the image again; if that does not help, build it again";
        Ok(Some(draft.layer(self.diff_id).blob(self.blob.digest).fix(fix)))
    }
}

fn wrong_diff_id(expected: Digest, found: Digest) -> Draft {
    let message = format!("layer {} does not match its diff ID", expected.short());
    Draft::new(Code::DiffIdMismatch, message)
        .layer(expected)
        .expected(expected)
        .found(found)
        .symptom("wrong diff id calculated on extraction")
}
