//! What is wrong with containerd's store as a whole: its databases, what it lacks and what it has left over.

use std::{collections::BTreeSet, path::PathBuf};

use super::fix::Fix;
use crate::{
    Code, Digest, Severity,
    name::image_missing,
    node::{
        containerd::records::{CRI_NAMESPACE, Health},
        evidence::strays::Leftover,
        inventory::{Inventory, SnapshotterId},
    },
    path,
    report::Draft,
    text,
};

const WOULD_BE_REUSED: &str = "no image that was checked has it, but containerd would use it for the next one that has its layer";

#[derive(Debug)]
pub(crate) enum StoreProblem {
    /// meta.db, or a snapshotter's database, has damaged pages or is gone.
    Database(Health),
    /// An expected image is absent. `present` has the names that a pod could use.
    ImageMissing {
        name: String,
        present: BTreeSet<String>,
        found_in: Option<String>,
    },
    SandboxImageMissing(String),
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
    /// Directories in a `snapshots` folder have ids that are going to be given out again.
    TakenIds {
        folder: PathBuf,
        ids: BTreeSet<u64>,
    },
    Leftovers {
        kind: Leftover,
        paths: Vec<PathBuf>,
        bytes: u64,
    },
}

impl StoreProblem {
    pub(super) fn word(&self, inventory: &Inventory) -> Draft {
        let ctr = &inventory.runtime.ctr;
        match self {
            Self::Database(health) => word_database(health),
            Self::ImageMissing { name, present, found_in } => {
                let draft = image_missing(name, present);
                match found_in {
                    Some(namespace) => word_misplaced(draft, inventory, name, namespace),
                    None => draft,
                }
            }
            Self::SandboxImageMissing(name) => word_sandbox_image(inventory, name),
            Self::UnusedSnapshotLost { snapshotter, namespace, key } => {
                let snapshotter = &inventory.snapshotters[*snapshotter].name;
                let message = format!(
                    "the {snapshotter} snapshot {key} has lost its directory or its record"
                );
                Draft::new(Code::SnapshotMissing, message)
                    .cause(WOULD_BE_REUSED)
                    .fix(Fix::RemoveSnapshot { ctr, namespace, snapshotter, key })
            }
            Self::UnusedSnapshotEmptied { snapshotter, namespace, key, files } => {
                let snapshotter = &inventory.snapshotters[*snapshotter].name;
                let files = text::some_of(files.iter().map(|file| path::show(file)), 3);
                let message = format!(
                    "the {snapshotter} snapshot {key} has lost bytes, and holds empty files: {files}"
                );
                let remove = Fix::RemoveSnapshot { ctr, namespace, snapshotter, key };
                Draft::new(Code::SnapshotShrunk, message)
                    .severity(Severity::Error)
                    .cause(WOULD_BE_REUSED)
                    .fix(format!("imgverify repair --against ARCHIVE, with the archive that it came from; or {remove}"))
            }
            Self::UnusedBlobGone { namespace, digest } => {
                let message = format!("blob {} has a record and no file", digest.short());
                Draft::new(Code::BlobMissing, message)
                    .severity(Severity::Warning)
                    .blob(*digest)
                    .cause(
                        "no image that was checked needs it, but a pull would not fetch it again",
                    )
                    .fix(Fix::RemoveBlob { ctr, namespace, digest: *digest })
            }
            // A snapshotter that cannot take the next id tries that same id again every time.
            Self::TakenIds { folder, ids } => Draft::new(
                Code::Leftover,
                "directories with no record stand where new snapshots must go",
            )
            .severity(Severity::Error)
            .location(folder.display())
            .found(text::some_of(ids, 10))
            .cause("metadata.db was lost, or is older than its folder")
            .symptom("failed to rename: file exists")
            .fix(Fix::MoveAside { folder, ids }),
            Self::Leftovers { kind, paths, bytes } => {
                let (what, fix) = word_leftover(inventory, *kind);
                let message = format!("{what}: {}, which take {}", paths.len(), text::size(*bytes));
                Draft::new(Code::Leftover, message)
                    .location(text::some_of(paths.iter().map(|path| path.display()), 3))
                    .found(text::count(*bytes, "byte"))
                    .fix(fix)
            }
        }
    }
}

