//! All that a store holds, as it is on the disk: its databases, directories and blobs.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Digest, Result, Run,
    fs::disk::{self, ReadFailure},
    run::error,
};

use super::{backup::Backup, infer::Rebuilt, schema, stamp::Stamp};
use crate::{
    containerd::{
        Containerd,
        bolt::{self, Bucket, Database, Salvaged},
        content,
        discover::META_DB,
    },
    inventory::inferred::State,
    settings::Settings,
    snapshotter::{self, Snapshotter},
};

/// What stands in meta.db during a rebuild. It is no database, so containerd deletes nothing.
pub const FENCE: &[u8] = b"imgverify is rebuilding this database, or was cut off while it did.\n\
    Do not delete this file. Stop containerd, and run: imgverify repair --apply\n";

pub(super) struct Store {
    pub(super) root: PathBuf,
    pub(super) meta: DatabaseFile,
    pub(super) backends: Vec<Backend>,
    /// The snapshotters that meta.db has snapshots of, and whose folders were not found.
    pub(super) unfound: Vec<String>,
    pub(super) blobs: BTreeSet<Digest>,
    pub(super) backup: Option<Backup>,
    /// Whether a rebuild has begun. The databases are then the ones that it began with.
    pub(super) is_fenced: bool,
}

/// A snapshotter with its folder.
pub(super) struct Backend {
    pub(super) snapshotter: Snapshotter,
    pub(super) database: DatabaseFile,
    /// The numbers in its `snapshots` folder.
    pub(super) directories: BTreeSet<u64>,
}

pub(super) struct DatabaseFile {
    /// Where containerd has it.
    pub(super) path: PathBuf,
    /// Where it was read.
    pub(super) source: PathBuf,
    pub(super) root: Bucket,
    pub(super) transaction: u64,
    pub(super) state: State,
    /// A meta page that is bad, while the other one serves.
    pub(super) bad_meta_page: Option<u64>,
}

/// `path`, with `suffix` after its name.
pub fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = OsString::from(path);
    name.push(suffix);
    name.into()
}

/// Where a rebuild keeps the database `path` until the new one is in place.
pub fn old_file(path: &Path) -> PathBuf {
    beside(path, ".imgverify-old")
}

pub fn is_fence(path: &Path) -> bool {
    let mut head = [0; FENCE.len()];
    let read = disk::open_regular(path).and_then(|mut file| file.read_exact(&mut head));
    read.is_ok() && head == FENCE
}

impl Store {
    pub(super) fn read(containerd: &Containerd, settings: &Settings, run: &Run) -> Result<Self> {
        let path = containerd.root.join(META_DB);
        // A user may have deleted the fence, as the usual advice for an invalid database is.
        let is_fenced = is_fence(&path) || (!path.exists() && old_file(&path).exists());
        let source = if is_fenced { old_file(&path) } else { path.clone() };
        let meta = DatabaseFile::read(path, source)?;
        let backup = Backup::read(&containerd.root, run);

        let mut used = BTreeSet::new();
        for (_, namespace) in meta.root.bucket("v1").children() {
            for (name, records) in namespace.bucket("snapshots").children() {
                if !records.buckets.is_empty() {
                    used.insert(name);
                }
            }
        }
        let known_roots = backup.as_ref().map(Backup::snapshotter_roots).unwrap_or_default();
        if meta.state != State::Whole {
            used.extend(known_roots.keys().cloned());
        }
        let (mut backends, mut unfound) = (Vec::new(), Vec::new());
        for snapshotter in
            snapshotter::find_all(containerd, &settings.snapshotter, &used, &known_roots)?
        {
            let is_used = used.contains(&snapshotter.name);
            match Backend::read(&snapshotter, is_fenced)? {
                Some(backend) if is_used || backend.holds_anything() => backends.push(backend),
                None if is_used => unfound.push(snapshotter.name),
                _ => {}
            }
        }
        let blobs = content::files(&containerd.root).into_iter().collect();
        let root = containerd.root.clone();
        let mut store = Self { root, meta, backends, unfound, blobs, backup, is_fenced };
        if store.backup.is_none() && store.meta.state != State::Whole {
            store.backup = Backup::of_original(&store, run);
        }
        Ok(store)
    }

    /// The namespaces in meta.db.
    pub(super) fn namespaces(&self) -> impl Iterator<Item = (String, &Bucket)> {
        self.meta.root.bucket("v1").children()
    }

    pub(super) fn blob_stamp(&self, digest: Digest) -> Option<Stamp> {
        Stamp::of(&content::blob_path(&self.root, digest))
    }

