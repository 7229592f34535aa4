//! The folder of `--cache`: small checksummed files, each replaced atomically.
//!
//! This module knows how files are kept, and not what they hold. `layer::cached` has the entries
//! of layers and blobs, and [`intact`] has the record that `--new` reads. docs/cache.md gives the format.

mod folder;
pub(crate) mod intact;
pub(crate) mod record;

use std::{
    collections::HashSet,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use self::{
    folder::Folder,
    record::{Decoder, Encoder},
};
use crate::{Digest, Error, error};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long something stays in the cache after its last use.
const RETENTION: Duration = DAY.saturating_mul(30);

/// The name of one file of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    /// The file list of the layer with this diff ID.
    Layer(Digest),
    /// What the compressed blob with this digest decodes to.
    Blob(Digest),
    /// The snapshots and blobs that were found intact.
    Intact,
}

impl Key {
    fn name(self) -> String {
        match self {
            Self::Layer(diff_id) => format!("{}.layer", diff_id.hex()),
            Self::Blob(digest) => format!("{}.blob", digest.hex()),
            Self::Intact => "intact".into(),
        }
    }

    /// The digest in the name of a layer's or a blob's file.
    fn digest_in(name: &str) -> Option<Digest> {
        Digest::from_hex(name.strip_suffix(".layer").or(name.strip_suffix(".blob"))?)
    }
}

/// What came of looking for one file.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Lookup<T> {
    Found(T),
    Absent,
    /// It cannot be read, or is not what was written.
    Damaged,
}

impl<T> Lookup<T> {
    pub(crate) fn found(self) -> Option<T> {
        match self {
            Self::Found(value) => Some(value),
            Self::Absent | Self::Damaged => None,
        }
    }
}

/// One run's handle on a cache. The folder is opened, and made if need be, at its first use.
///
/// Nothing here ends a run: a node with a full disk is one that most needs its scan.
#[derive(Debug)]
pub(crate) struct Cache {
    path: PathBuf,
    /// It holds nothing if the folder cannot be made, read or trusted.
    folder: OnceLock<Option<Folder>>,
    failure: OnceLock<Error>,
    unsynced: AtomicBool,
}

impl Cache {
    pub(crate) fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            folder: OnceLock::new(),
            failure: OnceLock::new(),
            unsynced: AtomicBool::new(false),
        }
    }

    /// The first thing that has kept this run from using or writing the cache.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.folder();
        self.failure.get()
    }

    /// Where the file `key` is, for a message.
    pub(crate) fn locate(&self, key: Key) -> PathBuf {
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
    pub(crate) fn read<T>(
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
    pub(crate) fn write(
        &self,
        key: Key,
        encode: impl FnOnce(&mut Encoder<'_>) -> io::Result<()>,
    ) -> bool {
        let Some(folder) = self.folder() else { return false };
        let name = key.name();
        let written = folder.replace(&name, |file| {
            let mut encoder = Encoder::new(file, &name)?;
            encode(&mut encoder)?;
            encoder.finish()?;
            // This one changes often, and syncing a whole filesystem is costly on a busy node.
            if key == Key::Intact { file.sync_data() } else { Ok(()) }
        });
        let written = if key == Key::Intact {
            written.and_then(|()| folder.sync_names())
        } else {
            self.unsynced.store(true, Ordering::Relaxed);
            written
        };
        written.map_err(|source| self.fail(error::writing(self.locate(key))(source))).is_ok()
    }

    /// Writes the file `key` unless it is there and sound: its name decides what it holds.
    pub(crate) fn keep(&self, key: Key, encode: impl FnOnce(&mut Encoder<'_>) -> io::Result<()>) {
        if self.read(key, Decoder::skip_to_checksum) != Lookup::Found(()) {
            self.write(key, encode);
        } else if let Some(folder) = self.folder() {
            folder.touch(&key.name());
        }
    }

    /// Puts what this run wrote on the disk, so that a power loss does not take it.
    pub(crate) fn sync(&self) {
        if let Some(folder) = self.folder()
            && self.unsynced.swap(false, Ordering::Relaxed)
            && let Err(source) = folder.sync()
        {
            self.fail(error::writing(&self.path)(source));
        }
    }

    /// Marks the entries of `in_use`, which are diff IDs and blob digests, as used today, and
    /// removes those that no run has used for 30 days.
    pub(crate) fn prune(&self, in_use: &HashSet<Digest>) {
        self.prune_at(in_use, SystemTime::now());
    }

    fn prune_at(&self, in_use: &HashSet<Digest>, now: SystemTime) {
        let Some(folder) = self.folder() else { return };
        for (name, changed) in folder.list().unwrap_or_default() {
            let age = now.duration_since(changed).unwrap_or_default();
            if age < DAY {
                continue;
            }
            match Key::digest_in(&name) {
                Some(digest) if in_use.contains(&digest) => folder.touch(&name),
                Some(_) if age > RETENTION => folder.remove(&name),
                // A run that was killed left it.
                None if name.starts_with(folder::PARTIAL) => folder.remove(&name),
                _ => {}
            }
        }
    }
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
    fn pruning_takes_only_its_own_files_that_are_long_unused() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path());
        put(&cache, "used");
        put(&cache, "unused");
        let [partial, foreign] = ["v1/partial-1", "v1/notes"].map(|name| folder.path().join(name));
        fs::write(&partial, "").unwrap();
        fs::write(&foreign, "").unwrap();
        // A copy that keeps old times must not lose its entries on arrival.
        let unused = fs::File::open(cache.locate(key("unused"))).unwrap();
        unused.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let in_use = HashSet::from([Digest::of(b"used")]);
        let left_after = |days: u32| {
            cache.prune_at(&in_use, SystemTime::now() + DAY * days);
            [&cache.locate(key("used")), &cache.locate(key("unused")), &partial, &foreign]
                .map(|path| path.exists())
        };
        assert_eq!(left_after(0), [true, true, true, true]);
        assert_eq!(left_after(29), [true, true, false, true]);
        assert_eq!(left_after(31), [true, false, false, true]);
    }
}
