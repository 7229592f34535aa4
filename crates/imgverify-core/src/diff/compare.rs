//! Compares a snapshot's directory with the tree that its layers give.
//!
//! One layer has several legitimate forms on disk, so this compares what a container would see:
//! the directory, laid over what the layers below *should* be. Damage below is thus reported for
//! the snapshot that has it, and only there.

use std::{collections::HashSet, io, os::fd::OwnedFd, sync::Arc};

use imgverify_engine::{
    Result, Run,
    fs::{
        disk::{self, Folder, Inode, ReadFailure},
        path,
    },
    layer::{
        cached::{FileHash, FileHashes},
        meta::{DEFAULT_ACL, Kind},
    },
    rootfs::{
        Tree,
        tree::{Directory, EntryId, Node},
    },
    run::{parallel, worklist::Worklist},
};

use super::{
    bodies::Compared,
    difference::{Change, Difference, Exposed, Fault, Hidden, Remedy},
    hashes::FileHasher,
    metadata::{self, Pairing},
    reader::{DiskFile, Reader, Slot},
};

/// How an owner looks from a user namespace that does not map it.
const OVERFLOW_ID: u32 = 65534;

pub struct Comparison<'a> {
    pub reader: Reader<'a>,
    /// Absent if the whole directory is gone, and is to be rebuilt.
    pub folder: Option<&'a Folder>,
    pub tree: &'a Tree,
    /// By position in the chain, whether the layer's own file list is known.
    pub has_layer: &'a [bool],
    /// By position in the chain, the bodies that were compared as the layer streamed past.
    pub bodies: &'a (dyn Fn(u16) -> Option<&'a Compared> + Sync),
    /// By position in the chain, the hashes of a layer that came from the cache.
    pub hashes: &'a (dyn Fn(u16) -> Option<&'a FileHashes> + Sync),
    /// Whether the marks of opaque directories are hidden from this process.
    pub marks_hidden: bool,
}

/// A file whose bytes are still to be compared, as a rule because it is not at its entry's own path.
#[derive(Debug)]
pub(crate) struct PendingFile {
    pub(crate) path: Vec<u8>,
    pub(crate) entry: EntryId,
    pub(crate) inode: u64,
    /// See [`Difference::layer`].
    layer: u16,
    remedy: Remedy,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// Sorted by path.
    pub differences: Vec<Difference>,
    pub(crate) pending: Vec<PendingFile>,
}

/// A directory that is still to be compared.
struct Level<'a> {
    path: Vec<u8>,
    expected: &'a Directory,
    /// What the layers below have here, and would show once this snapshot is sound.
    lower: Option<&'a Directory>,
    on_disk: bool,
    /// Why `lower` does not show now, if it does not.
    hidden: Option<Hidden>,
    /// Whether `lower` shows only for want of an opaque mark.
    unmarked: bool,
    /// Whether new files inherit ACLs here.
    inherits_acl: bool,
}

/// One name that the layers have in a [`Level`].
struct Entry<'a> {
    path: Vec<u8>,
    expected: &'a Node,
    /// What the layers below have under that name.
    lower: Option<&'a Node>,
}

impl Entry<'_> {
    /// Whether the top layer leaves it alone.
    fn is_inherited(&self) -> bool {
        self.lower.is_some_and(|lower| lower.is(self.expected))
    }

    /// What mends a wrong file in its place.
    fn replacement(&self) -> Remedy {
        if self.is_inherited() { Remedy::Remove } else { Remedy::Restore }
    }
}

impl PendingFile {
    pub(crate) fn into_difference(self, fault: Fault) -> Difference {
        let Self { path, layer, remedy, .. } = self;
        Difference { path, layer, fault: Some(fault), remedy: Some(remedy) }
    }
}

