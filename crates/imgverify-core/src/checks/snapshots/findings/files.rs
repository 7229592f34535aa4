//! A path in a snapshot that is not what the layers say.

use bstr::ByteSlice;
use imgverify_engine::{
    Code,
    fs::{idmap::UNKNOWN_ID, path},
    report::{Draft, text},
};

use crate::{
    checks::{fix::Fix, unreadable},
    diff::difference::{Change, Difference, Exposed, Fault, Hidden, MetadataChange},
    inventory::{Inventory, SnapshotId},
};

impl Fault {
    pub fn code(&self) -> Code {
        match self {
            Self::Missing(_) => Code::FileMissing,
            Self::Added(_) => Code::FileAdded,
            Self::Type(_)
            | Self::Size(_)
            | Self::Bytes { .. }
            | Self::Hash
            | Self::LinkTarget(_)
            | Self::Device(_) => Code::FileModified,
            Self::Metadata(_) => Code::FileMetadata,
            Self::Unreadable(failure) => unreadable::code(*failure),
        }
    }
}

/// The differences of one snapshot, without those that a container cannot tell.
pub(crate) fn word_differences<'a>(
    inventory: &'a Inventory,
    id: SnapshotId,
    differences: &'a [Difference],
) -> impl Iterator<Item = Draft> + 'a {
    let (snapshot, snapshotter) = (&inventory.snapshots[id], inventory.snapshotter_of(id));
    let content = &inventory.namespace(&snapshot.namespace).content;
    let is_discarded = snapshot.blob.is_some_and(|blob| !content.contains_key(&blob.digest));
    let fix = if is_discarded { Fix::RepairFromSource } else { Fix::Repair }.word(inventory);
    let top = match &snapshot.backend {
        Some(record) if snapshotter.format.is_readable() => snapshotter.folder(record),
        _ => None,
    };
    let diff_ids = inventory.diff_ids(id);

    differences.iter().filter_map(move |Difference { path, layer, fault, .. }| {
        let fault = fault.as_ref()?;
        let mut draft = word_fault(inventory, &path::show(path), fault);
        if !matches!(fault, Fault::Unreadable(_)) {
            draft = draft.cause(word_cause(fault)).fix(&fix);
        }
        let location = top.as_ref().and_then(|top| top.locate(path));
        let layer = *diff_ids.get(usize::from(*layer))?;
        Some(draft.with(location, Draft::location).layer(layer).path(path))
    })
}

fn word_cause(fault: &Fault) -> String {
    let stays = "this node's copy is at fault, and a new pull or import would keep it";
    match fault {
        Fault::Missing(Some(why)) => format!("{}; {stays}", word_hidden(*why)),
        Fault::Added(Some(why)) => format!("{}; {stays}", word_exposed(*why)),
        _ => stays.into(),
    }
}

fn word_fault(inventory: &Inventory, path: &str, fault: &Fault) -> Draft {
    let file = |how: &str| Draft::new(fault.code(), format!("{path} {how}"));
    match fault {
        Fault::Missing(_) => file("is missing"),
        Fault::Added(_) => file("is not part of the image"),
        Fault::Type(Change { expected, found }) => {
            file(&format!("is a {found}")).expected(expected).found(found)
        }
        Fault::Size(Change { expected, found }) => {
            file(if *found == 0 { "is empty" } else { "has the wrong size" })
                .expected(text::count(*expected, "byte"))
                .found(text::count(*found, "byte"))
        }
        Fault::Bytes { offset } => file("has changed").expected("the layer's bytes").found(
            format!("the same size, and other bytes from offset {}", text::grouped(*offset)),
        ),
        Fault::Hash => file("has changed")
            .expected("the layer's bytes")
            .found("the same size, and other bytes"),
        Fault::LinkTarget(change) => file("points elsewhere")
            .expected(change.expected.as_bstr())
            .found(change.found.as_bstr()),
        Fault::Device(Change { expected, found }) => {
            file("is another device").expected(device(*expected)).found(device(*found))
        }
        Fault::Metadata(change) => word_metadata(path, change),
        Fault::Unreadable(failure) => unreadable::word(inventory, path, *failure),
    }
}

fn word_hidden(why: Hidden) -> &'static str {
    match why {
        Hidden::DirectoryReplaced => "something else is in the place of its directory",
        Hidden::Whiteout => "a whiteout that no layer has hides it",
        Hidden::OpaqueMark => "an opaque mark that no layer has hides it",
        Hidden::OlderVersion => "an older layer's version shows in its place",
    }
}

fn word_exposed(why: Exposed) -> &'static str {
    match why {
        Exposed::WhiteoutLost => "its whiteout is gone, so a deleted file shows again",
        Exposed::OpaqueMarkLost => {
            "its directory has lost its opaque mark, so a deleted file shows again"
        }
    }
}

fn device(numbers: u64) -> String {
    format!("device {}:{}", numbers >> 32, numbers as u32)
}

fn word_metadata(path: &str, change: &MetadataChange) -> Draft {
    let (mut parts, mut expected, mut found) = (Vec::new(), Vec::new(), Vec::new());
    if let Some(mode) = change.mode {
        parts.push("mode");
        expected.push(format!("mode {:04o}", mode.expected));
        found.push(format!("mode {:04o}", mode.found));
    }
    if let Some(ids) = change.owner {
        parts.push("owner");
        expected.push(owner(ids.expected));
        found.push(owner(ids.found));
    }
    if !change.xattrs.is_empty() {
        parts.push("xattrs");
    }
    for (name, is_set) in &change.xattrs {
        let (should, does) = match (is_set.expected, is_set.found) {
            (true, true) => ("", "another "),
            (true, false) => ("", "no "),
            (false, _) => ("no ", ""),
        };
        expected.push(format!("{should}xattr {}", name.as_bstr()));
        found.push(format!("{does}xattr {}", name.as_bstr()));
    }
    Draft::new(Code::FileMetadata, format!("{path} has the wrong {}", parts.join(" and ")))
        .expected(expected.join(", "))
        .found(found.join(", "))
}

fn owner((uid, gid): (u32, u32)) -> String {
    let show = |id: u32| if id == UNKNOWN_ID { "unmapped".into() } else { id.to_string() };
    format!("owner {}:{}", show(uid), show(gid))
}
