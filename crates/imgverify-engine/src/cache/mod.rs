//! The cache: small checksummed files, each replaced atomically.
//!
//! This module knows how files are kept, and not what they hold. `layer::cached` and
//! `layer::headers` have the entries of layers and blobs, and [`intact`] has the record that `--new`
//! reads. docs/reference.md gives the format.

mod boot_repairs;
mod folder;
pub mod holders;
pub mod intact;
pub mod pending;
pub mod record;

use std::{
    collections::BTreeSet,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use self::{
    folder::{Folder, Listed},
    holders::Holders,
    record::{Decoder, Encoder},
};
use crate::{Digest, Error, run::error};

/// No entry is added once the entries take this many bytes.
const BOUND: u64 = 1 << 30;
/// Above this, the entries that no store needs any more are removed.
const PRUNE_ABOVE: u64 = BOUND / 4 * 3;

/// The name of one file of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    /// The file list of the layer with this diff ID.
    Layer(Digest),
    /// The tar headers of the layer with this diff ID.
    Headers(Digest),
    /// What the compressed blob with this digest decodes to.
    Blob(Digest),
    /// The snapshots and blobs that were found intact.
    Intact,
    /// The images and snapshots of the store whose path has this digest.
    Store(Digest),
    /// Which store needs which entries.
    Holders,
    /// The damage in the archives of a node. The digest is that of their place.
    Archives(Digest),
    /// What the repairs at boot have done to one store.
    BootRepairs(Digest),
}

impl Key {
    fn name(self) -> String {
        match self {
            Self::Layer(diff_id) => format!("{}.layer", diff_id.hex()),
            Self::Headers(diff_id) => format!("{}.headers", diff_id.hex()),
            Self::Blob(digest) => format!("{}.blob", digest.hex()),
            Self::Intact => "intact".into(),
            Self::Holders => "holders".into(),
            Self::Store(path) => format!("{}.store", path.hex()),
            Self::Archives(place) => format!("{}.archives", place.hex()),
            Self::BootRepairs(store) => format!("{}.repairs", store.hex()),
        }
    }

    /// The digest in the name of a layer's or a blob's file.
    fn digest_in(name: &str) -> Option<Digest> {
        match name.split_once('.')? {
            (hex, "layer" | "headers" | "blob") => Digest::from_hex(hex),
            _ => None,
        }
    }
}

/// What came of looking for one file.
#[derive(Debug, PartialEq, Eq)]
pub enum Lookup<T> {
    Found(T),
    Absent,
    /// It cannot be read, or is not what was written.
    Damaged,
}

impl<T> Lookup<T> {
    pub fn found(self) -> Option<T> {
        match self {
            Self::Found(value) => Some(value),
            Self::Absent | Self::Damaged => None,
        }
    }
}

/// One run's handle on a cache. The folder is opened, and made if need be, at its first use.
///
/// Nothing here ends a run: a node with a full disk is one that most needs its scan.
#[derive(Debug, Default)]
pub struct Cache {
    path: PathBuf,
    /// It holds nothing if the folder cannot be made, read or trusted.
    folder: OnceLock<Option<Folder>>,
    failure: OnceLock<Error>,
    unsynced: AtomicBool,
    /// The bytes that the entries take. It is counted when the first one is added.
    size: OnceLock<AtomicU64>,
}

impl Cache {
    pub(crate) fn new(path: &Path) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    /// The first thing that has kept this run from using or writing the cache.
    pub fn failure(&self) -> Option<&Error> {
        self.folder();
        self.failure.get()
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Where the file `key` is, for a message.
    pub fn locate(&self, key: Key) -> PathBuf {
        self.path.join(folder::VERSION).join(key.name())
    }

    fn folder(&self) -> Option<&Folder> {
        let open = || {
            let folder = Folder::open(&self.path).map_err(|error| self.fail(error)).ok()?;
            if let Err(source) = folder.check_writable(&Key::Intact.name()) {
                self.fail(error::writing(&self.path)(source));
            }
            Some(folder)
        };
        self.folder.get_or_init(open).as_ref()
    }

    /// Keeps other runs from changing a record until the second value is dropped.
    fn lock(&self) -> Option<(&Folder, OwnedFd)> {
        let folder = self.folder()?;
        let lock = folder.lock().map_err(|source| self.fail(error::writing(&self.path)(source)));
        Some((folder, lock.ok()?))
    }

    fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
    }

    /// Reads the file `key`. What `decode` gives is only returned if the checksum holds.
    pub fn read<T>(
        &self,
        key: Key,
        decode: impl FnOnce(&mut Decoder) -> io::Result<T>,
    ) -> Lookup<T> {
        let Some(folder) = self.folder() else { return Lookup::Absent };
        let name = key.name();
        let decoded = folder.open_file(&name).and_then(|file| {
            let mut decoder = Decoder::new(file, &name)?;
            let value = decode(&mut decoder)?;
            decoder.finish()?;
            Ok(value)
        });
        match decoded {
            Ok(value) => Lookup::Found(value),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Lookup::Absent,
            Err(_) => Lookup::Damaged,
        }
    }

