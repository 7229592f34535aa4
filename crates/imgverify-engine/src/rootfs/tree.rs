//! The tree that a chain of layers unpacks to.
//!
//! Like an overlay, each directory holds one layer's changes and points to the directory below.
//! Images that share layers share that memory.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::view::{Stat, Unreadable, View, Walker};
use crate::{
    fs::path,
    layer::{
        Listing, Reread,
        keep::{Kept, Request, TEXT_SIZE},
        listing::{Action, Entry},
        meta::{IMPLICIT_DIRECTORY, Kind, Meta},
        program::{Program, busybox::Applets},
    },
    run::small_map::SmallMap,
};

/// An entry in a chain: the layer's position, from 0, and the entry's index in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId {
    pub layer: u16,
    pub index: u32,
}

#[derive(Clone, Debug)]
pub enum Node {
    Directory(Arc<Directory>),
    /// Anything else. Hard links share their `inode`; `placed` is the layer that gave this name.
    Leaf {
        inode: EntryId,
        placed: u16,
    },
}

impl Node {
    pub fn as_directory(&self) -> Option<&Arc<Directory>> {
        match self {
            Self::Directory(directory) => Some(directory),
            Self::Leaf { .. } => None,
        }
    }

    /// The entry that it comes from. An implicit directory has none.
    pub fn entry(&self) -> Option<EntryId> {
        match self {
            Self::Directory(directory) => directory.entry,
            Self::Leaf { inode, .. } => Some(*inode),
        }
    }

    /// Whether both are the very same thing, not merely equal.
    pub fn is(&self, other: &Node) -> bool {
        match (self, other) {
            (Self::Directory(one), Self::Directory(other)) => Arc::ptr_eq(one, other),
            (Self::Leaf { inode, .. }, Self::Leaf { inode: other, .. }) => inode == other,
            _ => false,
        }
    }

    /// The layer that last wrote it.
    pub fn layer(&self) -> u16 {
        match self {
            Self::Directory(directory) => directory.layer,
            Self::Leaf { placed, .. } => *placed,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Directory {
    /// What `layer` did here. `None` hides the name below.
    pub changes: SmallMap<Box<[u8]>, Option<Node>>,
    pub below: Option<Arc<Directory>>,
    /// The entry that gave its metadata, if any layer lists it.
    pub entry: Option<EntryId>,
    pub layer: u16,
}

impl Directory {
    fn levels(&self) -> impl Iterator<Item = &Directory> {
        std::iter::successors(Some(self), |level| level.below.as_deref())
    }

    pub fn get(&self, name: &[u8]) -> Option<&Node> {
        self.levels().find_map(|level| level.changes.get(name))?.as_ref()
    }

    /// Every name that any level mentions, hidden ones and repeats too.
    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.levels().flat_map(|level| level.changes.keys().map(|name| &**name))
    }

    pub fn children(&self) -> BTreeMap<&[u8], &Node> {
        self.names().filter_map(|name| Some((name, self.get(name)?))).collect()
    }
}

/// The root filesystem after some layers.
#[derive(Debug, Default)]
pub struct Tree {
    pub root: Arc<Directory>,
    pub layers: Vec<Arc<Listing>>,
    /// The tree before the last layer.
    pub parent: Option<Arc<Tree>>,
    /// Metadata that is not the entry's own: a hard link's goes to the inode that it shares, and a
    /// directory keeps the xattrs of its earlier entries.
    pub(super) amended: HashMap<EntryId, Meta>,
}

impl Tree {
    /// A path that a layer gives an owner or group above `highest`, and that id.
    pub fn owned_above(&self, highest: u32) -> Option<(Vec<u8>, u32)> {
        let entries = self.layers.iter().flat_map(|listing| listing.entries());
        let mut owned = entries.filter(|(_, entry)| entry.is_owned());
        owned.find_map(|(_, entry)| {
            let id = entry.meta.uid.max(entry.meta.gid);
            (id > highest).then(|| (entry.path(), id))
        })
    }

    pub fn entry(&self, id: EntryId) -> Entry<'_> {
        self.layers[usize::from(id.layer)].entry(id.index)
    }

    pub fn kind(&self, node: &Node) -> Kind {
        match node {
            Node::Directory(_) => Kind::Directory,
            Node::Leaf { inode, .. } => match self.entry(*inode).action {
                Action::Create(kind) => kind,
                _ => Kind::File,
            },
        }
    }

    pub fn meta(&self, node: &Node) -> &Meta {
        node.entry().map_or(&IMPLICIT_DIRECTORY, |id| self.meta_of(id))
    }

    pub(super) fn meta_of(&self, id: EntryId) -> &Meta {
        self.amended.get(&id).unwrap_or_else(|| self.entry(id).meta)
    }

    /// The node at a rooted path, following no link.
    pub fn node(&self, path: &[u8]) -> Option<Node> {
        let root = Node::Directory(self.root.clone());
        path::names(path).try_fold(&root, |node, name| node.as_directory()?.get(name)).cloned()
    }

    fn stat_of(&self, path: &[u8]) -> Option<Stat> {
        let node = self.node(path)?;
        let link = match node {
            Node::Leaf { inode, .. } => self.entry(inode).link.to_vec(),
            Node::Directory(_) => Vec::new(),
        };
        Some(Stat { kind: self.kind(&node), meta: self.meta(&node).clone(), link })
    }

    /// This tree, then the one before its last layer, and so on.
    pub fn history(&self) -> impl Iterator<Item = &Tree> {
        std::iter::successors(Some(self), |tree| tree.parent.as_deref())
    }

    /// Calls `visit` with the rooted path of every node.
    pub fn walk<'a>(&'a self, mut visit: impl FnMut(&[u8], &[u8], &'a Node)) {
        let mut pending = vec![(Vec::new(), &*self.root)];
        while let Some((parent, directory)) = pending.pop() {
            for (name, node) in directory.children() {
                visit(&parent, name, node);
                pending
                    .extend(node.as_directory().map(|below| (path::join(&parent, name), &**below)));
            }
        }
    }
}

impl Walker for &Tree {
    fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        Ok(self.stat_of(path))
    }
}

