//! Applies a layer to a tree by the rules of containerd's `pkg/archive`.

use std::{collections::BTreeMap, mem, slice, sync::Arc};

use super::{
    budget::{Budget, DIRECTORY, ENTRY, LOOKUP},
    parents,
    tree::{Directory, EntryId, Node, Tree},
};
use crate::{
    Limit,
    fs::path,
    layer::{
        Listing,
        listing::{Action, Entry},
        meta::{CAPABILITY, Kind, Meta},
    },
    run::{limit::KEPT_BYTE, small_map::SmallMap},
};

/// containerd's resolver gives up after this many links.
const LINKS: u32 = 255;

/// How containerd writes a layer. One layer can give different trees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rules {
    /// Straight into an overlay's upper directory, blind to the layers below: rootful overlayfs.
    Direct,
    /// Into a mount or a copy of the layers below: every other snapshotter.
    Mounted,
    /// Like `Mounted`, in a user namespace, where device nodes are skipped.
    Rootless,
}

/// The entry at which a layer fails to apply.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub(crate) path: Vec<u8>,
    pub(crate) why: Why,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Why {
    /// containerd would fail to unpack it.
    Invalid(&'static str),
    Limit(Limit),
}

impl From<Limit> for Why {
    fn from(limit: Limit) -> Self {
        Self::Limit(limit)
    }
}

impl Tree {
    /// The tree that containerd made by applying `listing` on top of `parent`.
    pub fn apply(
        parent: Option<Arc<Tree>>,
        listing: Arc<Listing>,
        rules: Rules,
    ) -> Result<Tree, Refusal> {
        let bytes = Limit::Expansion.value() + 4 * DIRECTORY * u64::from(listing.count());
        Applier::new(parent, &listing, rules, &Budget::new(bytes, None)).apply_all(&listing)
    }

    /// Like [`apply`](Self::apply), for a layer that is yet to be unpacked. It also refuses what
    /// only a parallel unpack, which is blind to the layers below, would take.
    pub(super) fn predict(
        parent: Option<Arc<Tree>>,
        listing: Arc<Listing>,
        rules: Rules,
        budget: &Budget<'_>,
    ) -> Result<Tree, Refusal> {
        let mut applier = Applier::new(parent, &listing, rules, budget);
        applier.searches_parents = applier.direct;
        applier.apply_all(&listing)
    }
}

struct Applier<'a> {
    tree: Tree,
    layer: u16,
    direct: bool,
    skips_devices: bool,
    /// Whether the lower layers are searched for each implied directory.
    searches_parents: bool,
    budget: &'a Budget<'a>,
}

/// The path of a directory, with no link in it.
struct Resolved {
    path: Vec<u8>,
    /// How many of its last names this layer has not yet made.
    implied: usize,
}

impl<'a> Applier<'a> {
    fn new(
        parent: Option<Arc<Tree>>,
        listing: &Arc<Listing>,
        rules: Rules,
        budget: &'a Budget<'a>,
    ) -> Self {
        let tree = match &parent {
            Some(below) => Tree {
                root: below.root.clone(),
                layers: [&below.layers[..], slice::from_ref(listing)].concat(),
                amended: below.amended.clone(),
                parent,
            },
            None => Tree { layers: vec![listing.clone()], ..Tree::default() },
        };
        let layer = (tree.layers.len() - 1) as u16;
        // The lowest layer is a bind mount on every snapshotter.
        let direct = rules == Rules::Direct && layer > 0;
        let skips_devices = rules == Rules::Rootless;
        Self { tree, layer, direct, skips_devices, searches_parents: false, budget }
    }

    fn apply_all(mut self, listing: &Listing) -> Result<Tree, Refusal> {
        let amended: usize = self.tree.amended.values().map(size_in_memory).sum();
        let copied = amended + size_of_val(&self.tree.layers[..]);
        if let Err(limit) = self.budget.spend(copied, KEPT_BYTE) {
            return Err(Refusal { path: Vec::new(), why: limit.into() });
        }
        for (index, entry) in listing.entries() {
            let is_device =
                matches!(entry.action, Action::Create(Kind::CharDevice | Kind::BlockDevice));
            if is_device && self.skips_devices {
                continue;
            }
            self.apply(EntryId { layer: self.layer, index }, entry)
                .map_err(|why| Refusal { path: entry.path(), why })?;
        }
        Ok(self.tree)
    }

