//! Keeps several direct reads in flight on one thread, with Linux's native asynchronous I/O.
//!
//! The kernel joins the reads of one submission that are neighbours on the disk, also those of
//! different files. containerd's default seccomp profile allows these calls, and refuses io_uring.

use std::{
    collections::VecDeque,
    ffi::c_ulong,
    fs::File,
    io, mem,
    ops::Range,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::FileExt,
    },
    ptr, slice,
    sync::Mutex,
};

use nix::libc;

use crate::run::parallel::lock;

/// The size of a huge page, which the kernel can pin and hand to the disk in one piece.
const CAPACITY: usize = 2 << 20;
/// The largest read. Three can be in flight while a fourth is looked at.
pub(super) const LARGEST_READ: usize = CAPACITY / 4;
pub(super) const MOST_READS: usize = 64;

/// Destroying a context takes some 30 ms, so they are used again until the process ends.
static SPARE_CONTEXTS: Mutex<Vec<c_ulong>> = Mutex::new(Vec::new());

/// The memory of rings that have been dropped.
pub(super) type SpareMemory = Mutex<Vec<Vec<u8>>>;

/// Reads that are finished in the order in which they were added.
#[derive(Debug)]
pub(super) struct Ring<'a> {
    /// The ring is the aligned part of its capacity. The kernel writes to that, so no reference
    /// may cover all of it.
    memory: Vec<u8>,
    spare: &'a SpareMemory,
    context: Option<c_ulong>,
    reads: VecDeque<Read>,
    /// Where in the ring the bytes of the last finished read are.
    finished: Range<usize>,
}

#[derive(Debug)]
struct Read {
    file: RawFd,
    offset: u64,
    place: Range<usize>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Waiting,
    InFlight,
    Done(usize),
    Failed,
}

/// Linux's `struct iocb`. All zeros ask for a read.
#[repr(C)]
#[derive(Default)]
struct Request {
    data: u64,
    key_and_flags: u64,
    opcode_and_priority: u32,
    file: u32,
    buffer: u64,
    size: u64,
    offset: u64,
    rest: [u64; 2],
}

/// Linux's `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    data: u64,
    request: u64,
    result: i64,
    second_result: i64,
}

#[allow(unsafe_code, reason = "the system calls of asynchronous I/O have no safe wrapper")]
impl<'a> Ring<'a> {
    pub(super) fn new(spare: &'a SpareMemory) -> Self {
        let memory = lock(spare).pop().unwrap_or_default();
        let mut ring =
            Self { memory, spare, context: None, reads: VecDeque::new(), finished: 0..0 };
        if ring.memory.capacity() == 0 {
            // The padding is never touched, and so takes no memory.
            ring.memory = Vec::with_capacity(2 * CAPACITY);
            // SAFETY: the range is within `memory`, which nothing else refers to.
            unsafe {
                libc::madvise(ring.address(0).cast(), CAPACITY, libc::MADV_HUGEPAGE);
                ring.address(0).write_bytes(0, CAPACITY);
            }
        }
        ring
    }

