//! Parts of an archive's file. Several threads can each read their own.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    rc::Rc,
    sync::atomic::{AtomicBool, Ordering},
};

use imgverify_engine::{
    Result, Run,
    fs::reading::{Reading, Stream},
    run::error,
};

/// What is read at a time between two skips. It holds a tar header and its extensions.
const SMALL_PART: u64 = 4096;

/// A file that is being read.
pub struct Opened<'a> {
    pub name: &'a Path,
    pub size: u64,
    /// Set once the page cache has had other bytes than the disk.
    pub diverged: &'a AtomicBool,
    origin: Origin<'a>,
}

enum Origin<'a> {
    /// The file `name`, which is opened for each slice.
    Disk { inode: u64 },
    /// The temporary copy of a stream. What its disk holds is of no interest.
    Copy(&'a File),
}

impl<'a> Opened<'a> {
    pub fn file(name: &'a Path, diverged: &'a AtomicBool) -> Result<Self> {
        let metadata = name.metadata().map_err(error::reading(name))?;
        let origin = Origin::Disk { inode: metadata.ino() };
        Ok(Self { name, size: metadata.len(), diverged, origin })
    }

    pub fn copy(name: &'a Path, copy: &'a File, diverged: &'a AtomicBool) -> Result<Self> {
        let size = copy.metadata().map_err(error::reading(name))?.len();
        Ok(Self { name, size, diverged, origin: Origin::Copy(copy) })
    }

    pub fn slice(&self, run: &'a Run, offset: u64, size: u64) -> Result<Slice<'a>> {
        let bytes = match self.origin {
            Origin::Copy(copy) => Bytes::Copy(copy),
            Origin::Disk { inode } => {
                let file = File::open(self.name).map_err(error::reading(self.name))?;
                if file.metadata().map_err(error::reading(self.name))?.ino() != inode {
                    let problem = "it was replaced while it was read; run this again";
                    return Err(error::input(self.name.display(), problem));
                }
                Bytes::Disk { file: file.into(), reading: run.reading(), stream: None }
            }
        };
        let end = offset.saturating_add(size);
        Ok(Slice { bytes, offset, end, in_small_parts: false, diverged: self.diverged })
    }
}

pub struct Slice<'a> {
    bytes: Bytes<'a>,
    offset: u64,
    end: u64,
    in_small_parts: bool,
    diverged: &'a AtomicBool,
}

enum Bytes<'a> {
    /// The stream starts at the first read after a skip.
    Disk {
        file: Rc<File>,
        reading: &'a Reading,
        stream: Option<Stream<'a, Rc<File>>>,
    },
    Copy(&'a File),
}

impl Slice<'_> {
    /// For a reader that skips most of it.
    pub fn in_small_parts(self) -> Self {
        Self { in_small_parts: true, ..self }
    }

    pub fn skip(&mut self, size: u64) {
        self.offset += size;
        if let Bytes::Disk { stream, .. } = &mut self.bytes {
            *stream = None;
        }
    }
}

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (offset, end) = (self.offset, self.end);
        let left = end.saturating_sub(offset).min(buffer.len() as u64) as usize;
        if left == 0 {
            return Ok(0);
        }
        let size = match &mut self.bytes {
            Bytes::Copy(copy) => copy.read_at(&mut buffer[..left], offset)?,
            Bytes::Disk { file, reading, stream } => {
                let stream = stream.get_or_insert_with(|| {
                    if self.in_small_parts {
                        reading.part_of(file.clone(), offset..offset + SMALL_PART)
                    } else {
                        reading.stream_of(file.clone(), offset..end)
                    }
                });
                let size = stream.read(&mut buffer[..left])?;
                if stream.divergence().is_some() {
                    self.diverged.store(true, Ordering::Relaxed);
                }
                size
            }
        };
        self.offset += size as u64;
        Ok(size)
    }
}
