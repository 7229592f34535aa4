//! Holds the two databases and the directories against each other, for all that no image accounts for.

use std::{
    collections::{BTreeSet, HashSet},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use imgverify_engine::{
    Digest, Result,
    fs::{disk::Folder, files::Files},
};

use crate::{
    containerd::{
        content, inventory,
        state::{self, BadState},
    },
    diff::usage,
    evidence::{context::Context, layers::Layers},
    inventory::{
        Inventory, SnapshotterId,
        records::{Backend, BackendRecord, Records},
    },
    snapshotter::Snapshotter,
};

/// The folder in which a repair prepares files, beside `snapshots` and beside `blobs`.
pub const STAGING_FOLDER: &str = "imgverify-staging";
/// containerd changes its databases and folders one after another. This is long enough for a step between them.
pub(crate) const GRACE: Duration = Duration::from_millis(250);
/// For this long, the snapshot of a removed container is taken to wait for the next collection.
const RECENT: Duration = Duration::from_secs(3600);

/// Something that is in one place and not in another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Inconsistency {
    /// Files that nothing uses. `written` tells them from later ones of the same name.
    Leftover { kind: Leftover, path: PathBuf, written: Option<SystemTime>, bytes: u64 },
    /// A snapshot that meta.db has, and whose directory or backend record is gone.
    Snapshot { snapshotter: SnapshotterId, namespace: String, key: String, backend_key: Arc<str> },
    /// A committed snapshot whose layer is not known, that has lost bytes and holds empty files.
    Emptied { snapshotter: SnapshotterId, namespace: String, key: String, files: Vec<Vec<u8>> },
    /// A blob that has a record and no file.
    Blob { namespace: String, digest: Digest },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leftover {
    UnrecordedBlob,
    Download,
    /// A snapshot that its snapshotter has a record of, and containerd does not.
    Snapshot(SnapshotterId),
    /// A directory that its snapshotter has no record of.
    Directory(SnapshotterId),
    /// The staging folder of a repair.
    Staging,
}

/// The inconsistencies that last. A busy node has many for a moment.
pub(crate) fn find(context: &Context<'_>, layers: &Layers) -> Result<BTreeSet<Inconsistency>> {
    let inventory = context.inventory;
    let find_in = |records: &Records| {
        let mut check = CrossCheck { inventory, layers, records, inconsistencies: BTreeSet::new() };
        check.run();
        check.inconsistencies
    };

    let mut inconsistencies = find_in(&inventory.records);
    // Discovery reads a store only if it has no daemon. One that the user named may have one.
    let may_be_live = inventory.runtime.is_running || !context.containerd.location.discovered;
    if may_be_live && !inconsistencies.is_empty() {
        thread::sleep(GRACE);
        let now = inventory::fresh_records(context.containerd, inventory)?;
        inconsistencies = &inconsistencies & &find_in(&now);
    }
    Ok(inconsistencies)
}

/// It is the node's, so a scan of some images leaves it out.
pub(crate) fn bad_state(context: &Context<'_>) -> Result<Vec<BadState>> {
    let (scope, root) = (&context.inventory.scope, &context.containerd.root);
    let mut bad = Vec::new();
    if !scope.some_images {
        bad.extend(state::bad_uuid(root));
        if !scope.quick {
            bad.extend(state::bad_ingests(root, context.run)?);
        }
    }
    Ok(bad)
}

struct CrossCheck<'a> {
    inventory: &'a Inventory,
    layers: &'a Layers,
    records: &'a Records,
    inconsistencies: BTreeSet<Inconsistency>,
}

