//! What is wrong with a snapshot as a whole.

pub mod files;

use std::io;

use imgverify_engine::{
    Code, Severity,
    fs::{disk::ReadFailure, path},
    report::{Draft, text},
};

use crate::{
    checks::{
        fix::{Fix, repair_uncompared},
        unreadable,
    },
    diff::usage::Usage,
    evidence::files::{Loss, Unopened},
    inventory::{Inventory, SnapshotId},
};

#[derive(Debug)]
pub enum SnapshotProblem {
    Lost(Loss),
    Unreadable {
        location: String,
        failure: ReadFailure,
    },
    /// It has fewer bytes or inodes than when it was unpacked.
    Shrunk {
        location: String,
        usage: Usage,
        /// If not, a program that links equal files can be the cause.
        is_certain: bool,
    },
    /// It has more. A repair that gives a hard link a file of its own does that too.
    Grown {
        location: String,
        usage: Usage,
        has_more_files: bool,
    },
    /// It has lost bytes, and holds empty files.
    Emptied {
        location: String,
        usage: Usage,
    },
}

impl SnapshotProblem {
    pub(crate) fn is_damage(&self) -> bool {
        match self {
            Self::Unreadable { failure, .. } => failure.is_damage(),
            Self::Lost(_) | Self::Shrunk { .. } | Self::Emptied { .. } => true,
            Self::Grown { .. } => false,
        }
    }

    pub fn code(&self) -> Code {
        match self {
            Self::Lost(_) => Code::SnapshotMissing,
            Self::Unreadable { failure, .. } => unreadable::code(*failure),
            Self::Shrunk { .. } | Self::Emptied { .. } => Code::SnapshotShrunk,
            Self::Grown { has_more_files: true, .. } => Code::FileAdded,
            Self::Grown { has_more_files: false, .. } => Code::FileModified,
        }
    }

    pub(crate) fn word(&self, inventory: &Inventory, id: SnapshotId) -> Draft {
        let layer = inventory.snapshots[id].diff_id;
        let name = name_of(inventory, id);
        let of_usage = |usage, location, state: &str| {
            word_usage(inventory, id, self.code(), usage, state)
                .layer(layer)
                .location(location)
                .fix(repair_uncompared(inventory))
        };
        match self {
            Self::Lost(loss) => word_loss(inventory, id, &name, loss).layer(layer),
            Self::Unreadable { location, failure } => {
                let draft = unreadable::word(inventory, &name, *failure).location(location);
                if failure.is_damage() { draft.layer(layer) } else { draft }
            }
            Self::Grown { location, usage, .. } => {
                of_usage(usage, location, "is larger than when it was unpacked")
                    .severity(Severity::Warning)
            }
            Self::Shrunk { location, usage, is_certain } => {
                of_usage(usage, location, "is smaller than when it was unpacked")
                    .severity(if *is_certain { Severity::Error } else { Severity::Warning })
            }
            Self::Emptied { location, usage } => {
                let files = text::count(usage.empty_files, "empty file");
                let mut named = text::some_of(
                    usage.suspect_files.iter().map(|own| path::show(own)),
                    usize::MAX,
                );
                if usage.empty_files > usage.suspect_files.len() as u64 {
                    named.push_str(" and others");
                }
                of_usage(usage, location, &format!("has lost bytes, and holds {files}: {named}"))
                    .severity(Severity::Error)
                    .cause("as a rule, a power cut soon after the layer was unpacked")
            }
        }
    }
}

fn name_of(inventory: &Inventory, id: SnapshotId) -> String {
    let layer = inventory.snapshots[id].diff_id.short();
    format!("the {} snapshot of layer {layer}", inventory.snapshotter_of(id).name)
}

/// A gap, unless a mount fails for another reason than that this process lacks something.
pub(crate) fn word_unopened(inventory: &Inventory, id: SnapshotId, why: &Unopened) -> Draft {
    let Unopened::MountFails { kind, error } = why else {
        let name = name_of(inventory, id);
        let message = format!("{name} is not compared, as Docker has mixed its own files into it");
        return Draft::new(Code::Unverified, message)
            .fix("check the output of docker save with imgverify airgap");
    };
    let (code, fix) = match kind {
        io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound => {
            (Code::Unverified, "run as root on the host, in containerd's mount namespace")
        }
        io::ErrorKind::Unsupported => {
            (Code::Unverified, "leave out --mount-views: blobs and starts are checked without it")
        }
        _ => (
            Code::ReadError,
            "save the images that use it with imgverify export; only if that works, remove them and import the file",
        ),
    };
    let (snapshotter, key) = (&inventory.snapshotter_of(id).name, inventory.snapshots[id].chain_id);
    let message = format!("the {snapshotter} snapshot {key} cannot be mounted");
    Draft::new(code, message).found(error).fix(fix)
}

fn word_loss(inventory: &Inventory, id: SnapshotId, name: &str, loss: &Loss) -> Draft {
    let lost = |what: &str| Draft::new(Code::SnapshotMissing, format!("{name} has lost {what}"));
    let database = inventory.records.backends.get(&inventory.snapshotter_of(id).name);
    let database = database.map(|own| own.path.display().to_string()).unwrap_or_default();
    let draft = match loss {
        Loss::Record => {
            lost("its record").location(database).symptom("missing parent bucket: not found")
        }
        Loss::Parent => lost("its place in the chain").location(database),
        Loss::ImageFile { location, name } => lost(&format!("its {name}")).location(location),
        Loss::Directory { location } => lost("its directory")
            .location(location)
            .symptom("failed to stat parent: no such file or directory"),
    };
    draft.fix(Fix::Repair.word(inventory))
}

fn word_usage(
    inventory: &Inventory,
    id: SnapshotId,
    code: Code,
    usage: &Usage,
    state: &str,
) -> Draft {
    let snapshot = &inventory.snapshots[id];
    let show = |bytes: u64, inodes: u64| {
        format!("{} in {}", text::count(bytes, "byte"), text::count(inodes, "inode"))
    };
    let message = format!("the snapshot of layer {} {state}", snapshot.diff_id.short());
    let mut draft = Draft::new(code, message);
    if let Some(record) = &snapshot.backend {
        draft = draft.expected(show(record.bytes, record.inodes));
    }
    draft.found(show(usage.bytes, usage.inodes))
}
