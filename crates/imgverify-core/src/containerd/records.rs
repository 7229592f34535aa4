//! Reads the records from containerd's two kinds of database.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    path::Path,
    sync::Arc,
};

use bstr::ByteSlice;
use imgverify_engine::{Result, fs::disk, oci::image::Descriptor, run::error};
use prost::Message;

use super::{
    bolt::{self, Bucket, Bytes, Database, Sink},
    container,
};
use crate::inventory::records::{
    Backend, BackendRecord, BlobRecord, ContainerRecord, ImageRecord, Lease, Namespace, Records,
    SnapshotRecord,
};

pub(crate) const CRI_METADATA: &str = "io.cri-containerd.container.metadata";
pub(crate) const PINNED_LABEL: &str = "io.cri-containerd.pinned";
pub(crate) const UNCOMPRESSED_LABEL: &str = "containerd.io/uncompressed";

pub(super) const COMMITTED: u8 = 3;

/// A file that is absent has no record. A scan has looked for damage before, and then infers the records.
fn read_into(path: &Path, sink: &mut dyn Sink) -> Result<()> {
    match disk::open_regular(path)
        .and_then(|file| Ok((file.metadata()?.len(), Database::read_into(&file, sink)?)))
    {
        Ok((0, _)) => Ok(()),
        Ok((_, database)) if database.damage.iter().all(|page| page.survivable) => Ok(()),
        Ok(_) => Err(error::input(path.display(), "it has become damaged during this run")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(source) => Err(error::reading(path)(source)),
    }
}

impl Records {
    /// Reads meta.db.
    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::read_beside(path, Namespaces::new(), Keys::default())
    }

    /// Reads from meta.db what the namespaces that a daemon has `served` lack.
    pub(super) fn read_beside(path: &Path, served: Namespaces, keys: Keys) -> Result<Self> {
        let mut sink = MetaSink { served, keys, stored: Namespaces::new() };
        read_into(path, &mut sink)?;
        Ok(sink.finish())
    }

    pub(super) fn of(root: &Bucket) -> Self {
        let mut sink = MetaSink::default();
        bolt::feed(&mut sink, root);
        sink.finish()
    }
}

impl Backend {
    /// Reads a snapshotter's metadata.db.
    pub(crate) fn read(path: &Path, keys: Keys) -> Result<Self> {
        let mut sink = BackendSink { keys, backend: Self::default() };
        read_into(path, &mut sink)?;
        Ok(Self { path: path.into(), ..sink.backend })
    }

    pub(super) fn of(root: &Bucket, path: &Path) -> Self {
        let mut sink = BackendSink::default();
        bolt::feed(&mut sink, root);
        Self { path: path.into(), ..sink.backend }
    }
}

/// Keeps one copy of a snapshot's key, which its children, its other database and later readings name too.
#[derive(Default)]
pub(crate) struct Keys(HashSet<Arc<str>>);

impl Keys {
    /// Those that meta.db has in `records`.
    pub(crate) fn of(records: &Records) -> Self {
        let mut keys = HashSet::new();
        for namespace in records.namespaces.values() {
            for (key, record) in namespace.snapshots.values().flatten() {
                keys.extend([key.clone(), record.backend_key.clone()]);
            }
        }
        Self(keys)
    }

    fn share(&mut self, key: &str) -> Arc<str> {
        let shared = self.0.get(key).cloned().unwrap_or_else(|| key.into());
        self.0.insert(shared.clone());
        shared
    }
}

fn names(path: &[Bytes]) -> Vec<&[u8]> {
    path.iter().map(Bytes::as_slice).collect()
}

#[derive(Default)]
struct BackendSink {
    backend: Backend,
    keys: Keys,
}

impl Sink for BackendSink {
    fn is_table(&self, path: &[Bytes]) -> bool {
        path.len() <= 2
    }

    fn add(&mut self, path: &[Bytes], bucket: &Bucket) {
        let Self { backend, keys } = self;
        match names(path)[..] {
            [b"v1", b"snapshots"] => backend.last_id = backend.last_id.max(bucket.sequence),
            [b"v1", b"snapshots", key] => {
                let Some(mut record) = backend_record(bucket) else { return };
                // A proxy snapshotter need not take its ids from the bucket's sequence.
                backend.last_id = backend.last_id.max(record.id);
                record.parent = keys.share(&record.parent);
                backend.snapshots.insert(keys.share(&key.to_str_lossy()), Arc::new(record));
            }
            _ => {}
        }
    }

