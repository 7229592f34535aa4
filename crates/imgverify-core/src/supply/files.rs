//! Finds files by their hashes in the snapshot directories of a store.

use std::{cmp::Reverse, collections::HashMap, fs::File, io};

use imgverify_engine::{
    Result, Run,
    fs::{
        disk::{self, Folder, Inode},
        path,
    },
    layer::{cached::FileHash, meta::Kind},
    run::parallel,
};

use crate::{diff::hashes::hash_file, snapshotter::Snapshotter};

/// How many of the wanted paths tell whether a directory is likely to have the others.
const SAMPLES: usize = 4;

/// A regular file that is not empty.
pub struct WantedFile {
    /// The rooted path at which a snapshot is likely to have it.
    pub path: Vec<u8>,
    pub size: u64,
    pub hash: FileHash,
}

/// A file that had the wanted hash when it was found.
#[derive(Clone)]
pub struct FoundFile {
    folder: Folder,
    path: Vec<u8>,
}

impl FoundFile {
    pub fn open(&self) -> io::Result<File> {
        open(&self.folder, &self.path).map(|(file, _)| file)
    }
}

/// The directories of a store's snapshots, whether or not they have records.
pub struct Directories(Vec<Folder>);

impl Directories {
    /// A folder that a failing disk cannot list must not keep the others from being used.
    pub(crate) fn of<'a>(snapshotters: impl Iterator<Item = &'a Snapshotter>) -> Self {
        let mut folders = Vec::new();
        for snapshotter in snapshotters.filter(|own| own.format.is_readable()) {
            for id in snapshotter.directories().unwrap_or_default() {
                folders.extend(snapshotter.folder_of(id));
            }
        }
        Self(folders)
    }

    /// A sound copy of each of `wanted`, where there is one.
    pub fn find(&self, run: &Run, wanted: &[&WantedFile]) -> Result<Vec<Option<FoundFile>>> {
        let likely = self.likely(wanted);
        let mut found = parallel::map(run, wanted, |file| {
            let folder = likely.iter().find(|folder| {
                hash(run, folder, &file.path, file.size).is_some_and(|hash| hash == file.hash)
            });
            Ok(folder.map(|&folder| FoundFile { folder: folder.clone(), path: file.path.clone() }))
        })?;

        // A layer can write through a symlink, and another layer can have the same bytes.
        let mut lacking = BySize::new();
        for (position, file) in wanted.iter().enumerate() {
            if found[position].is_none() {
                lacking.entry(file.size).or_default().entry(file.hash).or_default().push(position);
            }
        }
        for folder in &self.0 {
            search(run, folder, &mut lacking, &mut found)?;
        }
        Ok(found)
    }

    /// The directories that have some of `wanted` at their own paths, those with the most first.
    fn likely(&self, wanted: &[&WantedFile]) -> Vec<&Folder> {
        let step = wanted.len().div_ceil(SAMPLES).max(1);
        let mut likely = Vec::new();
        for folder in &self.0 {
            let is_there = |file: &&&WantedFile| {
                open(folder, &file.path).is_ok_and(|(_, inode)| inode.size == file.size)
            };
            match wanted.iter().step_by(step).filter(is_there).count() {
                0 => {}
                count => likely.push((count, folder)),
            }
        }
        likely.sort_by_key(|(count, _)| Reverse(*count));
        likely.into_iter().map(|(_, folder)| folder).collect()
    }
}

/// By size and hash, positions among the wanted files.
type BySize = HashMap<u64, HashMap<FileHash, Vec<usize>>>;

/// Hashes each file in `folder` that has a lacking size. What cannot be read is passed over.
fn search(
    run: &Run,
    folder: &Folder,
    lacking: &mut BySize,
    found: &mut [Option<FoundFile>],
) -> Result<()> {
    let mut pending = vec![Vec::new()];
    while !lacking.is_empty()
        && let Some(parent) = pending.pop()
    {
        run.proceed()?;
        let Ok(directory) = folder.open(&parent) else { continue };
        for name in disk::names(&directory).unwrap_or_default() {
            let Ok(Some(inode)) = Inode::at(&directory, &name) else { continue };
            let path = path::join(&parent, &name);
            if inode.kind == Kind::Directory {
                pending.push(path);
            } else if let Some(hashes) = lacking.get_mut(&inode.size)
                && let Some(hash) = hash(run, folder, &path, inode.size)
            {
                for position in hashes.remove(&hash).unwrap_or_default() {
                    found[position] =
                        Some(FoundFile { folder: folder.clone(), path: path.clone() });
                }
                if hashes.is_empty() {
                    lacking.remove(&inode.size);
                }
            }
        }
    }
    run.proceed()
}

fn open(folder: &Folder, path: &[u8]) -> io::Result<(File, Inode)> {
    let (parent, name) = path::split(path);
    disk::open_file(folder.open(parent)?, name)
}

/// Absent unless `path` is a regular file of `size` bytes that can be read.
fn hash(run: &Run, folder: &Folder, path: &[u8], size: u64) -> Option<FileHash> {
    let (file, _) = open(folder, path).ok().filter(|(_, inode)| inode.size == size)?;
    hash_file(run, &file, size, &mut Vec::new()).ok()?
}
