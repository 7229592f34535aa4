//! Layers that meta.db has and their snapshotter has lost. A running daemon can be rid of them.

use std::{cmp::Reverse, collections::BTreeSet};

use imgverify_engine::{Digest, Result, run::error};

use super::{diagnose::Diagnosis, documents::Documents, images, infer::Rebuilt, store::Store};
use crate::{
    containerd::daemon::Daemon,
    inventory::inferred::{Cause, State},
};

pub struct StaleLayer {
    namespace: String,
    snapshotter: String,
    chain_id: Digest,
    /// How many layers are below it.
    depth: usize,
    pub diff_id: Digest,
    /// A blob that its namespace has for it.
    pub blob: Digest,
    pub size: u64,
}

/// The stale layers, each before its parent. Gives nothing unless they are all that is wrong,
/// each has a blob, and each directory that containerd would then delete holds one of them.
pub(super) fn find(
    store: &Store,
    diagnosis: &Diagnosis,
    rebuilt: &Rebuilt,
) -> Option<Vec<StaleLayer>> {
    let is_usable = |cause: &Cause| match cause {
        Cause::File(state) => matches!(state, State::Gone | State::Empty),
        cause => matches!(
            cause,
            Cause::OlderThanOther | Cause::OlderThanDisk | Cause::SnapshotRecordLost
        ),
    };
    let moves_directory = rebuilt.unrecorded.iter().any(|path| path.is_dir());
    if !diagnosis.trusts(&store.meta.path)
        || !diagnosis.faults.iter().all(|fault| is_usable(&fault.cause))
        || rebuilt.refusal.is_some()
        || moves_directory
    {
        return None;
    }

    let documents = Documents::read(&store.root, &store.blobs);
    let mut stale = Vec::new();
    for backend in store.backends.iter().filter(|own| !diagnosis.trusts(&own.database.path)) {
        // containerd cannot remove a record whose parent is lost, nor native a directory with none.
        let has_orphan = backend.records().buckets.values().any(|record| {
            !record.bytes("parent").is_empty()
                && backend.records().get(&record.text("parent")).is_none()
        });
        if has_orphan || !backend.snapshotter.format.collects_unrecorded {
            return None;
        }
        for (name, namespace) in store.namespaces() {
            let mut lost = BTreeSet::new();
            for (key, record) in namespace.bucket("snapshots").bucket(backend.name()).children() {
                if backend.records().get(&record.text("name")).is_none() {
                    lost.insert(key);
                }
            }
            let recorded = super::schema::blob_records(namespace);
            for manifest in documents.manifests_below(images::targets(namespace)) {
                for (depth, layer) in manifest.layers.iter().enumerate() {
                    if recorded.get(&layer.blob.to_string()).is_some()
                        && lost.remove(&layer.chain_id.to_string())
                    {
                        stale.push(StaleLayer {
                            namespace: name.clone(),
                            snapshotter: backend.name().into(),
                            chain_id: layer.chain_id,
                            depth,
                            diff_id: layer.diff_id,
                            blob: layer.blob,
                            size: layer.size,
                        });
                    }
                }
            }
            if !lost.is_empty() {
                return None;
            }
        }
    }
    stale.sort_by_key(|layer| Reverse(layer.depth));
    if stale.is_empty() { None } else { Some(stale) }
}

/// Whether the daemon lacks them too. One that still has a deleted file open does not.
pub(super) fn are_lost_to(daemon: &Daemon, stale: &[StaleLayer]) -> Result<bool> {
    for layer in stale {
        if !daemon.lacks_snapshot(
            &layer.namespace,
            &layer.snapshotter,
            &layer.chain_id.to_string(),
        )? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Removes their records, and lets containerd collect their directories.
pub(super) fn remove(daemon: &Daemon, stale: &[StaleLayer]) -> Result<()> {
    let mut snapshotters = BTreeSet::new();
    for layer in stale {
        daemon.remove_snapshot(
            &layer.namespace,
            &layer.snapshotter,
            &layer.chain_id.to_string(),
        )?;
        snapshotters.insert((&layer.namespace, &layer.snapshotter));
    }
    // A snapshotter collects nothing while its database is empty, so it is made to write a record.
    // Its first try can fail on a directory that has the next number, and removes that one.
    let expiry = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
    for (namespace, snapshotter) in snapshotters {
        let name = format!("imgverify-{}", jiff::Timestamp::now().as_nanosecond());
        let mut answer = Err(String::new());
        for _ in 0..2 {
            answer = daemon.view(namespace, snapshotter, &name, "", expiry)?;
            daemon.release(namespace, snapshotter, &name);
            if answer.is_ok() {
                break;
            }
        }
        answer
            .map_err(|message| error::input(format!("the {snapshotter} snapshotter"), message))?;
    }
    Ok(())
}
