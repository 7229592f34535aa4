//! One way in which a snapshot is not what its layers say, and what would mend it.

use std::io;

use bstr::ByteSlice;

use crate::{
    Code, Digest,
    layer::meta::{ACCESS_ACL, AclEntry, CAPABILITY, DEFAULT_ACL, FileCapabilities, Meta},
    node::disk::{self, Folder},
    path,
    report::Draft,
    start::UNKNOWN_ID,
};

#[derive(Debug)]
pub(crate) struct Difference {
    /// The rooted path in the image.
    pub(crate) path: Vec<u8>,
    /// The position in the chain of the layer that it concerns.
    pub(crate) layer: u16,
    /// Absent if a container cannot tell, and it only matters once something else is mended.
    pub(crate) what: Option<What>,
    pub(crate) remedy: Option<Remedy>,
}

#[derive(Debug)]
pub(crate) enum What {
    /// With the reason, if it is not simply gone.
    Missing(Option<&'static str>),
    /// With the reason, if it was not simply put there.
    Added(Option<&'static str>),
    Modified(Change),
    Metadata(Change),
    Unreadable(io::Error),
}

impl What {
    /// Whether it only says that this process could not look.
    pub(crate) fn is_gap(&self) -> bool {
        matches!(self, Self::Unreadable(error) if disk::unreadable("", error).0.code == Code::Unverified)
    }
}

#[derive(Debug)]
pub(crate) struct Change {
    /// Completes "PATH …".
    pub(crate) how: String,
    pub(crate) expected: String,
    pub(crate) found: String,
}

impl Change {
    pub(crate) fn new(how: impl ToString, expected: impl ToString, found: impl ToString) -> Self {
        Self { how: how.to_string(), expected: expected.to_string(), found: found.to_string() }
    }
}

/// What to do at the path, in the snapshot's own directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// Put what the layers have there, in place of anything else. A directory starts out empty.
    Restore,
    /// Take away what is there, so that the layers below show.
    Remove,
    /// Put a whiteout there, in place of anything else.
    Hide,
    /// Set the mode, owner and xattrs.
    SetMetadata,
    SetOpaque,
    ClearOpaque,
}

impl Difference {
    /// The finding, for the snapshot in `folder`. `layer` is the diff ID of [`Self::layer`].
    pub(crate) fn draft(&self, layer: Digest, folder: &Folder) -> Option<Draft> {
        let shown = path::show(&self.path);
        let changed = |code, change: &Change| {
            Draft::new(code, format!("{shown} {}", change.how))
                .expected(&change.expected)
                .found(&change.found)
        };
        let because = |code, state, why: &Option<&str>| {
            let mut draft = Draft::new(code, format!("{shown} {state}"));
            draft.0.cause = why.map(String::from);
            draft
        };
        let mut draft = match self.what.as_ref()? {
            What::Missing(why) => because(Code::FileMissing, "is missing", why),
            What::Added(why) => because(Code::FileAdded, "is not part of the image", why),
            What::Modified(change) => changed(Code::FileModified, change),
            What::Metadata(change) => changed(Code::FileMetadata, change),
            What::Unreadable(error) => disk::unreadable(&shown, error),
        };
        draft.0.location = folder.locate(&self.path);
        draft.0.fix.get_or_insert_with(|| "imgverify repair; this node's copy is at fault, and a new pull or import would keep it".into());
        Some(draft.layer(layer).path(&self.path))
    }
}

/// How `found` differs from `expected`. An xattr is passed over if `tolerated` says so of its name.
pub(crate) fn metadata_change(
    expected: &Meta,
    found: &Meta,
    tolerated: impl Fn(&[u8]) -> bool,
) -> Option<Change> {
    let mut parts: Vec<[String; 3]> = Vec::new();
    if expected.mode != found.mode {
        parts.push([
            "mode".into(),
            format!("mode {:04o}", expected.mode),
            format!("mode {:04o}", found.mode),
        ]);
    }
    if (expected.uid, expected.gid) != (found.uid, found.gid) {
        let id = |id: u32| if id == UNKNOWN_ID { "unmapped".into() } else { id.to_string() };
        let [expected, found] =
            [expected, found].map(|meta| format!("owner {}:{}", id(meta.uid), id(meta.gid)));
        parts.push(["owner".into(), expected, found]);
    }
    let mut names: Vec<_> =
        expected.xattrs.iter().chain(&found.xattrs).map(|(name, _)| name).collect();
    names.sort();
    names.dedup();
    for name in names {
        let [wanted, present] = [expected, found].map(|meta| {
            meta.xattr(name).map(|value| essence(name, value)).filter(|value| !value.is_empty())
        });
        if wanted != present && !tolerated(name) {
            // A value could be a secret, so only its presence is shown.
            let other = if wanted.is_some() { "another " } else { "" };
            let state = |value: &Option<_>, which: &str| {
                format!("{}xattr {}", if value.is_some() { which } else { "no " }, name.as_bstr())
            };
            parts.push(["xattrs".into(), state(&wanted, ""), state(&present, other)]);
        }
    }
    let column = |index: usize, separator| {
        let mut cells: Vec<_> = parts.iter().map(|part| &*part[index]).collect();
        cells.dedup();
        cells.join(separator)
    };
    (!parts.is_empty()).then(|| {
        Change::new(
            format!("has the wrong {}", column(0, " and ")),
            column(1, ", "),
            column(2, ", "),
        )
    })
}

/// What an xattr means, apart from how it is encoded.
fn essence(name: &[u8], value: &[u8]) -> Vec<u8> {
    if name == CAPABILITY {
        return FileCapabilities::parse(value).map_or(value.into(), FileCapabilities::encode);
    } else if name != ACCESS_ACL && name != DEFAULT_ACL {
        return value.into();
    }
    // The other entries of an access ACL follow the mode, which containerd sets afterwards.
    let named = |entry: &AclEntry| [AclEntry::USER, AclEntry::GROUP].contains(&entry.tag);
    let entries = AclEntry::all(value).filter(|entry| name == DEFAULT_ACL || named(entry));
    entries
        .flat_map(|entry| {
            [entry.tag.into(), entry.permissions, if named(&entry) { entry.id } else { 0 }]
        })
        .flat_map(u32::to_le_bytes)
        .collect()
}
