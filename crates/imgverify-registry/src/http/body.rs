//! Reads and decodes bodies, and gives up on a host that sends only a trickle.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use imgverify_engine::{layer::codec, run::parallel::lock};
use reqwest::{blocking::Response, header};
use sirocco::{Format, inflate};

use super::{cause, text_header};
use crate::failure::Reason;

/// The fewest bytes that must arrive in two timeouts.
const LEAST_PROGRESS: usize = 16 << 10;
/// Each encoding costs a decoder's memory.
const MOST_ENCODINGS: usize = 2;

/// How long one transfer has waited since it last made progress. Its clones share that, so that it
/// spans a resumed connection.
#[derive(Clone)]
pub struct Pace {
    timeout: Duration,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Default)]
struct Progress {
    waited: Duration,
    received: usize,
}

impl Pace {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, progress: Arc::default() }
    }

    pub fn is_too_slow(&self) -> bool {
        lock(&self.progress).waited / 2 >= self.timeout
    }
}

/// A body as it is sent. Each of its errors holds a [`Reason`].
struct Paced {
    response: Response,
    pace: Pace,
}

impl Read for Paced {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.pace.is_too_slow() {
            return Err(io::Error::other(Reason::Timeout));
        }
        let started = Instant::now();
        let result = self.response.read(buffer);
        let mut progress = lock(&self.pace.progress);
        progress.waited += started.elapsed();
        let size = result.map_err(|error| io::Error::other(cause::of_body(&error)))?;
        progress.received += size;
        if progress.received >= LEAST_PROGRESS {
            *progress = Progress::default();
        }
        Ok(size)
    }
}

/// The names in `Content-Encoding` that change the bytes, in the order in which they were applied.
pub fn encodings(response: &Response) -> Vec<String> {
    let header = text_header(response, header::CONTENT_ENCODING).unwrap_or_default();
    let names = header.split([' ', '\t', ',']).map(str::to_ascii_lowercase);
    names.filter(|name| !name.is_empty() && name != "identity").collect()
}

/// A body with its `Content-Encoding` undone.
pub struct Body(Box<dyn Read + Send>);

impl Body {
    /// It fails where containerd fails to open a body. `size` is the most that will be read of it.
    pub fn open(response: Response, size: u64, pace: Pace) -> Result<Self, Reason> {
        let encodings = encodings(&response);
        if encodings.len() > MOST_ENCODINGS {
            return Err(Reason::Encoding);
        }
        let mut reader: Box<dyn Read + Send> = Box::new(Paced { response, pace });
        for encoding in encodings.iter().rev() {
            // An encoded stream can go on for ever, and give no byte.
            let most = size.saturating_mul(2).saturating_add(1 << 20);
            let mut encoded = BufReader::new(reader.take(most));
            reader = match encoding.as_str() {
                "gzip" if encoded.fill_buf().map_err(reason_of)?.starts_with(&[0x1f]) => {
                    Box::new(codec::gzip(encoded))
                }
                // containerd takes it to have no zlib header.
                "deflate" => Box::new(inflate::Reader::new(Format::Deflate, encoded)),
                "zstd" => Box::new(zstd::Decoder::with_buffer(encoded).map_err(reason_of)?),
                _ => return Err(Reason::Encoding),
            };
        }
        Ok(Self(reader))
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Reason> {
        self.0.read(buffer).map_err(reason_of)
    }

    /// Adds to `bytes` until it has `size`, or the body ends.
    pub fn fill(&mut self, bytes: &mut Vec<u8>, size: u64) -> Result<(), Reason> {
        let rest = size.saturating_sub(bytes.len() as u64);
        self.0.by_ref().take(rest).read_to_end(bytes).map(drop).map_err(reason_of)
    }
}

/// An error that holds no reason is a decoder's.
fn reason_of(error: io::Error) -> Reason {
    error.downcast().unwrap_or(Reason::Encoding)
}
