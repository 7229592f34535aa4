//! What is wrong with a snapshot as a whole.

pub mod files;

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
    evidence::files::Loss,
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

    pub(crate) fn word(&self, inventory: &Inventory, id: SnapshotId) -> Draft {
        let layer = inventory.snapshots[id].diff_id;
        let snapshotter = &inventory.snapshotter_of(id).name;
        let name = format!("the {snapshotter} snapshot of layer {}", layer.short());
        let draft = match self {
            Self::Lost(loss) => word_loss(inventory, id, &name, loss),
            Self::Unreadable { location, failure } => {
                unreadable::word(inventory, &name, *failure).location(location)
            }
            Self::Grown { location, usage, has_more_files } => {
                let mut draft =
                    word_usage(inventory, id, usage, "is larger than when it was unpacked");
                draft.0.code = if *has_more_files { Code::FileAdded } else { Code::FileModified };
                draft.layer(layer).location(location).fix(repair_uncompared(inventory))
            }
            Self::Shrunk { location, usage, is_certain } => {
                word_usage(inventory, id, usage, "is smaller than when it was unpacked")
                    .severity(if *is_certain { Severity::Error } else { Severity::Warning })
                    .location(location)
                    .fix(repair_uncompared(inventory))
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
                word_usage(
                    inventory,
                    id,
                    usage,
                    &format!("has lost bytes, and holds {files}: {named}"),
                )
                .severity(Severity::Error)
                .cause("as a rule, a power cut soon after the layer was unpacked")
                .location(location)
                .fix(repair_uncompared(inventory))
            }
        };
        if self.is_damage() { draft.layer(layer) } else { draft }
    }
}

fn word_loss(inventory: &Inventory, id: SnapshotId, name: &str, loss: &Loss) -> Draft {
    let lost = |what: &str| Draft::new(Code::SnapshotMissing, format!("{name} has lost {what}"));
    let database = inventory.records.backends.get(&inventory.snapshotter_of(id).name);
    let database = database.map(|own| own.health.path.display().to_string()).unwrap_or_default();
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

fn word_usage(inventory: &Inventory, id: SnapshotId, usage: &Usage, state: &str) -> Draft {
    let snapshot = &inventory.snapshots[id];
    let show = |bytes: u64, inodes: u64| {
        format!("{} in {}", text::count(bytes, "byte"), text::count(inodes, "inode"))
    };
    let message = format!("the snapshot of layer {} {state}", snapshot.diff_id.short());
    let mut draft = Draft::new(Code::SnapshotShrunk, message);
    draft.0.expected = snapshot.backend.as_ref().map(|record| show(record.bytes, record.inodes));
    draft.found(show(usage.bytes, usage.inodes))
}
