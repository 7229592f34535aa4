//! Reads a node's files, and leaves the page cache as it was.
//!
//! A scan that filled the page cache would push out what the workloads use, and the next scan
//! would compare memory, while the disk beneath it rots.

mod rate;
mod residency;

use std::{
    borrow::Borrow,
    fs::File,
    io::{self, IoSliceMut, Read},
    ops::Range,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::{
    fs::{self, Advice, OFlags},
    io::{Errno, ReadWriteFlags},
};

pub(crate) use self::rate::RateLimit;
use self::residency::Uncached;

/// `RWF_DONTCACHE`: the kernel drops the pages that this read brings in. It came with Linux 6.14,
/// and only some filesystems have it.
const DONT_CACHE: ReadWriteFlags = ReadWriteFlags::from_bits_retain(0x80);
/// What `O_DIRECT` asks of addresses, offsets and sizes, on disks with sectors of up to this size.
const ALIGNMENT: usize = 4096;
/// A direct read has no read-ahead, so it must be large to keep a disk busy.
const DIRECT_READ: usize = 1 << 20;

/// How one run reads.
#[derive(Debug, Default)]
pub(crate) struct Reading {
    direct: AtomicBool,
    direct_refused: AtomicBool,
}

impl Reading {
    /// With `direct`, bytes come from the disk even where the page cache has them.
    pub(crate) fn new(direct: bool) -> Self {
        Self { direct: direct.into(), direct_refused: AtomicBool::new(false) }
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Relaxed)
    }

    /// Makes the reads that start from now on direct.
    pub(crate) fn go_direct(&self) {
        self.direct.store(true, Ordering::Relaxed);
    }

    /// Whether a filesystem has refused direct reads.
    pub(crate) fn direct_was_refused(&self) -> bool {
        self.direct_refused.load(Ordering::Relaxed)
    }

    /// Reads `file`, which has `size` bytes, from its start.
    pub(crate) fn stream<F: Borrow<File>>(&self, file: F, size: u64) -> Stream<'_, F> {
        Stream { cursor: self.cursor(0..size), file }
    }

    /// Fills `buffer` from `offset`, for a caller that needs only parts of the file.
    pub(crate) fn read_exact_at(
        &self,
        file: &File,
        mut buffer: &mut [u8],
        offset: u64,
    ) -> io::Result<()> {
        // What the kernel read ahead would stay in the page cache.
        let _ = fs::fadvise(file, 0, None, Advice::Random);
        let mut cursor = self.cursor(offset..offset.saturating_add(buffer.len() as u64));
        let mut result = Ok(());
        while !buffer.is_empty() && result.is_ok() {
            match cursor.read(file, buffer) {
                Ok(0) => result = Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(size) => buffer = &mut buffer[size..],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => result = Err(error),
            }
        }
        cursor.finish(file);
        result
    }

    fn cursor(&self, range: Range<u64>) -> Cursor<'_> {
        let method = if self.is_direct() { Method::Direct(None) } else { Method::DontCache };
        Cursor { reading: self, rest: range, method }
    }
}

/// A file that is read once, in order.
pub(crate) struct Stream<'a, F: Borrow<File> = File> {
    file: F,
    cursor: Cursor<'a>,
}

impl<F: Borrow<File>> Read for Stream<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.cursor.read(self.file.borrow(), buffer)
    }
}

impl<F: Borrow<File>> Drop for Stream<'_, F> {
    fn drop(&mut self) {
        self.cursor.finish(self.file.borrow());
    }
}

enum Method {
    /// With the last block that was read, once there is one.
    Direct(Option<Block>),
    DontCache,
    /// Plain reads, after which the pages that were not cached before are dropped.
    DropAfter(Uncached),
}

struct Cursor<'a> {
    reading: &'a Reading,
    /// What is still to be read. The end is a hint: reading goes on to the end of the file.
    rest: Range<u64>,
    method: Method,
}

impl Cursor<'_> {
    fn read(&mut self, file: &File, buffer: &mut [u8]) -> io::Result<usize> {
        let position = self.rest.start;
        let size = match &mut self.method {
            Method::Direct(block) => match read_direct(file, block, &self.rest, buffer) {
                Err(Errno::INVAL) => {
                    self.give_up_direct(file)?;
                    return self.read(file, buffer);
                }
                read => read?,
            },
            Method::DontCache => {
                let slices = &mut [IoSliceMut::new(buffer)];
                match rustix::io::preadv2(file, slices, position, DONT_CACHE) {
                    // An old kernel, another filesystem, or a seccomp filter.
                    Err(Errno::NOTSUP | Errno::NOSYS | Errno::INVAL | Errno::PERM) => {
                        self.method = Method::DropAfter(Uncached::of(file, self.rest.clone()));
                        return self.read(file, buffer);
                    }
                    read => read?,
                }
            }
            Method::DropAfter(uncached) => {
                uncached.drop_behind(file, position);
                file.read_at(buffer, position)?
            }
        };
        self.rest.start += size as u64;
        Ok(size)
    }

    /// Does the next best thing: drops the file's pages, so that they are read again. Those that
    /// are mapped or not yet written stay.
    fn give_up_direct(&mut self, file: &File) -> io::Result<()> {
        self.reading.direct_refused.store(true, Ordering::Relaxed);
        fs::fcntl_setfl(file, fs::fcntl_getfl(file)? - OFlags::DIRECT)?;
        let _ = fs::fadvise(file, 0, None, Advice::DontNeed);
        self.method = Method::DontCache;
        Ok(())
    }

    fn finish(&mut self, file: &File) {
        if let Method::DropAfter(uncached) = &mut self.method {
            uncached.drop_all(file);
        }
    }
}

