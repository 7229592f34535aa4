//! The cache's record of a store: the names of its images, and which directory is which snapshot.
//!
//! It holds no container, as their specs hold secrets. Each entry has the stamp of its blob or
//! directory, and counts only while that very file exists: containerd deletes it with the image.
//! docs/reference.md gives the format.

use std::{
    collections::BTreeMap,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Digest, Run,
    cache::{
        Key,
        record::{Decoder, Encoder, damaged},
    },
};

use super::{
    schema::{self, BackendKey, Name},
    stamp::Stamp,
    store::{Backend, Store},
};
use crate::containerd::bolt::Bucket;

/// The record has six levels.
const DEPTH: usize = 16;
/// In the stamp of a target that a repair may have replaced: any file of that name counts.
const REPLACED: &str = "replaced";

pub(super) struct Backup {
    /// meta.db had come at least this far.
    pub(super) transaction: u64,
    tree: Bucket,
}

fn key_of(root: &Path) -> Key {
    let path = root.canonicalize().unwrap_or_else(|_| root.into());
    Key::Store(Digest::of(path.as_os_str().as_encoded_bytes()))
}

impl Backup {
    /// The record of the store `root`. On a mounted disk it has another path than it was made under.
    pub(super) fn read(root: &Path, run: &Run) -> Option<Self> {
        let cache = run.cache()?;
        if let Some(own) = cache.read(key_of(root), Self::decode).found() {
            return Some(own);
        }
        let stamp = Stamp::of(&root.join("."))?;
        for key in cache.stores() {
            if let Some(other) = cache.read(key, Self::decode).found()
                && Stamp::read(&other.tree).is_some_and(|own| own.is_same_inode(&stamp))
            {
                return Some(other);
            }
        }
        None
    }

    /// The names in the record of a store of which `store` is a copy. Its folders are not the copy's.
    pub(super) fn of_original(store: &Store, run: &Run) -> Option<Self> {
        let cache = run.cache()?;
        let mut others =
            cache.stores().into_iter().filter_map(|key| cache.read(key, Self::decode).found());
        let has_copies = |other: &Self| {
            other
                .namespaces()
                .any(|(name, _)| !other.images(store, &name, Stamp::is_same_or_copy).is_empty())
        };
        let mut original = others.find(has_copies)?;
        original.tree.buckets.remove(&b"snapshotters"[..]);
        Some(original)
    }

    fn save(&self, root: &Path, run: &Run) {
        let Some(cache) = run.cache() else { return };
        cache.write(key_of(root), |out| {
            out.number(self.transaction)?;
            encode(&self.tree, out)
        });
    }

    fn decode(input: &mut Decoder) -> io::Result<Self> {
        Ok(Self { transaction: input.number()?, tree: decode(input, 0)? })
    }

    /// Each snapshotter that had snapshots, and its folder. That is empty if it was not found.
    pub(super) fn snapshotter_roots(&self) -> BTreeMap<String, PathBuf> {
        let mut roots = BTreeMap::new();
        for (name, snapshotter) in self.tree.bucket("snapshotters").children() {
            let root = std::ffi::OsString::from_vec(snapshotter.bytes("root").into());
            roots.insert(name, root.into());
        }
        roots
    }

    pub(super) fn namespaces(&self) -> impl Iterator<Item = (String, &Bucket)> {
        self.tree.bucket("namespaces").children()
    }

    /// Whether `namespace` had an image of this name.
    pub(super) fn had_image(&self, namespace: &str, name: &str) -> bool {
        self.tree.bucket("namespaces").bucket(namespace).bucket("images").get(name).is_some()
    }

    pub(super) fn had_layer(&self, name: &Name) -> bool {
        let snapshotters = self.tree.bucket("snapshotters").buckets.values();
        let mut keys = snapshotters.flat_map(|own| own.bucket("snapshots").children());
        keys.any(|(key, _)| BackendKey::parse(&key).is_some_and(|key| key.name == *name))
    }

    /// When the newest of its records was written.
    pub(super) fn newest_time(&self) -> i128 {
        self.tree.newest_time()
    }

    /// The names and records of the images in `namespace` whose targets are still there, as
    /// `is_same` tells by their stamps.
    pub(super) fn images(
        &self,
        store: &Store,
        namespace: &str,
        is_same: fn(&Stamp, &Stamp) -> bool,
    ) -> Vec<(String, Bucket)> {
        let mut images = Vec::new();
        let records = self.tree.bucket("namespaces").bucket(namespace).bucket("images");
        for (name, record) in records.children() {
            let now = schema::target(record).and_then(|target| store.blob_stamp(target));
            let Some((then, now)) = Stamp::read(record).zip(now) else { continue };
            if is_same(&then, &now) || record.bucket("stamp").unsigned(REPLACED).is_some() {
                images.push((name, without_stamp(record)));
            }
        }
        images
    }