impl CrossCheck<'_> {
    fn run(&mut self) {
        if self.inventory.scope.some_images || self.inventory.is_inferred() {
            return;
        }
        for (id, snapshotter) in self.inventory.snapshotters.iter() {
            if let (Some(database), Some(folder)) =
                (self.records.backends.get(&snapshotter.name), snapshotter.snapshots())
            {
                self.lost_snapshots(id, database);
                self.unused_snapshots(id, database, &folder);
                self.unrecorded_directories(id, database, folder);
            }
            if let Some(root) = &snapshotter.root {
                self.leftover(Leftover::Staging, root.join(STAGING_FOLDER));
            }
        }
        self.blobs();

        let store = self.inventory.runtime.root.join(content::FOLDER);
        self.leftover(Leftover::Staging, store.join(STAGING_FOLDER));
        // On a live node these are downloads under way.
        if !self.inventory.runtime.is_running {
            for path in Files::default().list(&store.join("ingest")) {
                self.leftover(Leftover::Download, path);
            }
        }
    }

    /// Adds `path`, if it exists.
    fn leftover(&mut self, kind: Leftover, path: PathBuf) {
        let Ok(found) = path.symlink_metadata() else { return };
        let mut bytes = found.blocks().saturating_mul(512);
        if let (true, Some(parent), Some(name)) = (found.is_dir(), path.parent(), path.file_name())
        {
            let folder = Folder::Below(parent.into(), [b"/", name.as_encoded_bytes()].concat());
            bytes = usage::count_all(&folder).map_or(bytes, |usage| usage.bytes);
        }
        self.inconsistencies.insert(Inconsistency::Leftover {
            kind,
            path,
            written: found.modified().ok(),
            bytes,
        });
    }

    fn blobs(&mut self) {
        let root = &self.inventory.runtime.root;
        let files: HashSet<_> = content::files(root).into_iter().collect();
        let namespaces = &self.records.namespaces;
        for digest in &files {
            if !namespaces.values().any(|namespace| namespace.content.contains_key(digest)) {
                self.leftover(Leftover::UnrecordedBlob, content::blob_path(root, *digest));
            }
        }

        let mut reported: HashSet<_> = self.layers.bad_blobs.keys().copied().collect();
        let mut checked = self.inventory.scope.namespaces.clone();
        for image in self.inventory.images.values() {
            reported.extend(image.bad_documents.iter().map(|(blob, _)| blob.digest));
            // An image whose manifest cannot be read may need any blob of its namespace.
            let is_damaged = image.bad_documents.iter().any(|(_, fault)| fault.is_file_damage());
            if is_damaged && image.content.config.is_none() {
                checked.remove(&image.namespace);
            }
        }
        for (name, namespace) in namespaces.iter().filter(|(name, _)| checked.contains(*name)) {
            for digest in namespace.content.keys().copied() {
                if files.contains(&digest) || reported.contains(&digest) {
                    continue;
                }
                // The listing is also empty if it could not be read.
                if matches!(content::blob_path(root, digest).try_exists(), Ok(false)) {
                    self.inconsistencies
                        .insert(Inconsistency::Blob { namespace: name.clone(), digest });
                }
            }
        }
    }

    /// Those of images and containers are checked with them.
    fn lost_snapshots(&mut self, id: SnapshotterId, database: &Backend) {
        let snapshotter = &self.inventory.snapshotters[id];
        let mut checked = HashSet::new();
        for snapshot in self.inventory.snapshots.values() {
            if snapshot.snapshotter == id {
                checked.insert((&snapshot.namespace, snapshot.chain_id.to_string()));
            }
        }
        for name in &self.inventory.scope.namespaces {
            let Some(namespace) = self.records.namespaces.get(name) else { continue };
            for container in &namespace.containers {
                checked.extend(namespace.snapshot_of(container).map(|(_, key)| (name, key.into())));
            }
            for (key, record) in namespace.snapshots.get(&snapshotter.name).into_iter().flatten() {
                if checked.contains(&(name, key.to_string())) {
                    continue;
                }
                let backend = database.snapshots.get(&*record.backend_key);
                let is_lost = match backend {
                    Some(backend) => snapshotter.folder(backend).is_some_and(|top| top.is_absent()),
                    None => true,
                };
                if is_lost {
                    self.inconsistencies.insert(Inconsistency::Snapshot {
                        snapshotter: id,
                        namespace: name.clone(),
                        key: key.to_string(),
                        backend_key: record.backend_key.clone(),
                    });
                } else if key.parse::<Digest>().is_ok()
                    && let Some(files) = backend.and_then(|own| emptied_files(snapshotter, own))
                {
                    let (namespace, key) = (name.clone(), key.to_string());
                    self.inconsistencies.insert(Inconsistency::Emptied {
                        snapshotter: id,
                        namespace,
                        key,
                        files,
                    });
                }
            }
        }
    }

    fn unused_snapshots(&mut self, id: SnapshotterId, database: &Backend, folder: &Path) {
        let name = &self.inventory.snapshotters[id].name;
        let mut used = HashSet::new();
        for records in self.records.namespaces.values().filter_map(|own| own.snapshots.get(name)) {
            used.extend(records.values().map(|record| &*record.backend_key));
        }
        for (key, backend) in &database.snapshots {
            let path = folder.join(backend.id.to_string());
            if !used.contains(&**key) && (backend.committed || !is_recent(&path)) {
                self.leftover(Leftover::Snapshot(id), path);
            }
        }
    }

    fn unrecorded_directories(&mut self, id: SnapshotterId, database: &Backend, folder: PathBuf) {
        let recorded: HashSet<_> = database.snapshots.values().map(|backend| backend.id).collect();
        let paths = Files::default().list(&folder);
        let number = |path: &PathBuf| path.file_name()?.to_str()?.parse::<u64>().ok();
        // A new directory has its number before its record is on disk, which a slow disk drags out.
        let next = database.last_id.saturating_add(1);

        for path in paths {
            let is_accounted_for = match number(&path) {
                Some(own) => recorded.contains(&own) || own == next,
                // A running snapshotter fills a new directory under another name before it numbers it.
                None => {
                    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
                    self.inventory.runtime.is_running && name.starts_with(b"new-")
                }
            };
            if !is_accounted_for {
                self.leftover(Leftover::Directory(id), path);
            }
        }
    }
}

/// Some of a snapshot's empty files, if it has lost bytes.
fn emptied_files(snapshotter: &Snapshotter, record: &BackendRecord) -> Option<Vec<Vec<u8>>> {
    if !record.committed || !snapshotter.format.is_readable() {
        return None;
    }
    let usage = usage::measure(&snapshotter.folder(record)?, record).ok()?;
    (usage.empty_files > 0 && usage.has_lost_bytes(record)).then_some(usage.suspect_files)
}

fn is_recent(path: &Path) -> bool {
    let written = path.symlink_metadata().and_then(|found| found.modified());
    written.is_ok_and(|written| written.elapsed().is_ok_and(|age| age < RECENT))
}
