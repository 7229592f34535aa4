//! Keeps the records of containers, sandboxes and leases that survive. None can be inferred.

use std::collections::BTreeSet;

use super::schema;
use crate::{
    containerd::{
        Containerd,
        bolt::{Bucket, StrayLeaf},
        docker::NAMESPACE as DOCKER_NAMESPACE,
        tasks,
    },
    inventory::records::CRI_NAMESPACE,
};

fn has_snapshot(namespace: &Bucket, (snapshotter, key): &(String, String)) -> bool {
    namespace.bucket("snapshots").bucket(snapshotter).get(key).is_some()
}

/// Drops each record in `v1` that is damaged, and each container whose snapshot is not there.
/// Returns the containers that were dropped.
pub(super) fn restore(v1: &mut Bucket, strays: &[StrayLeaf]) -> Vec<String> {
    let mut dropped = Vec::new();
    for (name, namespace) in v1.buckets.iter_mut() {
        let name = String::from_utf8_lossy(name).into_owned();
        if namespace.may_lack_keys(&["containers"]) {
            take_from_strays(namespace, strays);
        }
        let mut unusable = Vec::new();
        for (id, record) in namespace.bucket("containers").children() {
            let snapshot = schema::own_snapshot(record);
            if !record.is_whole() || snapshot.is_some_and(|own| !has_snapshot(namespace, &own)) {
                unusable.push(id);
            }
        }
        for id in unusable {
            namespace.bucket_mut("containers").buckets.remove(id.as_bytes());
            // CRI gives a sandbox's record and its lease the id of its container.
            namespace.retain_in("sandboxes", |own, _| own != id);
            dropped.push(id);
        }
        namespace.retain_in("sandboxes", |_, record| record.is_whole());
        // Without its labels a lease would never expire.
        namespace.retain_in("leases", |_, lease| {
            !lease.has_lost_page && lease.bucket("labels").is_whole()
        });
        if namespace.get("content").is_some() {
            namespace.bucket_mut("content").retain_in("ingests", |_, record| record.is_whole());
        }
        if name == DOCKER_NAMESPACE {
            lease_docker_containers(namespace);
        }
    }
    dropped
}

/// Containers outlive their daemon, also one that has lost their records.
pub(super) fn running_with_no_record(v1: &Bucket, containerd: &Containerd) -> Vec<String> {
    let mut namespaces: BTreeSet<_> = v1.children().map(|(name, _)| name).collect();
    namespaces.insert(CRI_NAMESPACE.into());
    let mut running = Vec::new();
    for namespace in namespaces {
        for id in tasks::with_live_bundles(containerd, &namespace) {
            if v1.bucket(&namespace).bucket("containers").get(&id).is_none() {
                running.push(id);
            }
        }
    }
    running.sort();
    running
}

/// A freed leaf can hold a container that was removed, or point at another one's page. So a
/// record counts only if it names a snapshot that is there, and that has the container's id.
fn take_from_strays(namespace: &mut Bucket, strays: &[StrayLeaf]) {
    for (id, (_, record)) in strays.iter().flat_map(|leaf| &leaf.buckets) {
        let Some(snapshot) = schema::own_snapshot(record) else { continue };
        let known = namespace.bucket("containers").bucket(id).time("updatedat");
        if snapshot.1 == *id
            && record.is_whole()
            && record.time("updatedat") > known
            && has_snapshot(namespace, &snapshot)
        {
            *namespace.bucket_mut("containers").bucket_mut(id) = record.clone();
        }
    }
}

/// dockerd keeps its containers itself. Only a lease of the same id holds the snapshot of one.
fn lease_docker_containers(namespace: &mut Bucket) {
    let mut unleased = Vec::new();
    for (snapshotter, records) in namespace.bucket("snapshots").children() {
        for (id, record) in records.children() {
            if record.text("parent") == format!("{id}-init") {
                unleased.push((snapshotter.clone(), id, record.time("createdat")));
            }
        }
    }
    for (snapshotter, id, created) in unleased {
        let lease = namespace.bucket_mut("leases").bucket_mut(&id);
        if lease.bytes("createdat").is_empty() {
            lease.put_time("createdat", created);
        }
        lease.bucket_mut("snapshots").bucket_mut(&snapshotter).put(&id, []);
    }
}
