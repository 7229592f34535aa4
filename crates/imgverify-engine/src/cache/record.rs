//! The framing of every file in the cache: a magic line, fields, and a checksum.
//!
//! The checksum is the BLAKE3 of the file's name and all the bytes before it, so a file that has
//! been given another's name fails like one that has rotted.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Take, Write},
};

const MAGIC: &[u8; 18] = b"imgverify cache 1\n";
const CHECKSUM_SIZE: u64 = blake3::OUT_LEN as u64;
/// The longest field of bytes. It is the cap on a tar entry's metadata.
const FIELD_SIZE: u64 = 1 << 20;

/// The error for a file that is not what was written.
pub fn damaged() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Hashes what passes through. It lies below the buffer, as BLAKE3 is fast only on long slices.
struct Hashing<T> {
    inner: T,
    hasher: blake3::Hasher,
}

impl<T> Hashing<T> {
    fn new(inner: T, name: &str) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(name.as_bytes());
        Self { inner, hasher }
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.inner.read(buffer)?;
        self.hasher.update(&buffer[..size]);
        Ok(size)
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let size = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..size]);
        Ok(size)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// Writes the fields of one file.
pub struct Encoder<'a>(BufWriter<Hashing<&'a File>>);

impl<'a> Encoder<'a> {
    pub(super) fn new(file: &'a File, name: &str) -> io::Result<Self> {
        let mut encoder = Self(BufWriter::with_capacity(64 << 10, Hashing::new(file, name)));
        encoder.array(MAGIC)?;
        Ok(encoder)
    }

    /// An unsigned LEB128 number.
    pub fn number(&mut self, number: impl Into<u64>) -> io::Result<()> {
        let mut rest = number.into();
        while rest >= 0x80 {
            self.array(&[rest as u8 | 0x80])?;
            rest >>= 7;
        }
        self.array(&[rest as u8])
    }

    /// Bytes, after their number.
    pub fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.number(bytes.len() as u64)?;
        self.0.write_all(bytes)
    }

    /// Bytes whose number is fixed.
    pub(crate) fn array<const N: usize>(&mut self, bytes: &[u8; N]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    pub(super) fn finish(self) -> io::Result<()> {
        let Hashing { mut inner, hasher } = self.0.into_inner()?;
        inner.write_all(hasher.finalize().as_bytes())
    }
}

/// Reads the fields of one file. They may be garbage until the file's checksum has passed.
pub struct Decoder(BufReader<Hashing<Take<File>>>);

impl Decoder {
    pub(super) fn new(file: File, name: &str) -> io::Result<Self> {
        let size = file.metadata()?.len().checked_sub(CHECKSUM_SIZE).ok_or_else(damaged)?;
        let buffer = size.clamp(1, 64 << 10) as usize;
        let mut decoder =
            Self(BufReader::with_capacity(buffer, Hashing::new(file.take(size), name)));
        if decoder.array()? != *MAGIC {
            return Err(damaged());
        }
        Ok(decoder)
    }

    pub fn number<T: TryFrom<u64>>(&mut self) -> io::Result<T> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let [byte] = self.array()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return T::try_from(number).map_err(|_| damaged());
            }
        }
        Err(damaged())
    }

    pub fn bytes(&mut self) -> io::Result<Vec<u8>> {
        let size: u64 = self.number()?;
        if size > FIELD_SIZE {
            return Err(damaged());
        }
        let mut bytes = vec![0; size as usize];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn skip_to_checksum(&mut self) -> io::Result<()> {
        io::copy(&mut self.0, &mut io::sink()).map(drop)
    }

    /// Checks that every field was read, and that the checksum holds.
    pub(super) fn finish(mut self) -> io::Result<()> {
        if self.0.read(&mut [0])? != 0 {
            return Err(damaged());
        }
        let Hashing { inner, hasher } = self.0.into_inner();
        let mut checksum = [0; blake3::OUT_LEN];
        inner.into_inner().read_exact(&mut checksum)?;
        if hasher.finalize() == checksum { Ok(()) } else { Err(damaged()) }
    }
}