    /// Writes the file `key`, in place of any other, and says whether it could. A reader sees the
    /// old file or the new one.
    pub fn write(&self, key: Key, encode: impl FnOnce(&mut Encoder<'_>) -> io::Result<()>) -> bool {
        let Some(folder) = self.folder() else { return false };
        let name = key.name();
        let is_entry = matches!(key, Key::Layer(_) | Key::Headers(_) | Key::Blob(_));
        let written = folder.replace(&name, |file| {
            let mut encoder = Encoder::new(file, &name)?;
            encode(&mut encoder)?;
            encoder.finish()?;
            if !is_entry {
                // A record changes often, and syncing a whole filesystem is costly on a busy node.
                return file.sync_data();
            }
            self.size(folder)
                .fetch_add(folder::room_for(file.metadata()?.len()), Ordering::Relaxed);
            Ok(())
        });
        let written = if is_entry {
            self.unsynced.store(true, Ordering::Relaxed);
            written
        } else {
            written.and_then(|()| folder.sync_names())
        };
        written.map_err(|source| self.fail(error::writing(self.locate(key))(source))).is_ok()
    }

    /// Writes the file `key` unless it is there and sound: its name decides what it holds.
    pub(crate) fn keep(&self, key: Key, encode: impl FnOnce(&mut Encoder<'_>) -> io::Result<()>) {
        let Some(folder) = self.folder() else { return };
        match self.read(key, Decoder::skip_to_checksum) {
            Lookup::Found(()) => {}
            Lookup::Absent if self.size(folder).load(Ordering::Relaxed) >= BOUND => {
                let problem = "it has reached its bound of 1 GiB; delete it if no node with discarded layers relies on it";
                self.fail(error::input(self.path.display(), problem));
            }
            Lookup::Absent | Lookup::Damaged => {
                self.write(key, encode);
            }
        }
    }

    /// Whether [`keep`](Self::keep) would write the file `key`.
    pub(crate) fn would_keep(&self, key: Key) -> bool {
        let Some(folder) = self.folder() else { return false };
        self.read(key, Decoder::skip_to_checksum) != Lookup::Found(())
            && self.failure().is_none()
            && self.size(folder).load(Ordering::Relaxed) < BOUND
    }

    /// The keys of the records of stores.
    pub fn stores(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        if let Some(folder) = self.folder() {
            let _ = folder.list(|file| {
                keys.extend(
                    file.name.strip_suffix(".store").and_then(Digest::from_hex).map(Key::Store),
                );
            });
        }
        keys
    }

    fn size(&self, folder: &Folder) -> &AtomicU64 {
        self.size.get_or_init(|| {
            let mut size = 0u64;
            let _ = folder.list(|file| size = size.saturating_add(size_as_entry(&file)));
            size.into()
        })
    }

    /// Puts what this run wrote on the disk, so that a power loss does not take it.
    pub fn sync(&self) {
        if let Some(folder) = self.folder()
            && self.unsynced.swap(false, Ordering::Relaxed)
            && let Err(source) = folder.sync()
        {
            self.fail(error::writing(&self.path)(source));
        }
    }

    /// Lets `update` say which entries are needed. If the cache is large, removes those that are not.
    pub fn prune(&self, update: impl FnOnce(&mut Holders)) {
        let Some((folder, _lock)) = self.lock() else { return };
        let mut holders = Holders::load(self);
        update(&mut holders);

        let released_entry = |file: &Listed| {
            Key::digest_in(&file.name).filter(|entry| holders.released.contains(entry))
        };
        let (mut size, mut files) = (0u64, Vec::new());
        let listed = folder.list(|file| {
            size = size.saturating_add(size_as_entry(&file));
            if file.is_left_over() || released_entry(&file).is_some() {
                files.push(file);
            }
        });
        if listed.is_err() {
            return;
        }
        let mut still_released = BTreeSet::new();
        for file in &files {
            if file.is_left_over() {
                folder.remove(&file.name);
            } else if let Some(entry) = released_entry(file) {
                if size > PRUNE_ABOVE {
                    folder.remove(&file.name);
                    size = size.saturating_sub(file.size);
                } else {
                    still_released.insert(entry);
                }
            }
        }
        let has_changed = holders.has_changed || holders.released != still_released;
        holders.released = still_released;
        if has_changed && !self.write(Key::Holders, |out| holders.encode(out)) {
            // The old record may release what is needed again, and a removal needs no free space.
            folder.remove(&Key::Holders.name());
        }
    }
}

fn size_as_entry(file: &Listed) -> u64 {
    if Key::digest_in(&file.name).is_some() { file.size } else { 0 }
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        os::unix::fs::{MetadataExt, PermissionsExt},
    };

    use super::*;

    fn key(name: &str) -> Key {
        Key::Layer(Digest::of(name.as_bytes()))
    }

    fn put(cache: &Cache, name: &str) {
        cache.keep(key(name), |out| out.bytes(name.as_bytes()));
    }

    fn get(cache: &Cache, name: &str) -> Lookup<Vec<u8>> {
        cache.read(key(name), Decoder::bytes)
    }

    #[test]
    fn every_flipped_cut_or_added_byte_is_noticed_and_mended() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path());
        assert_eq!(get(&cache, "a"), Lookup::Absent);
        put(&cache, "a");
        let file = cache.locate(key("a"));
        let sound = fs::read(&file).unwrap();