    /// The keys and records of the snapshots of `backend` whose directories are still there.
    pub(super) fn snapshots(&self, backend: &Backend) -> Vec<(String, Bucket)> {
        let mut snapshots = Vec::new();
        let records = self.tree.bucket("snapshotters").bucket(backend.name()).bucket("snapshots");
        for (key, record) in records.children() {
            let now = record.unsigned("id").and_then(|id| Stamp::of(&backend.directory(id)));
            let Some((then, now)) = Stamp::read(record).zip(now) else { continue };
            // The directory of a full copy has the time of the image's own root.
            let is_layered = backend.snapshotter.format.is_layered();
            if then.is_same_inode(&now) || (is_layered && then.is_same_or_copy(&now)) {
                snapshots.push((key, without_stamp(record)));
            }
        }
        snapshots
    }
}

fn without_stamp(record: &Bucket) -> Bucket {
    let mut record = record.clone();
    record.buckets.remove(&b"stamp"[..]);
    record
}

/// Replaces the record of a sound store, if anything in it has changed.
pub(super) fn write(store: &Store, run: &Run) {
    if run.cache().is_none() {
        return;
    }
    let tree = tree_of(store);
    if let Some(old) = &store.backup
        && old.tree == tree
        && old.transaction <= store.meta.transaction
    {
        return;
    }
    Backup { transaction: store.meta.transaction, tree }.save(&store.root, run);
}

/// Keeps the names that count now in force, although a repair may replace the files of their targets.
pub(super) fn expect_replacement(store: &Store, run: &Run) {
    let Some(old) = &store.backup else { return };
    let mut tree = old.tree.clone();
    for (namespace, _) in old.namespaces() {
        let images = tree.bucket_mut("namespaces").bucket_mut(&namespace).bucket_mut("images");
        for (name, _) in old.images(store, &namespace, Stamp::is_same_or_copy) {
            images.bucket_mut(&name).bucket_mut("stamp").put_unsigned(REPLACED, 1);
        }
    }
    Backup { transaction: old.transaction, tree }.save(&store.root, run);
}

fn tree_of(store: &Store) -> Bucket {
    let mut tree = Bucket::default();
    if let Some(stamp) = Stamp::of(&store.root.join(".")) {
        Stamp { modified: 0, ..stamp }.write(&mut tree);
    }
    for (name, namespace) in store.namespaces() {
        let kept = tree.bucket_mut("namespaces").bucket_mut(&name);
        *kept.bucket_mut("labels") = namespace.bucket("labels").clone();
        for (name, record) in namespace.bucket("images").children() {
            let kept = kept.bucket_mut("images").bucket_mut(&name);
            kept.clone_from(record);
            if let Some(stamp) = schema::target(record).and_then(|target| store.blob_stamp(target))
            {
                stamp.write(kept);
            }
        }
    }
    for name in &store.unfound {
        tree.bucket_mut("snapshotters").bucket_mut(name);
    }
    for backend in &store.backends {
        let kept = tree.bucket_mut("snapshotters").bucket_mut(backend.name());
        let root = std::path::absolute(backend.folder()).unwrap_or_default();
        kept.put("root", root.into_os_string().into_vec());
        for (key, record) in backend.records().children() {
            if let Some(id) = record.unsigned("id")
                && let Some(mut stamp) = Stamp::of(&backend.directory(id))
            {
                // A container changes the top of a full copy all the time.
                if !backend.snapshotter.format.is_layered() {
                    stamp.modified = 0;
                }
                let kept = kept.bucket_mut("snapshots").bucket_mut(&key);
                kept.clone_from(record);
                stamp.write(kept);
            }
        }
    }
    tree
}

fn encode(bucket: &Bucket, out: &mut Encoder<'_>) -> io::Result<()> {
    out.number(bucket.values.iter().count() as u64)?;
    for (key, value) in bucket.values.iter() {
        out.bytes(key)?;
        out.bytes(value)?;
    }
    out.number(bucket.buckets.len() as u64)?;
    for (key, child) in bucket.buckets.iter() {
        out.bytes(key)?;
        encode(child, out)?;
    }
    Ok(())
}

fn decode(input: &mut Decoder, depth: usize) -> io::Result<Bucket> {
    if depth > DEPTH {
        return Err(damaged());
    }
    let mut pairs = Vec::new();
    for _ in 0..input.number::<u64>()? {
        pairs.push((input.bytes()?, input.bytes()?));
    }
    let values = pairs.iter().map(|(key, value)| (&key[..], &value[..])).collect();
    let mut bucket = Bucket { values, ..Bucket::default() };
    for _ in 0..input.number::<u64>()? {
        bucket.buckets.insert(input.bytes()?.into(), decode(input, depth + 1)?);
    }
    Ok(bucket)
}