    pub(super) fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }

    pub(super) fn has_room(&self, size: usize) -> bool {
        self.free_place(size).is_some()
    }

    /// Adds an aligned read, and says whether there was room. `file` must stay open until it is finished.
    pub(super) fn add(&mut self, file: &File, offset: u64, size: usize) -> bool {
        let Some(place) = self.free_place(size) else { return false };
        self.finished = 0..0;
        self.reads.push_back(Read { file: file.as_raw_fd(), offset, place, state: State::Waiting });
        true
    }

    /// The number and the bytes of the reads that have not been submitted.
    pub(super) fn waiting(&self) -> (usize, usize) {
        let waiting = self.reads.iter().rev().take_while(|read| read.state == State::Waiting);
        waiting.fold((0, 0), |(count, bytes), read| (count + 1, bytes + read.place.len()))
    }

    /// Hands the waiting reads to the kernel. Those that it refuses are made by [`finish`](Self::finish).
    pub(super) fn submit(&mut self) {
        let first = self.reads.len() - self.waiting().0;
        // A lone read has nothing to overlap with.
        if first == self.reads.len() || self.reads.len() == 1 {
            return;
        }
        let start = self.address(0).expose_provenance();
        let mut requests = Vec::new();
        for read in self.reads.range(first..) {
            requests.push(Request {
                data: read.place.start as u64,
                file: read.file as u32,
                buffer: (start + read.place.start) as u64,
                size: read.place.len() as u64,
                offset: read.offset,
                ..Request::default()
            });
        }
        let pointers: Vec<_> = requests.iter_mut().map(ptr::from_mut).collect();
        let taken = self.context().map_or(0, |context| {
            // SAFETY: the kernel copies the requests before it returns. Each names its own part of
            // `memory`, which is neither looked at nor freed while the read is in flight.
            unsafe {
                libc::syscall(libc::SYS_io_submit, context, pointers.len(), pointers.as_ptr())
            }
        });
        for (position, read) in (0..).zip(self.reads.range_mut(first..)) {
            read.state = if position < taken { State::InFlight } else { State::Failed };
        }
    }

    /// Waits for the oldest read, which is of `file`. [`bytes`](Self::bytes) then has what it gave.
    pub(super) fn finish(&mut self, file: &File) -> io::Result<()> {
        self.finished = 0..0;
        if self.reads.front().is_some_and(|read| read.state == State::Waiting) {
            self.submit();
        }
        let Some(read) = self.take_oldest() else { return Ok(()) };
        let size = match read.state {
            State::Done(size) => size.min(read.place.len()),
            // A bad sector fails every read that was joined with its own, so each is tried alone.
            _ => {
                let address = self.address(read.place.start);
                // SAFETY: the place is within `memory`, and no read in flight has any of it.
                let buffer = unsafe { slice::from_raw_parts_mut(address, read.place.len()) };
                file.read_at(buffer, read.offset)?
            }
        };
        self.finished = read.place.start..read.place.start + size;
        Ok(())
    }

    /// The bytes of the read that was just finished.
    pub(super) fn bytes(&self) -> &[u8] {
        let address = self.memory.as_ptr().wrapping_add(self.padding() + self.finished.start);
        // SAFETY: the range is within `memory`, and is emptied before another read can have it.
        unsafe { slice::from_raw_parts(address, self.finished.len()) }
    }

    /// Gives up the reads that have not been finished.
    pub(super) fn clear(&mut self) {
        while self.take_oldest().is_some() {}
    }

    fn take_oldest(&mut self) -> Option<Read> {
        while self.reads.front()?.state == State::InFlight {
            self.wait();
        }
        self.reads.pop_front()
    }

    /// Waits until some read has ended.
    fn wait(&mut self) {
        let context = self.context.unwrap_or(0);
        let mut events = [Event::default(); MOST_READS];
        let (least, no_timeout) = (1usize, ptr::null::<u8>());
        // SAFETY: `events` has room for as many as the kernel is told.
        let count = unsafe {
            let events = events.as_mut_ptr();
            libc::syscall(libc::SYS_io_getevents, context, least, MOST_READS, events, no_timeout)
        };
        if count < 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
            // SAFETY: it takes no pointer. It returns once no read is in flight.
            unsafe { libc::syscall(libc::SYS_io_destroy, context) };
            self.context = None;
            for read in &mut self.reads {
                read.state = State::Failed;
            }
        }
        for event in events.iter().take(count.try_into().unwrap_or(0)) {
            let is_its_read = |read: &&mut Read| read.place.start as u64 == event.data;
            if let Some(read) = self.reads.iter_mut().find(is_its_read) {
                read.state = event.result.try_into().map_or(State::Failed, State::Done);
            }
        }
    }

    /// Absent if the kernel has no asynchronous I/O, or allows no more of it.
    fn context(&mut self) -> Option<c_ulong> {
        if self.context.is_none() {
            let spare = lock(&SPARE_CONTEXTS).pop();
            self.context = spare.or_else(|| {
                let mut context: c_ulong = 0;
                // SAFETY: the kernel writes one `aio_context_t`, which is this type.
                let status =
                    unsafe { libc::syscall(libc::SYS_io_setup, MOST_READS, &raw mut context) };
                (status == 0).then_some(context)
            });
        }
        self.context
    }

    /// Each read's place follows that of the one before, or else starts the ring again.
    fn free_place(&self, size: usize) -> Option<Range<usize>> {
        let (start, limit) = match (self.reads.front(), self.reads.back()) {
            (Some(oldest), Some(newest)) if newest.place.start < oldest.place.start => {
                (newest.place.end, oldest.place.start)
            }
            (Some(oldest), Some(newest)) if newest.place.end + size > CAPACITY => {
                (0, oldest.place.start)
            }
            (_, newest) => (newest.map_or(0, |read| read.place.end), CAPACITY),
        };
        (size > 0 && start + size <= limit && self.reads.len() < MOST_READS)
            .then_some(start..start + size)
    }

    /// How far into `memory` the ring starts.
    fn padding(&self) -> usize {
        self.memory.as_ptr().addr().wrapping_neg() % CAPACITY
    }

    fn address(&mut self, place: usize) -> *mut u8 {
        let offset = self.padding() + place;
        self.memory.as_mut_ptr().wrapping_add(offset)
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        self.clear();
        lock(&SPARE_CONTEXTS).extend(self.context);
        lock(self.spare).push(mem::take(&mut self.memory));
    }
}
