//! Records that CRI cannot load when containerd starts. containerd then exits, every time.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use serde::Deserialize;

use crate::{
    containerd::{
        bolt::Bucket,
        container::{self, KIND_LABEL, cri_folder},
        records::{CRI_METADATA, any_value},
    },
    inventory::records::CRI_NAMESPACE,
};

const SANDBOX_METADATA: &str = "io.cri-containerd.sandbox.metadata";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Versioned {
    version: String,
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Metadata {
    name: String,
}

/// The name in a record's extension, if CRI can decode that.
fn name_in(record: &Bucket, extension: &str) -> Option<String> {
    let json = any_value(record.bucket("extensions").bytes(extension));
    let decoded: Versioned = serde_json::from_slice(&json).ok()?;
    if decoded.version == "v1" { Some(decoded.metadata.name) } else { None }
}

fn containers(root: &Bucket) -> &Bucket {
    root.bucket("v1").bucket(CRI_NAMESPACE).bucket("containers")
}

/// Each name that several containers, or several sandboxes, hold, with their ids. CRI leaves
/// such records when a creation fails and its cleanup does too.
pub(super) fn shared_names(root: &Bucket, store: &Path) -> Vec<(String, Vec<String>)> {
    let mut holders: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for (id, record) in containers(root).children() {
        let extension = match record.bucket("labels").bytes(KIND_LABEL) {
            // CRI passes over a container that has no folder.
            b"container" if cri_folder(store, &id).is_some_and(|own| own.is_dir()) => CRI_METADATA,
            b"sandbox" => SANDBOX_METADATA,
            _ => continue,
        };
        if let Some(name) = name_in(record, extension).filter(|name| !name.is_empty()) {
            holders.entry((extension, name)).or_default().push(id);
        }
    }
    holders.retain(|_, ids| ids.len() > 1);
    holders.into_iter().map(|((_, name), ids)| (name, ids)).collect()
}

/// The ids in the sandbox store that have no metadata, there or in a container of that id.
pub(super) fn bare_sandboxes(root: &Bucket) -> Vec<String> {
    let mut ids = Vec::new();
    // Version 3 of the schema has this store beside `v1`.
    for top in [root.bucket("v1"), root] {
        for (id, record) in top.bucket(CRI_NAMESPACE).bucket("sandboxes").children() {
            let in_container = name_in(containers(root).bucket(&id), SANDBOX_METADATA);
            if in_container.is_none() && name_in(record, "metadata").is_none() {
                ids.push(id);
            }
        }
    }
    ids
}

/// Drops those records from meta.db. Of the holders of a name, the one that runs or ran last
/// stays, or else the newest. Returns the ids and records of the containers that it dropped.
pub(super) fn drop_unloadable(
    root: &mut Bucket,
    store: &Path,
    running: &HashSet<String>,
) -> Vec<(String, Bucket)> {
    let mut dropped = Vec::new();
    for (_, mut ids) in shared_names(root, store) {
        ids.sort_by_cached_key(|id| {
            let status = container::status(store, id);
            let has_time = |field: &str| status[field].as_i64().is_some_and(|time| time != 0);
            let was_running = has_time("StartedAt") && !has_time("FinishedAt");
            let created = containers(root).bucket(id).time("createdat");
            (running.contains(id), was_running, status.is_object(), created)
        });
        ids.pop();
        let records = root.bucket_mut("v1").bucket_mut(CRI_NAMESPACE).bucket_mut("containers");
        for id in ids {
            dropped.extend(records.buckets.remove(id.as_bytes()).map(|record| (id, record)));
        }
    }
    let mut sandboxes = bare_sandboxes(root);
    sandboxes.extend(dropped.iter().map(|(id, _)| id.clone()));
    let drop_from = |top: &mut Bucket| {
        if let Some(namespace) = top.buckets.get_mut(CRI_NAMESPACE.as_bytes()) {
            namespace.retain_in("sandboxes", |id, _| !sandboxes.iter().any(|own| own == id));
            // A sandbox's lease has its id, and never expires.
            namespace.retain_in("leases", |id, _| !sandboxes.iter().any(|own| own == id));
        }
    };
    drop_from(root.bucket_mut("v1"));
    drop_from(root);
    dropped
}
