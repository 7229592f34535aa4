//! What containerd's garbage collector keeps: all that it reaches from its roots by labels.

use std::collections::HashSet;

use super::{bolt::Bucket, rebuild::schema};

/// A lease or an image keeps nothing after the time in this label.
pub(super) const EXPIRY_LABEL: &str = "containerd.io/gc.expire";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Resource {
    Blob(String),
    /// By snapshotter and key.
    Snapshot(String, String),
}

pub(super) fn expiry(record: &Bucket) -> Option<jiff::Timestamp> {
    record.bucket("labels").text(EXPIRY_LABEL).parse().ok()
}

/// Adds to `held` all that `pending` leads to, and calls `visit` with what is new there.
pub(super) fn reach(
    namespace: &Bucket,
    mut pending: Vec<Resource>,
    held: &mut HashSet<Resource>,
    mut visit: impl FnMut(Resource),
) {
    while let Some(resource) = pending.pop() {
        if !held.insert(resource.clone()) {
            continue;
        }
        match &resource {
            Resource::Blob(digest) => {
                add_labelled(schema::blob_records(namespace).bucket(digest), &mut pending)
            }
            Resource::Snapshot(snapshotter, key) => {
                let record = namespace.bucket("snapshots").bucket(snapshotter).bucket(key);
                add_labelled(record, &mut pending);
                pending.push(Resource::Snapshot(snapshotter.clone(), record.text("parent")));
            }
        }
        visit(resource);
    }
}

/// The roots in the buckets `kinds`, which may be `images`, `containers` and `sandboxes`.
pub(super) fn roots_in(namespace: &Bucket, kinds: &[&str]) -> Vec<Resource> {
    let mut roots = Vec::new();
    for record in kinds.iter().flat_map(|kind| namespace.bucket(kind).buckets.values()) {
        roots.push(Resource::Blob(record.bucket("target").text("digest")));
        roots.extend(schema::own_snapshot(record).map(|(name, key)| Resource::Snapshot(name, key)));
        add_labelled(record, &mut roots);
    }
    roots
}

pub(super) fn leased(lease: &Bucket) -> Vec<Resource> {
    let mut roots = Vec::new();
    roots.extend(lease.bucket("content").pairs().map(|(digest, _)| Resource::Blob(digest)));
    for (snapshotter, keys) in lease.bucket("snapshots").children() {
        roots.extend(keys.pairs().map(|(key, _)| Resource::Snapshot(snapshotter.clone(), key)));
    }
    roots
}

/// The records with a label of the collector's that is no reference to another one, such as
/// `gc.root`. They are left for containerd to judge.
pub(super) fn self_held(namespace: &Bucket) -> Vec<Resource> {
    let holds_itself = |record: &Bucket| {
        record.bucket("labels").pairs().any(|(label, _)| {
            label.starts_with("containerd.io/gc.") && !label.starts_with("containerd.io/gc.ref.")
        })
    };
    let mut roots = Vec::new();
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

fn add_labelled(record: &Bucket, resources: &mut Vec<Resource>) {
    let blobs = schema::held_blobs(record).into_iter();
    resources.extend(blobs.map(|digest| Resource::Blob(digest.to_string())));
    let snapshots = schema::held_snapshots(record).into_iter();
    resources.extend(snapshots.map(|(snapshotter, key)| Resource::Snapshot(snapshotter, key)));
}
