//! Reads files from the disk, and leaves the page cache as it was.
//!
//! A program reads the page cache now, and the disk after a reboot, so both must be right. A reader
//! gets the disk's bytes, and is told if a cached page has others.

mod direct;
mod queue;
mod rate;
mod residency;
mod ring;

use std::{
    borrow::Borrow,
    fs::File,
    io::{self, IoSliceMut, Read},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    fs::{self, Advice},
    io::{Errno, ReadWriteFlags},
};

pub use self::queue::{Contents, LARGEST_QUEUED, Queue};
pub(crate) use self::rate::RateLimit;
use self::{direct::Direct, residency::Uncached, ring::SpareMemory};
use crate::run::parallel::lock;

/// `RWF_DONTCACHE`: the kernel drops the pages that this read brings in. It came with Linux 6.14,
/// and only some filesystems have it.
const DONT_CACHE: ReadWriteFlags = ReadWriteFlags::from_bits_retain(0x80);
/// The `f_type` of tmpfs and of ramfs, which have no disk.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// How one run reads.
#[derive(Debug, Default)]
pub struct Reading {
    direct: AtomicBool,
    direct_refused: AtomicBool,
    diverged: AtomicBool,
    /// A stream then reads nothing ahead, since its reader has not yet been charged for that.
    pub(crate) is_rate_limited: bool,
    spare_memory: SpareMemory,
}

impl Reading {
    /// Without `direct`, the page cache is trusted.
    pub(crate) fn new(direct: bool) -> Self {
        Self { direct: direct.into(), ..Self::default() }
    }

    pub fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Relaxed)
    }

    /// Makes the reads that start from now on direct.
    pub fn go_direct(&self) {
        self.direct.store(true, Ordering::Relaxed);
    }

    /// Whether a filesystem has refused direct reads.
    pub(crate) fn direct_was_refused(&self) -> bool {
        self.is_direct() && self.direct_refused.load(Ordering::Relaxed)
    }

    /// Whether any file has had other bytes in memory than on the disk.
    pub fn has_diverged(&self) -> bool {
        self.diverged.load(Ordering::Relaxed)
    }

    /// Frees the buffers that are kept for later reads.
    pub fn free_buffers(&self) {
        lock(&self.spare_memory).clear();
    }

    /// Reads `file`, which has `size` bytes, from its start.
    pub fn stream<F: Borrow<File>>(&self, file: F, size: u64) -> Stream<'_, F> {
        self.stream_of(file, 0..size)
    }

    /// Reads `file` from the start of `range`. The end is a hint: reading goes on to the end of the
    /// file. It changes the flags of the open file, so no other thread may read through that.
    pub fn stream_of<F: Borrow<File>>(&self, file: F, range: Range<u64>) -> Stream<'_, F> {
        let method = if self.is_direct() {
            Method::Direct(Direct::new(self, file.borrow(), &range).into())
        } else {
            Method::DontCache
        };
        Stream { reading: self, file, rest: range, method }
    }

    /// Reads the disk, even in a run that trusts the page cache.
    pub fn stream_from_disk(&self, file: File, size: u64) -> Stream<'_> {
        let method = Method::Direct(Direct::new(self, &file, &(0..size)).into());
        Stream { reading: self, file, rest: 0..size, method }
    }

    /// Reads what a program would read now.
    pub fn stream_from_memory(&self, file: File, size: u64) -> Stream<'_> {
        Stream { reading: self, file, rest: 0..size, method: Method::DontCache }
    }

    /// Like [`stream_of`](Self::stream_of), for a caller that needs only small parts of the file.
    pub fn part_of<F: Borrow<File>>(&self, file: F, range: Range<u64>) -> Stream<'_, F> {
        // What the kernel read ahead would stay in the page cache.
        let _ = fs::fadvise(file.borrow(), 0, None, Advice::Random);
        self.stream_of(file, range)
    }
}

/// A file that is read once, in order.
#[derive(Debug)]
pub struct Stream<'a, F: Borrow<File> = File> {
    reading: &'a Reading,
    file: F,
    /// What is still to be read.
    rest: Range<u64>,
    method: Method<'a>,
}

#[derive(Debug)]
enum Method<'a> {
    Direct(Box<Direct<'a>>),
    DontCache,
    /// Plain reads, after which the pages that were not cached before are dropped.
    DropAfter(Uncached),
}

