//! The members of an archive, and what a reader is to do with them.

use std::io::{self, Read};

use imgverify_engine::{
    Limit, Result, Run,
    layer::{
        Pass,
        tar::{EntryType, Header},
    },
    run::limit,
};

/// More than the largest record that tar pads an archive to.
const PADDING: u64 = 2 << 20;
/// Roughly the memory that a member takes, without its name.
const MEMBER_SIZE: u64 = 400;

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

impl<T> Member<T> {
    pub(super) fn new(header: Header, file: Option<T>) -> Self {
        let body = match (header.kind, file) {
            (EntryType::Symlink, _) => Body::Symlink(header.link),
            (EntryType::Link, _) => Body::HardLink(header.link),
            (_, Some(file)) => Body::File(file),
            (_, None) => Body::Other,
        };
        Self { name: header.path, body }
    }

    pub fn into_file(self) -> Option<T> {
        if let Body::File(file) = self.body { Some(file) } else { None }
    }

    pub fn file(&self) -> Option<&T> {
        if let Body::File(file) = &self.body { Some(file) } else { None }
    }
}

/// Which member a file is.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// Its position among all the members.
    pub position: usize,
    /// Its name as it is written.
    pub name: &'a [u8],
}

/// Reads one regular file. The inner error is the input's.
type Visit<'a, T> =
    &'a (dyn Fn(Place<'_>, Pass<'_>, &mut dyn Read) -> Result<io::Result<T>> + Sync);

/// One pass over the members of an archive.
pub struct Reading<'a, T> {
    pub run: &'a Run,
    pub visit: Visit<'a, T>,
    /// Whether the envelope is to have the digest of the whole file.
    pub checksum: bool,
    /// Once this holds the pass may end, and what it returns then is incomplete.
    pub is_done: &'a (dyn Fn() -> bool + Sync),
}

impl<'a, T> Reading<'a, T> {
    /// A pass to the end, with no checksum.
    pub fn new(run: &'a Run, visit: Visit<'a, T>) -> Self {
        Self { run, visit, checksum: false, is_done: &|| false }
    }
}

/// Bounds the number of members and the memory that they take.
#[derive(Default)]
pub(super) struct Tally {
    members: u64,
    bytes: u64,
}

impl Tally {
    pub(super) fn add(&mut self, header: &Header) -> Result<(), Limit> {
        self.members += 1;
        self.bytes += MEMBER_SIZE + (header.path.len() + header.link.len()) as u64;
        limit::check(Limit::Members, self.members)?;
        limit::check(Limit::ListingSize, self.bytes)
    }
}

/// Whether the first block after the end marker's padding is a tar header.
pub(super) fn tar_follows(rest: &mut impl Read) -> bool {
    let (mut padding, mut block) = (rest.take(PADDING), [0; 512]);
    // A failure stays in the source, which reports it.
    while block == [0; 512] && padding.read_exact(&mut block).is_ok() {}
    is_tar_header(&block)
}

pub fn is_tar_header(block: &[u8]) -> bool {
    block.get(257..262) == Some(b"ustar")
}
