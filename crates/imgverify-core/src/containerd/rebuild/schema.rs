//! The names and forms in containerd's two schemas that a rebuild must know.

use imgverify_engine::Digest;

use crate::containerd::bolt::Bucket;

/// The versions of meta.db that containerd has had from 1.6 on. The first is written if the
/// number is lost: every release takes it, and migrates it if need be.
pub(super) const VERSIONS: [i64; 2] = [3, 4];

pub(super) const CONTENT_LABEL: &str = "containerd.io/gc.ref.content";
pub(super) const SNAPSHOT_LABEL: &str = "containerd.io/gc.ref.snapshot.";
/// A committed layer has its chain ID here, if the unpacker gave it one.
pub(super) const TARGET_LABEL: &str = "containerd.io/snapshot.ref";

pub(super) const VIEW: u8 = 1;
pub(super) const ACTIVE: u8 = 2;

/// A snapshot, as meta.db names it for one snapshotter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Name {
    pub(super) namespace: String,
    pub(super) key: String,
}

impl Name {
    pub(super) fn new(namespace: &str, key: impl ToString) -> Self {
        Self { namespace: namespace.into(), key: key.to_string() }
    }

    /// Present for the snapshot of a layer.
    pub(super) fn chain_id(&self) -> Option<Digest> {
        self.key.parse().ok()
    }

    /// Whether it is a layer that is being unpacked. A stopped daemon never goes on with one.
    pub(super) fn is_unfinished(&self) -> bool {
        self.key.starts_with("extract-")
    }
}

/// A snapshot's key in its snapshotter's database: `NAMESPACE/NUMBER/KEY`.
pub(super) struct BackendKey {
    pub(super) name: Name,
    /// From a sequence in meta.db. It is not the number of the directory.
    pub(super) number: u64,
}

impl BackendKey {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (namespace, rest) = text.split_once('/')?;
        let (number, key) = rest.split_once('/')?;
        if namespace.is_empty() || namespace == "version" || key.is_empty() {
            return None;
        }
        Some(Self { name: Name::new(namespace, key), number: number.parse().ok()? })
    }

    pub(super) fn format(name: &Name, number: u64) -> String {
        format!("{}/{number}/{}", name.namespace, name.key)
    }
}

/// The key of the link from a snapshot to its child, in the bucket `parents`.
pub(super) fn parent_link(parent: u64, child: u64) -> Vec<u8> {
    let mut key = Vec::new();
    prost::encoding::encode_varint(parent, &mut key);
    key.push(0);
    prost::encoding::encode_varint(child, &mut key);
    key
}

/// Whether meta.db, whose root this is, has one of the [`VERSIONS`], or none yet.
pub(super) fn is_known(root: &Bucket) -> bool {
    let v1 = root.bucket("v1");
    v1.bytes("version").is_empty() || VERSIONS.contains(&v1.signed("version"))
}

/// The records in a snapshotter's database.
pub(crate) fn backend_records(root: &Bucket) -> &Bucket {
    root.bucket("v1").bucket("snapshots")
}

/// The digest of the index or manifest that an image's record names.
pub(super) fn target(image: &Bucket) -> Option<Digest> {
    image.bucket("target").text("digest").parse().ok()
}

/// The records of a namespace's blobs.
pub(crate) fn blob_records(namespace: &Bucket) -> &Bucket {
    namespace.bucket("content").bucket("blob")
}

/// The blobs that a record's labels keep from the collector.
pub(crate) fn held_blobs(record: &Bucket) -> Vec<Digest> {
    let mut digests = Vec::new();
    for (label, value) in record.bucket("labels").pairs() {
        if label.starts_with(CONTENT_LABEL) {
            digests.extend(value.parse::<Digest>());
        }
    }
    digests
}

/// The snapshotters and keys of the snapshots that a record's labels keep from the collector.
pub(crate) fn held_snapshots(record: &Bucket) -> Vec<(String, String)> {
    let mut snapshots = Vec::new();
    for (label, key) in record.bucket("labels").pairs() {
        if let Some(rest) = label.strip_prefix(SNAPSHOT_LABEL) {
            let snapshotter = rest.split_once('/').map_or(rest, |(name, _)| name);
            snapshots.push((snapshotter.to_owned(), key));
        }
    }
    snapshots
}

/// The snapshotter and the key of a container's own snapshot, if its record names one.
pub(crate) fn own_snapshot(container: &Bucket) -> Option<(String, String)> {
    let key = container.text("snapshotKey");
    if key.is_empty() { None } else { Some((container.text("snapshotter"), key)) }
}