/// Adds to the finding for an image that is only in the namespace `holder`.
fn word_misplaced(draft: Draft, inventory: &Inventory, name: &str, holder: &str) -> Draft {
    let namespaces = &inventory.scope.namespaces;
    let wanted = match namespaces.first() {
        Some(first) if !namespaces.contains(CRI_NAMESPACE) => first,
        _ => CRI_NAMESPACE,
    };
    let ctr = &inventory.runtime.ctr;
    let export = ctr.namespace(holder).literal("images export -").arg(name);
    let import = ctr.namespace(wanted).literal("images import -");
    draft
        .cause(format!("it is in the containerd namespace {holder}, not in {wanted}"))
        .fix(export.pipe(import))
}

fn word_sandbox_image(inventory: &Inventory, name: &str) -> Draft {
    let message = format!("the sandbox image {name} is not present");
    let mut draft = Draft::new(Code::SandboxImageMissing, message)
        .expected(name)
        .symptom(format!("failed to get sandbox image {name:?}"))
        .fix("import it, and label it io.cri-containerd.pinned=pinned so that kubelet keeps it");
    draft.0.found = image_missing(name, &inventory.image_names(CRI_NAMESPACE)).0.found;
    let Some(ignored) = &inventory.runtime.ignored_sandbox_image else { return draft };
    draft
        .cause(format!(
            "the config names {ignored}, which this containerd ignores: the key is of another config version, or an imported file overrides it"
        ))
        .fix(format!(
            "import {name}, or change the config until containerd config dump shows {ignored}, and restart containerd"
        ))
}

/// What they are, and what to do.
fn word_leftover(inventory: &Inventory, kind: Leftover) -> (String, &'static str) {
    let wait = "nothing, as a rule: containerd's next garbage collection removes them";
    match kind {
        Leftover::UnrecordedBlob => ("blobs with no record".into(), wait),
        Leftover::Download => ("unfinished downloads".into(), wait),
        Leftover::Snapshot(id) => {
            let name = &inventory.snapshotters[id].name;
            (format!("{name} snapshots that containerd does not know"), wait)
        }
        Leftover::Directory(id) => {
            let snapshotter = &inventory.snapshotters[id];
            let delete = "delete them if you need the space: this snapshotter never does";
            let fix = if snapshotter.format.collects_unrecorded { wait } else { delete };
            (format!("{} directories with no record", snapshotter.name), fix)
        }
        Leftover::Staging => (
            "staging folders of a repair that was cut off or is still running".into(),
            "imgverify repair --apply finishes the repair, and removes them",
        ),
    }
}

fn word_database(health: &Health) -> Draft {
    let file = health.path.file_name().unwrap_or_default().to_string_lossy();
    let message = match health.damage.iter().min_by_key(|damage| damage.survivable) {
        Some(worst) if !health.absent => {
            format!("{file} is damaged: page {} {}", worst.page, worst.why)
        }
        _ => format!("{file} is gone"),
    };
    let mut draft = Draft::new(Code::MetadataCorrupt, message).location(health.path.display());
    if health.damage.len() > 1 && !health.absent {
        let pages = text::some_of(health.damage.iter().map(|damage| damage.page), 20);
        draft = draft.found(format!("damaged pages: {pages}"));
    }
    if health.is_whole() {
        return draft
            .severity(Severity::Warning)
            .cause("the other meta page serves, so at most the last transaction is lost")
            .fix("check the disk; containerd's next write mends the page");
    }
    draft
        .symptom("containerd panics, or has forgotten its images")
        .fix("stop containerd, move its root aside, start it, and import the images again; imgverify repair lists the steps")
}
