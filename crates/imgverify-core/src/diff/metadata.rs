//! Compares modes, owners and xattrs, and knows in which ways a sound unpack may differ from its layer.

use imgverify_engine::{
    fs::{
        disk,
        idmap::{Ids, UNKNOWN_ID},
    },
    layer::meta::{
        ACCESS_ACL, AclEntry, CAPABILITY, DEFAULT_ACL, FileCapabilities, IMPLICIT_DIRECTORY, Kind,
        Meta,
    },
    rootfs::{
        Rules, Tree,
        tree::{Directory, Node},
        view,
    },
};

use super::{
    difference::{Change, MetadataChange},
    reader::{DiskFile, Reader},
};

/// One file on disk, and the place in the tree that it should match.
pub(super) struct Pairing<'a> {
    pub(super) reader: Reader<'a>,
    pub(super) tree: &'a Tree,
    pub(super) parent: &'a Directory,
    /// Whether new files inherit ACLs in that directory.
    pub(super) inherits_acl: bool,
    pub(super) path: &'a [u8],
    pub(super) expected: &'a Node,
    pub(super) found: &'a DiskFile,
}

impl Pairing<'_> {
    /// How the file's metadata differs, unless containerd can have unpacked it so.
    pub(super) fn change(&self) -> Option<MetadataChange> {
        let change = self.change_from(self.tree.meta(self.expected))?;
        if let Some(directory) = self.expected.as_directory()
            && self
                .other_right_values(directory)
                .iter()
                .any(|meta| self.change_from(meta).is_none())
        {
            return None;
        }
        Some(change)
    }

    /// What a directory can also have if its layer does not list it. That depends on containerd's
    /// version and settings.
    fn other_right_values(&self, directory: &Directory) -> Vec<Meta> {
        let mut values = Vec::new();
        if directory.entry.is_some_and(|entry| entry.layer == directory.layer) {
            return values;
        }
        let format = self.reader.format;
        if format.copy_up_drops_set_id {
            let meta = self.tree.meta(self.expected);
            values.push(Meta { mode: meta.mode & !0o6000, ..meta.clone() });
        }
        let is_direct = format.rules(self.reader.rootless) == Rules::Direct;
        if directory.entry.is_some() && !is_direct {
            return values;
        }

        values.push(IMPLICIT_DIRECTORY.clone());
        if let Some(parent) = self.parent.entry {
            values
                .push(Meta { gid: self.tree.entry(parent).meta.gid, ..IMPLICIT_DIRECTORY.clone() });
        }
        for &mode in format.implicit_directory_modes {
            values.push(Meta { mode, ..IMPLICIT_DIRECTORY.clone() });
        }
        if is_direct {
            for mut lower in self.tree.history() {
                if lower.layers.len() <= usize::from(directory.layer)
                    && let Ok((_, stat)) = view::resolve(&mut lower, b"", self.path)
                    && stat.kind == Kind::Directory
                {
                    values.push(stat.meta);
                }
            }
        }
        values
    }

    fn change_from(&self, expected: &Meta) -> Option<MetadataChange> {
        let found = &self.found.stat.meta;
        if expected == found {
            return None;
        }
        let idmap = self.reader.idmap;
        // Where a stopped daemon's mapping is known only in part, an id outside it cannot be told from another.
        let id = |ids: &Ids, found: u32, expected: u32| {
            let cannot_tell = !idmap.complete && ids.outward(expected).is_none();
            if found == UNKNOWN_ID && cannot_tell { expected } else { found }
        };
        let found = Meta {
            uid: id(&idmap.users, found.uid, expected.uid),
            gid: id(&idmap.groups, found.gid, expected.gid),
            ..found.clone()
        };
        change(expected, &found, |name| self.is_excused(expected, name))
    }

    /// Whether the xattr `name` can differ on a sound node.
    fn is_excused(&self, expected: &Meta, name: &[u8]) -> bool {
        if expected.xattr(name).is_none() {
            return self.inherits_acl && is_acl(name);
        }
        self.found.file.as_ref().is_none_or(|file| disk::cannot_hold(file, name))
    }
}

/// How `found` differs from `expected`. An xattr is passed over if `is_excused` says so of its name.
pub(super) fn change(
    expected: &Meta,
    found: &Meta,
    is_excused: impl Fn(&[u8]) -> bool,
) -> Option<MetadataChange> {
    let mut change = MetadataChange {
        mode: Change::between(expected.mode, found.mode),
        owner: Change::between((expected.uid, expected.gid), (found.uid, found.gid)),
        xattrs: Vec::new(),
    };
    let mut names: Vec<_> =
        expected.xattrs.iter().chain(&found.xattrs).map(|(name, _)| name).collect();
    names.sort();
    names.dedup();
    for name in names {
        let wanted = meaning(name, expected.xattr(name).unwrap_or_default());
        let present = meaning(name, found.xattr(name).unwrap_or_default());
        if wanted != present && !is_excused(name) {
            let is_set = Change { expected: !wanted.is_empty(), found: !present.is_empty() };
            change.xattrs.push((name.clone(), is_set));
        }
    }
    if change == MetadataChange::default() { None } else { Some(change) }
}

fn is_acl(name: &[u8]) -> bool {
    name == ACCESS_ACL || name == DEFAULT_ACL
}

/// What an xattr means, apart from how it is encoded.
fn meaning(name: &[u8], value: &[u8]) -> Vec<u8> {
    if name == CAPABILITY {
        return FileCapabilities::parse(value).map_or(value.into(), FileCapabilities::encode);
    }
    if !is_acl(name) {
        return value.into();
    }
    let mut meaning = Vec::new();
    for entry in AclEntry::all(value) {
        let is_named = entry.tag == AclEntry::USER || entry.tag == AclEntry::GROUP;
        // The other entries of an access ACL follow the mode, which containerd sets afterwards.
        if is_named || name == DEFAULT_ACL {
            let id = if is_named { entry.id } else { 0 };
            for field in [entry.tag.into(), entry.permissions, id] {
                meaning.extend(field.to_le_bytes());
            }
        }
    }
    meaning
}