impl<F: Borrow<File>> Stream<'_, F> {
    /// The first offset so far at which the page cache has another byte than the disk. One of the
    /// two is wrong, so the file is damaged even if the bytes that were read are right.
    pub fn divergence(&self) -> Option<u64> {
        match &self.method {
            Method::Direct(direct) => direct.page_cache.divergence,
            Method::DontCache | Method::DropAfter(_) => None,
        }
    }

    /// The next bytes, at least one and at most as many as `buffer` holds. They are copied there
    /// only if need be.
    pub fn next_bytes<'b>(&'b mut self, buffer: &'b mut [u8]) -> io::Result<&'b [u8]> {
        let position = self.rest.start;
        match (self.advance(buffer)?, &self.method) {
            (0, _) => Err(io::ErrorKind::UnexpectedEof.into()),
            (size, Method::Direct(direct)) => Ok(&direct.bytes_from(position)[..size]),
            (size, _) => Ok(&buffer[..size]),
        }
    }

    /// Does the next best thing: drops the file's pages, so that they are read again. Those that
    /// are mapped or not yet written stay.
    fn give_up_direct(&mut self) -> io::Result<()> {
        let file = self.file.borrow();
        direct::set_direct(file, false)?;
        if !IN_MEMORY.contains(&(fs::fstatfs(file)?.f_type as u32)) {
            self.reading.direct_refused.store(true, Ordering::Relaxed);
            let _ = fs::fadvise(file, 0, None, Advice::DontNeed);
        }
        self.method = Method::DontCache;
        Ok(())
    }

    /// Like `read`, except that the bytes of a direct read stay where they are.
    fn advance(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (file, position) = (self.file.borrow(), self.rest.start);
        let size = match &mut self.method {
            Method::Direct(direct) => match direct.fill(file, position) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                    self.give_up_direct()?;
                    return self.advance(buffer);
                }
                Err(error) => return Err(error),
                Ok(()) => direct.bytes_from(position).len().min(buffer.len()),
            },
            Method::DontCache => match read_without_caching(file, buffer, position)? {
                Some(size) => size,
                None => {
                    self.method = Method::DropAfter(Uncached::of(file, self.rest.clone()));
                    return self.advance(buffer);
                }
            },
            Method::DropAfter(uncached) => {
                uncached.drop_behind(file, position);
                file.read_at(buffer, position)?
            }
        };
        if self.divergence().is_some() {
            self.reading.diverged.store(true, Ordering::Relaxed);
        }
        self.rest.start += size as u64;
        Ok(size)
    }
}

impl<F: Borrow<File>> Read for Stream<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let position = self.rest.start;
        let size = self.advance(buffer)?;
        if let Method::Direct(direct) = &self.method {
            buffer[..size].copy_from_slice(&direct.bytes_from(position)[..size]);
        }
        Ok(size)
    }
}

impl<F: Borrow<File>> Drop for Stream<'_, F> {
    fn drop(&mut self) {
        match &mut self.method {
            Method::Direct(direct) => direct.page_cache.restore(self.file.borrow()),
            Method::DontCache => {}
            Method::DropAfter(uncached) => uncached.drop_all(self.file.borrow()),
        }
    }
}

/// Puts the file `path` on the disk, or all that is below the folder `path`.
pub fn sync(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let synced = if file.metadata()?.is_dir() { fs::syncfs(file) } else { fs::fsync(file) };
    match synced {
        // Its filesystem cannot be written, as on a CD.
        Err(Errno::INVAL | Errno::ROFS | Errno::NOTSUP) => Ok(()),
        synced => Ok(synced?),
    }
}

