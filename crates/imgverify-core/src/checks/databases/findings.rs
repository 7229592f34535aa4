//! What is wrong with containerd's store as a whole: its databases, and what it has left over.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use imgverify_engine::{
    Code, Digest, Severity,
    fs::path,
    report::{Draft, command::Command, text},
};

use super::{faults, read::Leftover};
use crate::{
    checks::fix::Fix,
    containerd::{
        commands, content,
        state::{BadState, StateFault},
    },
    inventory::{Inventory, SnapshotterId, inferred::Inferred},
};

const WOULD_BE_REUSED: &str = "no image that was checked has it, but containerd would use it for the next one that has its layer";

#[derive(Debug)]
pub enum StoreProblem {
    /// The databases are lost, damaged or out of step.
    Faulty(Arc<Inferred>),
    /// One of a database's two meta pages is bad, and the other serves.
    BadMetaPage {
        database: PathBuf,
        page: u64,
    },
    BadState(BadState),
    /// A snapshot that no image has is in meta.db, and its directory or its backend record is gone.
    UnusedSnapshotLost {
        snapshotter: SnapshotterId,
        namespace: String,
        key: String,
    },
    /// One whose layer is not known has lost bytes, and holds these empty files.
    UnusedSnapshotEmptied {
        snapshotter: SnapshotterId,
        namespace: String,
        key: String,
        files: Vec<Vec<u8>>,
    },
    /// A blob that no image needs has a record and no file.
    UnusedBlobGone {
        namespace: String,
        digest: Digest,
    },
    Leftovers {
        kind: Leftover,
        paths: Vec<PathBuf>,
        bytes: u64,
    },
}

impl StoreProblem {
    pub(crate) fn word(&self, inventory: &Inventory) -> Draft {
        match self {
            Self::Faulty(inferred) => faults::word(inventory, inferred),
            Self::BadState(state) => state.word().fix(Fix::Repair.word(inventory)),
            Self::BadMetaPage { database, page } => {
                let file = database.file_name().unwrap_or_default().display();
                Draft::new(
                    Code::MetadataCorrupt,
                    format!("{file} is damaged: page {page} is not a valid meta page"),
                )
                .severity(Severity::Warning)
                .location(database.display())
                .cause("the other meta page serves, so at most the last transaction is lost")
                .fix("check the disk; containerd's next write mends the page")
            }
            Self::UnusedSnapshotLost { snapshotter, namespace, key } => {
                let snapshotter = &inventory.snapshotters[*snapshotter].name;
                let message = format!(
                    "the {snapshotter} snapshot {key} has lost its directory or its record"
                );
                Draft::new(Code::SnapshotMissing, message)
                    .cause(WOULD_BE_REUSED)
                    .fix(commands::remove_snapshot(inventory, namespace, snapshotter, key))
            }
            Self::UnusedSnapshotEmptied { snapshotter, namespace, key, files } => {
                let snapshotter = &inventory.snapshotters[*snapshotter].name;
                let files = text::some_of(files.iter().map(|file| path::show(file)), 3);
                let message = format!(
                    "the {snapshotter} snapshot {key} has lost bytes, and holds empty files: {files}"
                );
                let remove = commands::remove_snapshot(inventory, namespace, snapshotter, key);
                Draft::new(Code::SnapshotShrunk, message)
                    .severity(Severity::Error)
                    .cause(WOULD_BE_REUSED)
                    .fix(format!(
                        "{} --against ARCHIVE, with the archive that it came from; or {remove}",
                        Fix::Repair.word(inventory)
                    ))
            }
            Self::UnusedBlobGone { namespace, digest } => {
                let message = format!("blob {} has a record and no file", digest.short());
                Draft::new(Code::BlobMissing, message)
                    .severity(Severity::Warning)
                    .blob(*digest)
                    .cause(
                        "no image that was checked needs it, but a pull would not fetch it again",
                    )
                    .fix(commands::remove_blob(inventory, namespace, *digest))
            }
            Self::Leftovers { kind, paths, bytes } => {
                let (what, fix) = word_leftover(inventory, *kind, paths);
                let message = format!("{what}: {}, which take {}", paths.len(), text::size(*bytes));
                Draft::new(Code::Leftover, message)
                    .location(text::some_of(paths.iter().map(|path| path.display()), 3))
                    .found(text::count(*bytes, "byte"))
                    .fix(fix)
            }
        }
    }
}

impl BadState {
    pub fn code(&self) -> Code {
        match self.kind {
            StateFault::Uuid | StateFault::EmptyUuid => Code::MetadataCorrupt,
            StateFault::Ingest(_) => Code::BlobCorrupt,
        }
    }

    fn word(&self) -> Draft {
        let draft = |message: &str| Draft::new(self.code(), message).location(self.path.display());
        match self.kind {
            StateFault::Uuid => draft("containerd's introspection uuid is damaged")
                .cause("CRI's Status call fails with it, so the node does not become ready"),
            StateFault::EmptyUuid => draft("containerd's introspection uuid is empty")
                .severity(Severity::Warning)
                .cause("CRI's Status call fails with it, unless containerd is new enough to replace it"),
            StateFault::Ingest(digest) => {
                draft(&format!("an unfinished download of blob {} has wrong bytes", digest.short()))
                    .blob(digest)
                    .cause("each pull goes on from those bytes, and fails with unexpected commit digest")
            }
        }
    }
}

/// What they are, and what to do.
fn word_leftover(inventory: &Inventory, kind: Leftover, paths: &[PathBuf]) -> (String, String) {
    match kind {
        Leftover::UnrecordedBlob => {
            let store = inventory.runtime.root.join(content::FOLDER);
            ("blobs with no record".into(), keep(&store, Command::new("cp -al blobs")))
        }
        Leftover::Download => {
            ("unfinished downloads".into(), inventory.runtime.invocation.reclaim().to_string())
        }
        Leftover::Snapshot(id) => {
            let name = &inventory.snapshotters[id].name;
            (format!("{name} snapshots that containerd does not know"), keep_directories(paths))
        }
        Leftover::Directory(id) => {
            let snapshotter = &inventory.snapshotters[id];
            let fix = if snapshotter.format.collects_unrecorded {
                keep_directories(paths)
            } else {
                let reclaim = inventory.runtime.invocation.reclaim();
                format!("this snapshotter never removes them; to free the space: {reclaim}")
            };
            (format!("{} directories with no record", snapshotter.name), fix)
        }
        Leftover::Staging => (
            "staging folders of a repair that was cut off or is still running".into(),
            inventory.runtime.invocation.apply().to_string(),
        ),
    }
}

/// For directories of one `snapshots` folder.
fn keep_directories(paths: &[PathBuf]) -> String {
    let home = paths.first().and_then(|path| path.parent()?.parent()).unwrap_or(Path::new("/"));
    let inside = paths.iter().filter_map(|path| path.strip_prefix(home).ok());
    keep(home, Command::new("cp -al").args(inside))
}

/// `link` runs in `folder`. Hard links take no room, and outlast a garbage collection.
fn keep(folder: &Path, link: Command) -> String {
    let link = link.literal(r#""$(mktemp -d kept.XXXXXX)""#);
    format!(
        "the next import, pull or removal makes containerd delete them; if it has forgotten an image, they may be the last copy, so keep them first: {}",
        Command::new("(cd").path(folder).and(link).suffix(")")
    )
}
