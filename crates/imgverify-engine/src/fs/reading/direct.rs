//! Reads the disk past the page cache, and compares the pages that are cached with it.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use rustix::fs::{self, Advice, OFlags};

use super::{read_without_caching, residency::Uncached};

/// What `O_DIRECT` asks of addresses, offsets and sizes, on disks with sectors of up to this size.
const ALIGNMENT: usize = 4096;
/// A direct read has no read-ahead, so it must be large to keep a disk busy.
pub(super) const LARGEST_BLOCK: usize = 1 << 20;
/// It fits the L2 cache, so the comparison reads what the kernel has just copied.
const COMPARED_AT_ONCE: usize = 128 << 10;

/// Reads one part of a file in blocks.
#[derive(Debug)]
pub(super) struct Direct {
    /// A block, with room to align it.
    memory: Vec<u8>,
    /// Where in the file the block is from.
    held: Range<u64>,
    /// Whether the file ended in that block.
    holds_end: bool,
    uncached: Uncached,
    /// For the bytes of the page cache. It is empty until some are read.
    cached: Vec<u8>,
    /// The first offset at which the page cache had another byte than the disk.
    pub(super) divergence: Option<u64>,
}

impl Direct {
    pub(super) fn new(file: &File, range: &Range<u64>) -> Self {
        let start = boundary(range.start);
        let size = range.end.saturating_sub(start).clamp(1, LARGEST_BLOCK as u64) as usize;
        Self {
            memory: vec![0; size.next_multiple_of(ALIGNMENT) + ALIGNMENT],
            held: 0..0,
            holds_end: false,
            // The last block may reach past the range.
            uncached: Uncached::of(file, start..range.end.saturating_add(size as u64)),
            cached: Vec::new(),
            divergence: None,
        }
    }

    /// Gives `buffer` the disk's bytes from `position` on.
    pub(super) fn read(
        &mut self,
        file: &File,
        position: u64,
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        if self.holds_end && position >= self.held.end {
            return Ok(0);
        }
        if !self.held.contains(&position) {
            self.read_block(file, boundary(position))?;
        }
        let unread =
            (position - self.held.start) as usize..(self.held.end - self.held.start) as usize;
        let unread = aligned(&mut self.memory).get(unread).unwrap_or_default();
        let size = unread.len().min(buffer.len());
        buffer[..size].copy_from_slice(&unread[..size]);
        Ok(size)
    }

    /// Drops what the kernel has read ahead of the cached pages.
    pub(super) fn finish(&mut self, file: &File) {
        if !self.cached.is_empty() {
            self.uncached.drop_all(file);
        }
    }

    fn read_block(&mut self, file: &File, start: u64) -> io::Result<()> {
        set_direct(file, true)?;
        let block = aligned(&mut self.memory);
        let size = file.read_at(block, start)?;
        self.held = start..start + size as u64;
        self.holds_end = size % ALIGNMENT != 0;
        if self.divergence.is_none() {
            self.divergence = self.compare_cached_pages(file)?;
        }
        Ok(())
    }

    fn compare_cached_pages(&mut self, file: &File) -> io::Result<Option<u64>> {
        let parts = self.uncached.others_in(self.held.clone());
        if parts.is_empty() {
            return Ok(None);
        }
        set_direct(file, false)?;
        let block = aligned(&mut self.memory);
        if self.cached.is_empty() {
            let _ = fs::fadvise(file, 0, None, Advice::Random);
            self.cached = vec![0; block.len().min(COMPARED_AT_ONCE)];
        }
        self.uncached.drop_behind(file, self.held.start);
        for mut part in parts {
            while !part.is_empty() {
                let wanted = self.cached.len().min((part.end - part.start) as usize);
                let cached = &mut self.cached[..wanted];
                let size = match read_without_caching(file, cached, part.start)? {
                    Some(size) => size,
                    None => file.read_at(cached, part.start)?,
                };
                let cached = &cached[..size];
                let disk = &block[(part.start - self.held.start) as usize..][..size];
                if size == 0 || cached != disk {
                    let same = cached.iter().zip(disk).take_while(|(one, other)| one == other);
                    return Ok(Some(part.start + same.count() as u64));
                }
                part.start += size as u64;
            }
        }
        Ok(None)
    }
}

pub(super) fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    let mut flags = fs::fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, direct);
    Ok(fs::fcntl_setfl(file, flags)?)
}

fn boundary(position: u64) -> u64 {
    position - position % ALIGNMENT as u64
}

fn aligned(memory: &mut [u8]) -> &mut [u8] {
    let start = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    let size = memory.len() - ALIGNMENT;
    &mut memory[start..start + size]
}
