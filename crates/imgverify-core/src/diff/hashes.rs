//! Compares files with the hashes that the cache has of their layers.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
};

use imgverify_engine::{
    Run,
    fs::{
        disk::{Inode, ReadFailure},
        reading::{Contents, LARGEST_QUEUED, Queue},
    },
    layer::cached::FileHash,
};

use super::difference::Fault;

/// It fits the L2 cache, so the hash reads what the kernel has just copied.
const BUFFER: usize = 128 << 10;
/// Hashing a smaller file for each of its names costs less than remembering it.
const REMEMBERED_SIZE: u64 = 16 << 10;

/// An inode's number, and the hash that it should have.
type Claim = (u64, FileHash);

/// Hashes the files of one snapshot. A `T` stands for one name.
pub(super) struct FileHasher<'a, T> {
    run: &'a Run,
    queue: Queue<'a, (Claim, T)>,
    buffer: Vec<u8>,
    /// A busybox has hundreds of names, and is read for the first.
    seen: HashSet<Claim>,
    faults: HashMap<Claim, Fault>,
    /// The names of the files with faults, and those for which nothing was read.
    names: Vec<(Claim, T)>,
}

impl<'a, T> FileHasher<'a, T> {
    pub(super) fn new(run: &'a Run) -> Self {
        Self {
            run,
            queue: Queue::new(run),
            buffer: Vec::new(),
            seen: HashSet::new(),
            faults: HashMap::new(),
            names: Vec::new(),
        }
    }

    /// Adds `file`, which has the right size. A cancelled run reads no more.
    pub(super) fn add(&mut self, file: File, inode: &Inode, expected: &FileHash, name: T) {
        let claim = (inode.number, *expected);
        if inode.size >= REMEMBERED_SIZE && !self.seen.insert(claim) {
            self.names.push((claim, name));
        } else if inode.size > LARGEST_QUEUED {
            let found = hash_file(self.run, &file, inode.size, &mut self.buffer);
            self.judge(claim, name, found);
        } else if self.run.proceed().is_ok() {
            while !self.queue.has_room(inode.size) && self.hash_queued() {}
            self.queue.push(file, inode.size, (claim, name));
        }
    }

    /// The names whose files are wrong.
    pub(super) fn finish(&mut self) -> Vec<(T, Fault)> {
        while self.hash_queued() {}
        let names = self.names.drain(..);
        names.filter_map(|(claim, name)| Some((name, self.faults.get(&claim)?.clone()))).collect()
    }

    /// Says whether the queue had a file.
    fn hash_queued(&mut self) -> bool {
        let Some(((claim, name), contents)) = self.queue.pop() else { return false };
        let found = contents.map(|Contents { bytes, divergence }| {
            divergence.is_none().then(|| blake3::hash(bytes).into())
        });
        self.judge(claim, name, found);
        true
    }

    /// A file with other bytes in memory than on the disk has no one hash.
    fn judge(
        &mut self,
        claim @ (_, expected): Claim,
        name: T,
        found: io::Result<Option<FileHash>>,
    ) {
        let fault = match found {
            Ok(hash) if hash == Some(expected) => return,
            Ok(_) => Fault::Hash,
            Err(error) => Fault::Unreadable(ReadFailure::of(&error)),
        };
        self.faults.insert(claim, fault);
        self.names.push((claim, name));
    }
}

/// Absent if the file has other bytes in memory than on the disk.
pub(crate) fn hash_file(
    run: &Run,
    file: &File,
    size: u64,
    buffer: &mut Vec<u8>,
) -> io::Result<Option<FileHash>> {
    let mut stream = run.reading().stream(file, size);
    let mut hasher = blake3::Hasher::new();
    buffer.resize(size.min(BUFFER as u64) as usize, 0);
    while hasher.count() < size {
        run.proceed().map_err(io::Error::other)?;
        let most = (size - hasher.count()).min(BUFFER as u64) as usize;
        let bytes = stream.next_bytes(&mut buffer[..most])?;
        hasher.update(bytes);
        run.throttle(bytes.len() as u64);
    }
    Ok(stream.divergence().is_none().then(|| hasher.finalize().into()))
}