    fn clear(&mut self) {
        self.backend = Backend::default();
    }
}

pub(super) fn backend_record(record: &Bucket) -> Option<BackendRecord> {
    let usage = |field| record.signed(field).try_into().unwrap_or(0);
    Some(BackendRecord {
        id: record.unsigned("id")?,
        committed: record.bytes("kind") == [COMMITTED],
        parent: record.text("parent").into(),
        bytes: usage("size"),
        inodes: usage("inodes"),
        created: record.time("createdat"),
    })
}

type Namespaces = BTreeMap<String, Namespace>;

#[derive(Default)]
pub(super) struct MetaSink {
    /// These have their images, containers and blobs already.
    served: Namespaces,
    stored: Namespaces,
    keys: Keys,
}

impl MetaSink {
    pub(super) fn finish(self) -> Records {
        let mut namespaces = self.stored;
        for (name, served) in self.served {
            let Namespace { snapshots, leases, .. } = namespaces.remove(&name).unwrap_or_default();
            namespaces.insert(name, Namespace { snapshots, leases, ..served });
        }
        Records { namespaces, ..Records::default() }
    }
}

impl Sink for MetaSink {
    fn is_table(&self, path: &[Bytes]) -> bool {
        path.len() <= 3 || matches!(names(path)[..], [_, _, b"content" | b"snapshots", _])
    }

    fn add(&mut self, path: &[Bytes], record: &Bucket) {
        let [b"v1", name, ref below @ ..] = names(path)[..] else { return };
        let text = |name: &[u8]| name.to_str_lossy().into_owned();
        let is_served = self.served.contains_key(&text(name));
        let namespace = self.stored.entry(text(name)).or_default();
        match *below {
            [b"images", name] if !is_served => namespace.images.extend(image(text(name), record)),
            [b"containers", id] if !is_served => {
                namespace.containers.push(container(&text(name), text(id), record));
            }
            [b"content", b"blob", digest] if !is_served => {
                if let Ok(digest) = text(digest).parse() {
                    namespace.content.insert(digest, blob(record));
                }
            }
            [b"snapshots", snapshotter] => {
                namespace.snapshots.entry(text(snapshotter)).or_default();
            }
            [b"snapshots", snapshotter, key] if !record.bytes("name").is_empty() => {
                let parent = self.keys.share(&record.text("parent"));
                let backend_key = self.keys.share(&record.text("name"));
                let record = SnapshotRecord { backend_key, parent };
                let snapshots = namespace.snapshots.entry(text(snapshotter)).or_default();
                snapshots.insert(self.keys.share(&text(key)), Arc::new(record));
            }
            [b"leases", id] => {
                for (snapshotter, keys) in record.bucket("snapshots").children() {
                    for (key, _) in keys.pairs() {
                        let snapshotter = snapshotter.clone();
                        namespace.leases.push(Lease { id: text(id), snapshotter, key });
                    }
                }
            }
            _ => {}
        }
    }

    fn clear(&mut self) {
        self.stored.clear();
    }
}

fn blob(record: &Bucket) -> BlobRecord {
    let diff_id = record.bucket("labels").text(UNCOMPRESSED_LABEL).parse().ok();
    BlobRecord { size: record.signed("size").try_into().unwrap_or(0), diff_id }
}

fn image(name: String, record: &Bucket) -> Option<ImageRecord> {
    let target = record.buckets.get(&b"target"[..])?;
    let target =
        Descriptor::new(&target.text("mediatype"), target.text("digest"), target.signed("size"));
    let is_pinned = record.bucket("labels").text(PINNED_LABEL) == "pinned";
    Some(ImageRecord { name, target, created: record.time("createdat"), is_pinned })
}

fn container(namespace: &str, id: String, record: &Bucket) -> ContainerRecord {
    let labels = &record.bucket("labels").values;
    let label = |name: &str| Some(labels.get(name.as_bytes())?.to_str_lossy().into_owned());
    ContainerRecord {
        label: container::label(namespace, &id, label),
        cri_kind: container::cri_kind(label),
        docker: None,
        id,
        image: record.text("image"),
        snapshotter: record.text("snapshotter"),
        snapshot_key: record.text("snapshotKey"),
        runtime: record.bucket("runtime").text("name"),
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