    fn apply(&mut self, id: EntryId, entry: Entry<'_>) -> Result<(), Why> {
        let (layer, direct, budget) = (self.layer, self.direct, self.budget);
        let Resolved { path: parent, implied } = self.resolve(entry.parent)?;
        budget.spend(1, ENTRY + implied as u64 * DIRECTORY)?;
        let implied_names: usize = path::names(&parent).rev().take(implied).map(<[u8]>::len).sum();
        budget.spend(entry.name.len() + implied_names, KEPT_BYTE)?;
        if self.searches_parents
            && let Some(below) = &self.tree.parent
            && parents::search_fails(below, &parent, implied, budget)?
        {
            return Err(Why::Invalid(
                "it comes before its parents, and a lower layer has a whiteout or a file in place of one, which rootful overlayfs reports as \"not a directory\"",
            ));
        }
        let node = match entry.action {
            Action::Create(Kind::Directory) => return self.make_directory(id, entry, &parent),
            Action::HardLink => Some(self.link(entry)?),
            Action::Create(_) => Some(Node::Leaf { inode: id, placed: layer }),
            Action::Whiteout | Action::Opaque => None,
        };
        let directory = self.open(&parent)?;
        match entry.action {
            // overlayfs ignores an opaque mark on a layer's root.
            Action::Opaque if direct && parent.is_empty() => {}
            Action::Opaque => make_opaque(directory, direct, budget)?,
            Action::Whiteout if direct && directory.changes.contains_key(entry.name) => {
                return Err(Why::Invalid(
                    "a whiteout follows the same name in one layer, which overlayfs cannot hold",
                ));
            }
            _ => {
                directory.changes.insert(entry.name.into(), node);
            }
        }
        Ok(())
    }

    fn make_directory(&mut self, id: EntryId, entry: Entry<'_>, parent: &[u8]) -> Result<(), Why> {
        let (layer, direct) = (self.layer, self.direct);
        self.budget.spend(1, DIRECTORY)?;
        let parent = self.open(parent)?;
        let in_this_layer = parent.changes.contains_key(entry.name);
        if !matches!(parent.get(entry.name), Some(Node::Directory(_))) {
            let mut new = Directory { layer, ..Directory::default() };
            // The new directory takes a whiteout's place, and what was hidden shows again.
            if direct && in_this_layer {
                let hidden = parent.below.as_ref().and_then(|below| below.get(entry.name));
                new.below = hidden.and_then(Node::as_directory).cloned();
            }
            parent.changes.insert(entry.name.into(), Some(Node::Directory(new.into())));
        }
        let earlier = descend(parent, entry.name, direct)?.entry.replace(id);
        // containerd sets xattrs on a directory that it finds there, and removes none.
        if let Some(earlier) = earlier
            && (in_this_layer || !direct)
        {
            let xattrs = merged(self.tree.meta_of(earlier).xattrs.iter(), entry.meta);
            let new = Meta { xattrs, ..*entry.meta };
            self.budget.spend(size_in_memory(&new), KEPT_BYTE)?;
            if new != *entry.meta {
                self.tree.amended.insert(id, new);
            }
        }
        Ok(())
    }

    /// Whether containerd, as it writes this layer, sees `node`.
    fn sees(&self, node: &Node) -> bool {
        !self.direct || node.layer() == self.layer
    }

    /// Follows the links in a directory's path, as far as it exists.
    fn resolve(&self, directory: &[u8]) -> Result<Resolved, Why> {
        let mut pending: Vec<&[u8]> = path::names(directory).rev().collect();
        let mut here = Vec::with_capacity(directory.len());
        let mut levels = vec![Some(&*self.tree.root)];
        let (mut links, mut lookups) = (0, 0);
        while let Some(name) = pending.pop() {
            lookups += 1;
            if name == b".." {
                path::pop(&mut here);
                levels.truncate((levels.len() - 1).max(1));
                continue;
            }
            let node = look_up(levels.last().copied().flatten(), name, &mut lookups);
            match node.filter(|node| self.sees(node)) {
                Some(node @ Node::Leaf { inode, .. }) if self.tree.kind(node) == Kind::Symlink => {
                    let target = self.tree.entry(*inode).link;
                    self.budget.spend(mem::take(&mut lookups) + target.len() / 8, LOOKUP)?;
                    links += 1;
                    if links > LINKS {
                        return Err(Why::Invalid("too many links"));
                    }
                    if target.starts_with(b"/") {
                        here.clear();
                        levels.truncate(1);
                    }
                    pending.extend(path::names(target).rev());
                }
                node => {
                    path::push(&mut here, name);
                    levels.push(node.and_then(Node::as_directory).map(|level| &**level));
                }
            }
            if here.len() as u64 > Limit::PathLength.value() {
                return Err(Why::Invalid("file name too long"));
            }
        }
        self.budget.spend(lookups, LOOKUP)?;
        let is_made = |level: &Option<&Directory>| level.is_some_and(|own| own.layer == self.layer);
        let implied = levels[1..].iter().filter(|level| !is_made(level)).count();
        Ok(Resolved { path: here, implied })
    }

