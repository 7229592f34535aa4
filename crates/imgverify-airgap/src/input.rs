//! The places that an archive is read from, and one way to go through their members.

use std::{
    cmp::Reverse,
    fmt,
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use imgverify_core::{
    Limit, Result, Run,
    digest::Hasher,
    error,
    layer::{
        Compression, Pass, Source,
        tar::{self, EntryType, Header},
    },
    limit, parallel,
};

use crate::{
    envelope::{Damage, Envelope},
    outer,
};

const BUFFER: usize = 128 << 10;
/// Enough of a file's start to say what it is.
const HEAD: u64 = 1024;
/// More than the largest record that tar pads an archive to.
const PADDING: u64 = 2 << 20;

pub enum Input {
    File(PathBuf),
    /// An archive that was unpacked into a folder, such as an OCI layout.
    Unpacked(PathBuf),
    /// Something that can be read only once.
    Stream(String, Mutex<Option<Box<dyn Read + Send>>>),
}

/// A member of an archive.
pub struct Member<T> {
    /// Its name as it is written.
    pub name: Vec<u8>,
    pub body: Body<T>,
}

pub enum Body<T> {
    /// A regular file, and what was made of its bytes.
    File(T),
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Other,
}

/// Reads the regular file that is the member with this position. The inner error is the input's.
pub type Visit<'a, T> =
    &'a (dyn Fn(usize, Pass<'_>, &mut dyn Read) -> Result<io::Result<T>> + Sync);