/// A part of a file, in memory that is aligned for `O_DIRECT`.
struct Block {
    memory: Vec<u8>,
    /// Where in the file the bytes in memory are from.
    held: Range<u64>,
}

impl Block {
    fn aligned(&mut self) -> &mut [u8] {
        let start = self.memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let size = self.memory.len() - ALIGNMENT;
        &mut self.memory[start..start + size]
    }
}

/// Gives `buffer` the first bytes of `rest`, from `block` or else from the disk.
fn read_direct(
    file: &File,
    block: &mut Option<Block>,
    rest: &Range<u64>,
    buffer: &mut [u8],
) -> Result<usize, Errno> {
    let position = rest.start;
    let boundary = position - position % ALIGNMENT as u64;
    let block = match block {
        Some(block) => block,
        None => {
            fs::fcntl_setfl(file, fs::fcntl_getfl(file)? | OFlags::DIRECT)?;
            let size = rest.end.saturating_sub(boundary).clamp(1, DIRECT_READ as u64) as usize;
            let memory = vec![0; size.next_multiple_of(ALIGNMENT) + ALIGNMENT];
            block.insert(Block { memory, held: 0..0 })
        }
    };
    if !block.held.contains(&position) {
        let size = rustix::io::pread(file, block.aligned(), boundary)?;
        block.held = boundary..boundary + size as u64;
    }
    let unread =
        (position - block.held.start) as usize..(block.held.end - block.held.start) as usize;
    let unread = block.aligned().get(unread).unwrap_or_default();
    let size = unread.len().min(buffer.len());
    buffer[..size].copy_from_slice(&unread[..size]);
    Ok(size)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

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
                stream.cursor.method = Method::DropAfter(Uncached::of(&stream.file, 0..size));
            }
            stream
        })
    }

    #[test]
    fn every_method_gives_the_files_bytes() {
        let readings = [Reading::new(false), Reading::new(true)];
        for size in [0, 1, 4095, 4096, 4097, DIRECT_READ - 1, DIRECT_READ, 2 * DIRECT_READ + 5] {
            let bytes = random(size);
            let file = file_of(&bytes);
            // A file that has grown since its size was taken is read to its end.
            for hint in [size, size / 2] {
                for mut stream in streams(&readings, &file, hint as u64) {
                    let mut read = Vec::new();
                    stream.read_to_end(&mut read).unwrap();
                    assert!(read == bytes, "{size}");
                }
            }
            for reading in &readings {
                let file = file.reopen().unwrap();
                for range in [0..size, size / 3..size / 2, size - size / 5..size] {
                    let mut part = vec![0; range.len()];
                    reading.read_exact_at(&file, &mut part, range.start as u64).unwrap();
                    assert!(part == bytes[range], "{size}");
                }
                let past_end = reading.read_exact_at(&file, &mut [0; 2], size as u64 + 1);
                assert_eq!(past_end.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
            }
        }
    }

    #[test]
    fn every_method_leaves_the_page_cache_as_it_was() {
        const SIZE: u64 = 20 << 20;
        let readings = [Reading::new(false), Reading::new(true)];
        let file = file_of(&random(SIZE as usize));
        let is_as_prepared =
            || Uncached::of(file.as_file(), 0..SIZE).ranges() == [2 << 20..4 << 20, 6 << 20..SIZE];
        // A kernel with proactive reclaim drops pages by itself now and then, so one try must succeed.
        let leaves_it = |read: &dyn Fn()| {
            (0..20).any(|_| {
                std::fs::read(file.path()).unwrap();
                for (start, size) in [(2 << 20, 2 << 20), (6 << 20, 0)] {
                    fs::fadvise(&file, start, std::num::NonZero::new(size), Advice::DontNeed)
                        .unwrap();
                }
                let was_prepared = is_as_prepared();
                read();
                was_prepared && is_as_prepared()
            })
        };

        for method in 0..3 {
            let read_all = || {
                let mut stream = streams(&readings, &file, SIZE).nth(method).unwrap();
                assert_eq!(io::copy(&mut stream, &mut io::sink()).unwrap(), SIZE);
            };
            assert!(leaves_it(&read_all), "{method}");
        }
        for reading in &readings {
            let read_part =
                || reading.read_exact_at(&file.reopen().unwrap(), &mut [0; 9000], 7 << 20).unwrap();
            assert!(leaves_it(&read_part), "{reading:?}");
        }
    }
}