/// A tree, with the bytes that further passes kept of its files.
pub struct TreeView<'a> {
    pub tree: &'a Tree,
    pub reread: &'a Reread,
}

impl TreeView<'_> {
    /// Gives `read` what was kept of a file. If that is not enough, the error asks for more.
    fn kept<T>(&self, path: &[u8], read: impl FnOnce(&Kept) -> Option<T>) -> Result<T, Unreadable> {
        let unreadable = |why: &str| Unreadable::new(format!("{} {why}", path::show(path)));
        let Some(Node::Leaf { inode, .. }) = self.tree.node(path) else {
            return Err(unreadable("is not a file"));
        };
        let listing = self.reread.latest(&self.tree.layers[usize::from(inode.layer)]);
        let kept = listing.kept(inode.index);
        if let Some(value) = read(kept) {
            return Ok(value);
        }
        let ranges = match kept {
            Kept::Program(_) if self.tree.entry(inode).size > TEXT_SIZE => {
                return Err(unreadable("is too large to read"));
            }
            Kept::Lacking(ranges) => ranges.clone(),
            _ => Vec::new(),
        };
        let request =
            listing.diff_id().map(|layer| Box::new(Request { layer, entry: inode.index, ranges }));
        Err(Unreadable {
            request,
            ..unreadable("must be read a second time, which a stream does not allow")
        })
    }
}

impl View for TreeView<'_> {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        Ok(self.tree.stat_of(path))
    }

    fn program(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable> {
        let executable =
            self.tree.node(path).is_some_and(|node| self.tree.meta(&node).mode & 0o111 != 0);
        self.kept(path, |kept| match kept {
            Kept::Program(program) | Kept::Busybox(program, _) => Some(program.clone()),
            Kept::Whole(bytes) | Kept::Script(bytes) => Program::of(bytes).map(Arc::new),
            // Only the loader opens such a file, and all that matters to it is that this is not ELF.
            Kept::Data if !executable => Some(Arc::new(Program { head: vec![0], elf: None })),
            _ => None,
        })
    }

    fn text(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        self.kept(path, |kept| match kept {
            Kept::Whole(bytes) | Kept::Script(bytes) => Some(bytes.clone()),
            _ => None,
        })
    }

    fn applets(&self, path: &[u8]) -> Result<Option<Applets>, Unreadable> {
        self.kept(path, |kept| match kept {
            Kept::Busybox(_, applets) => Some(applets.clone()),
            Kept::Whole(bytes) => Some(Applets::find(bytes)),
            Kept::Lacking(_) => None,
            _ => Some(None),
        })
    }

    fn list(&self, directory: &[u8]) -> Option<Vec<Vec<u8>>> {
        let node = self.tree.node(directory)?;
        Some(node.as_directory()?.children().into_keys().map(<[u8]>::to_vec).collect())
    }

    fn size(&self, path: &[u8]) -> Option<u64> {
        Some(self.tree.entry(self.tree.node(path)?.entry()?).size)
    }

    fn find(&self, wanted: &[u8]) -> Option<Vec<u8>> {
        let entries = self.tree.layers.iter().rev().flat_map(|listing| listing.entries());
        let named = entries.filter(|(_, entry)| entry.name == wanted);
        let mut first = None;
        for (_, entry) in named.take(100) {
            let path = entry.path();
            match self.tree.node(&path) {
                None | Some(Node::Directory(_)) => {}
                Some(node) if self.tree.meta(&node).mode & 0o111 != 0 => return Some(path),
                Some(_) => first = first.or(Some(path)),
            }
        }
        first
    }

    fn deleted_by(&self, path: &[u8]) -> Option<usize> {
        let had = self.tree.history().find(|tree| tree.node(path).is_some())?;
        (had.layers.len() < self.tree.layers.len()).then_some(had.layers.len() + 1)
    }
}