impl<'a> Comparison<'a> {
    /// The directories are shared among `threads`.
    pub fn run(&self, run: &Run, threads: usize) -> Result<Outcome> {
        let levels = match self.top_level() {
            Ok(level) => Worklist::new(level),
            Err(error) => {
                let mut walk = Walk::new(self, run);
                walk.report(Vec::new(), None, unreadable(&error), None);
                return Ok(walk.outcome);
            }
        };
        let parts = parallel::on_threads(threads, || self.walk(run, &levels))?;
        // A cancelled read is no fault of its file.
        run.proceed()?;
        let mut outcome = Outcome::default();
        for part in parts {
            outcome.differences.extend(part.differences);
            outcome.pending.extend(part.pending);
        }
        outcome.differences.sort_by(|one, other| one.path.cmp(&other.path));
        outcome.differences.shrink_to_fit();
        Ok(outcome)
    }

    /// Files lie on the disk much as they were unpacked, so they are read in the order of their names.
    fn walk(&self, run: &Run, levels: &Worklist<Level<'a>>) -> Outcome {
        let mut walk = Walk::new(self, run);
        levels.drain(|level| {
            if run.proceed().is_ok()
                && let Err(error) = walk.directory(&level)
            {
                walk.report(level.path, None, unreadable(&error), None);
            }
            std::mem::take(&mut walk.levels)
        });
        walk.report_hashes();
        walk.outcome
    }

    fn top_level(&self) -> io::Result<Level<'a>> {
        let lower = match &self.tree.parent {
            Some(parent) if self.is_layered() => Some(&*parent.root),
            _ => None,
        };
        let inherits_acl = match self.folder {
            Some(folder) => self.reader.top(folder)?.meta.xattr(DEFAULT_ACL).is_some(),
            None => false,
        };
        Ok(Level {
            path: Vec::new(),
            expected: &self.tree.root,
            lower,
            on_disk: true,
            hidden: None,
            unmarked: false,
            inherits_acl,
        })
    }

    fn is_layered(&self) -> bool {
        self.reader.format.is_layered()
    }

    /// A full copy holds the files of every layer, and each is reported for the layer that has it.
    fn layer_of(&self, expected: Option<&Node>) -> u16 {
        match expected {
            Some(node) if !self.is_layered() => node.layer(),
            _ => self.top_layer(),
        }
    }

    fn top_layer(&self) -> u16 {
        self.tree.layers.len().saturating_sub(1) as u16
    }

    /// The hash that the cache has for `expected`, if `inode` may be that file.
    fn hash_of(&self, expected: &Node, inode: &Inode) -> Option<&'a FileHash> {
        let Node::Leaf { inode: id, .. } = *expected else { return None };
        if !self.has_layer[usize::from(id.layer)] || self.tree.entry(id).size != inode.size {
            return None;
        }
        (self.hashes)(id.layer)?.get(id.index)
    }

    /// The node under `name`. To an overlay, a layer's own 0:0 device is a whiteout.
    fn child(&self, directory: &'a Directory, name: &[u8]) -> Option<&'a Node> {
        let node = directory.get(name)?;
        if let Node::Leaf { inode, .. } = node
            && self.is_layered()
            && self.tree.kind(node) == Kind::CharDevice
            && self.tree.entry(*inode).size == 0
        {
            return None;
        }
        Some(node)
    }
}

fn unreadable(error: &io::Error) -> Fault {
    Fault::Unreadable(ReadFailure::of(error))
}

struct Walk<'a, 'b> {
    comparison: &'b Comparison<'a>,
    hasher: FileHasher<'b, Entry<'a>>,
    /// The directories that were found in the current one.
    levels: Vec<Level<'a>>,
    outcome: Outcome,
}

impl<'a, 'b> Walk<'a, 'b> {
    fn new(comparison: &'b Comparison<'a>, run: &'b Run) -> Self {
        let hasher = FileHasher::new(run);
        Self { comparison, hasher, levels: Vec::new(), outcome: Outcome::default() }
    }

