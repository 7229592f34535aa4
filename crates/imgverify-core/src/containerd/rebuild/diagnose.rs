//! Holds meta.db, the snapshotters' databases and the disk against each other.
//!
//! A crash leaves records and files that nothing refers to, and containerd collects them. That is
//! no fault here. A fault is what makes containerd fail, or delete something that is still wanted.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::Path,
};

use imgverify_engine::Digest;

use super::{
    cri,
    documents::Documents,
    images,
    schema::{self, BackendKey, CONTENT_LABEL, Name},
    stamp::Stamp,
    store::{Backend, Store},
};
use crate::{
    containerd::{bolt::Bucket, records::COMMITTED},
    inventory::inferred::{Cause, Fault, State},
};

/// Everything that is wrong with a store's databases.
#[derive(Clone, Debug, Default)]
pub(crate) struct Diagnosis {
    /// Causes come before their effects.
    pub(crate) faults: BTreeSet<Fault>,
}

impl Diagnosis {
    pub(crate) fn is_sound(&self) -> bool {
        self.faults.is_empty()
    }

    /// Whether a daemon at work could explain all of it.
    pub(super) fn may_pass(&self) -> bool {
        let is_lasting = |fault: &Fault| {
            matches!(fault.cause, Cause::Interrupted | Cause::FolderGone | Cause::File(_))
        };
        !self.is_sound() && !self.faults.iter().any(is_lasting)
    }

    pub(super) fn retain_lasting(&mut self, earlier: &Self) {
        self.faults.retain(|fault| earlier.faults.contains(fault));
    }

    fn causes(&self, database: &Path) -> impl Iterator<Item = &Cause> {
        let faults = self.faults.iter().filter(move |fault| fault.database == database);
        faults.map(|fault| &fault.cause)
    }

    /// Whether what `database` lacks was never there, or was removed.
    pub(crate) fn trusts(&self, database: &Path) -> bool {
        self.causes(database).all(|cause| {
            matches!(cause, Cause::Interrupted | Cause::SharedName | Cause::BareSandbox)
        })
    }

    /// Whether `database` is whole, and of an earlier time.
    pub(super) fn is_older(&self, database: &Path) -> bool {
        self.causes(database).any(|cause| {
            matches!(cause, Cause::MadeAnew | Cause::OlderThanOther | Cause::OlderThanDisk)
        })
    }

    fn add(&mut self, database: &Path, cause: Cause, witness: impl ToString) {
        let witness = witness.to_string();
        self.faults.insert(Fault { cause, database: database.into(), witness });
    }
}

pub(super) fn diagnose(store: &Store, has_daemon: bool) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let meta = &store.meta;
    if store.is_fenced {
        diagnosis.add(&meta.path, Cause::Interrupted, "");
    }
    // The records of a later schema may mean something else.
    let is_understood = meta.state == State::Whole && schema::is_known(&meta.root);
    if is_understood {
        check_blobs(store, &mut diagnosis);
        check_against_backup(store, &mut diagnosis);
        for (name, _) in cri::shared_names(&meta.root, &store.root) {
            diagnosis.add(&meta.path, Cause::SharedName, name);
        }
        // A running daemon may be setting up that sandbox's network.
        if !has_daemon {
            for id in cri::bare_sandboxes(&meta.root) {
                diagnosis.add(&meta.path, Cause::BareSandbox, id);
            }
        }
    } else if meta.state != State::Whole {
        diagnosis.add(&meta.path, Cause::File(meta.state.clone()), "");
    }
    for backend in &store.backends {
        let database = &backend.database;
        match &database.state {
            // A snapshotter that is not understood need not have this file, or use it alike.
            State::Whole | State::Gone if backend.snapshotter.snapshots().is_none() => {}
            State::Whole => {
                check_directories(store, backend, &mut diagnosis);
                if is_understood {
                    check_snapshots(store, backend, &mut diagnosis);
                }
            }
            State::Gone if backend.directories.is_empty() => {
                diagnosis.add(&database.path, Cause::FolderGone, "");
            }
            state => diagnosis.add(&database.path, Cause::File(state.clone()), ""),
        }
    }
    diagnosis
}

/// A snapshotter numbers each new directory from a sequence in its database.
fn check_directories(store: &Store, backend: &Backend, diagnosis: &mut Diagnosis) {
    let last = last_id(backend);
    let ahead: Vec<_> = backend.directories.iter().filter(|id| **id > last).collect();
    let Some(first) = ahead.first() else { return };
    let was_recorded = || {
        let known = store.backup.iter().flat_map(|backup| backup.snapshots(backend));
        known.filter_map(|(_, record)| record.unsigned("id")).any(|id| id > last)
    };
    // One that is further off blocks nothing yet, and is only a leftover.
    if last == 0 || **first == last + 1 || was_recorded() {
        diagnosis.add(&backend.database.path, Cause::OlderThanDisk, first);
    }
}

