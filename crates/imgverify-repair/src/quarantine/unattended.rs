//! The safeguards of a repair that nobody watches: a bound on the quarantine, and a record of what
//! was mended, so that a failing disk is not patched over for ever.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use imgverify_core::{inventory::records::Time, invocation::Invocation, settings::Settings};
use imgverify_engine::{
    Digest, Result,
    fs::disk::{self, links},
    report::{repair::Advice, text},
    run::error,
};

use super::Quarantine;
use crate::{apply::write, plan::work::SnapshotJob, quarantine};

/// In a run's folder in the quarantine: the [`Key`] of each thing that it mended, in hex, one to a line.
const MENDED: &str = "mended";
/// The default limit is this many bytes, or this part of the store's filesystem if that is less.
const DEFAULT_LIMIT: u64 = 1 << 30;
const DEFAULT_PARTS: u64 = 20;
/// No repair writes a longer record, so a longer one is not read to its end.
const LONGEST_RECORD: u64 = 256 << 20;

/// The settings of [`Node::repair_unattended`](crate::Node::repair_unattended).
#[derive(Clone, Debug, Default)]
pub struct Unattended {
    quarantine_limit: Option<u64>,
}

impl Unattended {
    /// Bounds the space that the quarantine takes, with the folders of all earlier runs. The
    /// default is 1 GiB, or a twentieth of the store's filesystem if that is less.
    #[must_use]
    pub fn quarantine_limit(mut self, bytes: u64) -> Self {
        self.quarantine_limit = Some(bytes);
        self
    }

    /// How many more bytes `quarantine` may take, for the store in `root`.
    pub(crate) fn room(&self, root: &Path, quarantine: &Path) -> Result<u64> {
        let used = links::enter(quarantine).map_or(0, |top| write::tree_size(top.as_fd(), b"."));
        Ok(self.limit(root)?.saturating_sub(used))
    }

    fn limit(&self, root: &Path) -> Result<u64> {
        if let Some(limit) = self.quarantine_limit {
            return Ok(limit);
        }
        let filesystem = rustix::fs::statvfs(root).map_err(error::reading(root))?;
        match filesystem.f_blocks.saturating_mul(filesystem.f_frsize) {
            // A tmpfs with no bound says so.
            0 => Ok(DEFAULT_LIMIT),
            size => Ok(DEFAULT_LIMIT.min(size / DEFAULT_PARTS)),
        }
    }
}

pub(crate) fn blame_the_disk(settings: &Settings, locations: &[String]) -> Advice {
    Advice::new(
        format!(
            "the repair leaves some damage, because {} went bad again after an earlier one: the disk is probably failing",
            text::some_of(locations, 3)
        ),
        vec![
            "read the kernel log and the disk's SMART data, and replace the disk if it is at fault"
                .into(),
            "if it is sound, find what changes these files, such as an antivirus or a clean-up job"
                .into(),
            Invocation::of(settings).apply().to_string(),
        ],
    )
}

pub(crate) fn empty_the_quarantine(settings: &Settings, quarantine: &Path) -> Advice {
    Advice::new(
        format!(
            "some damage is left, because the quarantine {} has no room for it",
            quarantine.display()
        ),
        vec![
            "look at what its folders hold, which may be evidence, and move or delete them".into(),
            format!("or repair with no limit: {}", Invocation::of(settings).apply()),
        ],
    )
}

/// Stands for one unpacking of a path, or one import of a blob, however the store is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(u64);

impl Key {
    pub(crate) fn of_path(job: &SnapshotJob, path: &[u8]) -> Self {
        let SnapshotJob { layer, id, created, .. } = job;
        Self::of(&[format!("path {layer} {id} {created} ").as_bytes(), path].concat())
    }

    /// The blob that has just been put at `path`: as that very file, and as one that is gone again.
    pub(crate) fn of_mended_blob(digest: Digest, imported: Time, path: &Path) -> [Self; 2] {
        [BlobFile::at(path), None].map(|file| Self::of_blob(digest, imported, file))
    }

    fn of_blob(digest: Digest, imported: Time, file: Option<BlobFile>) -> Self {
        let (inode, born) = file.map_or((0, 0), |file| (file.inode, file.born));
        Self::of(format!("blob {digest} {imported} {inode} {born}").as_bytes())
    }

    fn of(name: &[u8]) -> Self {
        let mut start = [0; 8];
        start.copy_from_slice(&blake3::hash(name).as_bytes()[..8]);
        Self(u64::from_be_bytes(start))
    }
}

/// Tells a blob's file from one that a later import has put in its place.
#[derive(Clone, Copy)]
struct BlobFile {
    inode: u64,
    /// 0 if the filesystem does not say.
    born: Time,
}

