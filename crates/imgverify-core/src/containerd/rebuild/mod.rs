//! Finds out whether a store's databases are lost, damaged or out of step, and infers new ones
//! from all that is left. Nothing here writes to the store.
//!
//! | Step | File |
//! |---|---|
//! | Read both kinds of database, and list the directories and blobs | `store.rs` |
//! | Hold them against each other | `diagnose.rs` |
//! | If they are sound, keep names and directories in the cache | `backup.rs` |
//! | If not, infer the records of images, snapshots, containers and blobs | `infer.rs` |

mod backup;
mod births;
mod blobs;
mod containers;
mod cri;
mod diagnose;
mod documents;
mod images;
mod infer;
mod layers;
pub(super) mod schema;
mod snapshots;
mod stale;
mod stamp;
mod store;
mod sweep;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use imgverify_engine::{Digest, Result, Run};

use self::{diagnose::Diagnosis, documents::Documents, store::Store};
use super::{Containerd, bolt::Bucket, content, discover::META_DB, gc};
use crate::{
    inventory::{
        inferred::Inferred,
        records::{Backend, Records},
    },
    settings::Settings,
    snapshotter::Snapshotter,
};

pub use self::{
    infer::{Hashing, Rebuilt},
    stale::StaleLayer,
    store::{FENCE, beside, is_fence, old_file},
};
/// containerd changes its databases and folders one after another, as a rule within this time.
const STEP: Duration = Duration::from_millis(250);
/// A collection, or a commit on a slow disk, can take this many steps.
const SLOW_STEPS: usize = 16;

/// By diff ID, the blobs that the manifests in the store `root` name for that layer.
pub(crate) fn layer_blobs(root: &Path) -> BTreeMap<Digest, BTreeSet<Digest>> {
    let documents = Documents::read(root, &content::files(root).into_iter().collect());
    let mut blobs: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for layer in documents.manifests().flat_map(|(_, manifest)| &manifest.layers) {
        blobs.entry(layer.diff_id).or_default().insert(layer.blob);
    }
    blobs
}

/// A store's files, and what is wrong with them.
pub struct Survey {
    store: Store,
    diagnosis: Diagnosis,
}

/// Why something that has no record may still be wanted.
pub enum Doubt {
    Faulty,
    /// A database works from its other meta page.
    LostTransaction,
    LaterSchema,
    /// meta.db has snapshots of this snapshotter, whose database was not found.
    Unfound(String),
}

/// A file or directory that containerd may change or delete if it starts on a faulty store.
pub struct AtRisk {
    pub path: PathBuf,
    /// Its path below a containerd root that holds a copy.
    pub in_copy: PathBuf,
    pub is_database: bool,
}

impl Survey {
    /// A fault counts only if it lasts: a busy daemon has many for a moment.
    pub fn take(containerd: &Containerd, settings: &Settings, run: &Run) -> Result<Self> {
        let mut survey = Self::of_stopped(containerd, settings, run)?;
        // Discovery reads a store only if it has no daemon. One that the user named may have one.
        let steps = match containerd.daemon {
            Some(_) => SLOW_STEPS,
            None => usize::from(!containerd.location.discovered),
        };
        for _ in 0..steps {
            if !survey.diagnosis.may_pass() {
                break;
            }
            thread::sleep(STEP);
            run.proceed()?;
            let earlier = survey.diagnosis;
            survey = Self::of_stopped(containerd, settings, run)?;
            survey.diagnosis.retain_lasting(&earlier);
        }
        Ok(survey)
    }

    /// Like [`take`](Self::take), for a store that nothing is changing.
    pub fn of_stopped(containerd: &Containerd, settings: &Settings, run: &Run) -> Result<Self> {
        let store = Store::read(containerd, settings, run)?;
        Ok(Self { diagnosis: diagnose::diagnose(&store, containerd.daemon.is_some()), store })
    }

    pub fn is_sound(&self) -> bool {
        self.diagnosis.is_sound()
    }

    /// Absent only if all databases were read, are understood, and agree.
    pub fn doubt(&self) -> Option<Doubt> {
        if !self.is_sound() {
            Some(Doubt::Faulty)
        } else if !self.bad_meta_pages().is_empty() {
            Some(Doubt::LostTransaction)
        } else if !schema::is_known(self.meta()) {
            Some(Doubt::LaterSchema)
        } else {
            self.store.unfound.first().cloned().map(Doubt::Unfound)
        }
    }

    /// The name of an image whose label lets the next collection remove it.
    pub fn expired_image(&self) -> Option<String> {
        let now = jiff::Timestamp::now();
        let mut images =
            self.store.namespaces().flat_map(|(_, own)| own.bucket("images").children());
        let (name, _) = images.find(|(_, image)| gc::expiry(image).is_some_and(|end| end < now))?;
        Some(name)
    }

    pub(super) fn meta(&self) -> &Bucket {
        &self.store.meta.root
    }

    /// The snapshotters whose folders were found, with their databases.
    pub(super) fn backends(&self) -> impl Iterator<Item = (&Snapshotter, &Bucket)> {
        let backends = self.store.backends.iter();
        backends.map(|own| (&own.snapshotter, &own.database.root))
    }

    /// Each database that has a bad meta page and works from the other, with that page's number.
    pub(super) fn bad_meta_pages(&self) -> Vec<(PathBuf, u64)> {
        let backends = self.store.backends.iter().map(|backend| &backend.database);
        let databases = [&self.store.meta].into_iter().chain(backends);
        databases.filter_map(|own| Some((own.path.clone(), own.bad_meta_page?))).collect()
    }