/// A proxy snapshotter need not take its ids from the bucket's sequence.
pub(super) fn last_id(backend: &Backend) -> u64 {
    let ids = backend.records().buckets.values().filter_map(|record| record.unsigned("id"));
    ids.fold(backend.records().sequence, u64::max)
}

fn check_snapshots(store: &Store, backend: &Backend, diagnosis: &mut Diagnosis) {
    let v1 = store.meta.root.bucket("v1");
    let records_in =
        |namespace: &str| v1.bucket(namespace).bucket("snapshots").bucket(backend.name());

    if let Some(name) = removed_image(store, backend) {
        diagnosis.add(&store.meta.path, Cause::OlderThanDisk, name);
        return;
    }

    // Records that only one of the two databases has.
    let (mut unknown_to_backend, mut unknown_to_meta) = (Vec::new(), Vec::new());
    for (namespace, _) in store.namespaces() {
        let records = records_in(&namespace);
        for (key, record) in records.children() {
            let parent = record.text("parent");
            if !parent.is_empty() && records.get(&parent).is_none() {
                diagnosis.add(&store.meta.path, Cause::SnapshotRecordLost, &parent);
            }
            match backend.records().get(&record.text("name")) {
                Some(own) if own.unsigned("id").is_some() => {
                    let expected = records.get(&parent).map(|parent| parent.bytes("name"));
                    let has_other_parent = match expected {
                        Some(expected) => own.bytes("parent") != expected,
                        None => parent.is_empty() && !own.bytes("parent").is_empty(),
                    };
                    if has_other_parent {
                        diagnosis.add(&backend.database.path, Cause::SnapshotRecordLost, &key);
                    }
                }
                _ => unknown_to_backend.push(Name::new(&namespace, key)),
            }
        }
    }
    for (key, record) in backend.records().children() {
        let Some(parsed) = BackendKey::parse(&key) else { continue };
        if records_in(&parsed.name.namespace).bucket(&parsed.name.key).text("name") != key {
            unknown_to_meta.push((parsed, record));
        }
    }

    // containerd commits a snapshot in the snapshotter first. A crash can come between the two.
    let sequence = |key: &BackendKey| records_in(&key.name.namespace).sequence;
    let is_ahead = |key: &BackendKey| key.number > sequence(key);
    let ahead: Vec<_> = unknown_to_meta.iter().filter(|(key, _)| is_ahead(key)).collect();
    let is_cut_commit = matches!((&ahead[..], &unknown_to_backend[..]), ([(key, record)], [_])
        if key.number - 1 == sequence(key) && record.bytes("kind") == [COMMITTED]);
    if is_cut_commit {
        return;
    }

    if let Some((key, _)) = ahead.first() {
        diagnosis.add(&store.meta.path, Cause::OlderThanOther, &key.name.key);
        // What was removed since is missing from the snapshotter too.
        return;
    }
    let wanted = if unknown_to_meta.is_empty() { HashSet::new() } else { wanted(store, backend) };
    for (key, _) in &unknown_to_meta {
        let is_recorded = records_in(&key.name.namespace).get(&key.name.key).is_some();
        if !is_recorded && wanted.contains(&key.name) {
            diagnosis.add(&store.meta.path, Cause::SnapshotRecordLost, &key.name.key);
        }
    }
    let is_older = has_directories_ahead(backend);
    for name in unknown_to_backend.iter().filter(|name| !name.is_unfinished()) {
        let cause = if is_older { Cause::OlderThanOther } else { Cause::SnapshotRecordLost };
        diagnosis.add(&backend.database.path, cause, &name.key);
    }
}

/// An image of which neither the target nor the top layer is left. No damage takes just those.
fn removed_image(store: &Store, backend: &Backend) -> Option<String> {
    for (_, namespace) in store.namespaces() {
        let has_directory = |key: &str| {
            let record = namespace.bucket("snapshots").bucket(backend.name()).bucket(key);
            let id = backend.records().bucket(&record.text("name")).unsigned("id");
            id.is_some_and(|id| backend.directories.contains(&id))
        };
        for (name, image) in namespace.bucket("images").children() {
            let Some(target) = schema::target(image) else { continue };
            if store.blobs.contains(&target) {
                continue;
            }
            for digest in blobs_below(namespace, vec![target]) {
                let record = schema::blob_records(namespace).bucket(&digest.to_string());
                let is_gone = |(snapshotter, key): &(String, String)| {
                    snapshotter == backend.name() && !has_directory(key)
                };
                if !store.blobs.contains(&digest)
                    && schema::held_snapshots(record).iter().any(is_gone)
                {
                    return Some(name);
                }
            }
        }
    }
    None
}

/// The snapshots of `backend` that an image or a container refers to.
fn wanted(store: &Store, backend: &Backend) -> HashSet<Name> {
    let mut names = HashSet::new();
    for (name, namespace) in store.namespaces() {
        let mut held = Vec::new();
        held.extend(
            namespace.bucket("containers").buckets.values().filter_map(schema::own_snapshot),
        );
        for digest in blobs_of_images(namespace) {
            held.extend(schema::held_snapshots(
                schema::blob_records(namespace).bucket(&digest.to_string()),
            ));
        }
        for (snapshotter, key) in held {
            if snapshotter == backend.name() {
                names.insert(Name::new(&name, key));
            }
        }
    }
    names
}

