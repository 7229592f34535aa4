//! Committed snapshots that no image has. An import that is cut off leaves them, and the next one
//! uses them as they are, so they are checked too if their layer can be told.
//!
//! A snapshot's key is its chain ID, which is a hash of its parent's key and its layer's diff ID.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use imgverify_engine::{
    Digest, Result, Run,
    oci::{
        digest,
        image::{Blob, Document, json},
    },
    source::LayerSource,
};

use crate::{
    containerd::content,
    inventory::{
        SnapshotterId, link,
        model::{Inventory, Snapshot},
        records::{BackendRecord, SnapshotRecord},
    },
};

/// A sound snapshot that no image has, and whose layer is not known yet.
struct Orphan {
    namespace: String,
    snapshotter: SnapshotterId,
    chain_id: Digest,
    parent: Option<Digest>,
    record: Arc<SnapshotRecord>,
    backend: Arc<BackendRecord>,
}

/// What is known of the layers that an orphan may have.
#[derive(Default)]
struct Layers {
    by_chain_id: HashMap<Digest, (Digest, Option<Blob>)>,
    /// Tried one by one where no config has the chain.
    diff_ids: BTreeSet<Digest>,
}

/// Adds the orphans whose layers can be told.
pub(super) fn add(
    inventory: &mut Inventory,
    sources: &[Arc<dyn LayerSource>],
    run: &Run,
) -> Result<()> {
    let mut orphans = find(inventory);
    if orphans.is_empty() {
        return Ok(());
    }
    let mut layers = layers_on_node(inventory, run)?;
    orphans = adopt(inventory, orphans, &layers, run)?;
    for source in sources {
        if orphans.is_empty() {
            break;
        }
        layers.diff_ids.extend(source.diff_ids(&imgverify_engine::source::empty_request(run))?);
        orphans = adopt(inventory, orphans, &layers, run)?;
    }
    Ok(())
}

/// Parents come before their children.
fn find(inventory: &Inventory) -> Vec<Orphan> {
    let known = link::snapshot_index(inventory);
    let mut orphans = Vec::new();
    for (id, snapshotter) in inventory.snapshotters.iter() {
        if !snapshotter.format.is_readable() {
            continue;
        }
        for name in &inventory.scope.namespaces {
            let records = inventory.namespace(name).snapshots.get(&snapshotter.name);
            for (key, record) in records.into_iter().flatten() {
                let Ok(chain_id) = key.parse() else { continue };
                let Some(backend) = inventory.records.backend(&snapshotter.name, record) else {
                    continue;
                };
                if !backend.committed || known.contains_key(&(name.clone(), id, chain_id)) {
                    continue;
                }
                // One that has lost its directory is reported with the other inconsistencies.
                if snapshotter.folder(backend).is_some_and(|folder| !folder.is_absent()) {
                    orphans.push(Orphan {
                        namespace: name.clone(),
                        snapshotter: id,
                        chain_id,
                        parent: record.parent.parse().ok(),
                        record: record.clone(),
                        backend: backend.clone(),
                    });
                }
            }
        }
    }
    orphans.sort_by_cached_key(|orphan| {
        let name = &inventory.snapshotters[orphan.snapshotter].name;
        inventory.namespace(&orphan.namespace).ancestry(name, &orphan.record.parent).count()
    });
    orphans
}

/// Adds the orphans that `layers` explain, and returns the others.
fn adopt(
    inventory: &mut Inventory,
    orphans: Vec<Orphan>,
    layers: &Layers,
    run: &Run,
) -> Result<Vec<Orphan>> {
    let mut known = link::snapshot_index(inventory);
    let mut unexplained = Vec::new();
    for orphan in orphans {
        run.proceed()?;
        let key = |chain_id| (orphan.namespace.clone(), orphan.snapshotter, chain_id);
        let parent = orphan.parent.and_then(|chain_id| known.get(&key(chain_id)).copied());
        let has_known_base = parent.is_some() || orphan.record.parent.is_empty();
        let layer = if has_known_base { layers.of(&orphan) } else { None };
        let Some((diff_id, blob)) = layer else {
            unexplained.push(orphan);
            continue;
        };
        let own_key = key(orphan.chain_id);
        let id = inventory.snapshots.push(Snapshot {
            namespace: orphan.namespace,
            snapshotter: orphan.snapshotter,
            chain_id: orphan.chain_id,
            diff_id,
            blob,
            parent,
            record: orphan.record,
            backend: Some(orphan.backend),
            images: Vec::new(),
            containers: Vec::new(),
        });
        known.insert(own_key, id);
    }
    Ok(unexplained)
}

impl Layers {
    /// The diff ID of the orphan's layer, and its blob if a manifest names it.
    fn of(&self, orphan: &Orphan) -> Option<(Digest, Option<Blob>)> {
        if let Some(layer) = self.by_chain_id.get(&orphan.chain_id) {
            return Some(*layer);
        }
        if orphan.parent.is_none() {
            return Some((orphan.chain_id, None));
        }
        let fits =
            |diff_id: &&Digest| digest::chain_id(orphan.parent, **diff_id) == orphan.chain_id;
        self.diff_ids.iter().find(fits).map(|diff_id| (*diff_id, None))
    }

    fn add_manifest(&mut self, root: &Path, manifest: &Document) {
        for layer in content::layers_of(root, manifest).unwrap_or_default() {
            self.by_chain_id.insert(layer.chain_id, (layer.diff_id, layer.blob));
        }
    }
}

/// The layers of the images, of manifests that no image reaches, and of labelled blobs.
fn layers_on_node(inventory: &Inventory, run: &Run) -> Result<Layers> {
    let mut layers = Layers::default();
    let mut seen = HashSet::new();
    for image in inventory.images.values() {
        layers.diff_ids.extend(image.content.layers.iter().map(|layer| layer.diff_id));
        seen.extend(image.content.blobs().chain(&image.content.documents).map(|blob| blob.digest));
    }
    let root = &inventory.runtime.root;
    for namespace in inventory.records.namespaces.values() {
        for (digest, record) in &namespace.content {
            run.proceed()?;
            if !seen.insert(*digest) {
                continue;
            }
            if let Some(diff_id) = record.diff_id {
                layers.diff_ids.insert(diff_id);
            } else if let Some(bytes) = content::read_json(root, *digest) {
                layers.add_manifest(root, &json::decode(&bytes).unwrap_or_default());
            } else {
                // The digest of a plain layer is its diff ID.
                layers.diff_ids.insert(*digest);
            }
        }
    }
    Ok(layers)
}
