//! What earlier scans with the same cache found intact, and so what `--new` skips.

use std::{
    collections::{HashMap, HashSet},
    fs::{File, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
    time::UNIX_EPOCH,
};

use imgverify_engine::{
    Digest,
    cache::intact::{Identity, IntactRecord},
    fs::disk::Folder,
};
use imgverify_start::Failure;

use super::{context::Context, files::Files};
use crate::{
    checks::starts::read::{DryRun, Starts},
    containerd::content,
    inventory::{Container, Image, ImageId, Inventory, SnapshotId, Table, details::Exit},
};

/// It is empty without a cache.
#[derive(Default)]
pub(crate) struct History {
    /// As it was before anything was read.
    pub(crate) record: IntactRecord,
    /// The snapshots that have a directory.
    pub(crate) snapshots: HashMap<SnapshotId, Identity>,
    /// The images' blobs that have a file.
    pub(crate) blobs: HashMap<Digest, Identity>,
    /// The layer sources as they are now, if each has a version.
    sources: Option<Vec<u8>>,
    pub(crate) skipped: Skipped,
}

/// What a scan with `--new` need not check.
#[derive(Default)]
pub(crate) struct Skipped {
    pub(crate) snapshots: HashSet<SnapshotId>,
    pub(crate) blobs: HashSet<Digest>,
    /// Images that are not unpacked, and whose start has been checked on their layers.
    pub(crate) images: HashSet<ImageId>,
    /// By diff ID, the layers that the sources were searched for in vain.
    pub(crate) absent_layers: HashSet<Digest>,
}

/// `suspects` are not skipped, whatever the record says.
pub(crate) fn read(
    context: &Context<'_>,
    files: &Table<SnapshotId, Files>,
    suspects: &HashSet<SnapshotId>,
) -> History {
    let inventory = context.inventory;
    let Some(cache) = context.run.cache() else { return History::default() };
    let mut history = History { record: IntactRecord::load(cache), ..History::default() };
    for id in inventory.snapshots.ids() {
        if let Some(identity) = of_snapshot(inventory, id, &files[id]) {
            history.snapshots.insert(id, identity);
        }
    }
    for blob in inventory.images.values().iter().flat_map(|image| image.content.blobs()) {
        if !history.blobs.contains_key(&blob.digest)
            && let Ok(file) =
                content::blob_path(&inventory.runtime.root, blob.digest).symlink_metadata()
        {
            let identity = identity(&[b"blob", blob.digest.as_bytes(), &version_of(&file)]);
            history.blobs.insert(blob.digest, identity);
        }
    }
    let versions = context.settings.against.iter().map(|source| source.version());
    history.sources = versions.collect::<Option<Vec<_>>>().map(|versions| versions.concat());
    let mut identities = history.snapshots.values().chain(history.blobs.values());
    if identities.any(|identity| history.record.needs_direct_read(identity)) {
        context.run.reading().go_direct();
    }
    if context.run.reading().is_direct() {
        history.record.distrust_memory();
    }
    if inventory.scope.only_new {
        history.skipped = history.to_skip(inventory, suspects);
    }
    history
}

impl History {
    /// The rest is large, and of no use once the cache has been told what was found.
    pub(crate) fn keep_only_skipped(&mut self) {
        *self = Self { skipped: std::mem::take(&mut self.skipped), ..Self::default() };
    }

    fn to_skip(&self, inventory: &Inventory, suspects: &HashSet<SnapshotId>) -> Skipped {
        let mut skipped = Skipped::default();
        for (id, identity) in &self.snapshots {
            if self.record.contains(identity) && !suspects.contains(id) {
                skipped.snapshots.insert(*id);
            }
        }
        for container in inventory.containers.values() {
            if let Some(base) = container.base
                && self.casts_doubt(inventory, container)
            {
                for id in inventory.visible_from(base) {
                    skipped.snapshots.remove(&id);
                }
            }
        }
        for (digest, identity) in &self.blobs {
            if self.record.contains(identity) {
                skipped.blobs.insert(*digest);
            }
        }
        for snapshot in inventory.snapshots.values() {
            if self.of_absent_layer(snapshot.diff_id).is_some_and(|own| self.record.contains(&own))
            {
                skipped.absent_layers.insert(snapshot.diff_id);
            }
        }
        for (id, image) in inventory.images.iter() {
            if !image.is_unpacked()
                && self.record.contains(&of_packed_image(image))
                && image.content.blobs().all(|blob| skipped.blobs.contains(&blob.digest))
            {
                skipped.images.insert(id);
            }
        }
        skipped
    }

    /// Whether damage below `container` may be why it does not run.
    fn casts_doubt(&self, inventory: &Inventory, container: &Container) -> bool {
        if container.is_running {
            return false;
        }
        if container.details.exit == Exit::Failed && container.is_current() {
            return true;
        }
        // An emptied script exits with 0. Before containerd starts, no container runs.
        inventory.runtime.is_running && !self.record.contains(&of_stopped_container(container))
    }

    /// Whether `top`, or a snapshot that shows through it, is skipped.
    pub(crate) fn skips_any(&self, inventory: &Inventory, top: SnapshotId) -> bool {
        inventory.visible_from(top).iter().any(|id| self.skipped.snapshots.contains(id))
    }

    /// The skipped snapshots below starts that are not known to fail on intact ones.
    pub(super) fn skipped_below_failures(
        &self,
        inventory: &Inventory,
        starts: &Starts,
    ) -> HashSet<SnapshotId> {
        let mut suspects = HashSet::new();
        for (top, failure) in failures_on_disk(inventory, starts) {
            if !self.of_failure(top, failure).is_some_and(|own| self.record.contains(&own)) {
                suspects.extend(inventory.visible_from(top));
            }
        }
        &suspects & &self.skipped.snapshots
    }

    /// Stands for the fact that no layer source, as it is now, has the layer `diff_id`.
    pub(crate) fn of_absent_layer(&self, diff_id: Digest) -> Option<Identity> {
        Some(identity(&[b"absent", diff_id.as_bytes(), self.sources.as_ref()?]))
    }

    /// Stands for the fact that a start fails in this way on `top` when all below it is intact.
    pub(crate) fn of_failure(&self, top: SnapshotId, failure: &Failure) -> Option<Identity> {
        let top = self.snapshots.get(&top)?;
        Some(identity(&[b"failure", top, format!("{failure:?}").as_bytes()]))
    }
}

/// Each start that fails on disk, with its top snapshot.
pub(crate) fn failures_on_disk<'a>(
    inventory: &Inventory,
    starts: &'a Starts,
) -> Vec<(SnapshotId, &'a Failure)> {
    let of_images = starts.images.iter().map(|start| (start.top, &start.dry_run));
    let of_containers = starts
        .containers
        .iter()
        .map(|start| (inventory.containers[start.container].base, &start.dry_run));
    let mut failures = Vec::new();
    for (top, dry_run) in of_images.chain(of_containers) {
        if let (Some(top), DryRun::OnDisk { outcome, .. }) = (top, dry_run) {
            failures.extend(outcome.failure.iter().map(|failure| (top, failure)));
        }
    }
    failures
}