    /// Becomes the store that `rebuilt` makes of it, by reading the files that were written for
    /// it. Says whether those hold what they should.
    pub(super) fn read_back(&mut self, rebuilt: &Rebuilt, suffix: &str) -> Result<bool> {
        let mut is_as_inferred = true;
        let backends = self.backends.iter_mut().map(|backend| &mut backend.database);
        for database in backends.chain([&mut self.meta]) {
            if let Some(new) = rebuilt.databases().find(|new| new.path == database.path) {
                *database = DatabaseFile::read(new.path.clone(), beside(&new.path, suffix))?;
                is_as_inferred &= database.state == State::Whole && database.root == new.root;
            }
        }
        for backend in &mut self.backends {
            backend.directories = backend.snapshotter.directories()?;
        }
        self.blobs = content::files(&self.root).into_iter().collect();
        self.is_fenced = false;
        Ok(is_as_inferred)
    }
}

impl Backend {
    fn read(snapshotter: &Snapshotter, is_fenced: bool) -> Result<Option<Self>> {
        let Some(root) = &snapshotter.root else { return Ok(None) };
        let path = root.join("metadata.db");
        let old = old_file(&path);
        let source = if is_fenced && old.exists() { old } else { path.clone() };
        let database = DatabaseFile::read(path, source)?;
        let directories = snapshotter.directories()?;
        Ok(Some(Self { snapshotter: snapshotter.clone(), database, directories }))
    }

    /// A snapshotter makes its folder when containerd starts, and its database at its first use.
    fn holds_anything(&self) -> bool {
        !self.directories.is_empty()
            || !self.records().buckets.is_empty()
            || !matches!(self.database.state, State::Whole | State::Gone | State::Empty)
    }

    pub(super) fn name(&self) -> &str {
        &self.snapshotter.name
    }

    pub(super) fn records(&self) -> &Bucket {
        schema::backend_records(&self.database.root)
    }

    /// Whether its directories and its database are understood well enough to be rebuilt.
    pub(super) fn can_be_rebuilt(&self) -> bool {
        self.snapshotter.format.writable
    }

    pub(super) fn folder(&self) -> &Path {
        self.database.path.parent().unwrap_or(Path::new("/"))
    }

    /// `snapshots/ID`.
    pub(super) fn directory(&self, id: u64) -> PathBuf {
        self.folder().join("snapshots").join(id.to_string())
    }
}

impl DatabaseFile {
    fn read(path: PathBuf, source: PathBuf) -> Result<Self> {
        let read = disk::open_regular(&source)
            .and_then(|file| Ok((file.metadata()?.len(), Database::read(&file)?)));
        let lost = || Database { root: Bucket::lost(), ..Database::default() };
        let (state, database) = match read {
            Ok((0, _)) => (State::Empty, lost()),
            Ok((_, database)) => (state_of(&database), database),
            Err(error) if disk::is_absence(&error) => (State::Gone, lost()),
            Err(error) if ReadFailure::of(&error).is_damage() => (State::Unreadable, lost()),
            Err(error) => return Err(error::reading(source)(error)),
        };
        let transaction = database.transaction.unwrap_or(0);
        let bad_meta_page = database.damage.iter().find(|own| own.survivable).map(|own| own.page);
        Ok(Self { path, source, root: database.root, transaction, state, bad_meta_page })
    }

    /// All that can be had of it, also behind its damaged pages.
    pub(super) fn salvage(&self) -> Result<Salvaged> {
        if matches!(self.state, State::Whole | State::Gone | State::Empty) {
            return Ok(Salvaged { root: self.root.clone(), strays: Vec::new() });
        }
        let salvage = |file: File| bolt::salvage(&SkipsBadSectors(&file), file.metadata()?.len());
        match disk::open_regular(&self.source).and_then(salvage) {
            Err(error) if ReadFailure::of(&error).is_damage() => {
                Ok(Salvaged { root: Bucket::lost(), strays: Vec::new() })
            }
            salvaged => salvaged.map_err(error::reading(&self.source)),
        }
    }
}

/// Reads a page that the disk cannot read as one that is absent.
struct SkipsBadSectors<'a>(&'a File);

impl bolt::Pages for SkipsBadSectors<'_> {
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        match bolt::Pages::read(self.0, offset, size) {
            Err(error) if ReadFailure::of(&error).is_damage() => Ok(None),
            read => read,
        }
    }
}

fn state_of(database: &Database) -> State {
    let mut damage = database.damage.clone();
    damage.retain(|page| !page.survivable);
    match database.transaction {
        None => State::NoHeader,
        Some(_) if damage.is_empty() => State::Whole,
        Some(_) if database.is_cut_short => State::CutShort,
        Some(_) => State::BadPages(damage),
    }
}
