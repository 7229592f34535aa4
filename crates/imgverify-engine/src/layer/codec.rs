//! Recognising compressed streams, and the two decoders that layers need.

use std::{
    fmt,
    io::{self, BufRead, Read},
};

use zstd::stream::raw::{self, DParameter, Operation};

use crate::{Limit, run::limit};

/// How a stream is compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
    Bzip2,
    Lz4,
    Xz,
}

impl Compression {
    /// Recognises a stream by its first bytes.
    pub fn sniff(head: &[u8]) -> Self {
        match head {
            [0x1f, 0x8b, 0x08, ..] => Self::Gzip,
            // A skippable frame counts as zstd, as it does for containerd.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [b'B', b'Z', b'h', b'1'..=b'9', 0x31 | 0x17, 0x41 | 0x72, ..] => Self::Bzip2,
            [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => Self::Lz4,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            _ => Self::None,
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "plain tar",
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Bzip2 => "bzip2",
            Self::Lz4 => "lz4",
            Self::Xz => "xz",
        })
    }
}

/// The error where a gzip member or a zstd frame should start, and other bytes do. Its words are Go's.
#[derive(Debug, thiserror::Error)]
pub enum NoHeader {
    #[error("gzip: invalid header")]
    Gzip,
    #[error("invalid input: magic number mismatch")]
    Zstd,
}

impl NoHeader {
    pub fn is_in(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

impl From<NoHeader> for io::Error {
    fn from(error: NoHeader) -> Self {
        Self::other(error)
    }
}

/// Decodes gzip of any number of members.
pub fn gzip(input: impl BufRead) -> impl Read {
    super::gzip::Gzip::new(input)
}

/// The longest zstd frame header.
const FRAME_HEADER: usize = 18;

/// Decodes zstd of any number of frames, and notes the largest window that one asks for.
pub struct Zstd<'a, R> {
    input: R,
    decoder: raw::Decoder<'static>,
    /// The first bytes of the current frame; empty between frames.
    header: Vec<u8>,
    largest_window: &'a mut u64,
}

impl<'a, R: BufRead> Zstd<'a, R> {
    /// Decodes `input`, raising `largest_window` as frames go by.
    pub fn new(input: R, largest_window: &'a mut u64) -> io::Result<Self> {
        let mut decoder = raw::Decoder::new()?;
        decoder.set_parameter(DParameter::WindowLogMax(Limit::DecoderMemory.value().ilog2()))?;
        Ok(Self { input, decoder, header: Vec::new(), largest_window })
    }
}

impl<R: BufRead> Read for Zstd<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() {
            let input = self.input.fill_buf()?;
            let (ended, known) = (input.is_empty(), self.header.len());
            if ended && known == 0 {
                break;
            }
            self.header.extend(input.iter().take(FRAME_HEADER - known));
            let window = window(&self.header).unwrap_or(0);
            *self.largest_window = window.max(*self.largest_window);
            limit::check(Limit::DecoderMemory, window).map_err(io::Error::other)?;

            let status = match self.decoder.run_on_buffers(input, buffer) {
                Err(_) if Compression::sniff(&self.header) != Compression::Zstd => {
                    return Err(NoHeader::Zstd.into());
                }
                status => status?,
            };
            self.input.consume(status.bytes_read);
            self.header.truncate(if status.remaining == 0 { 0 } else { known + status.bytes_read });
            if status.bytes_written > 0 {
                return Ok(status.bytes_written);
            } else if ended && status.remaining > 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(0)
    }
}

/// The window that a frame asks for (RFC 8878, 3.1.1.1). A single segment's is its content size.
fn window(header: &[u8]) -> Option<u64> {
    let [0x28, 0xb5, 0x2f, 0xfd, flags, rest @ ..] = header else { return None };
    if flags & 0x20 == 0 {
        let base = 1u64 << (10 + (rest.first()? >> 3));
        return Some(base + base / 8 * u64::from(rest.first()? & 7));
    }
    let dictionary = [0, 1, 2, 4][usize::from(flags & 3)];
    let field = rest.get(dictionary..dictionary + (1 << (flags >> 6)))?;
    let size = field.iter().rev().fold(0, |size, &byte| size << 8 | u64::from(byte));
    Some(if field.len() == 2 { size + 256 } else { size })
}
