//! What a node has on record, also outside the scope of a scan. Nothing here says how it is stored.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
};

use imgverify_engine::{Digest, oci::image::Descriptor, report};

use super::inferred::Inferred;

/// The namespace of the images and containers of Kubernetes.
pub(crate) const CRI_NAMESPACE: &str = "k8s.io";

/// Nanoseconds since 1970.
pub type Time = i128;

#[derive(Clone, Debug)]
pub struct ImageRecord {
    pub name: String,
    pub(crate) target: Descriptor,
    pub created: Time,
    /// Whether the kubelet must not delete it.
    pub(crate) is_pinned: bool,
}

impl ImageRecord {
    /// Whether `other` is this record, and not one that has taken its place.
    pub(crate) fn is(&self, other: &Self) -> bool {
        (&self.name, &self.target.digest, self.created)
            == (&other.name, &other.target.digest, other.created)
    }
}

/// It has no `Debug`, as its spec holds environment values. Only `containerd/` decodes its
/// spec, `cri` and `docker`.
#[derive(Clone)]
pub struct ContainerRecord {
    pub(crate) id: String,
    pub(crate) image: String,
    pub(crate) snapshotter: String,
    pub(crate) snapshot_key: String,
    /// How a report names it.
    pub label: Arc<report::Container>,
    /// Absent unless CRI has made it.
    pub(crate) cri_kind: Option<CriKind>,
    /// The name of its shim, such as `io.containerd.runc.v2`.
    pub(crate) runtime: String,
    /// The OCI runtime spec, as JSON.
    pub(crate) spec: Arc<[u8]>,
    /// CRI's own description, as JSON.
    pub(crate) cri: Vec<u8>,
    /// Absent unless this was made of Docker's files.
    pub(crate) docker: Option<Box<DockerRecord>>,
    pub(crate) created: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CriKind {
    Sandbox,
    Container,
}

#[derive(Clone)]
pub(crate) struct DockerRecord {
    pub(crate) image_id: Digest,
    /// The container's state, in the form of CRI's status file.
    pub(crate) status: String,
}

/// A snapshot as meta.db knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotRecord {
    /// Its key in the snapshotter's own database.
    pub backend_key: Arc<str>,
    pub(crate) parent: Arc<str>,
}

/// A snapshot as its snapshotter knows it.
#[derive(Clone, Debug, Default)]
pub struct BackendRecord {
    /// The name of its directory.
    pub id: u64,
    pub(crate) committed: bool,
    /// The parent's backend key.
    pub(crate) parent: Arc<str>,
    /// Disk usage at commit.
    pub(crate) bytes: u64,
    pub(crate) inodes: u64,
    /// When it was prepared, or if it is committed, when that was.
    pub created: Time,
}

#[derive(Clone, Copy)]
pub struct BlobRecord {
    /// The size that it was committed with, which a descriptor may misstate.
    pub(crate) size: u64,
    /// Present if it has been unpacked.
    pub diff_id: Option<Digest>,
}

#[derive(Clone, Default)]
pub struct Namespace {
    pub(crate) images: Vec<ImageRecord>,
    pub containers: Vec<ContainerRecord>,
    pub content: HashMap<Digest, BlobRecord>,
    /// By snapshotter, then by key.
    pub snapshots: BTreeMap<String, BTreeMap<Arc<str>, Arc<SnapshotRecord>>>,
    pub leases: Vec<Lease>,
}

/// A lease's hold on one snapshot.
#[derive(Clone)]
pub struct Lease {
    pub id: String,
    pub snapshotter: String,
    pub key: String,
}

impl Namespace {
    pub fn snapshot(&self, snapshotter: &str, key: &str) -> Option<&Arc<SnapshotRecord>> {
        self.snapshots.get(snapshotter)?.get(key)
    }

    /// The snapshotter and the key of a container's own snapshot. Docker's records name none: its
    /// snapshots have the ids of their containers.
    pub fn snapshot_of<'a>(&'a self, container: &'a ContainerRecord) -> Option<(&'a str, &'a str)> {
        if !container.snapshot_key.is_empty() {
            return Some((&container.snapshotter, &container.snapshot_key));
        }
        let mut snapshotters = self.snapshots.iter();
        let (name, _) = snapshotters.find(|(_, records)| records.contains_key(&*container.id))?;
        Some((name, &container.id))
    }

    /// The snapshot `key`, then its parent, and so on.
    pub fn ancestry<'a>(
        &'a self,
        snapshotter: &'a str,
        key: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a Arc<SnapshotRecord>)> {
        let find = move |key: &'a str| Some((key, self.snapshot(snapshotter, key)?));
        // The bound is for a damaged database whose parents form a loop.
        std::iter::successors(find(key), move |(_, record)| find(&record.parent))
            .take(imgverify_engine::Limit::Layers.value() as usize + 8)
    }
}

/// A page that is not what its parent says it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Damage {
    pub(crate) page: u64,
    pub(crate) why: &'static str,
    /// The other meta page serves, so nothing is out of reach.
    pub(crate) survivable: bool,
}

/// A snapshotter's database.
#[derive(Clone, Debug, Default)]
pub struct Backend {
    pub(crate) path: PathBuf,
    pub(crate) snapshots: HashMap<Arc<str>, Arc<BackendRecord>>,
    /// The id of the last snapshot that was made.
    pub(crate) last_id: u64,
}

/// All of a node's records at about one moment.
#[derive(Clone, Default)]
pub struct Records {
    /// Present if the databases are lost, damaged or out of step, so that these are not theirs.
    pub inferred: Option<Arc<Inferred>>,
    /// Each database that has a bad meta page and works from the other, with that page's number.
    pub(crate) bad_meta_pages: Vec<(PathBuf, u64)>,
    /// Each database, with the number that its last transaction had before these were read.
    pub(crate) transactions: Vec<(PathBuf, u64)>,
    pub namespaces: BTreeMap<String, Namespace>,
    /// By snapshotter, for those whose database was found.
    pub backends: BTreeMap<String, Backend>,
}

impl Records {
    /// What the snapshotter knows of the snapshot that meta.db has as `record`.
    pub(crate) fn backend(
        &self,
        snapshotter: &str,
        record: &SnapshotRecord,
    ) -> Option<&Arc<BackendRecord>> {
        self.backends.get(snapshotter)?.snapshots.get(&*record.backend_key)
    }
}
