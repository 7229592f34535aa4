//! Reads the records from containerd's two kinds of database.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::Path,
};

use imgverify_engine::{
    Result,
    fs::disk::{self, ReadFailure},
    oci::image::Descriptor,
    run::error,
};
use prost::Message;

use super::bolt::{Bucket, Database};
use crate::inventory::records::{
    Backend, BackendRecord, BlobRecord, ContainerRecord, Damage, Health, ImageRecord, Lease,
    Namespace, Records, SnapshotRecord, Time,
};

pub(crate) const CRI_METADATA: &str = "io.cri-containerd.container.metadata";
pub(crate) const UNCOMPRESSED_LABEL: &str = "containerd.io/uncompressed";

pub(super) const COMMITTED: u8 = 3;

fn open(path: &Path) -> Result<(Bucket, Health)> {
    let mut health = Health { path: path.into(), ..Health::default() };
    let database = match disk::open_regular(path).and_then(|file| Database::read(&file)) {
        Ok(database) => database,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            health.absent = true;
            Database::default()
        }
        Err(error) if ReadFailure::of(&error).is_damage() => {
            let why = "or a later one gives an I/O error";
            let damage = vec![Damage { page: 0, why, survivable: false }];
            Database { damage, ..Database::default() }
        }
        Err(source) => return Err(error::reading(path)(source)),
    };
    health.damage = database.damage;
    Ok((database.root, health))
}

impl Records {
    /// Reads meta.db.
    pub(super) fn read(path: &Path) -> Result<Self> {
        let (root, mut health) = open(path)?;
        if health.absent {
            health.damage.push(Damage {
                page: 0,
                why: "is gone, with the whole file",
                survivable: false,
            });
        }
        Ok(Self { health, ..Self::of(&root) })
    }

    pub(super) fn of(root: &Bucket) -> Self {
        Self { namespaces: namespaces(root), ..Self::default() }
    }
}

impl Backend {
    /// Reads a snapshotter's metadata.db.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let (root, health) = open(path)?;
        Ok(Self { health, ..Self::of(&root, path) })
    }

    pub(super) fn of(root: &Bucket, path: &Path) -> Self {
        let bucket = root.bucket("v1").bucket("snapshots");
        let mut snapshots = HashMap::new();
        for (key, record) in bucket.children() {
            let Some(id) = record.unsigned("id") else { continue };
            let usage = |field| record.signed(field).try_into().unwrap_or(0);
            let record = BackendRecord {
                id,
                committed: record.bytes("kind") == [COMMITTED],
                parent: record.text("parent"),
                bytes: usage("size"),
                inodes: usage("inodes"),
                created: time(record.bytes("createdat")),
            };
            snapshots.insert(key, record);
        }
        // A proxy snapshotter need not take its ids from the bucket's sequence.
        let last_id = snapshots.values().map(|record| record.id).fold(bucket.sequence, u64::max);
        Self { health: Health { path: path.into(), ..Health::default() }, snapshots, last_id }
    }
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
        for (key, record) in records.children() {
            let (backend_key, parent) = (record.text("name"), record.text("parent"));
            if !backend_key.is_empty() {
                snapshots.insert(key, SnapshotRecord { backend_key, parent });
            }
        }
    }
    for (lease, record) in bucket.bucket("leases").children() {
        for (snapshotter, keys) in record.bucket("snapshots").children() {
            for key in keys.values.keys() {
                let (id, snapshotter) = (lease.clone(), snapshotter.clone());
                namespace.leases.push(Lease { id, snapshotter, key: lossy(key) });
            }
        }
    }
    namespace
}

fn image(name: String, record: &Bucket) -> Option<ImageRecord> {
    let target = record.buckets.get(&b"target"[..])?;
    let target =
        Descriptor::new(&target.text("mediatype"), target.text("digest"), target.signed("size"));
    Some(ImageRecord { name, target, created: time(record.bytes("createdat")) })
}

fn container(id: String, record: &Bucket) -> ContainerRecord {
    let labels = record.bucket("labels").values.iter();
    ContainerRecord {
        id,
        image: record.text("image"),
        snapshotter: record.text("snapshotter"),
        snapshot_key: record.text("snapshotKey"),
        runtime: record.bucket("runtime").text("name"),
        labels: labels.map(|(name, value)| (lossy(name), lossy(value))).collect(),
        spec: any_value(record.bytes("spec")),
        cri: any_value(record.bucket("extensions").bytes(CRI_METADATA)),
        created: time(record.bytes("createdat")),
    }
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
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

/// Go's `Time.MarshalBinary`: a version, seconds since the year 1, then nanoseconds.
fn time(bytes: &[u8]) -> Time {
    const YEAR_ONE_TO_1970: i128 = 62_135_596_800;
    let parse = || {
        let (seconds, rest) = bytes.get(1..)?.split_first_chunk()?;
        let seconds = i128::from(i64::from_be_bytes(*seconds)) - YEAR_ONE_TO_1970;
        Some(seconds * 1_000_000_000 + i128::from(i32::from_be_bytes(*rest.first_chunk()?)))
    };
    parse().unwrap_or(0)
}
