//! A streaming tar reader that accepts what Go's `archive/tar` accepts.
//!
//! tar-core parses the headers. Bodies, holes, truncation and the end of the stream are here.

use std::{
    collections::VecDeque,
    io::{self, BufRead, Read},
    ops::Range,
};

pub use tar_core::EntryType;
use tar_core::{
    SparseEntry,
    parse::{Limits, ParseError, ParseEvent, ParsedEntry, Parser},
};

use crate::{Limit, run::limit};

const BLOCK: usize = 512;
static ZEROS: [u8; 1 << 16] = [0; 1 << 16];

/// One entry's header, with its extensions applied.
#[derive(Clone, Debug)]
pub struct Header {
    pub kind: EntryType,
    /// The name as it is written.
    pub path: Vec<u8>,
    /// A link's target as it is written.
    pub link: Vec<u8>,
    /// The size of the file, holes included.
    pub size: u64,
    /// Whether the file has holes, so that its body is not a slice of the stream.
    pub sparse: bool,
    pub(crate) mode: u32,
    pub(crate) uid: u64,
    pub(crate) gid: u64,
    pub mtime: u64,
    pub(crate) device: (u32, u32),
    pub(crate) xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// A part of a body: bytes that are stored, or a hole.
#[derive(Clone, Copy)]
struct Extent {
    stored: bool,
    left: u64,
}

/// Reads entries in turn. Between calls of [`next_header`](Self::next_header), it reads as the
/// body of the current one.
///
/// Errors are of kind `UnexpectedEof` for a cut stream, and carry a [`Limit`] if one was passed.
pub struct Reader<R> {
    input: R,
    parser: Parser,
    blocks: Vec<u8>,
    /// What is left of the current body.
    extents: VecDeque<Extent>,
    padding: u64,
    offset: u64,
    /// What the entries may still unpack to.
    budget: u64,
    marker: bool,
}

impl<R: BufRead> Reader<R> {
    /// Reads `input`, whose entries may declare `budget` bytes in all.
    pub fn new(input: R, budget: u64) -> Self {
        let mut parser = Parser::new(Limits {
            max_metadata_size: Limit::HeaderSize.value() as u32,
            max_path_len: Some(Limit::PathLength.value() as u32),
            max_sparse_entries: 1 << 18,
            ..Limits::default()
        });
        parser.set_allow_empty_path(true);
        // Go accepts times before 1970, which tar-core cannot hold.
        parser.set_ignore_pax_errors(true);
        Self {
            input,
            parser,
            blocks: Vec::new(),
            extents: VecDeque::new(),
            padding: 0,
            offset: 0,
            budget,
            marker: false,
        }
    }

    /// How many bytes of the stream have been consumed.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether the stream had an end marker. Go does without one, so a cut between entries is no error.
    pub fn saw_end_marker(&self) -> bool {
        self.marker
    }

    /// The stream, from where the reader stopped.
    pub fn into_inner(self) -> R {
        self.input
    }

    pub(super) fn input(&mut self) -> &mut R {
        &mut self.input
    }

    /// The parts of the current file that the stream holds. None of it may have been read yet.
    pub(super) fn stored_ranges(&self) -> Vec<Range<u64>> {
        let (mut ranges, mut position) = (Vec::new(), 0);
        for extent in &self.extents {
            if extent.stored {
                ranges.push(position..position + extent.left);
            }
            position += extent.left;
        }
        ranges
    }

    /// Passes over the current body by calling `skip` with its stored size.
    pub fn skip_body(
        &mut self,
        skip: impl FnOnce(&mut R, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let stored =
            self.extents.drain(..).filter(|extent| extent.stored).map(|extent| extent.left).sum();
        self.offset += stored;
        skip(&mut self.input, stored)
    }

    /// Moves to the next entry, past what is left of the current one.
    pub fn next_header(&mut self) -> io::Result<Option<Header>> {
        self.skip_body(|input, size| {
            if discard(input, size)? < size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            Ok(())
        })?;
        // Old builders leave out the last padding, and Go takes that as the end.
        self.offset += discard(&mut self.input, std::mem::take(&mut self.padding))?;
        self.blocks.clear();
        if !self.read_blocks(BLOCK)? {
            return Ok(None);
        }
        if self.blocks == ZEROS[..BLOCK] {
            self.blocks.clear();
            self.marker = true;
            let ends = !self.read_blocks(BLOCK)? || self.blocks == ZEROS[..BLOCK];
            return if ends { Ok(None) } else { Err(invalid("entries follow a block of zeros")) };
        }
        loop {
            let (header, stored, map) =
                match self.parser.parse(&self.blocks).map_err(parse_error)? {
                    ParseEvent::Entry { entry, .. } => (header(&entry, None), entry.size, None),
                    ParseEvent::SparseEntry { entry, sparse_map, real_size, .. } => {
                        (header(&entry, Some(real_size)), entry.size, Some(sparse_map))
                    }
                    ParseEvent::End { .. } => return Ok(None),
                    ParseEvent::GlobalExtensions { consumed, .. } => {
                        self.spend(consumed as u64)?;
                        self.blocks.clear();
                        if !self.read_blocks(BLOCK)? || self.blocks == ZEROS[..BLOCK] {
                            self.marker = !self.blocks.is_empty();
                            return Ok(None);
                        }
                        continue;
                    }
                    ParseEvent::NeedData { min_bytes } => {
                        // In a sparse map `min_bytes` overshoots, so round it down to whole blocks.
                        let more =
                            (min_bytes.saturating_sub(self.blocks.len()) / BLOCK).max(1) * BLOCK;
                        limit::check(Limit::HeaderSize, (self.blocks.len() + more) as u64 / 2)
                            .map_err(io::Error::other)?;
                        if !self.read_blocks(more)? {
                            return Err(io::ErrorKind::UnexpectedEof.into());
                        }
                        continue;
                    }
                };
            self.spend(header.size.saturating_add(self.blocks.len() as u64))?;
            self.lay_out(&header, stored, map)?;
            return Ok(Some(header));
        }
    }

    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        self.budget = self.budget.checked_sub(bytes).ok_or(io::Error::other(Limit::Expansion))?;
        Ok(())
    }

