//! Reads the disk past the page cache, and compares the pages that are cached with it.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use rustix::fs::{self, Advice, OFlags};

use super::{
    Reading, read_without_caching,
    residency::Uncached,
    ring::{LARGEST_READ, Ring},
};

/// What `O_DIRECT` asks of addresses, offsets and sizes, on disks with sectors of up to this size.
const ALIGNMENT: usize = 4096;
/// It fits the L2 cache, so the comparison reads what the kernel has just copied.
const COMPARED_AT_ONCE: usize = 128 << 10;

/// Reads one part of a file in blocks, ahead of its reader.
#[derive(Debug)]
pub(super) struct Direct<'a> {
    ring: Ring<'a>,
    block_size: usize,
    /// Nothing past this offset is read before it is asked for.
    horizon: u64,
    /// Where the next block to be added to the ring starts.
    next: u64,
    /// Where in the file the ring's finished block is from.
    held: Range<u64>,
    /// Whether the file ended in that block.
    holds_end: bool,
    pub(super) page_cache: PageCache,
}

impl<'a> Direct<'a> {
    pub(super) fn new(reading: &'a Reading, file: &File, range: &Range<u64>) -> Self {
        let start = boundary(range.start);
        let block_size = read_size(range.end.saturating_sub(start));
        Self {
            ring: Ring::new(&reading.spare_memory),
            block_size,
            horizon: if reading.is_rate_limited { 0 } else { range.end },
            next: start,
            held: start..start,
            holds_end: false,
            // The last block may reach past the range.
            page_cache: PageCache::of(file, start..range.end.saturating_add(block_size as u64)),
        }
    }

    /// Makes [`bytes_from`](Self::bytes_from) have the byte at `position`, unless the file ends before it.
    pub(super) fn fill(&mut self, file: &File, position: u64) -> io::Result<()> {
        if position < self.held.end || self.holds_end {
            return Ok(());
        }
        let start = boundary(position);
        if self.ring.is_empty() {
            set_direct(file, true)?;
            self.next = start;
        }
        while (self.ring.is_empty() || self.next < self.horizon)
            && self.ring.add(file, self.next, self.block_size)
        {
            self.next = self.next.saturating_add(self.block_size as u64);
        }
        self.ring.submit();
        let finished = self.ring.finish(file);
        let size = self.ring.bytes().len();
        if size < self.block_size {
            // The blocks in flight do not follow on from this one.
            self.ring.clear();
        }
        self.held = start..start + size as u64;
        self.holds_end = !size.is_multiple_of(ALIGNMENT);
        finished?;
        self.page_cache.compare(file, start, self.ring.bytes())
    }

    pub(super) fn bytes_from(&self, position: u64) -> &[u8] {
        self.ring.bytes().get((position - self.held.start) as usize..).unwrap_or_default()
    }
}

/// What the page cache has of one file.
#[derive(Debug)]
pub(super) struct PageCache {
    uncached: Uncached,
    /// For its bytes. It is empty until some are read.
    buffer: Vec<u8>,
    /// The first offset at which it had another byte than the disk.
    pub(super) divergence: Option<u64>,
}

impl PageCache {
    pub(super) fn of(file: &File, range: Range<u64>) -> Self {
        Self { uncached: Uncached::of(file, range), buffer: Vec::new(), divergence: None }
    }

    /// Compares the cached pages with the bytes that the `disk` has from `start` on.
    pub(super) fn compare(&mut self, file: &File, start: u64, disk: &[u8]) -> io::Result<()> {
        let parts = self.uncached.others_in(start..start + disk.len() as u64);
        if parts.is_empty() || self.divergence.is_some() {
            return Ok(());
        }
        if self.buffer.is_empty() {
            let _ = fs::fadvise(file, 0, None, Advice::Random);
            self.buffer = vec![0; disk.len().min(COMPARED_AT_ONCE)];
        }
        self.uncached.drop_behind(file, start);
        let flags = fs::fcntl_getfl(file)?;
        fs::fcntl_setfl(file, flags - OFlags::DIRECT)?;
        let divergence = self.find_divergence(file, parts, start, disk);
        fs::fcntl_setfl(file, flags)?;
        self.divergence = divergence?;
        Ok(())
    }

    /// Drops what the kernel has read ahead of the cached pages.
    pub(super) fn restore(&mut self, file: &File) {
        if !self.buffer.is_empty() {
            self.uncached.drop_all(file);
        }
    }

    fn find_divergence(
        &mut self,
        file: &File,
        parts: Vec<Range<u64>>,
        start: u64,
        disk: &[u8],
    ) -> io::Result<Option<u64>> {
        for mut part in parts {
            while !part.is_empty() {
                let wanted = self.buffer.len().min((part.end - part.start) as usize);
                let cached = &mut self.buffer[..wanted];
                let size = match read_without_caching(file, cached, part.start)? {
                    Some(size) => size,
                    None => file.read_at(cached, part.start)?,
                };
                let cached = &cached[..size];
                let disk = &disk[(part.start - start) as usize..][..size];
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

/// The size of the read that gets the first of `size` bytes.
pub(super) fn read_size(size: u64) -> usize {
    (size.clamp(1, LARGEST_READ as u64) as usize).next_multiple_of(ALIGNMENT)
}

fn boundary(position: u64) -> u64 {
    position - position % ALIGNMENT as u64
}
