//! What importing archives would do to a node.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// What an import would add to a node, and what it would leave unused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Import {
    /// The node's name.
    pub node: String,
    /// The containerd namespace that gets the images.
    pub namespace: String,
    /// The snapshotter that unpacks them.
    pub snapshotter: String,
    /// What import and unpacking will add to the store's filesystem. If the store has several, this
    /// is for the one with the least room to spare.
    pub bytes_needed: u64,
    /// What is free there. Absent if the filesystem has no bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_free: Option<u64>,
    /// Each filesystem that is written to.
    pub filesystems: Vec<ImportSpace>,
    /// Each name in the archives, sorted.
    pub images: Vec<ImportedImage>,
    /// The node's images that no container uses, and of whose repository the archives have another tag.
    pub unused: Vec<UnusedImage>,
}

/// What an import needs of one filesystem.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ImportSpace {
    /// A folder on it that the import writes to.
    pub location: String,
    /// What import and unpacking will add.
    pub bytes_needed: u64,
    /// How much of that is the copy of the archives in the node's images folder.
    pub bytes_of_archives: u64,
    /// The most that the import takes while it runs. This must fit.
    pub bytes_at_peak: u64,
    /// Absent if the filesystem has no bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_free: Option<u64>,
    /// The inodes that it takes.
    pub inodes_needed: u64,
    /// Absent if the filesystem has no fixed number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inodes_free: Option<u64>,
}

/// One name in an archive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ImportedImage {
    /// As containerd will store it.
    pub name: String,
    /// The id of its image.
    pub id: Digest,
    /// What becomes of the name on the node.
    pub change: Change,
    /// What its blobs and snapshots add. A shared layer counts for the first name that has it.
    pub bytes: u64,
}

impl ImportedImage {
    /// The name `name` of the image `id`.
    pub fn new(name: String, id: Digest, change: Change, bytes: u64) -> Self {
        Self { name, id, change, bytes }
    }
}

/// What an import does to a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Change {
    /// The node lacks the name.
    New,
    /// It has the name, for this very image.
    Same,
    /// It has the name, for another image.
    Replaces,
    /// One of a later release, in a report that was loaded.
    #[serde(other)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    Unknown,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::New => "new",
            Self::Same => "same",
            Self::Replaces => "replaces",
            Self::Unknown => "unknown",
        })
    }
}

/// An image of the node that an import supersedes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct UnusedImage {
    /// Its tag.
    pub name: String,
    /// Its id.
    pub id: Digest,
}

impl UnusedImage {
    /// The tag `name` of the image `id`.
    pub fn new(name: String, id: Digest) -> Self {
        Self { name, id }
    }
}
