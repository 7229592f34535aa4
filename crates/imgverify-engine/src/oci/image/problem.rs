//! What can be wrong with an image's blobs, documents and layers. `findings.rs` words it.

use std::collections::BTreeSet;

use super::{Blob, BlobType, Layer};
use crate::{
    Digest, Platform,
    fs::idmap::Unmapped,
    layer::Compression,
    rootfs::{Refusal, Why},
};

/// One thing that is wrong with an image, wherever it is stored.
#[derive(Clone, Debug)]
pub enum Problem {
    /// The store cannot give the blob. It knows why.
    Missing(Blob),
    /// The store has other bytes in the blob's place.
    Corrupt(Blob, Mismatch),
    /// The blob is intact and has this size, and its descriptor states another.
    MisstatedSize(Blob, u64),
    /// A descriptor has an invalid digest or size.
    InvalidDescriptor { kind: BlobType, digest: String },
    /// An index, a manifest or a config has the right digest, and containerd cannot use it.
    InvalidDocument { kind: BlobType, digest: Digest, why: String },
    /// A descriptor has a digest that is not checked.
    NotSha256 { kind: BlobType, digest: String },
    /// The layers are encrypted, so their files are not checked.
    Encrypted,
    /// The layers are erofs images, so their files are not checked.
    Erofs,
    /// containerd would find no image for the `wanted` platform.
    NoPlatform { wanted: Platform, found: BTreeSet<Platform>, stop: PlatformStop },
    /// The config names one platform, and the image runs on another all the same.
    WrongPlatform { in_config: Platform, runs_on: Platform, shown_by: PlatformProof },
    /// The blob is intact, and does not give the layer.
    Layer(Layer, LayerFault),
    /// An erofs layer, which is its own diff, has another digest than its diff ID.
    ErofsDiffId { expected: Digest, found: Digest },
    /// The layer with this diff ID cannot be applied to those below it.
    Refused(Digest, Refusal),
    /// A rootless daemon cannot hold the owner of `path` in the layer `diff_id`.
    UnmappedOwner { diff_id: Digest, path: Vec<u8>, owner: Unmapped },
}

/// What was found in place of a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// Another number of bytes.
    Size(u64),
    /// As many bytes, with this digest.
    Digest(Digest),
}

/// Where the use of an image for another platform stops.
#[derive(Clone, Copy, Debug)]
pub enum PlatformStop {
    /// The index lists no manifest for it.
    NotListed,
    /// The index lists this manifest, which is not there.
    ManifestAbsent(Digest),
    /// containerd does not check the platform of a single manifest. The kernel does.
    Exec,
}

/// What shows that an image is for another platform than its config names.
#[derive(Clone, Copy, Debug)]
pub enum PlatformProof {
    /// The index, which containerd trusts.
    Index,
    /// Its program, as containerd does not check the platform of a single manifest.
    Program,
}

/// Why an intact blob does not unpack to its layer.
#[derive(Clone, Debug)]
pub enum LayerFault {
    /// It is compressed, and its media type says plain tar.
    NotPlain(Compression),
    /// It unpacks to this diff ID.
    DiffId(Digest),
    /// It cannot be decoded, for this reason.
    Invalid(String),
}

impl Problem {
    /// Whether it is that the image is for another platform than the wanted one, or says so.
    pub fn is_of_platform(&self) -> bool {
        matches!(self, Self::NoPlatform { .. } | Self::WrongPlatform { .. })
    }

    /// Whether a blob is absent or cannot be used, as happens when a file is damaged.
    pub fn is_of_bytes(&self) -> bool {
        matches!(
            self,
            Self::Missing(_)
                | Self::Corrupt(..)
                | Self::InvalidDescriptor { .. }
                | Self::InvalidDocument { .. }
                | Self::Layer(..)
                | Self::ErofsDiffId { .. }
                | Self::Refused(_, Refusal { why: Why::Invalid(_), .. })
        )
    }

    /// Whether containerd cannot parse an index or a manifest, or follow a descriptor in one.
    pub fn is_invalid_manifest(&self) -> bool {
        match self {
            Self::InvalidDocument { kind, .. } => *kind != BlobType::Config,
            Self::InvalidDescriptor { .. } => true,
            _ => false,
        }
    }

    /// The blob that it is about, if it is about one.
    pub fn blob(&self) -> Option<Digest> {
        match self {
            Self::Missing(blob)
            | Self::Corrupt(blob, _)
            | Self::MisstatedSize(blob, _)
            | Self::Layer(Layer { blob, .. }, _) => Some(blob.digest),
            Self::InvalidDocument { digest, .. } | Self::ErofsDiffId { found: digest, .. } => {
                Some(*digest)
            }
            Self::InvalidDescriptor { digest, .. } => digest.parse().ok(),
            _ => None,
        }
    }
}
