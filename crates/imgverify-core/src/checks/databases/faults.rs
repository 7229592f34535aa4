//! The one finding for a store whose databases are lost, damaged or out of step.

use std::path::Path;

use imgverify_engine::{
    Code,
    report::{Draft, text},
};

use crate::inventory::{
    Inventory,
    inferred::{Cause, Fault, Inferred, State},
};

pub(super) fn word(inventory: &Inventory, inferred: &Inferred) -> Draft {
    // The first fault of each database is the cause of its others.
    let mut faults: Vec<&Fault> = Vec::new();
    for fault in &inferred.faults {
        if faults.iter().all(|known| known.database != fault.database) {
            faults.push(fault);
        }
    }
    let messages: Vec<_> = faults.iter().map(|fault| message(fault)).collect();
    let mut draft = Draft::new(Code::MetadataCorrupt, messages.join(", and "))
        .cause(at_stake(inventory, inferred))
        .fix(fix(inventory, inferred));
    if let Some(first) = faults.first() {
        draft = draft.location(first.database.display()).symptom(symptom(first));
    }
    draft
}

fn is_meta(database: &Path) -> bool {
    database.ends_with("meta.db")
}

fn message(Fault { cause, database, witness }: &Fault) -> String {
    let (file, other) = if is_meta(database) {
        ("meta.db", "the snapshotter's metadata.db")
    } else {
        ("the snapshotter's metadata.db", "meta.db")
    };
    match cause {
        Cause::Interrupted => "a rebuild of the databases was cut off".into(),
        Cause::FolderGone => "the snapshotter's folder is gone or empty".into(),
        Cause::File(State::Gone) => format!("{file} is gone"),
        Cause::File(State::Empty) => format!("{file} is empty"),
        Cause::File(State::NoHeader) => {
            format!("{file} has no valid header: it is zeroed or overwritten")
        }
        Cause::File(State::CutShort) => format!("{file} is cut short"),
        Cause::File(State::BadPages(pages)) => match &pages[..] {
            [only] => format!("{file} is damaged: page {} {}", only.page, only.why),
            _ => format!(
                "{file} is damaged in the pages {}",
                text::some_of(pages.iter().map(|own| own.page), 10)
            ),
        },
        Cause::File(_) => format!("{file} gives an I/O error"),
        Cause::MadeAnew => format!("{file} was lost, and containerd has made a new one"),
        Cause::OlderThanOther => format!("{file} is older than {other}"),
        Cause::OlderThanDisk => format!("{file} is older than what is on the disk"),
        Cause::SnapshotRecordLost => {
            format!("{file} has lost the record of the snapshot {witness}")
        }
        Cause::BlobRecordLost => format!("{file} has lost the record of the blob {witness}"),
        Cause::SharedName => format!("two records in meta.db hold the name {witness}"),
        Cause::BareSandbox => {
            format!("the record of the sandbox {witness} in meta.db has no metadata")
        }
    }
}

fn symptom(fault: &Fault) -> &'static str {
    match &fault.cause {
        Cause::Interrupted | Cause::File(State::NoHeader) => "invalid database",
        Cause::File(State::CutShort | State::BadPages(_) | State::Unreadable) => {
            "containerd panics"
        }
        Cause::SharedName => "failed to reserve container name, or failed to reserve sandbox name",
        Cause::BareSandbox => "failed to get metadata for stored sandbox",
        _ if is_meta(&fault.database) => "containerd has forgotten images",
        Cause::OlderThanDisk => "failed to rename: file exists",
        _ => "missing parent bucket: not found",
    }
}

fn at_stake(inventory: &Inventory, inferred: &Inferred) -> String {
    let images = text::count(inventory.images.values().len(), "image");
    let is_of_cri = |fault: &Fault| matches!(fault.cause, Cause::SharedName | Cause::BareSandbox);
    if inferred.faults.iter().all(is_of_cri) {
        return "CRI cannot load such records, so containerd exits when it starts. No image is lost unless meta.db is deleted".into();
    }
    let mut cause = format!(
        "this puts {images} at stake: at the next pull, import or pod, containerd deletes each layer and each container's files that have no record. Delete no database"
    );
    if !inferred.losses.named_by_id.is_empty() {
        let nameless = text::count(inferred.losses.named_by_id.len(), "image");
        cause += &format!(". No name is left for {nameless}, which are named by their ids here");
    }
    cause
}

fn fix(inventory: &Inventory, inferred: &Inferred) -> String {
    let invocation = &inventory.runtime.invocation;
    if inferred.is_in_use || inferred.refusal.is_some() {
        invocation.plan()
    } else {
        invocation.apply()
    }
    .to_string()
}
