//! The bottom of every stack of decoders.

use std::io::{self, Read};

use crate::{Digest, Run, oci::digest::Hasher};

/// Counts and hashes a stream as it is stored, and remembers its failure. A decoder above it
/// reports that failure as its own, and a bad disk must not read as a bad layer.
pub struct Source<'a, R> {
    input: R,
    run: &'a Run,
    /// Present while the bytes are being hashed.
    pub hasher: Option<Hasher>,
    /// Whether reading counts as the run's progress.
    pub metered: bool,
    /// How many bytes have been read.
    pub size: u64,
    pub ended: bool,
    /// The first error of the input.
    pub failure: Option<io::Error>,
}

impl<'a, R: Read> Source<'a, R> {
    /// Reads `input` until `run` is cancelled.
    pub fn new(input: R, run: &'a Run) -> Self {
        Self { input, run, hasher: None, metered: false, size: 0, ended: false, failure: None }
    }

    /// Reads what is left, and gives the digest if it was being hashed.
    pub fn finish(&mut self) -> io::Result<Option<Digest>> {
        let copied = if self.ended {
            Ok(0)
        } else {
            io::copy(&mut io::BufReader::with_capacity(1 << 16, &mut *self), &mut io::sink())
        };
        match self.failure.take() {
            Some(failure) => Err(failure),
            None => copied.map(|_| self.hasher.take().map(Hasher::finish)),
        }
    }
}

impl<R: Read> Read for Source<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.run.proceed().map_err(io::Error::other)?;
        while self.failure.is_none() {
            match self.input.read(buffer) {
                Ok(size) => {
                    self.ended |= size == 0 && !buffer.is_empty();
                    self.size += size as u64;
                    if let Some(hasher) = &mut self.hasher {
                        hasher.update(&buffer[..size]);
                    }
                    if self.metered {
                        self.run.advance(size as u64);
                    }
                    return Ok(size);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.failure = Some(error),
            }
        }
        Err(io::Error::other("the input failed"))
    }
}
