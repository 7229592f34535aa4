//! Compares files with the hashes that the cache has of their layers.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
};

use imgverify_engine::{
    Run,
    fs::disk::{Inode, ReadFailure},
    layer::cached::FileHash,
};

use super::difference::Fault;

/// It fits the L2 cache, so the hash reads what the kernel has just copied.
const BUFFER: usize = 128 << 10;
/// Hashing a smaller file for each of its names costs less than remembering it.
const REMEMBERED_SIZE: u64 = 16 << 10;

/// Hashes the files of one snapshot.
pub(super) struct FileHasher<'a> {
    run: &'a Run,
    buffer: Vec<u8>,
    /// By inode. A busybox has hundreds of names.
    known: HashMap<u64, Option<FileHash>>,
}

impl<'a> FileHasher<'a> {
    pub(super) fn new(run: &'a Run) -> Self {
        Self { run, buffer: Vec::new(), known: HashMap::new() }
    }

    /// What is wrong with `file`, which has the right size.
    pub(super) fn compare(
        &mut self,
        file: &File,
        inode: &Inode,
        expected: &FileHash,
    ) -> Option<Fault> {
        let found = match self.known.get(&inode.number) {
            Some(hash) => *hash,
            None => match self.hash(file, inode.size) {
                Ok(hash) => hash,
                Err(error) => return Some(Fault::Unreadable(ReadFailure::of(&error))),
            },
        };
        if inode.size >= REMEMBERED_SIZE {
            self.known.insert(inode.number, found);
        }
        if found == Some(*expected) { None } else { Some(Fault::Hash) }
    }

    /// A file with other bytes in memory than on the disk has no one hash.
    fn hash(&mut self, file: &File, size: u64) -> io::Result<Option<FileHash>> {
        let mut stream = self.run.reading().stream(file, size);
        let mut hasher = blake3::Hasher::new();
        while hasher.count() < size {
            self.run.proceed().map_err(io::Error::other)?;
            let part = (size - hasher.count()).min(BUFFER as u64) as usize;
            if self.buffer.len() < part {
                self.buffer.resize(part, 0);
            }
            stream.read_exact(&mut self.buffer[..part])?;
            hasher.update(&self.buffer[..part]);
            self.run.throttle(part as u64);
        }
        Ok(stream.divergence().is_none().then(|| hasher.finalize().into()))
    }
}
