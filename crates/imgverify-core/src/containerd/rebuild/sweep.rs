//! Drops the records that containerd's collector would remove. It would delete their files too,
//! and what held them may only be lost. With no record they go to the quarantine.

use std::collections::HashSet;

use crate::containerd::{
    bolt::Bucket,
    gc::{self, Resource},
};

pub(super) fn sweep(namespace: &mut Bucket) {
    let mut roots = gc::roots_in(namespace, &["images", "containers", "sandboxes"]);
    roots.extend(namespace.bucket("leases").buckets.values().flat_map(gc::leased));
    roots.extend(gc::self_held(namespace));
    let mut held = HashSet::new();
    gc::reach(namespace, roots, &mut held, drop);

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
