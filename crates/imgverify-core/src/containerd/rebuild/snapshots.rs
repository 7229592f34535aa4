//! Infers the records of one snapshotter's snapshots, for both databases.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use imgverify_engine::Limit;

use super::{
    births, diagnose,
    documents::Layer,
    schema::{self, ACTIVE, BackendKey, Name, TARGET_LABEL, VIEW},
    stamp::Stamp,
    store::Backend,
};
use crate::{
    containerd::{
        bolt::{Bucket, Salvaged},
        records::COMMITTED,
    },
    diff::usage,
    inventory::records::Time,
};

/// A record of a snapshotter's database, with its key.
pub(super) type Claim = (String, Bucket);

/// The layers of the images in each namespace, by the names of their snapshots.
pub(super) type Chains = BTreeMap<Name, Layer>;

#[derive(Default)]
struct Snapshot {
    /// The key of its parent, or nothing.
    parent: String,
    /// Its record in meta.db, if that survives.
    meta: Option<Bucket>,
    /// Its record in the snapshotter's database, if that survives.
    backend: Option<Claim>,
    /// Absent if it was not found.
    directory: Option<u64>,
}

pub(super) struct Snapshots<'a> {
    pub(super) backend: &'a Backend,
    table: BTreeMap<Name, Snapshot>,
    /// The directories that are no snapshot's so far.
    pub(super) free: BTreeSet<u64>,
}

/// The records that a snapshotter's database still holds, and then those in its stray leaves.
pub(super) fn claims_in(salvaged: &Salvaged) -> (Vec<Claim>, Vec<Claim>) {
    let records = schema::backend_records(&salvaged.root).children();
    let reached = records.map(|(key, record)| (key, record.clone())).collect();
    let mut strays = Vec::new();
    for (key, (page, record)) in salvaged.strays.iter().flat_map(|leaf| &leaf.buckets) {
        // The page of a record may be another's by now, unless a label says whose it is.
        let chain_id = record.bucket("labels").text(TARGET_LABEL);
        if *page == 0 || (!chain_id.is_empty() && key.ends_with(&format!("/{chain_id}"))) {
            strays.push((key.clone(), record.clone()));
        }
    }
    (reached, strays)
}

impl<'a> Snapshots<'a> {
    /// Starts from the snapshots that `v1`, the rest of meta.db, has for `backend`.
    pub(super) fn new(backend: &'a Backend, v1: &Bucket) -> Self {
        let mut table = BTreeMap::new();
        for (namespace, bucket) in v1.children() {
            for (key, record) in bucket.bucket("snapshots").bucket(backend.name()).children() {
                let name = Name::new(&namespace, key);
                if !record.has_lost_page && !name.is_unfinished() {
                    let (parent, meta) = (record.text("parent"), Some(record.clone()));
                    table.insert(name, Snapshot { parent, meta, ..Snapshot::default() });
                }
            }
        }
        Self { backend, table, free: backend.directories.clone() }
    }

    /// Gives snapshots the directories that `claims` name, as far as both are still open. A
    /// snapshot that meta.db lacks is added only if that is not trusted.
    pub(super) fn take(&mut self, claims: &[Claim], trusts_meta: bool) {
        let mut parsed = Vec::new();
        for claim in claims {
            let Some(key) = BackendKey::parse(&claim.0) else { continue };
            let meta = self.table.get(&key.name).and_then(|own| own.meta.as_ref());
            let is_in_meta = meta.is_some_and(|record| record.text("name") == claim.0);
            // Any directory of a chain ID will do. An id can be another container's by now.
            let is_wanted =
                is_in_meta || !trusts_meta || (meta.is_some() && key.name.chain_id().is_some());
            if is_wanted && !key.name.is_unfinished() && !claim.1.has_lost_page {
                parsed.push((is_in_meta, key, claim));
            }
        }
        parsed.sort_by_key(|(is_in_meta, key, _)| std::cmp::Reverse((*is_in_meta, key.number)));

        for (_, key, claim) in parsed {
            let Some(id) = claim.1.unsigned("id") else { continue };
            if !self.free.contains(&id) || self.directory_of(&key.name).is_some() {
                continue;
            }
            self.free.remove(&id);
            let snapshot = self.table.entry(key.name).or_default();
            let parent = BackendKey::parse(&claim.1.text("parent"));
            snapshot.parent = parent.map(|parent| parent.name.key).unwrap_or_default();
            (snapshot.backend, snapshot.directory) = (Some(claim.clone()), Some(id));
        }
    }

    pub(super) fn directory_of(&self, name: &Name) -> Option<u64> {
        self.table.get(name)?.directory
    }

    pub(super) fn has(&self, name: &Name) -> bool {
        self.table.contains_key(name)
    }

    /// Whether any layer has its directory.
    pub(super) fn has_any_layer(&self) -> bool {
        self.table.iter().any(|(name, own)| name.chain_id().is_some() && own.directory.is_some())
    }