    fn report(
        &mut self,
        path: Vec<u8>,
        expected: Option<&Node>,
        fault: Fault,
        remedy: Option<Remedy>,
    ) {
        let comparison = self.comparison;
        let layer = comparison.layer_of(expected);
        // In a full copy, a lower snapshot that stands in for a discarded layer proves nothing.
        let is_proven = match expected {
            _ if comparison.is_layered() => true,
            Some(_) => comparison.has_layer[usize::from(layer)],
            None if matches!(fault, Fault::Unreadable(_)) => true,
            None => !comparison.has_layer.contains(&false),
        };
        if is_proven {
            self.outcome.differences.push(Difference { path, layer, fault: Some(fault), remedy });
        }
    }

    fn report_entry(&mut self, entry: &Entry<'_>, fault: Fault, remedy: Option<Remedy>) {
        self.report(entry.path.clone(), Some(entry.expected), fault, remedy);
    }

    /// Wrong bytes take the place of wrong metadata, so that one path is one finding.
    fn report_hashes(&mut self) {
        let wrong = self.hasher.finish();
        let paths: HashSet<_> = wrong.iter().map(|(entry, _)| &entry.path).collect();
        self.outcome.differences.retain(|difference| !paths.contains(&difference.path));
        for (entry, fault) in wrong {
            self.report_entry(&entry, fault, Some(entry.replacement()));
        }
    }

    /// Notes a remedy that only matters if something else in this snapshot is mended.
    fn prepare(&mut self, path: &[u8], remedy: Remedy) {
        self.outcome.differences.push(Difference {
            path: path.into(),
            layer: self.comparison.top_layer(),
            fault: None,
            remedy: Some(remedy),
        });
    }

    fn directory(&mut self, level: &Level<'a>) -> io::Result<()> {
        let reader = self.comparison.reader;
        let directory = match self.comparison.folder {
            Some(folder) if level.on_disk => Some(folder.open(&level.path)?),
            _ => None,
        };
        let on_disk = match &directory {
            Some(directory) => disk::names(directory)?,
            None => Vec::new(),
        };
        let mut names: Vec<&[u8]> = Vec::new();
        for name in on_disk.iter().filter(|name| !reader.is_marker(name)) {
            names.push(reader.meaning(name));
        }
        // What shows through from below unchanged need not be looked at.
        let shows_through = |directory: &Directory| {
            level.hidden.is_none() && level.lower.is_some_and(|own| std::ptr::eq(own, directory))
        };
        if level.expected.below.as_deref().is_some_and(shows_through) {
            names.extend(level.expected.changes.keys().map(|name| &**name));
        } else if !shows_through(level.expected) {
            names.extend(level.expected.names());
            names.extend(level.lower.into_iter().flat_map(Directory::names));
        }
        names.sort_unstable();
        names.dedup();

        for name in names {
            if let Err(error) = self.name(level, directory.as_ref(), name) {
                let expected = level.expected.get(name);
                let remedy = match expected {
                    Some(Node::Leaf { .. }) => Some(Remedy::Restore),
                    _ => None,
                };
                self.report(path::join(&level.path, name), expected, unreadable(&error), remedy);
            }
        }
        Ok(())
    }

