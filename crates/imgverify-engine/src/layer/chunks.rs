//! Moves a stream in large reused buffers, within one thread or from one to another.

use std::{
    io::{self, BufRead, Read},
    sync::mpsc,
    thread,
};

use crate::{Result, Run, oci::digest::Hasher, run::parallel};

/// Large enough to make hand-overs rare, and small enough to stay in the L2 cache.
const CHUNK: usize = 256 << 10;
/// How far the decoder may run ahead. It evens out runs of small files.
const CHUNKS_AHEAD: usize = 32;

#[derive(Default)]
struct Chunk {
    buffer: Vec<u8>,
    filled: usize,
}

impl Chunk {
    fn bytes(&self) -> &[u8] {
        &self.buffer[..self.filled]
    }
}

/// Reads chunks as they are supplied, and hashes each one whole.
pub(super) struct Chunks<'a> {
    /// Takes the spent buffer and gives the next chunk; an empty one ends the stream.
    supply: &'a mut dyn FnMut(Vec<u8>) -> io::Result<Chunk>,
    chunk: Chunk,
    position: usize,
    pub(super) hasher: Hasher,
    pub(super) size: u64,
    /// The supply failed, so that the hash covers only part of the stream.
    pub(super) broken: bool,
}

impl<'a> Chunks<'a> {
    fn new(supply: &'a mut dyn FnMut(Vec<u8>) -> io::Result<Chunk>) -> Self {
        Self {
            supply,
            chunk: Chunk::default(),
            position: 0,
            hasher: Hasher::default(),
            size: 0,
            broken: false,
        }
    }
}

impl BufRead for Chunks<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.chunk.filled && !self.broken {
            self.position = 0;
            let spent = std::mem::take(&mut self.chunk).buffer;
            self.chunk = (self.supply)(spent).inspect_err(|_| self.broken = true)?;
            self.hasher.update(self.chunk.bytes());
            self.size += self.chunk.filled as u64;
        }
        Ok(&self.chunk.bytes()[self.position..])
    }

    fn consume(&mut self, size: usize) {
        self.position += size;
    }
}

impl Read for Chunks<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.fill_buf()?.read(buffer)?;
        self.consume(size);
        Ok(size)
    }
}

fn fill(run: &Run, input: &mut dyn Read, mut buffer: Vec<u8>, size: usize) -> io::Result<Chunk> {
    buffer.resize(size, 0);
    let mut filled = 0;
    while filled < size {
        match input.read(&mut buffer[filled..])? {
            0 => break,
            read => filled += read,
        }
    }
    run.charge(filled as u64).map_err(io::Error::other)?;
    Ok(Chunk { buffer, filled })
}

/// Gives `consume` the bytes of `input`, of which there are at least about `size_hint`. With
/// `two_threads` it runs on another thread, while this one reads and decodes ahead of it.
pub(super) fn pump<T: Send>(
    run: &Run,
    input: &mut dyn Read,
    size_hint: u64,
    two_threads: bool,
    consume: impl FnOnce(Chunks<'_>) -> T + Send,
) -> Result<T> {
    let size = size_hint.saturating_mul(4).clamp(4096, CHUNK as u64) as usize;
    if !two_threads || size_hint < 2 * CHUNK as u64 {
        return Ok(consume(Chunks::new(&mut |spent| fill(run, input, spent, size))));
    }
    let (send_full, full) = mpsc::sync_channel(CHUNKS_AHEAD);
    let (send_spent, spent) = mpsc::channel();
    thread::scope(|scope| {
        let consumer = thread::Builder::new().spawn_scoped(scope, move || {
            consume(Chunks::new(&mut |buffer| {
                let _ = send_spent.send(buffer);
                full.recv().unwrap_or_else(|_| Ok(Chunk::default()))
            }))
        });
        let consumer = consumer.map_err(parallel::internal)?;
        loop {
            let chunk = fill(run, input, spent.try_recv().unwrap_or_default(), size);
            let last = !chunk.as_ref().is_ok_and(|chunk| chunk.filled == size);
            if send_full.send(chunk).is_err() || last {
                break;
            }
        }
        drop(send_full);
        parallel::joined(consumer.join())
    })
}