    /// Gives the snapshot of `layer` the directory `id`, which holds its files.
    pub(super) fn place(&mut self, name: &Name, layer: &Layer, id: u64) {
        self.free.remove(&id);
        let snapshot = self.table.entry(name.clone()).or_default();
        if snapshot.meta.is_none() {
            snapshot.parent = layer.parent.map(|parent| parent.to_string()).unwrap_or_default();
        }
        snapshot.directory = Some(id);
    }

    /// Gives containers the directories that were made just before their records.
    pub(super) fn place_by_birth(&mut self) {
        let mut directories = Vec::new();
        for id in &self.free {
            directories.extend(self.birth(*id).map(|born| (born, *id)));
        }
        let mut open: Vec<_> =
            self.table.iter_mut().filter(|(_, own)| own.directory.is_none()).collect();
        let recorded =
            |snapshot: &Snapshot| snapshot.meta.as_ref().map_or(0, |own| own.time("createdat"));
        let times: Vec<_> = open.iter().map(|(_, snapshot)| recorded(snapshot)).collect();
        for ((name, snapshot), id) in open.iter_mut().zip(births::pair(&directories, &times)) {
            // A time does not prove that a directory holds a layer.
            if let (None, Some(id)) = (name.chain_id(), id) {
                snapshot.directory = Some(id);
                self.free.remove(&id);
            }
        }
    }

    fn birth(&self, id: u64) -> Option<Time> {
        let stamp = Stamp::of(&self.backend.directory(id))?;
        // Nothing changes the directory that holds `fs`, and a copy of the store keeps its time.
        Some(if self.backend.snapshotter.format.is_layered() { stamp.modified } else { stamp.born })
    }

    /// Drops the snapshots that cannot be used. The layer of an image stays without a directory,
    /// since a repair can unpack it again, unless `lost_means_removed`.
    pub(super) fn prune(&mut self, chains: &Chains, lost_means_removed: bool) {
        let mut needed = HashSet::new();
        for (name, snapshot) in &self.table {
            let is_wanted_layer = chains.contains_key(name) && !lost_means_removed;
            if snapshot.directory.is_some() || is_wanted_layer {
                needed.insert(name.clone());
            }
        }
        // Docker commits a layer on a container's own snapshot, which may be lost.
        let mut pending: Vec<_> = needed.iter().cloned().collect();
        while let Some(name) = pending.pop() {
            let snapshot = self.table.entry(name.clone()).or_default();
            let is_new = snapshot.meta.is_none() && snapshot.directory.is_none();
            if let Some(layer) = chains.get(&name)
                && (is_new || !needed.contains(&Name::new(&name.namespace, &snapshot.parent)))
            {
                snapshot.parent = layer.parent.map(|parent| parent.to_string()).unwrap_or_default();
            }
            let parent = Name::new(&name.namespace, &snapshot.parent);
            if chains.contains_key(&parent) && needed.insert(parent.clone()) {
                pending.push(parent);
            }
        }
        let usable: HashSet<_> =
            needed.iter().filter(|name| self.stands_on(name, &needed)).cloned().collect();
        self.retain(|name| usable.contains(name));
    }

    /// Whether `name` and all below it are in `present`. Parents that form a loop are not.
    fn stands_on(&self, name: &Name, present: &HashSet<Name>) -> bool {
        let mut name = name.clone();
        for _ in 0..Limit::Layers.value() + 8 {
            match self.table.get(&name) {
                Some(snapshot) if present.contains(&name) => name.key.clone_from(&snapshot.parent),
                _ => return false,
            }
            if name.key.is_empty() {
                return true;
            }
        }
        false
    }

    fn retain(&mut self, keep: impl Fn(&Name) -> bool) {
        self.table.retain(|name, snapshot| {
            let is_kept = keep(name);
            if !is_kept {
                self.free.extend(snapshot.directory);
            }
            is_kept
        });
    }