    fn name(
        &mut self,
        level: &Level<'a>,
        directory: Option<&OwnedFd>,
        name: &[u8],
    ) -> io::Result<()> {
        let Comparison { reader, tree, .. } = *self.comparison;
        let path = path::join(&level.path, name);
        let lower = level.lower.and_then(|lower| self.comparison.child(lower, name));
        let slot = match directory {
            Some(directory) => reader.slot(directory, name)?,
            None => Slot::Empty,
        };
        let Some(expected) = self.comparison.child(level.expected, name) else {
            self.unexpected(level, path, &slot, lower.is_some());
            return Ok(());
        };

        let entry = Entry { path, expected, lower };
        match (slot, directory) {
            (Slot::Taken(inode), Some(directory)) if inode.kind == tree.kind(expected) => {
                let found = reader.inspect(directory, name, &inode)?;
                self.present(level, &entry, &inode, &found);
                match (self.comparison.hash_of(expected, &inode), found) {
                    (Some(hash), DiskFile { file: Some(file), .. }) => {
                        self.hasher.add(file, &inode, hash, entry);
                    }
                    (_, found) => self.descend(level, entry, Some(&found), level.hidden),
                }
            }
            (Slot::Taken(inode), _) => {
                let change = Change { expected: tree.kind(expected), found: inode.kind };
                self.report_entry(&entry, Fault::Type(change), Some(entry.replacement()));
                self.descend(level, entry, None, Some(Hidden::DirectoryReplaced));
            }
            (Slot::Whiteout, _) => {
                let hidden = Some(Hidden::Whiteout);
                self.report_entry(&entry, Fault::Missing(hidden), Some(entry.replacement()));
                self.descend(level, entry, None, hidden);
            }
            (Slot::Empty, _) if level.hidden.is_none() && entry.is_inherited() => {}
            (Slot::Empty, _) => {
                self.absent(level, &entry);
                self.descend(level, entry, None, level.hidden);
            }
        }
        Ok(())
    }

    /// A name that the image does not have.
    fn unexpected(&mut self, level: &Level<'a>, path: Vec<u8>, slot: &Slot, in_lower: bool) {
        let needs_whiteout = in_lower && !level.unmarked;
        match slot {
            Slot::Taken(_) => {
                let remedy = if needs_whiteout { Remedy::Hide } else { Remedy::Remove };
                self.report(path, None, Fault::Added(None), Some(remedy));
            }
            Slot::Whiteout => {}
            Slot::Empty if !in_lower => {}
            Slot::Empty if level.hidden.is_some() => {
                if needs_whiteout {
                    self.prepare(&path, Remedy::Hide);
                }
            }
            Slot::Empty if level.unmarked => {
                self.report(path, None, Fault::Added(Some(Exposed::OpaqueMarkLost)), None);
            }
            Slot::Empty => {
                let fault = Fault::Added(Some(Exposed::WhiteoutLost));
                self.report(path, None, fault, Some(Remedy::Hide));
            }
        }
    }

    /// An entry that the snapshot's own directory lacks, and that does not show through from below.
    fn absent(&mut self, level: &Level<'a>, entry: &Entry<'a>) {
        let tree = self.comparison.tree;
        let showing = if level.hidden.is_none() { entry.lower } else { None };
        match (showing, entry.expected) {
            (Some(lower @ Node::Directory(_)), Node::Directory(_)) => {
                let change =
                    metadata::change(tree.meta(entry.expected), tree.meta(lower), |_| false);
                if let Some(change) = change {
                    self.report_entry(entry, Fault::Metadata(change.into()), Some(Remedy::Restore));
                }
            }
            (Some(_), _) => {
                let fault = Fault::Missing(Some(Hidden::OlderVersion));
                self.report_entry(entry, fault, Some(Remedy::Restore));
            }
            (None, _) if entry.is_inherited() => {
                self.report_entry(entry, Fault::Missing(level.hidden), None);
            }
            (None, _) => self.report_entry(entry, Fault::Missing(None), Some(Remedy::Restore)),
        }
    }

    /// An entry that is on disk with the right type.
    fn present(&mut self, level: &Level<'a>, entry: &Entry<'a>, inode: &Inode, found: &DiskFile) {
        // A file that is replaced gets its metadata back too, so one path is one finding.
        if let Some(fault) = self.content_fault(entry, inode, found) {
            self.report_entry(entry, fault, Some(entry.replacement()));
            return;
        }
        let Comparison { reader, tree, .. } = *self.comparison;
        let pairing = Pairing {
            reader,
            tree,
            parent: level.expected,
            inherits_acl: level.inherits_acl,
            path: &entry.path,
            expected: entry.expected,
            found,
        };
        let Some(change) = pairing.change() else { return };
        // A user namespace cannot change a file whose owner it does not map, but can replace it.
        let is_unmapped = reader.rootless && [inode.uid, inode.gid].contains(&OVERFLOW_ID);
        let remedy = match inode.kind {
            Kind::Directory => Remedy::SetMetadata,
            Kind::File if !is_unmapped => Remedy::SetMetadata,
            _ => entry.replacement(),
        };
        self.report_entry(entry, Fault::Metadata(change.into()), Some(remedy));
    }

