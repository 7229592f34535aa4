//! What holds the disk space of a node's store.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The part of a store that one kind of holder keeps. What several keep counts for the first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct DiskUse {
    /// What keeps it.
    pub holder: Holder,
    /// The space that it takes.
    pub bytes: u64,
    /// How much of that nothing can use again.
    pub reclaimable: u64,
    /// The largest leases, files or folders. Images and containers are not listed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub largest: Vec<String>,
}

impl DiskUse {
    /// A holder that keeps nothing yet.
    pub fn new(holder: Holder) -> Self {
        Self { holder, bytes: 0, reclaimable: 0, largest: Vec::new() }
    }
}

/// What keeps a file in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Holder {
    /// The blobs and snapshots of images.
    Images,
    /// The files that containers wrote, and the layers that only containers keep.
    Containers,
    /// What only a lease or a `gc.root` label keeps, such as the layers of a killed import.
    Leases,
    /// Unfinished downloads.
    Ingests,
    /// What no record keeps, and the staging folders of a repair.
    NoRecord,
    /// What a repair, or a command in imgverify's advice, has set aside.
    Quarantine,
    /// One of a later release, in a report that was loaded.
    #[serde(other)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    Unknown,
}

impl Holder {
    /// Those that this release reports.
    pub const ALL: [Self; 6] = [
        Self::Images,
        Self::Containers,
        Self::Leases,
        Self::Ingests,
        Self::NoRecord,
        Self::Quarantine,
    ];
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Images => "images",
            Self::Containers => "containers",
            Self::Leases => "leases",
            Self::Ingests => "ingests",
            Self::NoRecord => "no-record",
            Self::Quarantine => "quarantine",
            Self::Unknown => "unknown",
        })
    }
}