/// The blobs that the images of a namespace refer to, by their targets and then by labels.
fn blobs_of_images(namespace: &Bucket) -> BTreeSet<Digest> {
    blobs_below(namespace, images::targets(namespace))
}

fn blobs_below(namespace: &Bucket, mut pending: Vec<Digest>) -> BTreeSet<Digest> {
    let mut reached = BTreeSet::new();
    while let Some(digest) = pending.pop() {
        if reached.insert(digest) {
            let record = schema::blob_records(namespace).bucket(&digest.to_string());
            pending.extend(schema::held_blobs(record));
        }
    }
    reached
}

/// `ctr content rm` discards these, and their files stay until the next collection.
fn unpacked_layers(namespace: &Bucket) -> BTreeSet<Digest> {
    let records = schema::blob_records(namespace);
    let mut layers = BTreeSet::new();
    for manifest in records.buckets.values() {
        let config = manifest.bucket("labels").text(&format!("{CONTENT_LABEL}.config"));
        if !schema::held_snapshots(records.bucket(&config)).is_empty() {
            layers.extend(
                schema::held_blobs(manifest).into_iter().filter(|own| own.to_string() != config),
            );
        }
    }
    layers
}

fn check_blobs(store: &Store, diagnosis: &mut Diagnosis) {
    let mut unrecorded = store.blobs.clone();
    for (_, namespace) in store.namespaces() {
        for (digest, _) in schema::blob_records(namespace).children() {
            if let Ok(digest) = digest.parse() {
                unrecorded.remove(&digest);
            }
        }
    }
    if unrecorded.is_empty() {
        return;
    }
    for (_, namespace) in store.namespaces() {
        let needed = &blobs_of_images(namespace) - &unpacked_layers(namespace);
        for digest in needed.intersection(&unrecorded) {
            diagnosis.add(&store.meta.path, Cause::BlobRecordLost, digest);
        }
    }

    // An image that this meta.db has never known: it came after the last record, or before the
    // file was made. A collection that was cut off leaves one too, or a part of one.
    let (first, last) = (store.meta.root.oldest_time(), store.meta.root.newest_time());
    let made = Stamp::of(&store.meta.source).map_or(0, |own| own.born);
    let mut causes = BTreeMap::new();
    for digest in unrecorded {
        match store.blob_stamp(digest) {
            Some(own) if own.modified > last => causes.insert(digest, Cause::OlderThanDisk),
            Some(own) if own.modified < first && own.born <= made => {
                causes.insert(digest, Cause::MadeAnew)
            }
            _ => None,
        };
    }
    let has_lost_directories = store.backends.iter().any(has_directories_ahead);
    let documents = Documents::read(&store.root, &causes.keys().copied().collect());
    for (digest, manifest) in documents.manifests() {
        let Some(cause) = causes.get(&manifest.config) else { continue };
        let has_layers = has_lost_directories
            || documents.children(*digest).iter().all(|(_, child)| store.blobs.contains(child));
        let top = manifest.layers.last().map(|layer| layer.chain_id);
        let is_removed = top.is_some_and(|top| awaits_removal(store, top));
        if *cause == Cause::MadeAnew || (has_layers && !is_removed) {
            diagnosis.add(&store.meta.path, cause.clone(), digest);
        }
    }
}

fn has_directories_ahead(backend: &Backend) -> bool {
    backend.directories.last().is_some_and(|id| *id > last_id(backend))
}

/// Whether a snapshotter still has a layer that meta.db had once, and has removed.
fn awaits_removal(store: &Store, chain_id: Digest) -> bool {
    for backend in &store.backends {
        for key in backend.records().children().filter_map(|(key, _)| BackendKey::parse(&key)) {
            let namespace = store.meta.root.bucket("v1").bucket(&key.name.namespace);
            let records = namespace.bucket("snapshots").bucket(backend.name());
            if key.name.chain_id() == Some(chain_id)
                && key.number <= records.sequence
                && records.get(&key.name.key).is_none()
            {
                return true;
            }
        }
    }
    false
}

/// Only the cache can show that names are lost whose images have other names too.
fn check_against_backup(store: &Store, diagnosis: &mut Diagnosis) {
    let Some(backup) = &store.backup else { return };
    if store.meta.transaction >= backup.transaction {
        return;
    }
    for (namespace, _) in backup.namespaces() {
        let images = store.meta.root.bucket("v1").bucket(&namespace).bucket("images");
        // A store that was restored whole is older too, and its blobs are copies.
        for (name, record) in backup.images(store, &namespace, Stamp::is_same_inode) {
            if images.bucket(&name).time("updatedat") < record.time("updatedat") {
                diagnosis.add(&store.meta.path, Cause::OlderThanDisk, name);
            }
        }
    }
}
