//! Indexes, manifests and configs, in their OCI and Docker forms.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Digest, Platform};

/// A reference to a blob.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Descriptor {
    #[serde(rename = "mediatype")]
    pub media_type: String,
    /// The digest as it is written, which need not be valid.
    pub digest: String,
    pub size: i64,
    /// The blob itself, in base64.
    pub data: String,
    /// Annotations, which hold an archive's image names.
    pub annotations: BTreeMap<String, String>,
    platform: Option<PlatformFields>,
}

/// What a media type says about a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Index,
    Manifest,
    Schema1,
    Config,
    /// A layer that containerd decompresses according to its first bytes.
    Layer,
    /// A layer that containerd never decompresses.
    PlainLayer,
    EncryptedLayer,
    /// A filesystem image, which containerd stores as it is.
    ErofsLayer,
    Other,
}

impl Descriptor {
    /// A descriptor with no platform or annotations.
    pub fn new(media_type: &str, digest: impl ToString, size: i64) -> Self {
        Self { media_type: media_type.into(), digest: digest.to_string(), size, ..Self::default() }
    }

    /// The digest, if it is a valid SHA-256 one.
    pub fn sha256(&self) -> Option<Digest> {
        let digest = self.digest.parse::<oci_spec::image::Digest>().ok()?;
        if *digest.algorithm() != oci_spec::image::DigestAlgorithm::Sha256 {
            return None;
        }
        Digest::from_hex(digest.digest())
    }

    /// The platform that it names, if any.
    pub fn platform(&self) -> Option<Platform> {
        self.platform.as_ref().map(PlatformFields::normalised)
    }

    /// Whether it names a platform that none of `wanted` runs.
    pub fn is_foreign(&self, wanted: &[Platform]) -> bool {
        self.platform().is_some_and(|own| wanted.iter().all(|host| host.rank(&own).is_none()))
    }

    /// Whether it is a single manifest, and not an index.
    pub fn is_manifest(&self) -> bool {
        self.role() == Role::Manifest
    }

    /// Whether it is a layer whose files can be read.
    pub fn is_layer(&self) -> bool {
        matches!(self.role(), Role::Layer | Role::PlainLayer)
    }

    pub(crate) fn role(&self) -> Role {
        use oci_spec::image::MediaType::*;
        match self.media_type.as_str().into() {
            ImageIndex => Role::Index,
            ImageManifest => Role::Manifest,
            ImageConfig => Role::Config,
            ImageLayer | ImageLayerNonDistributable => Role::PlainLayer,
            _ => self.other_role(),
        }
    }

    fn other_role(&self) -> Role {
        let name = self.media_type.as_str();
        let docker = name.strip_prefix("application/vnd.docker.").unwrap_or_default();
        let layer = docker.starts_with("image.rootfs.")
            || name.starts_with("application/vnd.oci.image.layer.");
        let base = name.split('+').next().unwrap_or_default();
        match docker {
            "distribution.manifest.list.v2+json" => Role::Index,
            "distribution.manifest.v2+json" => Role::Manifest,
            "container.image.v1+json" => Role::Config,
            _ if docker.starts_with("distribution.manifest.v1") => Role::Schema1,
            _ if layer && name.ends_with("+encrypted") => Role::EncryptedLayer,
            // containerd 2.1 knows it by this suffix, and later releases by its own type.
            _ if layer && base.ends_with(".erofs") => Role::ErofsLayer,
            _ if base == "application/vnd.erofs.layer.v1" => Role::ErofsLayer,
            _ if layer => Role::Layer,
            _ => Role::Other,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct PlatformFields {
    os: String,
    architecture: String,
    variant: String,
}

impl PlatformFields {
    pub(crate) fn normalised(&self) -> Platform {
        Platform::new(&self.os, &self.architecture, &self.variant)
    }
}

/// An index or a manifest: containerd tells them apart by their fields.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Document {
    /// What it says it is. The field is optional in the OCI forms.
    #[serde(rename = "mediatype")]
    pub media_type: String,
    /// An index's children.
    pub manifests: Vec<Descriptor>,
    /// A manifest's config.
    pub config: Option<Descriptor>,
    /// A manifest's layers and other blobs.
    pub layers: Vec<Descriptor>,
    #[serde(rename = "fslayers")]
    pub(crate) fs_layers: Vec<serde::de::IgnoredAny>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ConfigDocument {
    #[serde(flatten)]
    pub(crate) platform: PlatformFields,
    pub(crate) config: Process,
    pub(crate) rootfs: RootFs,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct RootFs {
    pub(crate) diff_ids: Vec<String>,
}

/// What an image config says about its process. It has no `Debug`, as `env` can hold secrets.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Process {
    /// `user`, `uid`, `user:group` and so on.
    pub user: String,
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    #[serde(rename = "workingdir")]
    pub working_dir: String,
    /// The folders on which CRI and Docker mount a volume, with their paths in lower case.
    pub volumes: BTreeMap<String, serde::de::IgnoredAny>,
}

impl Process {
    /// Whether it has an Entrypoint. To CRI, one of exactly `[""]` is none.
    pub fn has_entrypoint(&self) -> bool {
        !self.entrypoint.is_empty() && self.entrypoint != [""]
    }
}

impl std::fmt::Debug for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Process").field("user", &self.user).finish_non_exhaustive()
    }
}