        let mut damaged = vec![[&sound[..], b"x"].concat()];
        for at in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[at] ^= 0x40;
            damaged.extend([flipped, sound[..at].to_vec()]);
        }
        for bytes in damaged {
            fs::write(&file, &bytes).unwrap();
            assert_eq!(get(&cache, "a"), Lookup::Damaged, "{bytes:?}");
            put(&cache, "a");
            assert_eq!(get(&cache, "a"), Lookup::Found(b"a".to_vec()));
        }
    }

    #[test]
    fn a_file_under_another_name_or_of_another_type_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path());
        put(&cache, "a");
        fs::copy(cache.locate(key("a")), cache.locate(key("copy"))).unwrap();
        std::os::unix::fs::symlink(cache.locate(key("a")), cache.locate(key("link"))).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, cache.locate(key("fifo")), 0o600.into()).unwrap();
        fs::create_dir(cache.locate(key("folder"))).unwrap();
        for name in ["copy", "link", "fifo", "folder"] {
            assert_eq!(get(&cache, name), Lookup::Damaged, "{name}");
            put(&cache, name);
            assert_eq!(get(&cache, name), Lookup::Found(name.into()));
        }
        assert_eq!(get(&cache, "a"), Lookup::Found(b"a".to_vec()));
    }

    #[test]
    fn it_is_private_and_refuses_a_folder_that_others_can_write() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/cache");
        let cache = Cache::new(&path);
        put(&cache, "a");
        let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
        let files = path.join("v1");
        assert_eq!(
            [mode(&path), mode(&files), mode(&cache.locate(key("a")))],
            [0o700, 0o700, 0o600]
        );

        fs::set_permissions(&files, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(Cache::new(&path).failure().is_none());
        assert_eq!(mode(&files), 0o700);

        fs::set_permissions(&files, fs::Permissions::from_mode(0o777)).unwrap();
        let open_to_all = Cache::new(&path);
        assert_eq!(get(&open_to_all, "a"), Lookup::Absent);
        let error = open_to_all.failure().unwrap().to_string();
        assert!(error.contains("other users can write"), "{error}");
    }

    #[test]
    fn a_reader_never_sees_half_of_a_write() {
        let folder = tempfile::tempdir().unwrap();
        let body = vec![7; 200_000];
        let write = || assert!(Cache::new(folder.path()).write(key("a"), |out| out.bytes(&body)));
        write();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for _ in 0..10 {
                        write();
                        assert!(
                            get(&Cache::new(folder.path()), "a") == Lookup::Found(body.clone())
                        );
                    }
                });
            }
        });
        assert_eq!(folder.path().join("v1").read_dir().unwrap().count(), 1);
    }

    #[test]
    fn pruning_spares_what_another_store_holds() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path());
        let names = ["shared", "own", "awaited"];
        names.iter().for_each(|name| put(&cache, name));
        let large = fs::File::options().write(true).open(cache.locate(key("awaited"))).unwrap();
        large.set_len(BOUND).unwrap();
        let [partial, foreign] = ["v1/partial-1", "v1/notes"].map(|name| folder.path().join(name));
        for path in [&partial, &foreign] {
            fs::File::create(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }

        let scan = |store: u8, names: &[&str]| {
            let digests = names.iter().map(|name| Digest::of(name.as_bytes()));
            let holds = digests.map(|entry| holders::Hold { chain_id: entry, entry }).collect();
            cache.prune(|holders| holders.hold([store; 32], holds, |_| true));
        };
        let left = || names.map(|name| cache.locate(key(name)).exists());
        scan(1, &["shared", "own"]);
        scan(2, &["shared"]);
        assert_eq!(left(), [true, true, true]);
        scan(1, &[]);
        assert_eq!(left(), [true, false, true]);
        scan(2, &[]);
        assert_eq!(left(), [false, false, true]);
        assert_eq!([partial.exists(), foreign.exists()], [false, true]);
    }
}
