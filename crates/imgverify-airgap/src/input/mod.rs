//! The places that an archive is read from, and one way to go through their members.

mod decoder;
mod member;
mod seek;
mod slice;
mod stream;

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, OnceLock, atomic::AtomicBool},
};

use imgverify_engine::{
    Result, Run,
    fs::reading,
    layer::Source,
    run::{error, parallel::lock},
};

pub use self::member::{Body, Member, Place, Reading, is_tar_header};
use self::slice::Opened;
use crate::envelope::Envelope;

pub enum Input {
    File(PathBuf),
    /// An archive that was unpacked into a folder, such as an OCI layout.
    Unpacked(PathBuf),
    Stream(Stream),
}

/// Something that can be read only once, unless it is first copied to a file.
pub struct Stream {
    name: String,
    reader: Mutex<Option<Box<dyn Read + Send>>>,
    copy: OnceLock<File>,
}

impl Stream {
    fn take(&self) -> Result<Box<dyn Read + Send>> {
        let reader = lock(&self.reader).take();
        reader
            .ok_or_else(|| error::input(&self.name, "a stream can be read only once; give a file"))
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Input {
    pub fn stream(name: String, reader: impl Read + Send + 'static) -> Self {
        let reader: Box<dyn Read + Send> = Box::new(reader);
        Self::Stream(Stream { name, reader: Mutex::new(Some(reader)), copy: OnceLock::new() })
    }

    /// What to call it in a message.
    pub fn name(&self) -> String {
        match self {
            Self::File(path) | Self::Unpacked(path) => path.display().to_string(),
            Self::Stream(stream) => stream.name.clone(),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) | Self::Unpacked(path) => Some(path),
            Self::Stream(_) => None,
        }
    }

    /// Differs once the file has been changed or replaced. For a folder, its index counts if it has one.
    pub fn stamp(&self) -> Option<Vec<u8>> {
        let path = self.path()?;
        let file = path.join("index.json").metadata().or_else(|_| path.metadata()).ok()?;
        let numbers = [file.ino(), file.size(), file.ctime() as u64, file.ctime_nsec() as u64];
        Some(numbers.map(u64::to_le_bytes).concat())
    }

    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Stream(_))
    }

    /// Copies a stream to a temporary file with no name, so that it can be read many times.
    pub fn make_rereadable(&self, run: &Run) -> Result<()> {
        let Self::Stream(stream) = self else { return Ok(()) };
        if stream.copy.get().is_some() {
            return Ok(());
        }
        let no_room = |why: io::Error| {
            let folder = std::env::temp_dir();
            let problem = format!(
                "it must be read more than once, and cannot be copied to {}: {why}; give a file, or set TMPDIR",
                folder.display()
            );
            error::input(&stream.name, problem)
        };
        let mut file = tempfile::tempfile().map_err(no_room)?;
        let mut source = Source::new(stream.take()?, run);
        let copied = io::copy(&mut io::BufReader::with_capacity(1 << 20, &mut source), &mut file);
        run.proceed()?;
        if let Some(failure) = source.failure {
            return Err(error::reading(&stream.name)(failure));
        }
        copied.map_err(no_room)?;
        stream.copy.get_or_init(|| file);
        Ok(())
    }

    /// Goes through the members once.
    pub fn read<T: Send>(&self, reading: &Reading<'_, T>) -> Result<(Envelope, Vec<Member<T>>)> {
        let diverged = AtomicBool::new(false);
        let (mut envelope, members) = match self {
            Self::Unpacked(folder) => {
                (Envelope::whole(0), seek::read_folder(folder, reading, &diverged)?)
            }
            Self::File(path) => read_file(&Opened::file(path, &diverged)?, reading)?,
            Self::Stream(stream) => {
                let name = Path::new(&stream.name);
                match stream.copy.get() {
                    Some(copy) => read_file(&Opened::copy(name, copy, &diverged)?, reading)?,
                    None => stream::read(name, stream.take()?, None, reading)?,
                }
            }
        };
        envelope.diverged = diverged.into_inner();
        Ok((envelope, members))
    }

    /// Puts it on the disk. One that was just copied here would not outlast a power cut.
    pub fn sync(&self) -> Result<()> {
        let Some(path) = self.path() else { return Ok(()) };
        reading::sync(path).map_err(error::reading(path))
    }
}

fn read_file<T: Send>(
    file: &Opened<'_>,
    reading: &Reading<'_, T>,
) -> Result<(Envelope, Vec<Member<T>>)> {
    // The members of a plain tar can be read side by side, unless one hash must see them all in order.
    if !reading.checksum
        && let Some(members) = seek::read_plain_tar(file, reading)?
    {
        return Ok((Envelope::whole(file.size), members));
    }
    reading.run.plan(file.size);
    stream::read(file.name, file.slice(reading.run, 0, file.size)?, Some(file.size), reading)
}