    /// Queues a file whose bytes have not been compared.
    fn content_fault(
        &mut self,
        entry: &Entry<'a>,
        inode: &Inode,
        found: &DiskFile,
    ) -> Option<Fault> {
        let comparison = self.comparison;
        let Node::Leaf { inode: id, .. } = *entry.expected else { return None };
        let in_layer = comparison.tree.entry(id);
        match inode.kind {
            Kind::Symlink if in_layer.link != found.stat.link => {
                let change =
                    Change { expected: in_layer.link.into(), found: found.stat.link.clone() };
                Some(Fault::LinkTarget(change.into()))
            }
            Kind::CharDevice | Kind::BlockDevice => {
                Change::between(in_layer.size, inode.size).map(Fault::Device)
            }
            Kind::File if in_layer.size != inode.size => {
                Some(Fault::Size(Change { expected: in_layer.size, found: inode.size }))
            }
            Kind::File if inode.size > 0 && comparison.has_layer[usize::from(id.layer)] => {
                if comparison.hash_of(entry.expected, inode).is_some() {
                    return None;
                }
                let bodies = (comparison.bodies)(id.layer);
                match bodies.and_then(|bodies| bodies.verdict(id.index, inode.number)) {
                    Some(verdict) => verdict.err(),
                    None => {
                        self.outcome.pending.push(PendingFile {
                            path: entry.path.clone(),
                            entry: id,
                            inode: inode.number,
                            layer: comparison.layer_of(Some(entry.expected)),
                            remedy: entry.replacement(),
                        });
                        None
                    }
                }
            }
            _ => None,
        }
    }

    /// Queues `entry`, if it is a directory. `found` is that directory on disk.
    fn descend(
        &mut self,
        parent: &Level<'a>,
        entry: Entry<'a>,
        found: Option<&DiskFile>,
        mut hidden: Option<Hidden>,
    ) {
        let Some(directory) = entry.expected.as_directory() else { return };
        let comparison = self.comparison;
        let mut lower = entry.lower.and_then(Node::as_directory).map(Arc::as_ref);
        // Whether this layer starts the directory afresh, with nothing from below.
        let is_fresh = directory.layer == comparison.top_layer() && directory.below.is_none();
        let is_opaque =
            found.is_some_and(|found| found.opaque || (comparison.marks_hidden && is_fresh));
        let mut unmarked = parent.unmarked && lower.is_some();

        if is_opaque && is_fresh {
            lower = None;
        } else if is_opaque && lower.is_some() {
            hidden = Some(Hidden::OpaqueMark);
            self.prepare(&entry.path, Remedy::ClearOpaque);
        } else if is_fresh && !unmarked && self.lacks_mark(found.is_some(), lower.is_some()) {
            unmarked = lower.is_some();
            self.prepare(&entry.path, Remedy::SetOpaque);
        }
        let has_default_acl = comparison.tree.meta(entry.expected).xattr(DEFAULT_ACL).is_some();
        self.levels.push(Level {
            path: entry.path,
            expected: directory,
            lower,
            on_disk: found.is_some(),
            hidden,
            unmarked,
            inherits_acl: parent.inherits_acl || has_default_acl,
        });
    }

    /// Whether a fresh directory that is not opaque should get the mark. One that is on disk and
    /// hides nothing is as good without it.
    fn lacks_mark(&self, on_disk: bool, hides_lower: bool) -> bool {
        let reader = self.comparison.reader;
        if self.comparison.top_layer() == 0 || (on_disk && !hides_lower) {
            return false;
        }
        reader.format.marks.marks_fresh_directory(reader.rootless, hides_lower)
    }
}
