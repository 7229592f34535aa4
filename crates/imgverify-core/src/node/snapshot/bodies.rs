//! Compares a layer's file bodies with their copies on disk, as the layer streams past.
//!
//! Where an entry ends up is only known once the whole layer is applied. So each body is compared
//! with the file at its own path, and the result is kept by inode: the comparison of the trees
//! then accepts it wherever it finds that inode, which also covers hard links.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
};

use crate::{
    layer::{Bodies, tar::Header},
    node::disk::{self, Folder},
    path,
};

/// With more copies than this, as on native, each is opened again for every chunk, to stay within `ulimit -n`.
const OPEN_COPIES: usize = 4;

/// What is known of one layer's bodies in one snapshot.
#[derive(Debug, Default)]
pub(crate) struct Compared {
    /// By entry, the number of an inode that has the same bytes, or 0.
    same: Vec<u64>,
    /// By entry and inode, the first byte that differs, or why it could not be read.
    different: HashMap<(u32, u64), Result<u64, io::Error>>,
    /// Further inodes that have the same bytes.
    also_same: HashMap<u64, u32>,
}

pub(crate) enum Verdict<'a> {
    Same,
    DiffersAt(u64),
    Unreadable(&'a io::Error),
    /// That inode was not compared with that entry.
    Unknown,
}

impl Compared {
    pub(crate) fn verdict(&self, entry: u32, inode: u64) -> Verdict<'_> {
        match self.different.get(&(entry, inode)) {
            Some(Ok(offset)) => Verdict::DiffersAt(*offset),
            Some(Err(error)) => Verdict::Unreadable(error),
            None if self.same.get(entry as usize) == Some(&inode)
                || self.also_same.get(&inode) == Some(&entry) =>
            {
                Verdict::Same
            }
            None => Verdict::Unknown,
        }
    }

    fn record_same(&mut self, entry: u32, inode: u64) {
        self.same.resize(self.same.len().max(entry as usize + 1), 0);
        match &mut self.same[entry as usize] {
            slot @ 0 => *slot = inode,
            _ => drop(self.also_same.insert(inode, entry)),
        }
    }
}

/// One snapshot whose files are being compared.
struct Target<'a> {
    folder: &'a Folder,
    compared: Compared,
    /// The directory of the last file, which is often that of the next.
    directory: Option<(Vec<u8>, Option<OwnedFd>)>,
}

impl Target<'_> {
    fn open(&mut self, path: &[u8], keep: bool) -> io::Result<(File, disk::Inode)> {
        let (parent, name) = path::split(path);
        let kept = self.directory.take().filter(|(known, _)| known == parent);
        let (parent, directory) =
            kept.unwrap_or_else(|| (parent.into(), self.folder.open(parent).ok()));
        let opened = directory
            .as_ref()
            .ok_or(io::ErrorKind::NotFound.into())
            .and_then(|directory| disk::open_file(directory, name));
        self.directory = keep.then_some((parent, directory));
        opened
    }
}

/// A copy of the current body that has been the same so far.
struct Candidate {
    target: usize,
    path: Vec<u8>,
    inode: u64,
    file: Option<File>,
}

/// By entry, the snapshots (by position) and the paths to compare it with.
pub(crate) type Places = HashMap<u32, Vec<(usize, Vec<u8>)>>;

pub(crate) struct Comparer<'a> {
    targets: Vec<Target<'a>>,
    /// For a second pass. The first compares each entry at its own path in every snapshot.
    places: Option<&'a Places>,
    candidates: Vec<Candidate>,
    entry: u32,
    offset: u64,
    buffer: Vec<u8>,
}

impl<'a> Comparer<'a> {
    pub(crate) fn new(
        folders: impl Iterator<Item = &'a Folder>,
        places: Option<&'a Places>,
    ) -> Self {
        let targets = folders
            .map(|folder| Target { folder, compared: Compared::default(), directory: None })
            .collect();
        Self { targets, places, candidates: Vec::new(), entry: 0, offset: 0, buffer: Vec::new() }
    }

    /// The results, in the order of the folders.
    pub(crate) fn finish(self) -> Vec<Compared> {
        self.targets.into_iter().map(|target| target.compared).collect()
    }

    fn add_candidate(&mut self, target: usize, path: &[u8], size: u64) {
        let keep = self.targets.len() <= OPEN_COPIES;
        // What is absent, of another type or size, or closed to us shows when the trees are compared.
        if let Ok((file, inode)) = self.targets[target].open(path, keep)
            && inode.size == size
        {
            let file = (self.candidates.len() < OPEN_COPIES).then_some(file);
            self.candidates.push(Candidate {
                target,
                path: path.into(),
                inode: inode.number,
                file,
            });
        }
    }
}

impl Bodies for Comparer<'_> {
    fn begin(&mut self, index: u32, path: &[u8], header: &Header) {
        (self.entry, self.offset) = (index, 0);
        self.candidates.clear();
        match self.places {
            Some(places) => places
                .get(&index)
                .into_iter()
                .flatten()
                .for_each(|(target, path)| self.add_candidate(*target, path, header.size)),
            None if header.size > 0 => (0..self.targets.len())
                .for_each(|target| self.add_candidate(target, path, header.size)),
            None => {}
        }
    }

    fn chunk(&mut self, bytes: &[u8]) {
        let Self { targets, candidates, entry, offset, buffer, .. } = self;
        buffer.resize(buffer.len().max(bytes.len()), 0);
        let buffer = &mut buffer[..bytes.len()];
        candidates.retain(|candidate| {
            let target = &mut targets[candidate.target];
            let read = match &candidate.file {
                Some(file) => file.read_exact_at(buffer, *offset),
                None => target
                    .open(&candidate.path, false)
                    .and_then(|(file, _)| file.read_exact_at(buffer, *offset)),
            };
            if read.is_ok() && buffer == bytes {
                return true;
            }
            let first = || {
                *offset
                    + buffer.iter().zip(bytes).position(|(own, other)| own != other).unwrap_or(0)
                        as u64
            };
            target.compared.different.insert((*entry, candidate.inode), read.map(|()| first()));
            false
        });
        *offset += bytes.len() as u64;
    }

    fn end(&mut self) {
        for candidate in self.candidates.drain(..) {
            self.targets[candidate.target].compared.record_same(self.entry, candidate.inode);
        }
    }
}