/// It gives nothing on an old kernel, on another filesystem, or under a seccomp filter.
fn read_without_caching(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<Option<usize>> {
    match rustix::io::preadv2(file, &mut [IoSliceMut::new(buffer)], offset, DONT_CACHE) {
        Err(Errno::NOTSUP | Errno::NOSYS | Errno::INVAL | Errno::PERM) => Ok(None),
        read => Ok(Some(read?)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::{ring::LARGEST_READ, *};
    use crate::{Options, Run};

    /// A synced file beside the test program: the folder for temporary files may be in memory.
    fn file_of(bytes: &[u8]) -> tempfile::NamedTempFile {
        let program = std::env::current_exe().unwrap();
        let mut file = tempfile::NamedTempFile::new_in(program.parent().unwrap()).unwrap();
        file.write_all(bytes).unwrap();
        file.as_file().sync_all().unwrap();
        file
    }

    fn random(size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
        bytes
    }

    /// The three methods, as streams over `file`.
    fn streams<'a>(
        readings: &'a [Reading; 2],
        file: &'a tempfile::NamedTempFile,
        size: u64,
    ) -> impl Iterator<Item = Stream<'a>> {
        (0..3).map(move |method| {
            let mut stream = readings[method % 2].stream(file.reopen().unwrap(), size);
            if method == 2 {
                stream.method = Method::DropAfter(Uncached::of(&stream.file, 0..size));
            }
            stream
        })
    }

    #[test]
    fn every_method_gives_the_files_bytes() {
        let readings = [Reading::new(false), Reading::new(true)];
        for size in [0, 1, 4095, 4096, 4097, LARGEST_READ - 1, LARGEST_READ, 9 * LARGEST_READ + 5] {
            let bytes = random(size);
            let file = file_of(&bytes);
            // A file that has grown since its size was taken is read to its end.
            for hint in [size, size / 2] {
                for mut stream in streams(&readings, &file, hint as u64) {
                    let mut read = Vec::new();
                    stream.read_to_end(&mut read).unwrap();
                    assert!(read == bytes, "{size}");
                    assert_eq!(stream.divergence(), None);
                }
            }
            for reading in &readings {
                let file = file.reopen().unwrap();
                for range in [0..size, size / 3..size / 2, size - size / 5..size] {
                    let mut part = vec![0; range.len()];
                    let place = range.start as u64..range.end as u64;
                    reading.part_of(&file, place).read_exact(&mut part).unwrap();
                    assert!(part == bytes[range], "{size}");
                }
                let past_end = reading
                    .part_of(&file, size as u64 + 1..size as u64 + 3)
                    .read_exact(&mut [0; 2]);
                assert_eq!(past_end.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
            }
        }
    }

    #[test]
    fn a_queue_gives_each_files_own_bytes_in_order() {
        let mut sizes = fastrand::Rng::with_seed(1);
        let size = |number| sizes.usize(1..=if number % 5 == 0 { LARGEST_READ } else { 9000 });
        let bodies: Vec<_> = (0..12).map(size).map(random).collect();
        let files: Vec<_> = bodies.iter().map(|body| file_of(body)).collect();
        for direct in [false, true] {
            let run = Run::new(&Options::default().jobs(1)).direct(direct);
            let (mut queue, mut popped) = (Queue::<usize>::new(&run), 0);
            let mut pop = |queue: &mut Queue<'_, usize>| {
                let Some((number, contents)) = queue.pop() else { return false };
                assert_eq!(number, popped);
                popped += 1;
                if number % 7 == 0 {
                    assert_eq!(contents.err().unwrap().kind(), io::ErrorKind::UnexpectedEof);
                } else {
                    let Contents { bytes, divergence } = contents.unwrap();
                    assert!(bytes == bodies[number % 12] && divergence.is_none(), "{number}");
                }
                true
            };
            for number in 0..400 {
                // Some files have shrunk since their sizes were taken.
                let size = bodies[number % 12].len() as u64 + u64::from(number % 7 == 0);
                while !queue.has_room(size) && pop(&mut queue) {}
                queue.push(files[number % 12].reopen().unwrap(), size, number);
            }
            while pop(&mut queue) {}
            assert_eq!(popped, 400);
        }
    }

    #[test]
    fn every_method_leaves_the_page_cache_as_it_was() {
        const SIZE: u64 = 20 << 20;
        let readings = [Reading::new(false), Reading::new(true)];
        let file = file_of(&random(SIZE as usize));
        const COLD: [Range<u64>; 2] = [2 << 20..4 << 20, 6 << 20..SIZE];
        let uncached = |range: Range<u64>| Uncached::of(file.as_file(), range).ranges().to_vec();
        let check = |name: &str, read: &dyn Fn()| {
            let mut lost_pages = 0;
            for _ in 0..5 {
                std::fs::read(file.path()).unwrap();
                for range in COLD {
                    let size = std::num::NonZero::new(range.end - range.start);
                    fs::fadvise(&file, range.start, size, Advice::DontNeed).unwrap();
                }
                read();
                for range in COLD {
                    assert_eq!(uncached(range.clone()), [range], "{name} left pages behind");
                }
                lost_pages += u32::from(uncached(0..SIZE) != COLD);
            }
            // A kernel with proactive reclaim drops pages by itself now and then. It adds none.
            assert!(lost_pages <= 1, "{name} dropped cached pages in {lost_pages} of 5 reads");
        };

        for method in 0..3 {
            let read_all = || {
                let mut stream = streams(&readings, &file, SIZE).nth(method).unwrap();
                assert_eq!(io::copy(&mut stream, &mut io::sink()).unwrap(), SIZE);
            };
            check(&format!("method {method}"), &read_all);
        }
        for reading in &readings {
            let read_part = || {
                let mut part = reading.part_of(file.reopen().unwrap(), 7 << 20..(7 << 20) + 9000);
                part.read_exact(&mut [0; 9000]).unwrap();
            };
            check(&format!("{reading:?}"), &read_part);
        }
    }
}
