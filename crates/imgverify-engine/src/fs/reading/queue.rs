//! Reads many small files, with several in flight.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read},
    sync::atomic::Ordering,
};

use rustix::{
    io::Errno,
    process::{self, Resource},
};

use super::{
    direct::{self, PageCache},
    ring::{LARGEST_READ, MOST_READS, Ring},
};
use crate::Run;

/// The largest file that a [`Queue`] takes. A larger one is read as a [`Stream`](super::Stream).
pub const LARGEST_QUEUED: u64 = LARGEST_READ as u64;
/// The queues of all threads together hold at most this part of the descriptors that `ulimit -n` allows.
const PARTS_OF_DESCRIPTORS: u64 = 4;

/// Files that are read whole, each with a `T` that says what it is. It keeps to the run's rate limit.
pub struct Queue<'a, T> {
    run: &'a Run,
    ring: Ring<'a>,
    files: VecDeque<Queued<T>>,
    most_files: usize,
    /// For a file that is not read through the ring.
    buffer: Vec<u8>,
}

struct Queued<T> {
    tag: T,
    file: File,
    size: u64,
    /// Present if its read is in the ring.
    page_cache: Option<PageCache>,
}

/// All of a file.
pub struct Contents<'a> {
    pub bytes: &'a [u8],
    /// See [`Stream::divergence`](super::Stream::divergence).
    pub divergence: Option<u64>,
}

impl<'a, T> Queue<'a, T> {
    pub fn new(run: &'a Run) -> Self {
        let descriptors = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let share = descriptors / PARTS_OF_DESCRIPTORS / run.jobs as u64;
        Self {
            run,
            ring: Ring::new(&run.reading().spare_memory),
            files: VecDeque::new(),
            most_files: share.clamp(1, MOST_READS as u64) as usize,
            buffer: Vec::new(),
        }
    }

    /// Whether a file of `size` bytes can be pushed before another is popped.
    pub fn has_room(&self, size: u64) -> bool {
        self.files.len() < self.most_files && self.ring.has_room(direct::read_size(size))
    }

    pub fn push(&mut self, file: File, size: u64, tag: T) {
        // A disk gives whole blocks, however small the file is.
        let read_size = direct::read_size(size);
        self.run.throttle(read_size as u64);
        let is_in_ring = self.run.reading().is_direct()
            && direct::set_direct(&file, true).is_ok()
            && self.ring.add(&file, 0, read_size);
        let page_cache = is_in_ring.then(|| PageCache::of(&file, 0..size));
        self.files.push_back(Queued { tag, file, size, page_cache });

        // One part of the queue is in flight while the next is gathered.
        let (count, bytes) = self.ring.waiting();
        if 2 * count >= self.most_files || bytes >= LARGEST_READ {
            self.ring.submit();
        }
    }

    /// The oldest file.
    pub fn pop(&mut self) -> Option<(T, io::Result<Contents<'_>>)> {
        let Queued { tag, file, size, page_cache } = self.files.pop_front()?;
        Some((tag, self.read(&file, size, page_cache)))
    }

    fn read(
        &mut self,
        file: &File,
        size: u64,
        page_cache: Option<PageCache>,
    ) -> io::Result<Contents<'_>> {
        let Some(mut page_cache) = page_cache else { return self.stream(file, size) };
        match self.ring.finish(file) {
            Ok(()) if self.ring.bytes().len() as u64 >= size => {}
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INVAL) => return Err(error),
            // A stream knows what to do about a short read, or a filesystem with no direct ones.
            _ => return self.stream(file, size),
        }
        let bytes = &self.ring.bytes()[..size as usize];
        let compared = page_cache.compare(file, 0, bytes);
        page_cache.restore(file);
        compared?;
        if page_cache.divergence.is_some() {
            self.run.reading().diverged.store(true, Ordering::Relaxed);
        }
        Ok(Contents { bytes, divergence: page_cache.divergence })
    }

    fn stream(&mut self, file: &File, size: u64) -> io::Result<Contents<'_>> {
        self.buffer.resize(size as usize, 0);
        let mut stream = self.run.reading().stream(file, size);
        stream.read_exact(&mut self.buffer)?;
        Ok(Contents { bytes: &self.buffer, divergence: stream.divergence() })
    }
}