    /// Replaces this snapshotter's records in `v1`. Their `children` come with [`finish`](Self::finish).
    pub(super) fn write_meta(&mut self, v1: &mut Bucket, now: Time) {
        let snapshotter = self.backend.name();
        for namespace in v1.buckets.values_mut() {
            if namespace.bucket("snapshots").get(snapshotter).is_some() {
                namespace.bucket_mut("snapshots").bucket_mut(snapshotter).buckets.clear();
            }
        }
        // A key that is given out again would be taken in the snapshotter's database.
        for (name, snapshot) in &self.table {
            let records =
                v1.bucket_mut(&name.namespace).bucket_mut("snapshots").bucket_mut(snapshotter);
            let known = snapshot.backend.as_ref().map(|(key, _)| key.clone());
            for key in known.into_iter().chain(snapshot.meta.as_ref().map(|own| own.text("name"))) {
                let number = BackendKey::parse(&key).map_or(0, |key| key.number);
                records.sequence = records.sequence.max(number);
            }
        }
        for (name, snapshot) in &self.table {
            let records =
                v1.bucket_mut(&name.namespace).bucket_mut("snapshots").bucket_mut(snapshotter);
            let mut record = match (&snapshot.meta, &snapshot.backend) {
                (Some(record), _) => record.clone(),
                (None, Some((_, backend))) => with_labels_of(backend),
                (None, None) => Bucket::created_at(now),
            };
            if let Some((key, _)) = &snapshot.backend {
                record.put("name", &**key);
            } else if BackendKey::parse(&record.text("name")).is_none_or(|key| key.name != *name) {
                records.sequence = records.sequence.saturating_add(1);
                record.put("name", BackendKey::format(name, records.sequence));
            }
            record.values.remove(b"parent");
            if !snapshot.parent.is_empty() {
                record.put("parent", &*snapshot.parent);
            }
            record.buckets.remove(&b"children"[..]);
            *records.bucket_mut(&name.key) = record;
        }
    }

    /// Makes the snapshotter's database for the snapshots that `v1` still has, and links those
    /// to their children.
    pub(super) fn finish(&mut self, v1: &mut Bucket) -> Bucket {
        let snapshotter = self.backend.name();
        let in_meta = |v1: &'_ Bucket, name: &Name| {
            v1.bucket(&name.namespace)
                .bucket("snapshots")
                .bucket(snapshotter)
                .get(&name.key)
                .cloned()
        };
        self.retain(|name| in_meta(v1, name).is_some());

        // A directory is never numbered like one that is, or was, on the disk.
        let mut last_id = diagnose::last_id(self.backend);
        last_id = last_id.max(self.backend.directories.last().copied().unwrap_or(0));
        let (mut ids, mut parents) = (HashMap::new(), HashSet::new());
        for (name, snapshot) in &self.table {
            let id = snapshot.directory.unwrap_or_else(|| {
                last_id = last_id.saturating_add(1);
                last_id
            });
            ids.insert(name.clone(), id);
            parents.insert(Name::new(&name.namespace, &snapshot.parent));
        }

        let mut root = Bucket::default();
        let backend = root.bucket_mut("v1");
        backend.bucket_mut("parents");
        backend.bucket_mut("snapshots").sequence = last_id;
        for (name, snapshot) in &self.table {
            let Some(meta) = in_meta(v1, name) else { continue };
            let mut record = match &snapshot.backend {
                Some((_, record)) => record.clone(),
                None => {
                    let is_committed = name.chain_id().is_some() || parents.contains(name);
                    self.new_backend_record(&meta, ids[name], is_committed)
                }
            };
            record.values.remove(b"parent");
            let parent = Name::new(&name.namespace, &snapshot.parent);
            if let Some(parent_meta) = in_meta_name(v1, snapshotter, &parent) {
                record.put("parent", parent_meta);
                let link = schema::parent_link(ids[&parent], ids[name]);
                backend.bucket_mut("parents").values.insert(&link, meta.bytes("name"));
                let records =
                    v1.bucket_mut(&name.namespace).bucket_mut("snapshots").bucket_mut(snapshotter);
                records.bucket_mut(&parent.key).bucket_mut("children").put(&name.key, []);
            }
            *backend.bucket_mut("snapshots").bucket_mut(&meta.text("name")) = record;
        }
        root.accept_losses();
        root
    }

    fn new_backend_record(&self, meta: &Bucket, id: u64, is_committed: bool) -> Bucket {
        let mut record = with_labels_of(meta);
        record.put_unsigned("id", id);
        let format = self.backend.snapshotter.format;
        let kind = if is_committed {
            COMMITTED
        } else if format.is_layered() && !self.backend.directory(id).join("work").exists() {
            VIEW
        } else {
            ACTIVE
        };
        record.put("kind", [kind]);
        if is_committed
            && let Some(folder) = self.backend.snapshotter.folder_of(id)
            && let Ok(usage) = usage::count_all(&folder)
        {
            record.put_signed("size", usage.bytes.try_into().unwrap_or(0));
            record.put_signed("inodes", usage.inodes.try_into().unwrap_or(0));
        }
        record
    }
}

/// The backend key that meta.db has for a snapshot.
fn in_meta_name(v1: &Bucket, snapshotter: &str, name: &Name) -> Option<String> {
    let records = v1.bucket(&name.namespace).bucket("snapshots").bucket(snapshotter);
    Some(records.get(&name.key)?.text("name"))
}

/// A new record with the time of `other`, and the labels that both databases keep.
fn with_labels_of(other: &Bucket) -> Bucket {
    let mut record = Bucket::created_at(other.time("createdat"));
    for (label, value) in other.bucket("labels").pairs() {
        if label.starts_with("containerd.io/snapshot/") || label == TARGET_LABEL {
            record.bucket_mut("labels").put(&label, value);
        }
    }
    record
}
