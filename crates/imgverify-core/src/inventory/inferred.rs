//! Why a store's records had to be inferred, and what a rebuild would make of that store.

use std::{collections::BTreeSet, path::PathBuf};

use imgverify_engine::Digest;

use super::records::Damage;

#[derive(Debug, Default)]
pub struct Inferred {
    /// Causes come before their effects.
    pub(crate) faults: BTreeSet<Fault>,
    /// The databases that a rebuild would write. meta.db is the first.
    pub databases: Vec<PathBuf>,
    /// The directories and blobs that it would move to the quarantine.
    pub unrecorded: Vec<PathBuf>,
    pub losses: Losses,
    pub refusal: Option<Refusal>,
    /// Whether a daemon uses the store, so that it may not be written.
    pub is_in_use: bool,
    /// The diff IDs of the layers whose records a running daemon can remove, if that is a cure.
    pub stale_layers: Vec<Digest>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Fault {
    pub(crate) cause: Cause,
    /// The database that has it.
    pub(crate) database: PathBuf,
    /// The key, digest or number that shows it, where the file itself is whole.
    pub(crate) witness: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    /// A rebuild has begun, and has not ended.
    Interrupted,
    /// The snapshotter's folder is gone or empty: it has no database and no directory.
    FolderGone,
    File(State),
    /// It was lost, and containerd has made a new one.
    MadeAnew,
    /// It is older than the other database.
    OlderThanOther,
    /// The disk holds directories or images that were made after it was written.
    OlderThanDisk,
    SnapshotRecordLost,
    BlobRecordLost,
    /// Two of CRI's containers, or two of its sandboxes, hold one name.
    SharedName,
    /// A record in the sandbox store lacks CRI's metadata.
    BareSandbox,
}

/// The state of a database file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum State {
    /// One meta page may be bad. The other then serves.
    Whole,
    Gone,
    Empty,
    NoHeader,
    CutShort,
    /// The disk gives an I/O error.
    Unreadable,
    BadPages(Vec<Damage>),
}

/// What could not be brought back.
#[derive(Clone, Debug, Default)]
pub struct Losses {
    /// Images with no name left, and the ids that they are named by.
    pub named_by_id: Vec<ImageName>,
    /// Names that survive without the image that they stood for.
    pub names: Vec<ImageName>,
    /// The ids of containers whose record is damaged or holds another's name, or whose directory could not be told.
    pub containers: Vec<String>,
    /// The diff IDs of layers whose directory could not be told, for want of a file list.
    pub unlisted_layers: BTreeSet<Digest>,
    /// The ids of containers that still run, and that containerd will not know.
    pub running: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// meta.db has this version of its schema.
    Schema(i64),
    /// The records of this snapshotter are at stake, and its layout is not understood.
    Snapshotter(String),
    /// The records of this snapshotter are at stake, and its folder was not found.
    FolderNotFound(String),
    /// No directory could be told, and images have no other copy of their layers.
    NoFileLists,
}

/// An image, by its namespace and its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageName {
    pub namespace: String,
    pub name: String,
}