    /// Each database, with the number of its last transaction.
    pub(super) fn transactions(&self) -> Vec<(PathBuf, u64)> {
        let backends = self.store.backends.iter().map(|backend| &backend.database);
        let databases = [&self.store.meta].into_iter().chain(backends);
        databases.map(|own| (own.path.clone(), own.transaction)).collect()
    }

    /// Keeps the names of the images and the directory of each snapshot in the run's cache.
    pub(super) fn back_up(&self, run: &Run) {
        backup::write(&self.store, run);
    }

    /// Must come before blobs are replaced in a store that is not sound, or their names are lost.
    pub fn expect_new_blobs(&self, run: &Run) {
        backup::expect_replacement(&self.store, run);
    }

    /// The paths of the databases. meta.db is the first.
    pub fn databases(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.store.meta.path.clone()];
        paths.extend(self.store.backends.iter().map(|backend| backend.database.path.clone()));
        paths
    }

    /// The snapshotters whose folders were found.
    pub(super) fn snapshotters(&self) -> impl Iterator<Item = &Snapshotter> {
        self.store.backends.iter().map(|backend| &backend.snapshotter)
    }

    /// Infers the databases that the store should have.
    pub fn infer(
        &self,
        containerd: &Containerd,
        settings: &Settings,
        run: &Run,
        hashing: Hashing,
    ) -> Result<Rebuilt> {
        infer::infer(&self.store, &self.diagnosis, containerd, settings, run, hashing)
    }

    /// The records that a rebuild would write, for a scan to go by.
    pub(super) fn inferred_records(
        &self,
        containerd: &Containerd,
        settings: &Settings,
        run: &Run,
    ) -> Result<Records> {
        let rebuilt = self.infer(containerd, settings, run, Hashing::Later)?;
        let mut records = Records::of(&rebuilt.meta.root);
        for backend in &self.store.backends {
            let new = rebuilt.backends.iter().find(|new| new.path == backend.database.path);
            let root = new.map_or(&backend.database.root, |new| &new.root);
            records
                .backends
                .insert(backend.name().into(), Backend::of(root, &backend.database.path));
        }
        let stale = self.stale_layers(containerd, &rebuilt)?.unwrap_or_default();
        let mut databases: Vec<_> = rebuilt.databases().map(|new| new.path.clone()).collect();
        databases.reverse();
        records.inferred = Some(Arc::new(Inferred {
            faults: self.diagnosis.faults.clone(),
            databases,
            unrecorded: rebuilt.unrecorded,
            losses: rebuilt.losses,
            refusal: rebuilt.refusal,
            is_in_use: containerd.is_in_use(&self.databases()),
            stale_layers: stale.iter().map(|layer| layer.diff_id).collect(),
        }));
        Ok(records)
    }

    /// The databases, the blobs, and the directories that either database lacks. The digest is
    /// of those blobs and directories.
    pub fn at_risk(&self) -> (Digest, Vec<AtRisk>) {
        let store = &self.store;
        let mut items = Vec::new();
        let mut add = |path: PathBuf, in_copy: PathBuf, is_database| {
            if path.symlink_metadata().is_ok() {
                items.push(AtRisk { path, in_copy, is_database });
            }
        };
        add(store.meta.source.clone(), META_DB.into(), true);
        let mut contents = String::new();
        for digest in store.blobs.iter().copied() {
            add(
                content::blob_path(&store.root, digest),
                content::blob_path(Path::new(""), digest),
                false,
            );
            contents += &digest.hex();
        }
        for backend in &store.backends {
            let home = PathBuf::from(format!("io.containerd.snapshotter.v1.{}", backend.name()));
            add(backend.database.source.clone(), home.join("metadata.db"), true);
            let mut recorded = HashSet::new();
            if self.diagnosis.trusts(&store.meta.path) {
                recorded.extend(
                    backend.records().buckets.values().filter_map(|own| own.unsigned("id")),
                );
            }
            for id in backend.directories.iter().filter(|id| !recorded.contains(id)) {
                let directory = backend.directory(*id);
                contents +=
                    &format!(" {id}:{}", stamp::Stamp::of(&directory).map_or(0, |own| own.born));
                add(directory, home.join(format!("snapshots/{id}")), false);
            }
        }
        (Digest::of(contents.as_bytes()), items)
    }

    /// The layers whose records a running daemon can remove, if that cures the store with no loss.
    pub fn stale_layers(
        &self,
        containerd: &Containerd,
        rebuilt: &Rebuilt,
    ) -> Result<Option<Vec<StaleLayer>>> {
        if let Some(daemon) = &containerd.daemon
            && let Some(layers) = stale::find(&self.store, &self.diagnosis, rebuilt)
            && stale::are_lost_to(daemon, &layers)?
        {
            return Ok(Some(layers));
        }
        Ok(None)
    }

    /// Has the daemon remove what [`stale_layers`](Self::stale_layers) gave.
    pub fn remove_layers(&self, containerd: &Containerd, layers: &[StaleLayer]) -> Result<()> {
        containerd.daemon.as_ref().map_or(Ok(()), |daemon| stale::remove(daemon, layers))
    }

    /// Reads the files that were written for `rebuilt`, each beside its database with `suffix`.
    /// Says whether they hold what was inferred, and agree with each other and with the disk.
    pub fn verify(mut self, rebuilt: &Rebuilt, suffix: &str) -> Result<bool> {
        let is_as_inferred = self.store.read_back(rebuilt, suffix)?;
        Ok(is_as_inferred && diagnose::diagnose(&self.store, false).is_sound())
    }
}