    /// Appends `size` bytes to `blocks`. False if the stream ended just before them.
    fn read_blocks(&mut self, size: usize) -> io::Result<bool> {
        let read = (&mut self.input).take(size as u64).read_to_end(&mut self.blocks)?;
        self.offset += read as u64;
        if read == 0 || read == size {
            Ok(read > 0)
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    fn lay_out(
        &mut self,
        header: &Header,
        stored: u64,
        map: Option<Vec<SparseEntry>>,
    ) -> io::Result<()> {
        let whole = || vec![SparseEntry { offset: 0, length: header.size }];
        let stored = if header.size == 0 && map.is_none() { 0 } else { stored };
        let mut position = 0;
        let mut data = 0;
        for SparseEntry { offset, length } in map.unwrap_or_else(whole) {
            if offset < position || offset > header.size || length > header.size - offset {
                return Err(invalid("a sparse map is out of order"));
            }
            self.extents.push_back(Extent { stored: false, left: offset - position });
            self.extents.push_back(Extent { stored: true, left: length });
            position = offset + length;
            data += length;
        }
        self.extents.push_back(Extent { stored: false, left: header.size - position });
        self.extents.retain(|extent| extent.left > 0);
        self.padding = stored.wrapping_neg() % BLOCK as u64;
        if data == stored { Ok(()) } else { Err(invalid("a sparse map does not match its data")) }
    }

    fn advance(&mut self, size: usize) {
        let Some(extent) = self.extents.front_mut() else { return };
        extent.left -= size as u64;
        if extent.stored {
            self.offset += size as u64;
        }
        if extent.left == 0 {
            self.extents.pop_front();
        }
    }
}

impl<R: BufRead> BufRead for Reader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let Some(&Extent { stored, left }) = self.extents.front() else { return Ok(&[]) };
        let bytes = if stored { self.input.fill_buf()? } else { &ZEROS };
        if bytes.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(&bytes[..at_most(bytes.len(), left)])
    }

    fn consume(&mut self, size: usize) {
        if self.extents.front().is_some_and(|extent| extent.stored) {
            self.input.consume(size);
        }
        self.advance(size);
    }
}

impl<R: BufRead> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(&Extent { stored, left }) = self.extents.front() else { return Ok(0) };
        if buffer.is_empty() {
            return Ok(0);
        }
        let wanted = at_most(buffer.len(), left);
        // Not through `fill_buf`: a large read goes straight from a decoder into `buffer`.
        let size = if stored {
            self.input.read(&mut buffer[..wanted])?
        } else {
            io::repeat(0).read(&mut buffer[..wanted])?
        };
        self.advance(size);
        if size == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(size) }
    }
}

fn at_most(size: usize, bound: u64) -> usize {
    usize::try_from(bound).map_or(size, |bound| size.min(bound))
}

/// Consumes up to `size` bytes, and says how many there were.
pub fn discard(input: &mut impl BufRead, size: u64) -> io::Result<u64> {
    let mut left = size;
    while left > 0 {
        let available = at_most(input.fill_buf()?.len(), left);
        if available == 0 {
            break;
        }
        input.consume(available);
        left -= available as u64;
    }
    Ok(size - left)
}

/// Consumes what follows the end marker, which digests and checksums cover too.
pub fn drain(input: &mut impl BufRead) -> io::Result<()> {
    let trailing = discard(input, Limit::TrailingBytes.value() + 1)?;
    limit::check(Limit::TrailingBytes, trailing).map_err(io::Error::other)
}

/// The limit that `error` reports, if any.
pub fn limit_in(error: &io::Error) -> Option<Limit> {
    error.get_ref()?.downcast_ref().copied()
}

fn header(entry: &ParsedEntry<'_>, real_size: Option<u64>) -> Header {
    use EntryType::*;
    let old_style_directory = entry.header.as_bytes()[156] == 0 && entry.path.ends_with(b"/");
    let kind = if old_style_directory { Directory } else { entry.entry_type };
    // Go ignores the size field of these types.
    let bodiless = matches!(kind, Link | Symlink | Char | Block | Directory | Fifo);
    Header {
        kind,
        path: entry.path.to_vec(),
        link: entry.link_target.as_deref().unwrap_or_default().to_vec(),
        size: if bodiless { 0 } else { real_size.unwrap_or(entry.size) },
        sparse: real_size.is_some(),
        mode: entry.mode,
        uid: entry.uid,
        gid: entry.gid,
        mtime: entry.mtime,
        device: (entry.dev_major.unwrap_or(0), entry.dev_minor.unwrap_or(0)),
        xattrs: entry.xattrs.iter().map(|(name, value)| (name.to_vec(), value.to_vec())).collect(),
    }
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

fn parse_error(error: ParseError) -> io::Error {
    match error {
        ParseError::PathTooLong { .. } => io::Error::other(Limit::PathLength),
        ParseError::MetadataTooLarge { .. } | ParseError::TooManySparseEntries { .. } => {
            io::Error::other(Limit::HeaderSize)
        }
        // Their own messages quote the bytes, which may be a file's contents.
        _ => invalid("invalid tar header"),
    }
}
