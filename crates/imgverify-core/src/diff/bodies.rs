//! Compares a layer's file bodies with their copies on disk, as the layer streams past.
//!
//! Where an entry ends up is only known once the whole layer is applied. So each body is compared
//! with the file at its own path, and the result is kept by inode: the comparison of the trees
//! then accepts it wherever it finds that inode, which also covers hard links.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
};

use imgverify_engine::{
    Run,
    fs::{
        disk::{self, Folder, ReadFailure},
        path,
        reading::Stream,
    },
    layer::{Bodies, tar::Header},
};

use super::difference::Fault;

/// With more copies than this, as on native, each is opened again for every chunk, to stay within `ulimit -n`.
const OPEN_COPIES: usize = 4;

/// What is known of one layer's bodies in one snapshot.
#[derive(Debug, Default)]
pub struct Compared {
    /// By entry, the number of an inode that has the same bytes, or 0.
    same: Vec<u64>,
    /// Further inodes that have the same bytes, with their entries.
    also_same: HashMap<u64, u32>,
    /// By entry and inode.
    faults: HashMap<(u32, u64), Fault>,
    /// By entry, why a second pass could not open its file.
    unopened: HashMap<u32, ReadFailure>,
}

impl Compared {
    /// Absent if that inode was not compared with that entry.
    pub(crate) fn verdict(&self, entry: u32, inode: u64) -> Option<Result<(), Fault>> {
        if let Some(fault) = self.faults.get(&(entry, inode)) {
            return Some(Err(fault.clone()));
        }
        if self.same.get(entry as usize) == Some(&inode)
            || self.also_same.get(&inode) == Some(&entry)
        {
            return Some(Ok(()));
        }
        self.unopened.get(&entry).map(|failure| Err(Fault::Unreadable(*failure)))
    }

    fn record_same(&mut self, entry: u32, inode: u64) {
        let position = entry as usize;
        if self.same.len() <= position {
            self.same.resize(position + 1, 0);
        }
        if self.same[position] == 0 {
            self.same[position] = inode;
        } else {
            self.also_same.insert(inode, entry);
        }
    }
}

/// One snapshot whose files are being compared.
struct Target<'a> {
    folder: &'a Folder,
    compared: Compared,
    /// The directory of the last file, which is often that of the next.
    directory: Option<(Vec<u8>, OwnedFd)>,
}

impl Target<'_> {
    fn open(&mut self, path: &[u8], keep_directory: bool) -> io::Result<(File, disk::Inode)> {
        let (parent, name) = path::split(path);
        let (parent, directory) = match self.directory.take() {
            Some((last, directory)) if last == parent => (last, directory),
            _ => (parent.to_vec(), self.folder.open(parent)?),
        };
        let opened = disk::open_file(&directory, name);
        if keep_directory {
            self.directory = Some((parent, directory));
        }
        opened
    }
}

/// A copy of the current body that has been the same so far.
struct Candidate<'a> {
    target: usize,
    path: Vec<u8>,
    inode: u64,
    file: Option<Stream<'a>>,
}

/// By entry, the snapshots (by position) and the paths to compare it with.
pub(crate) type Places = HashMap<u32, Vec<(usize, Vec<u8>)>>;

pub(crate) struct Comparer<'a> {
    run: &'a Run,
    targets: Vec<Target<'a>>,
    /// For a second pass. The first compares each entry at its own path in every snapshot.
    places: Option<&'a Places>,
    candidates: Vec<Candidate<'a>>,
    entry: u32,
    offset: u64,
    buffer: Vec<u8>,
}

impl<'a> Comparer<'a> {
    pub(crate) fn new(
        run: &'a Run,
        folders: impl Iterator<Item = &'a Folder>,
        places: Option<&'a Places>,
    ) -> Self {
        let targets = folders
            .map(|folder| Target { folder, compared: Compared::default(), directory: None })
            .collect();
        Self {
            run,
            targets,
            places,
            candidates: Vec::new(),
            entry: 0,
            offset: 0,
            buffer: Vec::new(),
        }
    }

    /// The results, in the order of the folders.
    pub(crate) fn finish(self) -> Vec<Compared> {
        self.targets.into_iter().map(|target| target.compared).collect()
    }

    fn add_candidate(&mut self, target: usize, path: &[u8], size: u64) {
        let keep_directory = self.targets.len() <= OPEN_COPIES;
        match self.targets[target].open(path, keep_directory) {
            Ok((file, inode)) if inode.size == size => {
                let stays_open = self.candidates.len() < OPEN_COPIES;
                let file = stays_open.then(|| self.run.reading().stream(file, size));
                let path = path.into();
                self.candidates.push(Candidate { target, path, inode: inode.number, file });
            }
            Err(error) if self.places.is_some() => {
                self.targets[target].compared.unopened.insert(self.entry, ReadFailure::of(&error));
            }
            // What is absent, of another type or size, or closed to us shows when the trees are compared.
            Ok(_) | Err(_) => {}
        }
    }
}

/// Fills `buffer` from the disk, and says where the page cache has another byte.
fn read_chunk(file: &mut Stream<'_>, buffer: &mut [u8]) -> io::Result<Option<u64>> {
    file.read_exact(buffer)?;
    Ok(file.divergence())
}

impl Bodies for Comparer<'_> {
    fn begin(&mut self, index: u32, path: &[u8], header: &Header) {
        self.entry = index;
        self.offset = 0;
        self.candidates.clear();
        if let Some(places) = self.places {
            for (target, path) in places.get(&index).into_iter().flatten() {
                self.add_candidate(*target, path, header.size);
            }
        } else if header.size > 0 {
            for target in 0..self.targets.len() {
                self.add_candidate(target, path, header.size);
            }
        }
    }

    fn chunk(&mut self, bytes: &[u8]) {
        let Self { run, targets, candidates, entry, offset, buffer, .. } = self;
        buffer.resize(buffer.len().max(bytes.len()), 0);
        let buffer = &mut buffer[..bytes.len()];
        candidates.retain_mut(|candidate| {
            let target = &mut targets[candidate.target];
            let read = match &mut candidate.file {
                Some(file) => read_chunk(file, buffer),
                None => target.open(&candidate.path, false).and_then(|(file, _)| {
                    let chunk = *offset..*offset + bytes.len() as u64;
                    read_chunk(&mut run.reading().part_of(file, chunk), buffer)
                }),
            };
            run.throttle(bytes.len() as u64);
            let fault = match read {
                Ok(None) if buffer == bytes => return true,
                Ok(Some(divergence)) if buffer == bytes => Fault::Bytes { offset: divergence },
                Ok(_) => {
                    let same = buffer.iter().zip(bytes).take_while(|(own, other)| own == other);
                    Fault::Bytes { offset: *offset + same.count() as u64 }
                }
                Err(error) => Fault::Unreadable(ReadFailure::of(&error)),
            };
            target.compared.faults.insert((*entry, candidate.inode), fault);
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
