//! Moves a stream in large reused buffers, within one thread or from one to another.

use std::{
    io::{self, BufRead, Read},
    sync::mpsc,
    thread,
};

use crate::{Result, Run, digest::Hasher, parallel};

/// Large enough to make hand-overs rare, and small enough to stay in the L2 cache.
const CHUNK: usize = 256 << 10;
/// How far the decoder may run ahead. It evens out runs of small files.
const CHUNKS_AHEAD: usize = 32;

/// A buffer and how much of it is filled.
type Chunk = (Vec<u8>, usize);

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
        if self.position == self.chunk.1 && !self.broken {
            self.position = 0;
            let (spent, _) = std::mem::take(&mut self.chunk);
            self.chunk = (self.supply)(spent).inspect_err(|_| self.broken = true)?;
            self.hasher.update(&self.chunk.0[..self.chunk.1]);
            self.size += self.chunk.1 as u64;
        }
        Ok(&self.chunk.0[self.position..self.chunk.1])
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
    run.unpack(filled as u64).map_err(io::Error::other)?;
    Ok((buffer, filled))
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
            let last = !matches!(chunk, Ok((_, filled)) if filled == size);
            if send_full.send(chunk).is_err() || last {
                break;
            }
        }
        drop(send_full);
        parallel::joined(consumer.join())
    })
}
