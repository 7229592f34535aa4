//! Decodes gzip of any number of members.

use std::{
    io::{self, BufRead, Read},
    ops::Range,
};

use sirocco::{
    Format,
    inflate::{Decoder, Error},
};

use super::codec::NoHeader;

/// The window grows from the one size to the other, as a node has thousands of tiny layers.
const FIRST_WINDOW: usize = 16 << 10;
const LARGEST_WINDOW: usize = 256 << 10;
/// How a member starts, and the bits of its fourth byte that are reserved.
const MAGIC: [u8; 3] = [0x1f, 0x8b, 0x08];
const RESERVED_FLAGS: u8 = 0xe0;

pub(super) struct Gzip<R> {
    input: R,
    decoder: Box<Decoder>,
    /// The latest output of the current member, from which the next is copied.
    window: Vec<u8>,
    /// The part of it that has not been read. The decoder goes on at its end.
    unread: Range<usize>,
    /// The magic and the flags of the current member; empty between members.
    head: Vec<u8>,
    /// It is reported once `unread` is empty, so that a bad trailer loses no byte.
    failure: Option<Error>,
}

impl<R: BufRead> Gzip<R> {
    pub(super) fn new(input: R) -> Self {
        Self {
            input,
            decoder: Box::new(Decoder::new(Format::Gzip)),
            window: vec![0; FIRST_WINDOW],
            unread: 0..0,
            head: Vec::new(),
            failure: None,
        }
    }

    /// Takes one step, which may give no bytes. Says whether the stream goes on.
    fn decode(&mut self) -> io::Result<bool> {
        let input = self.input.fill_buf()?;
        let mut start = self.unread.end;
        if self.head.is_empty() {
            if input.is_empty() {
                return Ok(false);
            }
            self.decoder.reset();
            start = 0;
        } else if start == self.window.len() && start < LARGEST_WINDOW {
            self.window.resize(4 * start, 0);
        } else if start == self.window.len() {
            start -= self.decoder.make_room(&mut self.window);
        }
        self.head.extend(input.iter().take(MAGIC.len() + 1 - self.head.len()));

        let before = self.decoder.total_out();
        match self.decoder.decompress(input, &mut self.window, input.is_empty()) {
            Ok(progress) => {
                self.input.consume(progress.consumed);
                if progress.done {
                    self.head.clear();
                }
            }
            Err(error) => self.failure = Some(error),
        }
        let written = self.decoder.total_out().saturating_sub(before) as usize;
        self.unread = start..self.window.len().min(start + written);
        Ok(true)
    }

    /// Close to the words of Go's decoder, which containerd would print.
    fn error(&self, error: Error) -> io::Error {
        let is_member = self.head.iter().zip(MAGIC).all(|(byte, expected)| *byte == expected)
            && self.head.get(MAGIC.len()).is_none_or(|flags| flags & RESERVED_FLAGS == 0);
        match error {
            _ if !is_member => NoHeader::Gzip.into(),
            Error::Truncated => io::ErrorKind::UnexpectedEof.into(),
            Error::ChecksumMismatch => io::Error::other("gzip: invalid checksum"),
            _ => io::Error::other("flate: corrupt input"),
        }
    }
}

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !buffer.is_empty() {
            if let Some(error) = self.failure {
                return Err(self.error(error));
            }
            if !self.decode()? {
                break;
            }
        }
        let size = (&self.window[self.unread.clone()]).read(buffer)?;
        self.unread.start += size;
        Ok(size)
    }
}

#[cfg(test)]
mod tests {
    use flate2::bufread::MultiGzDecoder;
    use testkit::image::gzip;

    use super::*;

    /// The bytes that `decoder` gives, and the error that ends them.
    fn outcome(mut decoder: impl Read) -> (Vec<u8>, Option<io::Error>) {
        let mut bytes = Vec::new();
        let error = decoder.read_to_end(&mut bytes).err();
        (bytes, error)
    }

    /// Text with matches at every distance, and some that does not compress.
    fn text(random: &mut fastrand::Rng, size: usize) -> Vec<u8> {
        let mut bytes = vec![b'x'];
        while bytes.len() < size {
            let from = random.usize(bytes.len().saturating_sub(32 << 10)..bytes.len());
            bytes.extend_from_within(from..bytes.len().min(from + random.usize(..300)));
            bytes.extend((0..random.usize(..40)).map(|_| random.u8(..)));
        }
        bytes.truncate(size);
        bytes
    }

    #[test]
    fn members_of_every_size_come_out_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        let sizes =
            [0, FIRST_WINDOW, 1, 4 * FIRST_WINDOW, LARGEST_WINDOW, 3 * LARGEST_WINDOW + 7, 0];
        let texts = sizes.map(|size| text(&mut random, size));
        let members = texts.each_ref().map(|text| gzip(text)).concat();
        for capacity in [1, 7, 4096, members.len()] {
            let (bytes, error) =
                outcome(Gzip::new(io::BufReader::with_capacity(capacity, &members[..])));
            assert!(bytes == texts.concat() && error.is_none(), "{capacity}: {error:?}");
        }
    }

    #[test]
    fn it_takes_and_refuses_what_zlib_does() {
        let first = text(&mut fastrand::Rng::with_seed(2), 1500);
        let members = [gzip(&first), gzip(b""), gzip(b"last")].concat();
        for position in 1..members.len() {
            let mut flipped = members.clone();
            flipped[position] ^= 1 << (position % 8);
            for input in [&members[..position], &flipped] {
                let (expected, refusal) = outcome(MultiGzDecoder::new(input));
                for capacity in [1, 7, 4096] {
                    let (bytes, error) =
                        outcome(Gzip::new(io::BufReader::with_capacity(capacity, input)));
                    assert_eq!(error.is_some(), refusal.is_some(), "{position}: {error:?}");
                    assert!(error.is_some() || bytes == expected, "{position}");
                }
            }
        }
    }

    #[test]
    fn the_bytes_before_a_fault_are_given_out() {
        let text = text(&mut fastrand::Rng::with_seed(3), LARGEST_WINDOW + 9000);
        for text in [&text[..100], &text] {
            let member = gzip(text);
            let mut wrong_sum = member.clone();
            wrong_sum[member.len() - 8] ^= 1;
            let cases = [
                (member[..member.len() - 1].to_vec(), "unexpected end of file"),
                (wrong_sum, "gzip: invalid checksum"),
                ([&member[..], &MAGIC].concat(), "unexpected end of file"),
                ([&member[..], &[0; 20]].concat(), "gzip: invalid header"),
                ([&member[..], b"\n"].concat(), "gzip: invalid header"),
                ([&member[..], &MAGIC, b"junk"].concat(), "gzip: invalid header"),
            ];
            for (input, message) in cases {
                let (bytes, error) = outcome(Gzip::new(&input[..]));
                assert!(bytes == text, "{message}");
                assert_eq!(error.unwrap().to_string(), message);
            }
        }
    }
}
