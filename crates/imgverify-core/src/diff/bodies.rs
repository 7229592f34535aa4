//! Compares a layer's file bodies with their copies on disk, as the layer streams past.
//!
//! Where an entry ends up is only known once the whole layer is applied. So each body is compared
//! with the file at its own path, and the result is kept by inode: the comparison of the trees
//! then accepts it wherever it finds that inode, which also covers hard links.

use std::{collections::HashMap, fs::File, io, mem, sync::Arc};

use imgverify_engine::{
    Run,
    fs::{
        disk::{self, Folder, Inode, LastDirectory, ReadFailure},
        path,
        reading::{Contents, LARGEST_QUEUED, Queue, Stream},
    },
    layer::{Bodies, meta::Kind, tar::Header},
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
    /// Absent if there are too many snapshots to keep a directory of each open.
    last_directory: Option<LastDirectory>,
}

impl Target<'_> {
    /// Opens `path` if it is a file of `size` bytes, and gives its inode's number.
    fn open(&mut self, path: &[u8], size: u64) -> io::Result<(File, u64)> {
        let (parent, name) = path::split(path);
        let directory = match &mut self.last_directory {
            Some(last) => last.open(self.folder, parent)?,
            None => self.folder.open(parent)?.into(),
        };
        match Inode::at(&directory, name)? {
            Some(inode) if inode.kind == Kind::File && inode.size == size => {
                Ok((disk::open_seen(directory, name, &inode)?, inode.number))
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

/// A copy of a large body that has been the same so far.
struct Candidate<'a> {
    target: usize,
    path: Vec<u8>,
    inode: u64,
    file: Option<Stream<'a>>,
}

/// A copy of a small body, which is read while the layer streams on.
struct Queued {
    target: usize,
    entry: u32,
    inode: u64,
    body: Arc<Vec<u8>>,
}

/// By entry, the snapshots (by position) and the paths to compare it with.
pub(crate) type Places = HashMap<u32, Vec<(usize, Vec<u8>)>>;

pub(crate) struct Comparer<'a> {
    run: &'a Run,
    targets: Vec<Target<'a>>,
    /// For a second pass. The first compares each entry at its own path in every snapshot.
    places: Option<&'a Places>,
    entry: u32,
    size: u64,
    /// Where the current body is compared once it is whole, if it is small, and what has come of it.
    small_places: Vec<(usize, Vec<u8>)>,
    small_body: Vec<u8>,
    queue: Queue<'a, Queued>,
    candidates: Vec<Candidate<'a>>,
    offset: u64,
    buffer: Vec<u8>,
}

impl<'a> Comparer<'a> {
    pub(crate) fn new(
        run: &'a Run,
        folders: impl Iterator<Item = &'a Folder>,
        places: Option<&'a Places>,
    ) -> Self {
        let mut targets = Vec::new();
        for folder in folders {
            let last_directory = (targets.len() < OPEN_COPIES).then(LastDirectory::default);
            targets.push(Target { folder, compared: Compared::default(), last_directory });
        }
        Self {
            run,
            targets,
            places,
            entry: 0,
            size: 0,
            small_places: Vec::new(),
            small_body: Vec::new(),
            queue: Queue::new(run),
            candidates: Vec::new(),
            offset: 0,
            buffer: Vec::new(),
        }
    }

    /// The results, in the order of the folders.
    pub(crate) fn finish(mut self) -> Vec<Compared> {
        while self.compare_queued() {}
        self.targets.into_iter().map(|target| target.compared).collect()
    }

    fn open_copy(&mut self, target: usize, path: &[u8]) -> Option<(File, u64)> {
        match self.targets[target].open(path, self.size) {
            Ok(opened) => return Some(opened),
            Err(error) if self.places.is_some() => {
                self.targets[target].compared.unopened.insert(self.entry, ReadFailure::of(&error));
            }
            // What is absent, of another type or size, or closed to us shows when the trees are compared.
            Err(_) => {}
        }
        None
    }

    /// Says whether the queue had a file.
    fn compare_queued(&mut self) -> bool {
        let Some((Queued { target, entry, inode, body }, contents)) = self.queue.pop() else {
            return false;
        };
        let found = contents
            .map(|Contents { bytes, divergence }| first_difference(bytes, &body).or(divergence));
        let compared = &mut self.targets[target].compared;
        match fault_of(found) {
            Some(fault) => drop(compared.faults.insert((entry, inode), fault)),
            None => compared.record_same(entry, inode),
        }
        true
    }
}

fn first_difference(found: &[u8], expected: &[u8]) -> Option<u64> {
    let same = || found.iter().zip(expected).take_while(|(own, other)| own == other).count();
    (found != expected).then(|| same() as u64)
}

/// Reads the bytes at `offset`, and says where the disk or the page cache has others than `expected`.
fn compare_chunk(
    file: &mut Stream<'_>,
    offset: u64,
    expected: &[u8],
    buffer: &mut [u8],
) -> io::Result<Option<u64>> {
    let mut done = 0;
    while done < expected.len() {
        let found = file.next_bytes(&mut buffer[done..expected.len()])?;
        if let Some(position) = first_difference(found, &expected[done..][..found.len()]) {
            return Ok(Some(offset + done as u64 + position));
        }
        done += found.len();
    }
    Ok(file.divergence())
}

fn fault_of(difference: io::Result<Option<u64>>) -> Option<Fault> {
    match difference {
        Ok(offset) => offset.map(|offset| Fault::Bytes { offset }),
        Err(error) => Some(Fault::Unreadable(ReadFailure::of(&error))),
    }
}

impl Bodies for Comparer<'_> {
    fn begin(&mut self, index: u32, path: &[u8], header: &Header) {
        self.entry = index;
        self.size = header.size;
        self.offset = 0;
        let places = match self.places {
            Some(places) => places.get(&index).cloned().unwrap_or_default(),
            None if header.size == 0 => Vec::new(),
            None => (0..self.targets.len()).map(|target| (target, path.to_vec())).collect(),
        };
        if header.size <= LARGEST_QUEUED {
            self.small_body.reserve_exact(header.size as usize);
            self.small_places = places;
            return;
        }
        for (target, path) in places {
            if let Some((file, inode)) = self.open_copy(target, &path) {
                let stays_open = self.candidates.len() < OPEN_COPIES;
                let file = stays_open.then(|| self.run.reading().stream(file, header.size));
                self.candidates.push(Candidate { target, path, inode, file });
            }
        }
    }

    fn chunk(&mut self, bytes: &[u8]) {
        if !self.small_places.is_empty() {
            self.small_body.extend_from_slice(bytes);
            return;
        }
        let Self { run, targets, candidates, entry, size, offset, buffer, .. } = self;
        buffer.resize(buffer.len().max(bytes.len()), 0);
        candidates.retain_mut(|candidate| {
            let target = &mut targets[candidate.target];
            let difference = match &mut candidate.file {
                Some(file) => compare_chunk(file, *offset, bytes, buffer),
                None => target.open(&candidate.path, *size).and_then(|(file, _)| {
                    let chunk = *offset..*offset + bytes.len() as u64;
                    compare_chunk(&mut run.reading().part_of(file, chunk), *offset, bytes, buffer)
                }),
            };
            run.throttle(bytes.len() as u64);
            let Some(fault) = fault_of(difference) else { return true };
            target.compared.faults.insert((*entry, candidate.inode), fault);
            false
        });
        *offset += bytes.len() as u64;
    }

    fn end(&mut self) {
        for candidate in self.candidates.drain(..) {
            self.targets[candidate.target].compared.record_same(self.entry, candidate.inode);
        }
        let body = Arc::new(mem::take(&mut self.small_body));
        for (target, path) in mem::take(&mut self.small_places) {
            while !self.queue.has_room(self.size) && self.compare_queued() {}
            if let Some((file, inode)) = self.open_copy(target, &path) {
                let queued = Queued { target, entry: self.entry, inode, body: body.clone() };
                self.queue.push(file, self.size, queued);
            }
        }
    }
}
