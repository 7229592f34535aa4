//! containerd's records, and how they are kept in its two kinds of database.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Digest, Result,
    fs::disk::{self, ReadFailure},
    oci::image::Descriptor,
    run::error,
};
use prost::Message;

use super::bolt::{Bucket, Damage, Database};

pub(crate) const CRI_NAMESPACE: &str = "k8s.io";
pub(crate) const CRI_METADATA: &str = "io.cri-containerd.container.metadata";
pub(crate) const UNCOMPRESSED_LABEL: &str = "containerd.io/uncompressed";

const KIND_COMMITTED: u8 = 3;

/// Nanoseconds since 1970.
pub type Time = i128;

#[derive(Clone, Debug)]
pub struct ImageRecord {
    pub name: String,
    pub(crate) target: Descriptor,
    pub created: Time,
}

impl ImageRecord {
    /// Whether `other` is this record, and not one that has taken its place.
    pub(crate) fn is(&self, other: &Self) -> bool {
        (&self.name, &self.target.digest, self.created)
            == (&other.name, &other.target.digest, other.created)
    }
}

/// It has no `Debug`, as its spec holds environment values.
#[derive(Clone)]
pub struct ContainerRecord {
    pub(crate) id: String,
    pub(crate) image: String,
    pub(crate) snapshotter: String,
    pub(crate) snapshot_key: String,
    pub(crate) labels: HashMap<String, String>,
    /// The name of its shim, such as `io.containerd.runc.v2`.
    pub(crate) runtime: String,
    /// The OCI runtime spec, as JSON.
    pub(crate) spec: Vec<u8>,
    /// CRI's own description, as JSON.
    pub(crate) cri: Vec<u8>,
    pub(crate) created: Time,
}

/// A snapshot as meta.db knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotRecord {
    /// Its key in the snapshotter's own database.
    pub backend_key: String,
    pub(crate) parent: String,
}

/// A snapshot as its snapshotter knows it.
#[derive(Clone, Debug)]
pub struct BackendRecord {
    /// The name of its directory.
    pub id: u64,
    pub(crate) committed: bool,
    /// The parent's backend key.
    pub(crate) parent: String,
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
    pub(crate) diff_id: Option<Digest>,
}

#[derive(Clone, Default)]
pub struct Namespace {
    pub(crate) images: Vec<ImageRecord>,
    pub containers: Vec<ContainerRecord>,
    pub content: HashMap<Digest, BlobRecord>,
    /// By snapshotter, then by key.
    pub snapshots: BTreeMap<String, BTreeMap<String, SnapshotRecord>>,
    /// Each lease that holds a snapshot, with the snapshotter and the key.
    pub leases: Vec<[String; 3]>,
}

impl Namespace {
    pub(crate) fn snapshot(&self, snapshotter: &str, key: &str) -> Option<&SnapshotRecord> {
        self.snapshots.get(snapshotter)?.get(key)
    }

    /// The snapshotter and the key of a container's own snapshot. Docker's records name none: its
    /// snapshots have the ids of their containers.
    pub fn snapshot_of<'a>(&'a self, container: &'a ContainerRecord) -> Option<(&'a str, &'a str)> {
        if !container.snapshot_key.is_empty() {
            return Some((&container.snapshotter, &container.snapshot_key));
        }
        let mut snapshotters = self.snapshots.iter();
        let (name, _) = snapshotters.find(|(_, records)| records.contains_key(&container.id))?;
        Some((name, &container.id))
    }

    /// The snapshot `key`, then its parent, and so on.
    pub fn ancestry<'a>(
        &'a self,
        snapshotter: &'a str,
        key: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a SnapshotRecord)> {
        let find = move |key: &'a str| Some((key, self.snapshot(snapshotter, key)?));
        // The bound is for a damaged database whose parents form a loop.
        std::iter::successors(find(key), move |(_, record)| find(&record.parent))
            .take(imgverify_engine::Limit::Layers.value() as usize + 8)
    }
}

/// One database file, and what is wrong with it.
#[derive(Clone, Debug, Default)]
pub struct Health {
    pub(crate) path: PathBuf,
    pub(crate) absent: bool,
    pub(crate) damage: Vec<Damage>,
}

impl Health {
    /// Whether the absence of a record from it proves anything.
    pub fn is_whole(&self) -> bool {
        self.damage.iter().all(|damage| damage.survivable)
    }
}

/// A snapshotter's database.
#[derive(Clone, Debug, Default)]
pub struct Backend {
    pub health: Health,
    pub(crate) snapshots: HashMap<String, BackendRecord>,
    /// The id of the last snapshot that was made.
    pub(crate) last_id: u64,
}

/// All of a node's records at about one moment.
#[derive(Clone, Default)]
pub struct Records {
    pub(crate) health: Health,
    pub namespaces: BTreeMap<String, Namespace>,
    /// By snapshotter, for those whose database was found.
    pub backends: BTreeMap<String, Backend>,
}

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
    pub fn read(path: &Path) -> Result<Self> {
        let (root, mut health) = open(path)?;
        if health.absent {
            health.damage.push(Damage {
                page: 0,
                why: "is gone, with the whole file",
                survivable: false,
            });
        }
        Ok(Self { health, namespaces: namespaces(&root), backends: BTreeMap::new() })
    }

    /// What the snapshotter knows of the snapshot that meta.db has as `record`.
    pub(crate) fn backend(
        &self,
        snapshotter: &str,
        record: &SnapshotRecord,
    ) -> Option<&BackendRecord> {
        self.backends.get(snapshotter)?.snapshots.get(&record.backend_key)
    }
}

impl Backend {
    /// Reads a snapshotter's metadata.db.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let (root, health) = open(path)?;
        let bucket = root.bucket("v1").bucket("snapshots");
        let mut snapshots = HashMap::new();
        for (key, record) in bucket.children() {
            let Some(id) = record.unsigned("id") else { continue };
            let usage = |field| record.signed(field).try_into().unwrap_or(0);
            let record = BackendRecord {
                id,
                committed: record.bytes("kind") == [KIND_COMMITTED],
                parent: record.text("parent"),
                bytes: usage("size"),
                inodes: usage("inodes"),
                created: time(record.bytes("createdat")),
            };
            snapshots.insert(key, record);
        }
        // A proxy snapshotter need not take its ids from the bucket's sequence.
        let last_id = snapshots.values().map(|record| record.id).fold(bucket.sequence, u64::max);
        Ok(Self { health, snapshots, last_id })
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
                namespace.leases.push([lease.clone(), snapshotter.clone(), lossy(key)]);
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
fn any_value(bytes: &[u8]) -> Vec<u8> {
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