/// A file's bytes, somewhere on disk.
struct Extent {
    path: PathBuf,
    offset: u64,
    size: u64,
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Input {
    pub fn name(&self) -> String {
        match self {
            Self::File(path) | Self::Unpacked(path) => path.display().to_string(),
            Self::Stream(name, _) => name.clone(),
        }
    }

    pub fn is_stream(&self) -> bool {
        matches!(self, Self::Stream(..))
    }

    /// Goes through the members once. With `checksum`, the envelope has the digest of the whole file.
    pub fn read<T: Send>(
        &self,
        run: &Run,
        checksum: bool,
        visit: Visit<'_, T>,
    ) -> Result<(Envelope, Vec<Member<T>>)> {
        match self {
            Self::Unpacked(folder) => {
                Ok((Envelope::whole(0), in_parallel(run, unpacked_members(folder)?, visit)?))
            }
            Self::Stream(name, stream) => {
                let stream = stream.lock().unwrap_or_else(PoisonError::into_inner).take();
                let stream = stream.ok_or_else(|| {
                    error::input(name, "a stream can be read only once; give a file")
                })?;
                self.stream(run, stream, None, checksum, visit)
            }
            Self::File(path) => {
                let file = File::open(path).map_err(error::reading(path))?;
                let size = file.metadata().map_err(error::reading(path))?.len();
                // The members of a plain tar can be read side by side, unless one hash must see them all in order.
                if let Some(members) =
                    (!checksum).then(|| plain_members(path, &file, size)).flatten()
                {
                    return Ok((Envelope::whole(size), in_parallel(run, members, visit)?));
                }
                (&file).rewind().map_err(error::reading(path))?;
                run.plan(size);
                self.stream(run, file, Some(size), checksum, visit)
            }
        }
    }

    fn stream<T>(
        &self,
        run: &Run,
        input: impl Read,
        size: Option<u64>,
        checksum: bool,
        visit: Visit<'_, T>,
    ) -> Result<(Envelope, Vec<Member<T>>)> {
        let mut stored = Source::new(input, run);
        (stored.metered, stored.hasher) = (true, checksum.then(Hasher::default));
        let (mut envelope, mut members) = (Envelope::default(), Vec::new());
        let mut magic = Vec::new();
        // A failure here stays in `stored`, and is reported below.
        let _ = (&mut stored).take(8).read_to_end(&mut magic);
        envelope.compression = Compression::sniff(&magic);

        let buffered = BufReader::with_capacity(BUFFER, magic.chain(&mut stored));
        let decoder = outer::decoder(envelope.compression, buffered, &mut envelope.largest_window);
        let mut decoded = Source::new(decoder.map_err(error::reading(self.name()))?, run);
        let _ = (&mut decoded).take(HEAD).read_to_end(&mut envelope.head);
        // The size of a stream is not known, so there the run's own count is the only bound.
        let budget = size.map_or(u64::MAX, limit::unpacked_size);
        let mut reader = tar::Reader::new(
            BufReader::with_capacity(BUFFER, envelope.head.chain(&mut decoded)),
            budget,
        );
        let mut inside = None;
        let walked = stream_members(run, &mut reader, &mut members, &mut inside, visit)?;
        envelope.end_marker = reader.saw_end_marker() && walked.is_ok();
        let offset = reader.offset();
        let mut rest = reader.into_inner();
        envelope.joined = envelope.end_marker && tar_follows(&mut rest);
        // The rest is decoded too: a checksum at its end tells a damaged file from a wrong one.
        let cut_short = walked.as_ref().is_err_and(|error| tar::limit_in(error).is_some());
        let drained = if cut_short || envelope.joined { Ok(()) } else { tar::drain(&mut rest) };
        drop(rest);
        let undecodable = decoded.failure.take();
        drop(decoded);

        run.proceed()?;
        let errors = [
            undecodable.as_ref(),
            walked.as_ref().err(),
            drained.as_ref().err().filter(|_| walked.is_ok()),
        ];
        if let Some(limit) = errors.into_iter().flatten().find_map(tar::limit_in) {
            return Err(limit::passed(limit, self.name()));
        }
        let (stopped_at, ran_out) = (stored.size, stored.ended);
        if checksum || stored.failure.is_some() {
            envelope.checksum = stored.finish().map_err(error::reading(self.name()))?;
        }
        envelope.size = size.unwrap_or(stored.size);
        envelope.damage = match (undecodable, walked) {
            (None, Ok(())) => None,
            (Some(error), _) if ran_out && error.kind() == io::ErrorKind::UnexpectedEof => {
                Some(Damage::Cut { inside })
            }
            (Some(error), _) => {
                Some(Damage::Undecodable { before: stopped_at, why: error.to_string() })
            }
            (None, Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Some(Damage::Cut { inside })
            }
            (None, Err(_)) => Some(Damage::BadHeader { before: offset }),
        };
        Ok((envelope, members))
    }
}

/// Bounds the number of members and the memory that their names take.
#[derive(Default)]
struct Tally {
    members: u64,
    bytes: u64,
}

impl Tally {
    fn add(&mut self, header: &Header) -> io::Result<()> {
        self.members += 1;
        self.bytes += (header.path.len() + header.link.len()) as u64;
        limit::check(Limit::Members, self.members)
            .and(limit::check(Limit::ListingSize, self.bytes))
            .map_err(io::Error::other)
    }
}

fn member<T>(header: Header, file: Option<T>) -> Member<T> {
    let body = match header.kind {
        EntryType::Symlink => Body::Symlink(header.link),
        EntryType::Link => Body::HardLink(header.link),
        _ => file.map_or(Body::Other, Body::File),
    };
    Member { name: header.path, body }
}

/// Visits members as they come. `inside` names the one that was being read when that failed.
fn stream_members<T>(
    run: &Run,
    reader: &mut tar::Reader<impl io::BufRead>,
    members: &mut Vec<Member<T>>,
    inside: &mut Option<Vec<u8>>,
    visit: Visit<'_, T>,
) -> Result<io::Result<()>> {
    let mut tally = Tally::default();
    loop {
        let header = match reader.next_header() {
            Ok(Some(header)) => header,
            other => return Ok(other.map(drop)),
        };
        let pass =
            Pass { two_threads: run.jobs > 1, metered: false, ..Pass::new(run, header.size) };
        // A pass counts the bytes that it decodes. Holes, and bodies that are skipped, show only here.
        let unseen =
            if header.sparse || header.kind != EntryType::Regular { header.size } else { 0 };
        let file = match tally.add(&header).and(run.unpack(unseen).map_err(io::Error::other)) {
            Ok(()) if header.kind == EntryType::Regular => {
                visit(members.len(), pass, reader)?.map(Some)
            }
            counted => counted.map(|()| None),
        };
        match file {
            Ok(file) => members.push(member(header, file)),
            Err(error) => {
                *inside = Some(header.path);
                return Ok(Err(error));
            }
        }
    }
}

/// The members of a sound, plain tar, found by seeking. Anything else is for the streaming reader to describe.
fn plain_members(path: &Path, file: &File, size: u64) -> Option<Vec<Member<Extent>>> {
    let mut reader = tar::Reader::new(BufReader::with_capacity(4096, file), size);
    let (mut members, mut tally) = (Vec::new(), Tally::default());
    while let Some(header) = reader.next_header().ok()? {
        tally.add(&header).ok().filter(|()| !header.sparse)?;
        let extent = Extent { path: path.into(), offset: reader.offset(), size: header.size };
        reader
            .skip_body(|input, size| {
                input.seek_relative(size.try_into().map_err(io::Error::other)?)
            })
            .ok()?;
        let is_file = header.kind == EntryType::Regular;
        members.push(member(header, is_file.then_some(extent)));
    }
    let sound = reader.saw_end_marker() && !tar_follows(&mut reader.into_inner());
    (sound && !members.is_empty()).then_some(members)
}

/// Whether the first block after the end marker's padding is a tar header.
fn tar_follows(rest: &mut impl Read) -> bool {
    let (mut padding, mut block) = (rest.take(PADDING), [0; 512]);
    // A failure stays in the source, which reports it.
    while block == [0; 512] && padding.read_exact(&mut block).is_ok() {}
    is_tar_header(&block)
}

pub fn is_tar_header(block: &[u8]) -> bool {
    block.get(257..262) == Some(b"ustar")
}

/// The files of a folder as members. Links are not followed, so nothing outside it is read.
fn unpacked_members(folder: &Path) -> Result<Vec<Member<Extent>>> {
    let mut members = Vec::new();
    for entry in walkdir::WalkDir::new(folder).min_depth(1).max_open(16).sort_by_file_name() {
        let entry = entry.map_err(error::reading(folder))?;
        limit::check(Limit::Members, members.len() as u64 + 1)
            .map_err(|limit| limit::passed(limit, folder.display()))?;
        let path = entry.path();
        let body = if entry.file_type().is_file() {
            let size = entry.metadata().map_err(error::reading(path))?.len();
            Body::File(Extent { path: path.into(), offset: 0, size })
        } else if entry.file_type().is_symlink() {
            Body::Symlink(
                path.read_link().map_err(error::reading(path))?.as_os_str().as_bytes().into(),
            )
        } else {
            Body::Other
        };
        members.push(Member { name: entry.relative_path().as_os_str().as_bytes().into(), body });
    }
    Ok(members)
}

/// Visits the largest members first, so that the threads end together.
fn in_parallel<T: Send>(
    run: &Run,
    members: Vec<Member<Extent>>,
    visit: Visit<'_, T>,
) -> Result<Vec<Member<T>>> {
    let extents = members.iter().enumerate().filter_map(|(position, member)| match &member.body {
        Body::File(extent) => Some((position, extent)),
        _ => None,
    });
    let mut extents: Vec<_> = extents.collect();
    extents.sort_by_key(|(_, extent)| Reverse(extent.size));
    let sizes: Vec<_> = extents.iter().map(|(_, extent)| extent.size).collect();
    run.plan(sizes.iter().sum());
    let two_threads = parallel::leaves_threads_idle(run, &sizes);
    let mut results =
        parallel::map(run, &extents, |&(position, Extent { path, offset, size })| {
            let mut file = File::open(path).map_err(error::reading(path))?;
            file.seek(SeekFrom::Start(*offset)).map_err(error::reading(path))?;
            let result = visit(
                position,
                Pass { two_threads, ..Pass::new(run, *size) },
                &mut file.take(*size),
            )?;
            Ok((position, result.map_err(error::reading(path))?))
        })?;
    results.sort_by_key(|(position, _)| Reverse(*position));
    let fill = |Member { name, body }| {
        let body = match body {
            Body::File(_) => results.pop().map_or(Body::Other, |(_, result)| Body::File(result)),
            Body::Symlink(target) => Body::Symlink(target),
            Body::HardLink(target) => Body::HardLink(target),
            Body::Other => Body::Other,
        };
        Member { name, body }
    };
    Ok(members.into_iter().map(fill).collect())
}
