//! Compares a snapshot's directory with the tree that its layers give.
//!
//! One layer has several legitimate forms on disk, so this compares what a container would see:
//! the directory, laid over what the layers below *should* be. Damage below is thus reported for
//! the snapshot that has it, and only there.

use std::{io, os::fd::OwnedFd, sync::Arc};

use bstr::ByteSlice;

use super::{
    bodies::{Compared, Verdict},
    difference::{self, Change, Difference, Remedy, What},
    reader::{Found, Reader, Slot},
};
use crate::{
    Result, Run,
    layer::meta::{ACCESS_ACL, DEFAULT_ACL, IMPLICIT_DIRECTORY, Kind, Meta},
    node::disk::{self, Folder, Inode},
    path,
    rootfs::{
        Rules, Tree,
        tree::{Directory, EntryId, Node},
        view,
    },
    start::UNKNOWN_ID,
    text,
};

/// How an owner looks from a user namespace that does not map it.
const OVERFLOW_ID: u32 = 65534;

pub(crate) struct Comparison<'a> {
    pub(crate) reader: Reader<'a>,
    /// Absent if the whole directory is gone, and is to be rebuilt.
    pub(crate) folder: Option<&'a Folder>,
    pub(crate) tree: &'a Tree,
    /// By position in the chain, whether the layer's own file list is known.
    pub(crate) referenced: &'a [bool],
    /// By position in the chain, the bodies that were compared as the layer streamed past.
    pub(crate) bodies: &'a dyn Fn(u16) -> Option<&'a Compared>,
    /// Whether this process cannot see the marks of opaque directories.
    pub(crate) blind: bool,
}

/// A file whose bytes were not compared, because it is not at its entry's own path.
#[derive(Debug)]
pub(crate) struct Unsettled {
    pub(crate) path: Vec<u8>,
    pub(crate) entry: EntryId,
    /// See [`Difference::layer`].
    layer: u16,
    pub(crate) inode: u64,
    pub(crate) remedy: Remedy,
}

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) differences: Vec<Difference>,
    pub(crate) unsettled: Vec<Unsettled>,
}

/// A directory that is still to be compared.
struct Level<'a> {
    path: Vec<u8>,
    expected: &'a Directory,
    /// What the layers below have here, and would show once this snapshot is sound.
    lower: Option<&'a Directory>,
    on_disk: bool,
    /// Why `lower` does not show now, if it does not.
    hidden: Option<&'static str>,
    /// Whether `lower` shows only for want of an opaque mark.
    unmarked: bool,
    /// Whether new files inherit ACLs here.
    inherits_acl: bool,
}

impl Unsettled {
    /// The difference, if the bytes are not the same. `verdict` is not `Unknown`, or the file is gone.
    pub(crate) fn settle(self, verdict: Verdict<'_>) -> Option<Difference> {
        let what = match verdict {
            Verdict::Same => return None,
            Verdict::DiffersAt(offset) => What::Modified(Change::new(
                "has changed",
                "the layer's bytes",
                format!("the same size, and other bytes from offset {}", text::grouped(offset)),
            )),
            Verdict::Unreadable(error) => What::Unreadable(
                error.raw_os_error().map_or(error.kind().into(), io::Error::from_raw_os_error),
            ),
            Verdict::Unknown => What::Unreadable(io::Error::other("it changed during the scan")),
        };
        Some(Difference {
            path: self.path,
            layer: self.layer,
            what: Some(what),
            remedy: Some(self.remedy),
        })
    }
}

impl<'a> Comparison<'a> {
    pub(crate) fn run(&self, run: &Run) -> Result<Outcome> {
        let lower = self
            .tree
            .parent
            .as_deref()
            .filter(|_| self.reader.format.is_layered())
            .map(|parent| &*parent.root);
        let top = self.folder.and_then(|folder| self.reader.top(folder).ok());
        let inherits_acl = top.is_some_and(|top| top.meta.xattr(DEFAULT_ACL).is_some());
        let root = Level {
            path: Vec::new(),
            expected: &self.tree.root,
            lower,
            on_disk: true,
            hidden: None,
            unmarked: false,
            inherits_acl,
        };
        let mut walk = Walk { it: self, pending: vec![root], outcome: Outcome::default() };
        while let Some(level) = walk.pending.pop() {
            run.proceed()?;
            if let Err(error) = walk.directory(&level) {
                walk.report(level.path, None, What::Unreadable(error), None);
            }
        }
        Ok(walk.outcome)
    }

    fn rules(&self) -> Rules {
        self.reader.format.rules(self.reader.rootless)
    }

