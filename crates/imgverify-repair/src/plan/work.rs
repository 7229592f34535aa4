//! The work of a repair: what to write where, and from which bytes.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use imgverify_core::{
    diff::difference::Remedy,
    evidence::blobs::BlobCopy,
    inventory::{SnapshotId, records::Time},
    snapshotter::Format,
    supply::files::FoundFile,
};
use imgverify_engine::{
    Digest,
    fs::{
        disk::{Folder, links},
        idmap::IdMap,
        path,
    },
    layer::{cached::FileHash, meta::Kind},
    report::{
        Container,
        repair::{Advice, Halt, Space, Step},
    },
    rootfs::{
        Tree,
        tree::{EntryId, Node},
    },
    run::small_map::SmallMap,
};

use crate::reclaim::Reclaim;

#[derive(Default)]
pub(crate) struct Work {
    /// Whether it goes by inferred records, and so cannot be done before those are written.
    pub(crate) needs_records: bool,
    /// The folders of the content store and of the snapshotters, where staging folders go.
    pub(crate) homes: Vec<PathBuf>,
    /// What a report calls each layer source.
    pub(crate) sources: Vec<String>,
    /// The files and folders that containerd makes anew once they are gone.
    pub(crate) removals: Vec<PathBuf>,
    /// It is freed first, which makes room for the rest.
    pub(crate) reclaim: Reclaim,
    pub(crate) blobs: Vec<BlobJob>,
    pub(crate) snapshots: Vec<SnapshotJob>,
    pub(crate) space: Vec<Space>,
    /// The ids of the images to get from another node.
    pub(crate) needed_images: Vec<Digest>,
    /// Why some damage is left out, in the order of [`Halt`].
    pub(crate) halts: Vec<(Halt, Advice)>,
}

pub(crate) struct BlobJob {
    pub(crate) digest: Digest,
    /// When the oldest image that has it was created.
    pub(crate) imported: Time,
    pub(crate) source: BlobSource,
    pub(crate) step: Step,
}

pub(crate) enum BlobSource {
    Document(Arc<[u8]>),
    Copy(BlobCopy),
    /// The wanted blob is a plain layer, and this one is the same layer, perhaps compressed.
    Decompress(BlobCopy),
}

/// The bytes of one file, where its whole layer cannot be had.
pub(crate) enum FileCopy {
    Empty,
    /// `source` describes the store that has it.
    Found {
        file: FoundFile,
        hash: FileHash,
        source: String,
    },
}

/// What the snapshots of one snapshotter in one namespace have in common.
pub(crate) struct Site {
    pub(crate) namespace: String,
    pub(crate) snapshotter: String,
    /// The snapshotter's own folder, which is on the snapshots' filesystem and outside `snapshots`.
    pub(crate) home: PathBuf,
    pub(crate) format: &'static Format,
    pub(crate) rootless: bool,
    pub(crate) idmap: IdMap,
}

/// A rooted path in a snapshot, and what to do there.
pub(crate) type Change = (Box<[u8]>, Remedy);

pub(crate) fn parents_first((one, first): &Change, (other, second): &Change) -> Ordering {
    path::names(one).cmp(path::names(other)).then((*first as u8).cmp(&(*second as u8)))
}

pub(crate) struct SnapshotJob {
    pub(crate) snapshot: SnapshotId,
    pub(crate) site: Arc<Site>,
    /// Its key in meta.db.
    pub(crate) chain_id: Digest,
    /// Its key in the snapshotter's database, which is another if the layer is unpacked again.
    pub(crate) backend_key: Arc<str>,
    pub(crate) id: u64,
    /// When it was committed. A store that is reset uses the same ids again.
    pub(crate) created: Time,
    pub(crate) folder: Folder,
    pub(crate) tree: Arc<Tree>,
    pub(crate) layer: Digest,
    /// By position in the chain, where the bytes of its own layer are, and of the others that it needs.
    pub(crate) copies: SmallMap<u16, BlobCopy>,
    /// The files to restore whose layers have no copy.
    pub(crate) files: BTreeMap<EntryId, FileCopy>,
    /// Whether the whole directory is made anew.
    pub(crate) rebuild: bool,
    /// Parents come before their children.
    pub(crate) changes: Vec<Change>,
    /// By inode number, the names that the layers give to a file whose metadata is set, if several.
    pub(crate) own_links: HashMap<u64, u64>,
    pub(crate) images: Vec<Digest>,
    /// The containers that had it below them when it was planned.
    pub(crate) containers: Vec<Arc<Container>>,
}

impl SnapshotJob {
    /// The layer entry that holds the bytes to restore at `path`, if that is a regular file.
    pub(crate) fn body(&self, path: &[u8]) -> Option<EntryId> {
        match self.tree.node(path)? {
            ref node @ Node::Leaf { inode, .. } if self.tree.kind(node) == Kind::File => {
                Some(inode)
            }
            _ => None,
        }
    }

    /// Whether it has so many changes that the time for each one counts.
    pub(crate) fn is_large(&self) -> bool {
        self.changes.len() > 4096
    }

    /// The position of its own layer in the chain.
    pub(crate) fn top_layer(&self) -> u16 {
        self.tree.layers.len().saturating_sub(1) as u16
    }

    /// The entries whose bytes it restores, sorted and each once.
    pub(crate) fn bodies(&self) -> Vec<EntryId> {
        let mut bodies = self.body_of_each_name();
        bodies.dedup();
        bodies
    }

    /// Those of them that it restores under several names.
    pub(crate) fn linked_bodies(&self) -> HashSet<EntryId> {
        let bodies = self.body_of_each_name();
        bodies.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect()
    }

    fn body_of_each_name(&self) -> Vec<EntryId> {
        let mut bodies = Vec::new();
        for (path, remedy) in &self.changes {
            if *remedy == Remedy::Restore {
                bodies.extend(self.body(path));
            }
        }
        bodies.sort_unstable();
        bodies
    }

    /// A rootless store's user can mount any folder of the host inside a snapshot, in the daemon's
    /// namespace. Root must not write there.
    pub(crate) fn checks_mounts(&self) -> bool {
        self.site.rootless && links::is_host_root()
    }

    /// Where the snapshot's `path` is on the node.
    pub(crate) fn location(&self, path: &[u8]) -> String {
        self.folder.locate(path).unwrap_or_default()
    }
}