impl BlobFile {
    fn at(path: &Path) -> Option<Self> {
        let file = path.symlink_metadata().ok()?;
        file.is_file().then(|| Self { inode: file.ino(), born: time(file.created()) })
    }
}

fn time(time: io::Result<SystemTime>) -> Time {
    let since_epoch = time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since_epoch.unwrap_or_default().as_nanos().try_into().unwrap_or(0)
}

/// What earlier unattended repairs mended.
pub(crate) struct History {
    /// Each with the time at which its record was last written. Sorted.
    keys: Vec<(Key, Time)>,
}

impl History {
    pub(crate) fn read(quarantine: &Path) -> Result<Self> {
        let mut keys = Vec::new();
        let top = match links::open_directory(quarantine) {
            Ok(top) => top,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self { keys }),
            Err(error) => return Err(error::reading(quarantine)(error)),
        };
        for name in disk::names(&top).map_err(error::reading(quarantine))? {
            // The folder of a repair that a person ran has no record.
            let Ok(run) = write::open_directory(&top, &name) else { continue };
            let Ok((file, _)) = disk::open_file(run, MENDED.as_bytes()) else { continue };
            let written = time(file.metadata().and_then(|file| file.modified()));
            for line in BufReader::new(file.take(LONGEST_RECORD)).lines() {
                // A power cut can leave the end of the record torn.
                let Ok(line) = line else { break };
                if let Ok(key) = u64::from_str_radix(&line, 16) {
                    keys.push((Key(key), written));
                }
            }
        }
        keys.sort_unstable();
        Ok(Self { keys })
    }

    pub(crate) fn has_path(&self, job: &SnapshotJob, path: &[u8]) -> bool {
        if self.keys.is_empty() {
            return false;
        }
        let undated = Key::of(&[format!("{} {} ", job.layer, job.id).as_bytes(), path].concat());
        self.has(Key::of_path(job, path), undated, job.created)
    }

    /// `path` is where the blob's file should be.
    pub(crate) fn has_blob(&self, digest: Digest, imported: Time, path: &Path) -> bool {
        let file = BlobFile::at(path);
        let made = file.map_or(imported, |file| imported.max(file.born));
        self.has(Key::of_blob(digest, imported, file), Key::of(digest.hex().as_bytes()), made)
    }

    /// The keys of earlier releases are `undated`: they also fit what was imported again. So such
    /// a key counts only if it was recorded after the thing was `made`.
    fn has(&self, key: Key, undated: Key, made: Time) -> bool {
        self.last_recorded(key).is_some()
            || self.last_recorded(undated).is_some_and(|recorded| recorded >= made)
    }

    fn last_recorded(&self, key: Key) -> Option<Time> {
        let end = self.keys.partition_point(|(own, _)| *own <= key);
        let (last, time) = self.keys[..end].last()?;
        (*last == key).then_some(*time)
    }
}

/// This run's part of the [`History`].
#[derive(Default)]
pub(crate) struct Record {
    file: Option<File>,
}

impl Record {
    /// Adds changes that are already on disk. One that a power cut undid must not count against the disk.
    pub(crate) fn add(&mut self, quarantine: &mut Quarantine, keys: &[Key]) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let lines: String = keys.iter().map(|key| format!("{:016x}\n", key.0)).collect();
        let mut append = || {
            let file = match self.file.take() {
                Some(file) => file,
                None => quarantine.create_file(MENDED.as_bytes())?,
            };
            let file = self.file.insert(file);
            file.write_all(lines.as_bytes())?;
            file.sync_data()
        };
        quarantine::if_room(append()).map_err(error::writing(quarantine.top()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_recorded_is_found_again_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().join("quarantine");
        let (digest, blob) = (Digest::of(b"blob"), folder.path().join("blob"));
        std::fs::write(&blob, "mended").unwrap();
        assert!(!History::read(&top).unwrap().has_blob(digest, 1, &blob));

        let mut quarantine = Quarantine::open(top.clone(), false).unwrap();
        let mut record = Record::default();
        record.add(&mut quarantine, &Key::of_mended_blob(digest, 1, &blob)).unwrap();
        record.file.unwrap().write_all(b"12\0\0\xff").unwrap();
        std::fs::write(top.join("notes.txt"), "not a run").unwrap();

        let history = History::read(&top).unwrap();
        assert!(history.has_blob(digest, 1, &blob));
        assert!(history.has_blob(digest, 1, &folder.path().join("gone")));
        assert!(!history.has_blob(digest, 2, &blob));
        assert!(!history.has_blob(digest, 1, &top.join("notes.txt")));
        assert!(!history.has_blob(Digest::of(b"other"), 1, &blob));
    }
}
