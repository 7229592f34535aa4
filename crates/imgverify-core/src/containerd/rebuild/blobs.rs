//! Infers the records of blobs, with the labels that keep them from the collector.

use std::collections::BTreeSet;

use imgverify_engine::Digest;

use super::{
    documents::Documents,
    images,
    schema::{self, SNAPSHOT_LABEL},
    store::Store,
};
use crate::containerd::{bolt::Bucket, content, records::UNCOMPRESSED_LABEL};

/// Drops the records that are damaged. If meta.db `is_older`, also those of blobs that are gone.
pub(super) fn drop_unusable(namespace: &mut Bucket, store: &Store, is_older: bool) {
    if namespace.get("content").is_none() {
        return;
    }
    namespace.bucket_mut("content").retain_in("blob", |digest, record| {
        let is_gone = digest.parse().is_ok_and(|digest| !store.blobs.contains(&digest));
        record.is_whole() && !(is_older && is_gone)
    });
}

/// The blobs that the images of `namespace` need, and that have a file and no record there.
pub(super) fn unrecorded(
    namespace: &Bucket,
    store: &Store,
    documents: &Documents,
) -> BTreeSet<Digest> {
    let mut unrecorded = BTreeSet::new();
    let mut pending = images::targets(namespace);
    let mut seen = BTreeSet::new();
    while let Some(digest) = pending.pop() {
        if !seen.insert(digest) {
            continue;
        }
        match schema::blob_records(namespace).get(&digest.to_string()) {
            // Its labels leave out the layers that were discarded.
            Some(record) => pending.extend(schema::held_blobs(record)),
            None if store.blobs.contains(&digest) => {
                unrecorded.insert(digest);
                pending.extend(documents.children(digest).into_iter().map(|(_, child)| child));
            }
            None => {}
        }
    }
    unrecorded
}

/// Gives records to the blobs `new`, which hash right.
pub(super) fn record(
    namespace: &mut Bucket,
    new: &BTreeSet<Digest>,
    store: &Store,
    documents: &Documents,
) {
    for digest in new.iter().copied() {
        let (Some(stamp), Ok((_, size))) =
            (store.blob_stamp(digest), content::open(&store.root, digest))
        else {
            continue;
        };
        let mut record = Bucket::created_at(stamp.modified);
        record.put_signed("size", size.try_into().unwrap_or(0));
        for (label, child) in documents.children(digest) {
            if new.contains(&child) || has_record(namespace, child) {
                record.bucket_mut("labels").put(&label, child.to_string());
            }
        }
        *namespace.bucket_mut("content").bucket_mut("blob").bucket_mut(&digest.to_string()) =
            record;
    }
}

fn has_record(namespace: &Bucket, digest: Digest) -> bool {
    schema::blob_records(namespace).get(&digest.to_string()).is_some()
}

/// Lets the config of each image hold the highest snapshot that it has in each of `snapshotters`.
pub(super) fn label_unpacked(namespace: &mut Bucket, snapshotters: &[&str], documents: &Documents) {
    let mut labels = Vec::new();
    for manifest in documents.manifests_below(images::targets(namespace)) {
        for snapshotter in snapshotters {
            let records = namespace.bucket("snapshots").bucket(snapshotter);
            let is_unpacked = |chain_id: Digest| records.get(&chain_id.to_string()).is_some();
            let unpacked =
                manifest.layers.iter().take_while(|own| is_unpacked(own.chain_id)).count();
            for layer in &manifest.layers[..unpacked] {
                labels.push((layer.blob, UNCOMPRESSED_LABEL.into(), layer.diff_id));
            }
            // containerd 1 takes an image with this label for unpacked only if it names the top.
            if let Some(top) = manifest.layers[..unpacked].last() {
                labels.push((
                    manifest.config,
                    format!("{SNAPSHOT_LABEL}{snapshotter}"),
                    top.chain_id,
                ));
            }
        }
    }
    for (blob, label, value) in labels {
        if has_record(namespace, blob) {
            let record =
                namespace.bucket_mut("content").bucket_mut("blob").bucket_mut(&blob.to_string());
            record.bucket_mut("labels").put(&label, value.to_string());
        }
    }
}
