//! Drops the records that containerd's collector would remove. It would delete their files too,
//! and what held them may only be lost. With no record they go to the quarantine.

use std::collections::HashSet;

use super::schema;
use crate::containerd::bolt::Bucket;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Resource {
    Blob(String),
    /// By snapshotter and key.
    Snapshot(String, String),
}

pub(super) fn sweep(namespace: &mut Bucket) {
    let mut pending = roots(namespace);
    let mut held = HashSet::new();
    while let Some(resource) = pending.pop() {
        if !held.insert(resource.clone()) {
            continue;
        }
        match resource {
            Resource::Blob(digest) => {
                add_labelled(schema::blob_records(namespace).bucket(&digest), &mut pending)
            }
            Resource::Snapshot(snapshotter, key) => {
                let record = namespace.bucket("snapshots").bucket(&snapshotter).bucket(&key);
                add_labelled(record, &mut pending);
                pending.push(Resource::Snapshot(snapshotter, record.text("parent")));
            }
        }
    }

    if namespace.get("content").is_some() {
        let content = namespace.bucket_mut("content");
        content.retain_in("blob", |digest, _| held.contains(&Resource::Blob(digest.into())));
    }
    namespace.retain_in("snapshots", |snapshotter, records| {
        records.buckets.retain(|key, _| {
            let key = String::from_utf8_lossy(key).into();
            held.contains(&Resource::Snapshot(snapshotter.into(), key))
        });
        true
    });
}

fn roots(namespace: &Bucket) -> Vec<Resource> {
    let mut roots = Vec::new();
    for kind in ["images", "containers", "sandboxes"] {
        for record in namespace.bucket(kind).buckets.values() {
            roots.push(Resource::Blob(record.bucket("target").text("digest")));
            roots.extend(
                schema::own_snapshot(record).map(|(name, key)| Resource::Snapshot(name, key)),
            );
            add_labelled(record, &mut roots);
        }
    }
    for lease in namespace.bucket("leases").buckets.values() {
        roots.extend(lease.bucket("content").pairs().map(|(digest, _)| Resource::Blob(digest)));
        for (snapshotter, keys) in lease.bucket("snapshots").children() {
            roots.extend(keys.pairs().map(|(key, _)| Resource::Snapshot(snapshotter.clone(), key)));
        }
    }
    for (digest, record) in schema::blob_records(namespace).children() {
        if holds_itself(record) {
            roots.push(Resource::Blob(digest));
        }
    }
    for (snapshotter, records) in namespace.bucket("snapshots").children() {
        for (key, _) in records.children().filter(|(_, record)| holds_itself(record)) {
            roots.push(Resource::Snapshot(snapshotter.clone(), key));
        }
    }
    roots
}

/// Whether a record has a label of the collector's that is no reference to another one, such as
/// `gc.root`. It is then left for containerd to judge.
fn holds_itself(record: &Bucket) -> bool {
    record.bucket("labels").pairs().any(|(label, _)| {
        label.starts_with("containerd.io/gc.") && !label.starts_with("containerd.io/gc.ref.")
    })
}

fn add_labelled(record: &Bucket, resources: &mut Vec<Resource>) {
    let blobs = schema::held_blobs(record).into_iter();
    resources.extend(blobs.map(|digest| Resource::Blob(digest.to_string())));
    let snapshots = schema::held_snapshots(record).into_iter();
    resources.extend(snapshots.map(|(snapshotter, key)| Resource::Snapshot(snapshotter, key)));
}
