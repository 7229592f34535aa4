//! Reads the records from containerd's two kinds of database.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    path::Path,
    sync::Arc,
};

use imgverify_engine::{Result, fs::disk, oci::image::Descriptor, run::error};
use prost::Message;

use super::bolt::{Bucket, Database};
use crate::inventory::records::{
    Backend, BackendRecord, BlobRecord, ContainerRecord, ImageRecord, Lease, Namespace, Records,
    SnapshotRecord,
};

pub(crate) const CRI_METADATA: &str = "io.cri-containerd.container.metadata";
pub(crate) const PINNED_LABEL: &str = "io.cri-containerd.pinned";
pub(crate) const UNCOMPRESSED_LABEL: &str = "containerd.io/uncompressed";

pub(super) const COMMITTED: u8 = 3;

/// A file that is absent has no record. A scan has looked for damage before, and then infers the records.
fn open(path: &Path) -> Result<Bucket> {
    match disk::open_regular(path)
        .and_then(|file| Ok((file.metadata()?.len(), Database::read(&file)?)))
    {
        Ok((0, _)) => Ok(Bucket::default()),
        Ok((_, database)) if database.damage.iter().all(|page| page.survivable) => {
            Ok(database.root)
        }
        Ok(_) => Err(error::input(path.display(), "it has become damaged during this run")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Bucket::default()),
        Err(source) => Err(error::reading(path)(source)),
    }
}

impl Records {
    /// Reads meta.db.
    pub(super) fn read(path: &Path) -> Result<Self> {
        Ok(Self::of(&open(path)?))
    }

    pub(super) fn of(root: &Bucket) -> Self {
        Self { namespaces: namespaces(root), ..Self::default() }
    }
}

impl Backend {
    /// Reads a snapshotter's metadata.db.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Ok(Self::of(&open(path)?, path))
    }

    pub(super) fn of(root: &Bucket, path: &Path) -> Self {
        let mut snapshots = HashMap::new();
        let mut keys = Keys::default();
        for (key, mut record) in backend_records(root) {
            record.parent = keys.share(&record.parent);
            snapshots.insert(keys.share(&key), Arc::new(record));
        }
        let sequence = root.bucket("v1").bucket("snapshots").sequence;
        // A proxy snapshotter need not take its ids from the bucket's sequence.
        let last_id = snapshots.values().map(|record| record.id).fold(sequence, u64::max);
        Self { path: path.into(), snapshots, last_id }
    }
}

/// Keeps one copy of a snapshot's key, which its children name too.
#[derive(Default)]
struct Keys(HashSet<Arc<str>>);

impl Keys {
    fn share(&mut self, key: &str) -> Arc<str> {
        let shared = self.0.get(key).cloned().unwrap_or_else(|| key.into());
        self.0.insert(shared.clone());
        shared
    }
}

/// The records in a snapshotter's metadata.db, with their keys.
pub(super) fn backend_records(root: &Bucket) -> impl Iterator<Item = (String, BackendRecord)> {
    root.bucket("v1").bucket("snapshots").children().filter_map(|(key, record)| {
        let usage = |field| record.signed(field).try_into().unwrap_or(0);
        let record = BackendRecord {
            id: record.unsigned("id")?,
            committed: record.bytes("kind") == [COMMITTED],
            parent: record.text("parent").into(),
            bytes: usage("size"),
            inodes: usage("inodes"),
            created: record.time("createdat"),
        };
        Some((key, record))
    })
}

pub(crate) fn namespaces(root: &Bucket) -> BTreeMap<String, Namespace> {
    root.bucket("v1").children().map(|(name, bucket)| (name, namespace(bucket))).collect()
}

fn namespace(bucket: &Bucket) -> Namespace {
    let mut namespace = Namespace::default();
    for (name, record) in bucket.bucket("images").children() {
        namespace.images.extend(image(name, record));
    }
    for (id, record) in bucket.bucket("containers").children() {
        namespace.containers.push(container(id, record));
    }
    for (digest, record) in bucket.bucket("content").bucket("blob").children() {
        if let Ok(digest) = digest.parse() {
            let diff_id = record.bucket("labels").text(UNCOMPRESSED_LABEL).parse().ok();
            let size = record.signed("size").try_into().unwrap_or(0);
            namespace.content.insert(digest, BlobRecord { size, diff_id });
        }
    }
    for (snapshotter, records) in bucket.bucket("snapshots").children() {
        let snapshots = namespace.snapshots.entry(snapshotter).or_default();
        let mut keys = Keys::default();
        for (key, record) in records.children() {
            let (backend_key, parent) = (record.text("name"), keys.share(&record.text("parent")));
            if !backend_key.is_empty() {
                snapshots
                    .insert(keys.share(&key), Arc::new(SnapshotRecord { backend_key, parent }));
            }
        }
    }
    for (lease, record) in bucket.bucket("leases").children() {
        for (snapshotter, keys) in record.bucket("snapshots").children() {
            for (key, _) in keys.pairs() {
                let (id, snapshotter) = (lease.clone(), snapshotter.clone());
                namespace.leases.push(Lease { id, snapshotter, key });
            }
        }
    }
    namespace
}

fn image(name: String, record: &Bucket) -> Option<ImageRecord> {
    let target = record.buckets.get(&b"target"[..])?;
    let target =
        Descriptor::new(&target.text("mediatype"), target.text("digest"), target.signed("size"));
    let is_pinned = record.bucket("labels").text(PINNED_LABEL) == "pinned";
    Some(ImageRecord { name, target, created: record.time("createdat"), is_pinned })
}

fn container(id: String, record: &Bucket) -> ContainerRecord {
    ContainerRecord {
        id,
        image: record.text("image"),
        snapshotter: record.text("snapshotter"),
        snapshot_key: record.text("snapshotKey"),
        runtime: record.bucket("runtime").text("name"),
        labels: record.bucket("labels").pairs().collect(),
        spec: any_value(record.bytes("spec")).into(),
        cri: any_value(record.bucket("extensions").bytes(CRI_METADATA)),
        created: record.time("createdat"),
    }
}

/// The payload of a `google.protobuf.Any`.
pub(super) fn any_value(bytes: &[u8]) -> Vec<u8> {
    #[derive(Message)]
    struct Any {
        #[prost(bytes = "vec", tag = "2")]
        value: Vec<u8>,
    }
    Any::decode(bytes).unwrap_or_default().value
}