/// Stands for the fact that the snapshots below `container` were compared after it had stopped.
pub(crate) fn of_stopped_container(container: &Container) -> Identity {
    let Container { namespace, id, recorded_at, .. } = container;
    let times = [recorded_at.to_le_bytes(), container.details.finished.to_le_bytes()].concat();
    identity(&[b"container", namespace.as_bytes(), id.as_bytes(), &times])
}

/// Stands for the fact that nothing was found against `image`. Another release may find more.
pub(crate) fn of_packed_image(image: &Image) -> Identity {
    identity(&[b"image", image.content.id.as_bytes(), env!("CARGO_PKG_VERSION").as_bytes()])
}

/// Tells the store in `root` from one that was mounted or made there at another time.
pub(crate) fn of_store(root: &Path) -> Option<Identity> {
    let folder = root.metadata().ok()?;
    let created = folder.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Some(identity(&[
        b"store",
        root.canonicalize().ok()?.as_os_str().as_encoded_bytes(),
        &folder.ino().to_le_bytes(),
        &created.unwrap_or_default().as_nanos().to_le_bytes(),
    ]))
}

/// A view has none: syncing it would not sync the file that it is mounted from.
fn of_snapshot(inventory: &Inventory, id: SnapshotId, files: &Files) -> Option<Identity> {
    let Files::Open(folder @ Folder::Below(..)) = files else { return None };
    let snapshot = &inventory.snapshots[id];
    let top = File::from(folder.open(b"").ok()?).metadata().ok()?;
    Some(identity(&[
        b"snapshot",
        snapshot.record.backend_key.as_bytes(),
        &snapshot.backend.as_ref()?.created.to_le_bytes(),
        &version_of(&top),
    ]))
}

/// Changes when a file is written, replaced or copied. Device numbers are left out, as a reboot changes them.
fn version_of(file: &Metadata) -> Vec<u8> {
    [file.ino().to_le_bytes(), file.ctime().to_le_bytes(), file.ctime_nsec().to_le_bytes()].concat()
}

fn identity(parts: &[&[u8]]) -> Identity {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().into()
}
