//! The safeguards of a repair that nobody watches: a bound on the quarantine, and a record of what
//! was mended, so that a failing disk is not patched over for ever.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
};

use super::{outcome::Advice, quarantine::Quarantine, write};
use crate::{
    Digest, Result, error,
    node::disk::{self, links},
    text,
};

/// In a run's folder in the quarantine: the [`Key`] of each thing that it mended, in hex, one to a line.
const MENDED: &str = "mended";
/// The default limit is this many bytes, or this part of the store's filesystem if that is less.
const DEFAULT_LIMIT: u64 = 1 << 30;
const DEFAULT_PARTS: u64 = 20;
/// No repair writes a longer record, so a longer one is not read to its end.
const LONGEST_RECORD: u64 = 256 << 20;

/// The settings of [`Node::repair_unattended`](crate::node::Node::repair_unattended).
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

    /// The limit for the store in `root`.
    pub(super) fn limit(&self, root: &Path) -> Result<u64> {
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

pub(super) fn blame_the_disk(locations: &[String]) -> Advice {
    Advice {
        problem: format!(
            "the repair has stopped, because {} went bad again after an earlier one: the disk is probably failing",
            text::some_of(locations, 3)
        ),
        steps: vec![
            "read the kernel log and the disk's SMART data, and replace the disk if it is at fault"
                .into(),
            "if it is sound, find what changes these files, such as an antivirus or a clean-up job"
                .into(),
            "imgverify repair --apply".into(),
        ],
    }
}

pub(super) fn empty_the_quarantine(quarantine: &Path) -> Advice {
    Advice {
        problem: format!(
            "some damage is left, because the quarantine {} has no room for it",
            quarantine.display()
        ),
        steps: vec![
            "look at what its folders hold, which may be evidence, and move or delete them".into(),
            "or run imgverify repair --apply, which has no limit".into(),
        ],
    }
}

/// Stands for a blob, or a path in a snapshot, however the store is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u64);

impl Key {
    pub(super) fn of_blob(digest: Digest) -> Self {
        Self::of(digest.hex().as_bytes())
    }

    /// A snapshot's id is never used twice, so a layer that is unpacked again starts afresh.
    pub(super) fn of_path(snapshot: u64, layer: Digest, path: &[u8]) -> Self {
        Self::of(&[format!("{layer} {snapshot} ").as_bytes(), path].concat())
    }

    fn of(name: &[u8]) -> Self {
        let mut start = [0; 8];
        start.copy_from_slice(&blake3::hash(name).as_bytes()[..8]);
        Self(u64::from_be_bytes(start))
    }
}

/// What earlier unattended repairs mended.
pub(super) struct History {
    /// Sorted.
    keys: Vec<Key>,
}

impl History {
    pub(super) fn read(quarantine: &Path) -> Result<Self> {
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
            for line in BufReader::new(file.take(LONGEST_RECORD)).lines() {
                // A power cut can leave the end of the record torn.
                let Ok(line) = line else { break };
                if let Ok(key) = u64::from_str_radix(&line, 16) {
                    keys.push(Key(key));
                }
            }
        }
        keys.sort_unstable();
        Ok(Self { keys })
    }

    pub(super) fn contains(&self, key: Key) -> bool {
        self.keys.binary_search(&key).is_ok()
    }
}

/// This run's part of the [`History`].
#[derive(Default)]
pub(super) struct Record {
    file: Option<File>,
}

impl Record {
    /// Adds changes that are already on disk. One that a power cut undid must not count against the disk.
    pub(super) fn add(&mut self, quarantine: &mut Quarantine, keys: &[Key]) -> Result<()> {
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
        append().map_err(error::writing(quarantine.top()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_recorded_is_found_again_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().join("quarantine");
        let layer = Digest::of(b"layer");
        let mended = Key::of_path(7, layer, b"/bin/sh");
        assert!(!History::read(&top).unwrap().contains(mended));

        let mut quarantine = Quarantine::open(top.clone()).unwrap();
        let mut record = Record::default();
        record.add(&mut quarantine, &[Key::of_blob(layer)]).unwrap();
        record.add(&mut quarantine, &[mended]).unwrap();
        record.file.unwrap().write_all(b"12\0\0\xff").unwrap();
        std::fs::write(top.join("notes.txt"), "not a run").unwrap();

        let history = History::read(&top).unwrap();
        assert!(history.contains(mended) && history.contains(Key::of_blob(layer)));
        assert!(!history.contains(Key::of_path(8, layer, b"/bin/sh")));
        assert!(!history.contains(Key::of_path(7, layer, b"/bin/ls")));
    }
}
