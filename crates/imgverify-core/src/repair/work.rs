//! The work of a repair: what to write where, and from which bytes.

use std::{cmp::Ordering, collections::HashMap, path::PathBuf, sync::Arc};

use super::outcome::{Advice, Halt, Space, Step};
use crate::{
    Digest,
    idmap::IdMap,
    layer::meta::Kind,
    node::{
        blobs::BlobCopy, containerd::records::Time, disk::Folder, inventory::SnapshotId,
        snapshot::difference::Remedy, snapshotter::Format,
    },
    path,
    report::Container,
    rootfs::{
        Tree,
        tree::{EntryId, Node},
    },
};

#[derive(Default)]
pub(super) struct Work {
    /// The folders of the content store and of the snapshotters, where staging folders go.
    pub(super) homes: Vec<PathBuf>,
    /// What a report calls each layer source.
    pub(super) sources: Vec<String>,
    pub(super) blobs: Vec<BlobJob>,
    pub(super) snapshots: Vec<SnapshotJob>,
    pub(super) space: Vec<Space>,
    /// Why some damage is left out, in the order of [`Halt`].
    pub(super) halts: Vec<(Halt, Advice)>,
}

pub(super) struct BlobJob {
    pub(super) digest: Digest,
    /// When the oldest image that has it was created.
    pub(super) imported: Time,
    pub(super) source: BlobSource,
    pub(super) step: Step,
}

pub(super) enum BlobSource {
    Document(Arc<[u8]>),
    Copy(BlobCopy),
    /// The wanted blob is a plain layer, and this one is the same layer, perhaps compressed.
    Decompress(BlobCopy),
}

/// A snapshot, as meta.db names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct SnapshotName {
    pub(super) namespace: String,
    pub(super) snapshotter: String,
    pub(super) key: String,
}

impl SnapshotName {
    pub(super) fn new(namespace: &str, snapshotter: &str, key: &str) -> Self {
        Self { namespace: namespace.into(), snapshotter: snapshotter.into(), key: key.into() }
    }
}

/// A rooted path in a snapshot, and what to do there.
pub(super) type Change = (Box<[u8]>, Remedy);

pub(super) fn parents_first((one, first): &Change, (other, second): &Change) -> Ordering {
    path::names(one).cmp(path::names(other)).then((*first as u8).cmp(&(*second as u8)))
}

pub(super) struct SnapshotJob {
    pub(super) snapshot: SnapshotId,
    pub(super) name: SnapshotName,
    /// Its key in the snapshotter's database, which is another if the layer is unpacked again.
    pub(super) backend_key: String,
    /// The snapshotter's own folder, which is on the snapshot's filesystem and outside `snapshots`.
    pub(super) home: PathBuf,
    pub(super) id: u64,
    /// When it was committed. A store that is reset uses the same ids again.
    pub(super) created: Time,
    pub(super) folder: Folder,
    pub(super) format: &'static Format,
    pub(super) rootless: bool,
    pub(super) idmap: IdMap,
    pub(super) tree: Arc<Tree>,
    pub(super) layer: Digest,
    /// By position in the chain, where each layer's bytes are.
    pub(super) copies: Vec<Option<BlobCopy>>,
    /// Whether the whole directory is made anew.
    pub(super) rebuild: bool,
    /// Parents come before their children.
    pub(super) changes: Vec<Change>,
    /// By inode number, the names that the layers give to a file whose metadata is set, if several.
    pub(super) own_links: HashMap<u64, u64>,
    pub(super) images: Vec<Digest>,
    /// The containers that had it below them when it was planned.
    pub(super) containers: Vec<Container>,
}

impl SnapshotJob {
    /// The layer entry that holds the bytes to restore at `path`, if that is a regular file.
    pub(super) fn body(&self, path: &[u8]) -> Option<EntryId> {
        match self.tree.node(path)? {
            ref node @ Node::Leaf { inode, .. } if self.tree.kind(node) == Kind::File => {
                Some(inode)
            }
            _ => None,
        }
    }

    /// The entries whose bytes it restores, sorted and each once.
    pub(super) fn bodies(&self) -> Vec<EntryId> {
        let mut bodies = Vec::new();
        for (path, remedy) in &self.changes {
            if *remedy == Remedy::Restore {
                bodies.extend(self.body(path));
            }
        }
        bodies.sort_unstable();
        bodies.dedup();
        bodies
    }

    /// Where the snapshot's `path` is on the node.
    pub(super) fn location(&self, path: &[u8]) -> String {
        self.folder.locate(path).unwrap_or_default()
    }
}
