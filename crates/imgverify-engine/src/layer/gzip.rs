//! Decodes gzip with decoders that are used again.
//!
//! A decoder's state is one large aligned allocation. With a new one for each of thousands of
//! layers, glibc's heap grows by hundreds of megabytes that it does not use again.

use std::{
    io::{self, BufRead, Read},
    mem,
    sync::Mutex,
};

use flate2::bufread::GzDecoder;

use crate::run::parallel::lock;

static SPARE: Mutex<Vec<GzDecoder<Feed>>> = Mutex::new(Vec::new());

/// A decoder's input. It owns its bytes, so that the decoder can outlive a stream.
#[derive(Default)]
struct Feed {
    bytes: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Feed {
    /// Takes the next bytes of `input`, if all the earlier ones have been consumed.
    fn refill(&mut self, input: &mut impl BufRead) -> io::Result<()> {
        if self.fill_buf().is_err() {
            let next = input.fill_buf()?;
            let size = next.len();
            next.clone_into(self.bytes.get_mut());
            self.bytes.set_position(0);
            self.has_ended = size == 0;
            input.consume(size);
        }
        Ok(())
    }
}

impl BufRead for Feed {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match self.bytes.fill_buf()? {
            [] if !self.has_ended => Err(io::ErrorKind::WouldBlock.into()),
            bytes => Ok(bytes),
        }
    }

    fn consume(&mut self, size: usize) {
        self.bytes.consume(size);
    }
}

impl Read for Feed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.fill_buf()?.read(buffer)?;
        self.consume(size);
        Ok(size)
    }
}

/// Decodes any number of members.
pub(super) struct Gzip<R> {
    input: R,
    /// Absent after an error, which ends the stream.
    decoder: Option<GzDecoder<Feed>>,
}

impl<R> Gzip<R> {
    pub(super) fn new(input: R) -> Self {
        let spare = lock(&SPARE).pop();
        let mut decoder = spare.unwrap_or_else(|| GzDecoder::new(Feed::default()));
        decoder.reset(Feed::default());
        Self { input, decoder: Some(decoder) }
    }
}

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder
            && !buffer.is_empty()
        {
            match decoder.read(buffer) {
                Ok(0) => {
                    decoder.get_mut().refill(&mut self.input)?;
                    if decoder.get_ref().has_ended {
                        break;
                    }
                    let rest = mem::take(decoder.get_mut());
                    decoder.reset(rest);
                }
                Ok(size) => return Ok(size),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    decoder.get_mut().refill(&mut self.input)?;
                }
                Err(error) => {
                    self.decoder = None;
                    return Err(error);
                }
            }
        }
        Ok(0)
    }
}

impl<R> Drop for Gzip<R> {
    fn drop(&mut self) {
        lock(&SPARE).extend(self.decoder.take());
    }
}

#[cfg(test)]
mod tests {
    use flate2::bufread::MultiGzDecoder;
    use testkit::image::gzip;

    use super::*;

    fn outcome(mut decoder: impl Read) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        decoder.read_to_end(&mut bytes).map(|_| bytes).map_err(|error| error.to_string())
    }

    #[test]
    fn it_decodes_and_fails_as_a_new_decoder_does() {
        let members = [gzip(&b"first ".repeat(99)), gzip(b""), gzip(b"last")].concat();
        let mut inputs = vec![members.clone(), [&members[..], &[0; 20]].concat()];
        for position in 0..members.len() {
            let mut flipped = members.clone();
            flipped[position] ^= 0x18;
            inputs.extend([members[..position].to_vec(), flipped]);
        }
        for input in inputs {
            for capacity in [1, 7, 4096] {
                let reader = || io::BufReader::with_capacity(capacity, &input[..]);
                // The next stream gets a decoder that was left in the middle.
                Gzip::new(&members[..]).read_exact(&mut [0; 3]).unwrap();
                assert_eq!(outcome(Gzip::new(reader())), outcome(MultiGzDecoder::new(reader())));
            }
        }
    }
}
