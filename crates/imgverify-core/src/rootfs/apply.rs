//! Applies a layer to a tree by the rules of containerd's `pkg/archive`.

use std::{collections::BTreeMap, sync::Arc};

use super::tree::{Directory, EntryId, Node, Tree};
use crate::{
    Limit,
    layer::{
        Listing,
        listing::{Action, Entry},
        meta::{CAPABILITY, Kind, Meta},
    },
    path,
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

/// Why containerd would fail to unpack a layer.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub(crate) path: Vec<u8>,
    pub(crate) why: &'static str,
}

impl Tree {
    /// The tree after `listing` is applied on top of `parent`.
    pub(crate) fn apply(
        parent: Option<Arc<Tree>>,
        listing: Arc<Listing>,
        rules: Rules,
    ) -> Result<Tree, Refusal> {
        let mut tree = match &parent {
            Some(below) => Tree {
                root: below.root.clone(),
                layers: below.layers.clone(),
                amended: below.amended.clone(),
                parent,
            },
            None => Tree::default(),
        };
        let layer = tree.layers.len() as u16;
        tree.layers.push(listing.clone());
        // The lowest layer is a bind mount on every snapshotter.
        let direct = rules == Rules::Direct && layer > 0;
        let mut applier = Applier { tree, layer, direct };
        for (index, entry) in listing.entries() {
            let is_device =
                matches!(entry.action, Action::Create(Kind::CharDevice | Kind::BlockDevice));
            if !(is_device && rules == Rules::Rootless) {
                applier
                    .apply(EntryId { layer, index }, entry)
                    .map_err(|why| Refusal { path: entry.path(), why })?;
            }
        }
        Ok(applier.tree)
    }
}

struct Applier {
    tree: Tree,
    layer: u16,
    direct: bool,
}

impl Applier {
    fn apply(&mut self, id: EntryId, entry: Entry<'_>) -> Result<(), &'static str> {
        let (layer, direct) = (self.layer, self.direct);
        let parent = self.resolve(entry.parent)?;
        let node = match entry.action {
            Action::HardLink => Some(self.link(entry)?),
            Action::Create(_) => Some(Node::Leaf { inode: id, placed: layer }),
            Action::Whiteout | Action::Opaque => None,
        };
        let directory = self.open(&parent)?;
        match entry.action {
            // overlayfs ignores an opaque mark on a layer's root.
            Action::Opaque if direct && parent.is_empty() => {}
            Action::Opaque => make_opaque(directory, direct),
            Action::Whiteout if direct && directory.changes.contains_key(entry.name) => {
                return Err(
                    "a whiteout follows the same name in one layer, which overlayfs cannot hold",
                );
            }
            Action::Create(Kind::Directory) => {
                let own = directory.changes.contains_key(entry.name);
                let kept = match directory.get(entry.name) {
                    Some(Node::Directory(_)) => None,
                    // The new directory takes a whiteout's place, and what was hidden shows again.
                    _ if direct && own => Some(
                        directory
                            .below
                            .as_ref()
                            .and_then(|below| below.get(entry.name)?.as_directory().cloned()),
                    ),
                    _ => Some(None),
                };
                if let Some(below) = kept {
                    let new = Directory { below, layer, ..Directory::default() };
                    directory.changes.insert(entry.name.into(), Some(Node::Directory(new.into())));
                }
                let earlier = descend(directory, entry.name, direct)?.entry.replace(id);
                // containerd sets xattrs on a directory that it finds there, and removes none.
                if let Some(earlier) = earlier.filter(|_| own || !direct) {
                    let xattrs = merged(self.tree.meta_of(earlier).xattrs.iter(), entry.meta);
                    if xattrs != entry.meta.xattrs {
                        self.tree.amended.insert(id, Meta { xattrs, ..*entry.meta });
                    }
                }
            }
            _ => drop(directory.changes.insert(entry.name.into(), node)),
        }
        Ok(())
    }

    /// Whether containerd, as it writes this layer, sees `node`.
    fn sees(&self, node: &Node) -> bool {
        !self.direct || node.layer() == self.layer
    }

    /// Follows the links in a directory's path, as far as it exists.
    fn resolve(&self, directory: &[u8]) -> Result<Vec<u8>, &'static str> {
        let mut pending: Vec<&[u8]> = path::names(directory).rev().collect();
        let (mut here, mut links) = (Vec::with_capacity(directory.len()), 0);
        let mut levels = vec![Some(&*self.tree.root)];
        while let Some(name) = pending.pop() {
            if name == b".." {
                path::pop(&mut here);
                levels.truncate((levels.len() - 1).max(1));
                continue;
            }
            let node = levels.last().copied().flatten().and_then(|level| level.get(name));
            match node.filter(|node| self.sees(node)) {
                Some(node @ Node::Leaf { inode, .. }) if self.tree.kind(node) == Kind::Symlink => {
                    let target = self.tree.entry(*inode).link;
                    links += 1;
                    if links > LINKS {
                        return Err("too many links");
                    } else if target.starts_with(b"/") {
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
                return Err("file name too long");
            }
        }
        Ok(here)
    }

    /// The directory at a resolved path, created if need be and ready to change.
    fn open(&mut self, directory: &[u8]) -> Result<&mut Directory, &'static str> {
        let root = writable(&mut self.tree.root, self.layer);
        path::names(directory).try_fold(root, |parent, name| descend(parent, name, self.direct))
    }

    fn link(&mut self, entry: Entry<'_>) -> Result<Node, &'static str> {
        let target = path::rooted(entry.link);
        let (parent, name) = path::split(&target);
        let target = path::join(&self.resolve(parent)?, name);
        let node = self.tree.node(&target).filter(|_| target != entry.path());
        let node = node.ok_or("the target of this hard link does not exist")?;
        let Node::Leaf { inode, .. } = node else {
            return Err("a hard link cannot point to a directory");
        };
        if !self.sees(&node) {
            return Err(
                "the target of this hard link is in a lower layer, which rootful overlayfs cannot unpack",
            );
        }
        let old = self.tree.meta(&node);
        // The lchown that follows the link drops file capabilities.
        let xattrs = old.xattrs.iter().filter(|(name, _)| name != CAPABILITY);
        let new = Meta {
            mode: if self.tree.kind(&node) == Kind::Symlink { old.mode } else { entry.meta.mode },
            xattrs: merged(xattrs, entry.meta),
            ..*entry.meta
        };
        if new != *old {
            self.tree.amended.insert(inode, new);
        }
        Ok(Node::Leaf { inode, placed: self.layer })
    }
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
        *directory = Arc::new(Directory { changes: BTreeMap::new(), below, entry, layer });
    }
    Arc::make_mut(directory)
}

fn descend<'a>(
    parent: &'a mut Directory,
    name: &[u8],
    direct: bool,
) -> Result<&'a mut Directory, &'static str> {
    const NOT_A_DIRECTORY: &str = "something on the way to it is not a directory";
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
fn make_opaque(directory: &mut Directory, direct: bool) {
    let mut pending = vec![directory];
    while let Some(directory) = pending.pop() {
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
}