    /// The directory at a resolved path, created if need be and ready to change.
    fn open(&mut self, directory: &[u8]) -> Result<&mut Directory, Why> {
        let root = writable(&mut self.tree.root, self.layer);
        path::names(directory).try_fold(root, |parent, name| descend(parent, name, self.direct))
    }

    fn link(&mut self, entry: Entry<'_>) -> Result<Node, Why> {
        let target = path::rooted(entry.link);
        let (parent, name) = path::split(&target);
        let target = path::join(&self.resolve(parent)?.path, name);
        let node = match self.tree.node(&target) {
            Some(node) if target != entry.path() => node,
            _ => return Err(Why::Invalid("the target of this hard link does not exist")),
        };
        let Node::Leaf { inode, .. } = node else {
            return Err(Why::Invalid("a hard link cannot point to a directory"));
        };
        if !self.sees(&node) {
            return Err(Why::Invalid(
                "the target of this hard link is in a lower layer, which rootful overlayfs cannot unpack",
            ));
        }
        let old = self.tree.meta(&node);
        // The lchown that follows the link drops file capabilities.
        let xattrs = old.xattrs.iter().filter(|(name, _)| name != CAPABILITY);
        let new = Meta {
            mode: if self.tree.kind(&node) == Kind::Symlink { old.mode } else { entry.meta.mode },
            xattrs: merged(xattrs, entry.meta),
            ..*entry.meta
        };
        self.budget.spend(size_in_memory(&new), KEPT_BYTE)?;
        if new != *old {
            self.tree.amended.insert(inode, new);
        }
        Ok(Node::Leaf { inode, placed: self.layer })
    }
}

/// [`Directory::get`], which also counts the layers that it looks into.
fn look_up<'a>(
    mut level: Option<&'a Directory>,
    name: &[u8],
    count: &mut usize,
) -> Option<&'a Node> {
    while let Some(directory) = level {
        if let Some(change) = directory.changes.get(name) {
            return change.as_ref();
        }
        *count += 1;
        level = directory.below.as_deref();
    }
    None
}

fn size_in_memory(meta: &Meta) -> usize {
    let xattrs = meta.xattrs.iter().map(|xattr| size_of_val(xattr) + xattr.0.len() + xattr.1.len());
    size_of::<Meta>() + xattrs.sum::<usize>()
}

/// The `old` xattrs, with those of `new` set over them.
fn merged<'a>(
    old: impl Iterator<Item = &'a (Vec<u8>, Vec<u8>)>,
    new: &'a Meta,
) -> Vec<(Vec<u8>, Vec<u8>)> {
    old.chain(&new.xattrs).cloned().collect::<BTreeMap<_, _>>().into_iter().collect()
}

/// Gives `layer` its own level of a directory.
fn writable(directory: &mut Arc<Directory>, layer: u16) -> &mut Directory {
    if directory.layer != layer {
        let (below, entry) = (Some(directory.clone()), directory.entry);
        *directory = Arc::new(Directory { changes: SmallMap::new(), below, entry, layer });
    }
    Arc::make_mut(directory)
}

fn descend<'a>(
    parent: &'a mut Directory,
    name: &[u8],
    direct: bool,
) -> Result<&'a mut Directory, Why> {
    const NOT_A_DIRECTORY: Why = Why::Invalid("something on the way to it is not a directory");
    let layer = parent.layer;
    if !matches!(parent.changes.get(name), Some(Some(_))) {
        let child = match parent.get(name) {
            Some(Node::Directory(lower)) => lower.clone(),
            Some(_) if !direct => return Err(NOT_A_DIRECTORY),
            // In an upper directory a whiteout is a device node.
            None if direct && parent.changes.contains_key(name) => return Err(NOT_A_DIRECTORY),
            _ => Arc::new(Directory { layer, ..Directory::default() }),
        };
        parent.changes.insert(name.into(), Some(Node::Directory(child)));
    }
    match parent.changes.get_mut(name) {
        Some(Some(Node::Directory(child))) => Ok(writable(child, layer)),
        _ => Err(NOT_A_DIRECTORY),
    }
}

/// Hides all that lower layers put in `directory`.
fn make_opaque(directory: &mut Directory, direct: bool, budget: &Budget<'_>) -> Result<(), Limit> {
    let mut pending = vec![directory];
    while let Some(directory) = pending.pop() {
        budget.spend(directory.changes.len(), LOOKUP)?;
        directory.below = None;
        let layer = directory.layer;
        // Through a mount containerd deletes whatever this layer has not listed, implicit parents too.
        let listed = |child: &Arc<Directory>| child.entry.is_some_and(|id| id.layer == layer);
        directory.changes.retain(|_, node| {
            direct || node.as_ref().and_then(Node::as_directory).is_none_or(listed)
        });
        for node in directory.changes.values_mut().flatten() {
            if let Node::Directory(child) = node {
                pending.push(writable(child, layer));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
#[path = "apply_tests.rs"]
mod tests;