    /// A full copy holds the files of every layer, and each is laid at the door of its own.
    fn layer_of(&self, expected: Option<&Node>) -> u16 {
        expected.filter(|_| !self.reader.format.is_layered()).map_or(self.top_layer(), Node::layer)
    }

    fn top_layer(&self) -> u16 {
        self.tree.layers.len().saturating_sub(1) as u16
    }
}

struct Walk<'a, 'b> {
    it: &'b Comparison<'a>,
    pending: Vec<Level<'a>>,
    outcome: Outcome,
}

impl<'a> Walk<'a, '_> {
    fn report(
        &mut self,
        path: Vec<u8>,
        expected: Option<&Node>,
        what: What,
        remedy: Option<Remedy>,
    ) {
        let (it, layer) = (self.it, self.it.layer_of(expected));
        // In a full copy, what a stand-in says of a discarded layer is no evidence against this one.
        let grounded = match expected {
            _ if it.reader.format.is_layered() => true,
            Some(_) => it.referenced[usize::from(layer)],
            None => matches!(what, What::Unreadable(_)) || it.referenced.iter().all(|known| *known),
        };
        if grounded {
            self.outcome.differences.push(Difference { path, layer, what: Some(what), remedy });
        }
    }

    /// Notes a remedy that only matters if something else in this snapshot is mended.
    fn prepare(&mut self, path: &[u8], remedy: Remedy) {
        self.outcome.differences.push(Difference {
            path: path.into(),
            layer: self.it.top_layer(),
            what: None,
            remedy: Some(remedy),
        });
    }

    fn directory(&mut self, level: &Level<'a>) -> io::Result<()> {
        let reader = self.it.reader;
        let directory = self
            .it
            .folder
            .filter(|_| level.on_disk)
            .map(|folder| folder.open(&level.path))
            .transpose()?;
        let on_disk = directory.as_ref().map(disk::names).transpose()?.unwrap_or_default();
        let mut names: Vec<&[u8]> = on_disk
            .iter()
            .filter(|name| !reader.is_marker(name))
            .map(|name| reader.meaning(name))
            .collect();
        let is_lower = |directory: &Directory| {
            level.hidden.is_none()
                && level.lower.is_some_and(|lower| std::ptr::eq(lower, directory))
        };
        if level.expected.below.as_deref().is_some_and(is_lower) {
            names.extend(level.expected.changes.keys().map(|name| &**name));
        } else if !is_lower(level.expected) {
            names.extend(
                level.expected.names().chain(level.lower.into_iter().flat_map(Directory::names)),
            );
        }
        names.sort_unstable();
        names.dedup();
        for name in names {
            if let Err(error) = self.entry(level, directory.as_ref(), name) {
                let expected = level.expected.get(name);
                let remedy =
                    expected.filter(|node| node.as_directory().is_none()).map(|_| Remedy::Restore);
                self.report(
                    path::join(&level.path, name),
                    expected,
                    What::Unreadable(error),
                    remedy,
                );
            }
        }
        Ok(())
    }

    fn entry(
        &mut self,
        level: &Level<'a>,
        directory: Option<&OwnedFd>,
        name: &[u8],
    ) -> io::Result<()> {
        let (tree, path) = (self.it.tree, path::join(&level.path, name));
        // To an overlay, a layer's own 0:0 device is a whiteout.
        let real = |node: &&Node| match node {
            Node::Leaf { inode, .. } if self.it.reader.format.is_layered() => {
                tree.kind(node) != Kind::CharDevice || tree.entry(*inode).size != 0
            }
            _ => true,
        };
        let (expected, lower) = (
            level.expected.get(name).filter(real),
            level.lower.and_then(|lower| lower.get(name)).filter(real),
        );
        let slot = directory
            .map(|directory| self.it.reader.slot(directory, name))
            .transpose()?
            .unwrap_or(Slot::Empty);
        let Some(expected) = expected else {
            let remedy =
                if lower.is_some() && !level.unmarked { Remedy::Hide } else { Remedy::Remove };
            match slot {
                Slot::Taken(_) => self.report(path, None, What::Added(None), Some(remedy)),
                Slot::Empty if lower.is_some() => {
                    let remedy = Some(remedy).filter(|remedy| *remedy == Remedy::Hide);
                    match (level.hidden, level.unmarked) {
                        (Some(_), _) => remedy.into_iter().for_each(|remedy| self.prepare(&path, remedy)),
                        (None, true) => self.report(path, None, What::Added(Some("its directory has lost its opaque mark, so a deleted file shows again")), remedy),
                        (None, false) => self.report(path, None, What::Added(Some("its whiteout is gone, so a deleted file shows again")), remedy),
                    }
                }
                _ => {}
            }
            return Ok(());
        };

        let inherited = lower.is_some_and(|lower| lower.is(expected));
        let replace = if inherited { Remedy::Remove } else { Remedy::Restore };
        let mut hidden = level.hidden;
        match (slot, directory) {
            (Slot::Taken(inode), Some(directory)) if inode.kind == tree.kind(expected) => {
                let found = self.it.reader.inspect(directory, name, &inode)?;
                self.compare(level, &path, expected, &inode, &found, replace);
                self.descend(level, path, expected, lower, Some(&found), hidden);
                return Ok(());
            }
            (Slot::Taken(inode), _) => {
                hidden = Some("something else is in the place of its directory");
                let change =
                    Change::new(format!("is a {}", inode.kind), tree.kind(expected), inode.kind);
                self.report(path.clone(), Some(expected), What::Modified(change), Some(replace));
            }
            (Slot::Whiteout, _) => {
                hidden = Some("a whiteout that no layer has hides it");
                self.report(path.clone(), Some(expected), What::Missing(hidden), Some(replace));
            }
            (Slot::Empty, _) => match (lower.filter(|_| hidden.is_none()), expected) {
                (Some(_), _) if inherited => return Ok(()),
                (Some(lower @ Node::Directory(_)), Node::Directory(_)) => {
                    let change =
                        difference::metadata_change(tree.meta(expected), tree.meta(lower), |_| {
                            false
                        });
                    change.into_iter().for_each(|change| {
                        self.report(
                            path.clone(),
                            Some(expected),
                            What::Metadata(change),
                            Some(Remedy::Restore),
                        )
                    });
                }
                (Some(_), _) => self.report(
                    path.clone(),
                    Some(expected),
                    What::Missing(Some("an older layer's version shows in its place")),
                    Some(Remedy::Restore),
                ),
                (None, _) => self.report(
                    path.clone(),
                    Some(expected),
                    What::Missing(hidden.filter(|_| inherited)),
                    (!inherited).then_some(Remedy::Restore),
                ),
            },
        }
        self.descend(level, path, expected, lower, None, hidden);
        Ok(())
    }

    /// Queues `expected`, if it is a directory. `found` is that directory on disk.
    fn descend(
        &mut self,
        parent: &Level<'a>,
        path: Vec<u8>,
        expected: &'a Node,
        lower: Option<&'a Node>,
        found: Option<&Found>,
        mut hidden: Option<&'static str>,
    ) {
        let Some(directory) = expected.as_directory() else { return };
        let it = self.it;
        let mut lower = lower.and_then(Node::as_directory).map(Arc::as_ref);
        // Whether this layer starts the directory afresh, with nothing from below.
        let fresh = directory.layer == it.top_layer() && directory.below.is_none();
        let opaque = found.is_some_and(|found| found.opaque || (it.blind && fresh));
        let mut unmarked = parent.unmarked && lower.is_some();
        if opaque && fresh {
            lower = None;
        } else if opaque && lower.is_some() {
            hidden = Some("an opaque mark that no layer has hides it");
            self.prepare(&path, Remedy::ClearOpaque);
        } else if fresh
            && !unmarked
            && it.top_layer() > 0
            && it.reader.format.marks.marks_fresh_directory(it.reader.rootless, lower.is_some())
            && (found.is_none() || lower.is_some())
        {
            unmarked = lower.is_some();
            self.prepare(&path, Remedy::SetOpaque);
        }
        let inherits_acl =
            parent.inherits_acl || it.tree.meta(expected).xattr(DEFAULT_ACL).is_some();
        self.pending.push(Level {
            path,
            expected: directory,
            lower,
            on_disk: found.is_some(),
            hidden,
            unmarked,
            inherits_acl,
        });
    }

    /// Compares two things of the same type.
    fn compare(
        &mut self,
        level: &Level<'a>,
        path: &[u8],
        expected: &Node,
        inode: &Inode,
        found: &Found,
        replace: Remedy,
    ) {
        if let Node::Leaf { inode: id, .. } = *expected {
            let entry = self.it.tree.entry(id);
            let device = |number: u64| format!("device {}:{}", number >> 32, number as u32);
            let change = match inode.kind {
                Kind::Symlink if entry.link != found.stat.link => Some(Change::new(
                    "points elsewhere",
                    entry.link.as_bstr(),
                    found.stat.link.as_bstr(),
                )),
                Kind::File if entry.size != inode.size => {
                    let how = if inode.size == 0 { "is empty" } else { "has the wrong size" };
                    Some(Change::new(
                        how,
                        text::count(entry.size, "byte"),
                        text::count(inode.size, "byte"),
                    ))
                }
                Kind::CharDevice | Kind::BlockDevice if entry.size != inode.size => {
                    Some(Change::new("is another device", device(entry.size), device(inode.size)))
                }
                _ => None,
            };
            // A file that is replaced gets its metadata back too, so one path is one finding.
            if let Some(change) = change {
                return self.report(
                    path.into(),
                    Some(expected),
                    What::Modified(change),
                    Some(replace),
                );
            } else if inode.kind == Kind::File
                && inode.size > 0
                && self.it.referenced[usize::from(id.layer)]
            {
                let layer = self.it.layer_of(Some(expected));
                let file = || Unsettled {
                    path: path.into(),
                    layer,
                    entry: id,
                    inode: inode.number,
                    remedy: replace,
                };
                match (self.it.bodies)(id.layer)
                    .map_or(Verdict::Unknown, |bodies| bodies.verdict(id.index, inode.number))
                {
                    Verdict::Same => {}
                    Verdict::Unknown => self.outcome.unsettled.push(file()),
                    verdict => {
                        let what = file().settle(verdict).and_then(|difference| difference.what);
                        return what.into_iter().for_each(|what| {
                            self.report(path.into(), Some(expected), what, Some(replace))
                        });
                    }
                }
            }
        }
        if let Some(change) = self.metadata_change(level, path, expected, found) {
            // A user namespace cannot change a file whose owner it does not map, but can replace it.
            let foreign = self.it.reader.rootless && [inode.uid, inode.gid].contains(&OVERFLOW_ID);
            let in_place = inode.kind == Kind::Directory || (inode.kind == Kind::File && !foreign);
            self.report(
                path.into(),
                Some(expected),
                What::Metadata(change),
                Some(if in_place { Remedy::SetMetadata } else { replace }),
            );
        }
    }

    fn metadata_change(
        &self,
        level: &Level<'a>,
        path: &[u8],
        expected: &Node,
        found: &Found,
    ) -> Option<Change> {
        let (tree, idmap, own) = (self.it.tree, self.it.reader.idmap, &found.stat.meta);
        let change = |meta: &Meta| {
            if meta == own {
                return None;
            }
            let tolerated = |name: &[u8]| match meta.xattr(name) {
                None => level.inherits_acl && (name == ACCESS_ACL || name == DEFAULT_ACL),
                Some(_) => found.file.as_ref().is_none_or(|file| disk::cannot_hold(file, name)),
            };
            // Where a stopped daemon's mapping is known only in part, an id outside it cannot be told from another.
            let untold = |id: u32, wanted: u32, mapped: Option<u32>| {
                if id == UNKNOWN_ID && !idmap.complete && mapped.is_none() { wanted } else { id }
            };
            let (uid, gid) = (
                untold(own.uid, meta.uid, idmap.users.outward(meta.uid)),
                untold(own.gid, meta.gid, idmap.groups.outward(meta.gid)),
            );
            difference::metadata_change(meta, &Meta { uid, gid, ..own.clone() }, tolerated)
        };
        let strict = change(tree.meta(expected))?;
        let implicit = expected
            .as_directory()
            .filter(|directory| directory.entry.is_none_or(|entry| entry.layer != directory.layer));
        let copied_up =
            Meta { mode: tree.meta(expected).mode & !0o6000, ..tree.meta(expected).clone() };
        if implicit.is_some() && self.it.reader.format.copy_up_drops_set_id {
            change(&copied_up)?;
        }
        let unlisted = |directory: &&Arc<Directory>| {
            directory.entry.is_none() || self.it.rules() == Rules::Direct
        };
        let Some(directory) = implicit.filter(unlisted) else { return Some(strict) };

        // The layer does not list this directory. What it gets depends on containerd's version and settings.
        let parent =
            level.expected.entry.map_or(&IMPLICIT_DIRECTORY, |entry| tree.entry(entry).meta);
        let mut allowed = vec![
            IMPLICIT_DIRECTORY.clone(),
            Meta { gid: parent.gid, ..IMPLICIT_DIRECTORY.clone() },
        ];
        for &mode in self.it.reader.format.implicit_directory_modes {
            allowed.push(Meta { mode, ..IMPLICIT_DIRECTORY.clone() });
        }
        let lower_trees = tree.history().filter(|lower| {
            self.it.rules() == Rules::Direct && lower.layers.len() <= usize::from(directory.layer)
        });
        let copied = lower_trees
            .filter_map(|mut lower| view::resolve(&mut lower, b"", path).ok())
            .filter(|(_, stat)| stat.kind == Kind::Directory);
        allowed
            .into_iter()
            .chain(copied.map(|(_, stat)| stat.meta))
            .all(|meta| change(&meta).is_some())
            .then_some(strict)
    }
}
