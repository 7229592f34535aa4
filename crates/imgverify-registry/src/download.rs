//! One blob as a stream, which resumes after a broken connection.

use std::io::{self, Read};

use imgverify_engine::Digest;
use reqwest::{Method, StatusCode, blocking::Response, header};

use crate::{
    client::{Client, Item, Remote},
    failure::Reason,
    http::{self, Pace},
};

/// How often in a row a connection may break without a new byte. containerd's limit.
const FRUITLESS_RESUMES: u32 = 3;

/// How often it may break in all, and how many bytes earn one time more.
const RESUMES: u64 = 100;
const BYTES_PER_RESUME: u64 = 1 << 20;
/// How often a host that ignores ranges may send the whole blob's worth of bytes again.
const REPEATS: u64 = 8;

/// Gives exactly the blob's size in bytes, or fails. It does not check their digest.
pub struct Download<'a> {
    client: &'a Client<'a>,
    remote: Remote<'a>,
    digest: Digest,
    size: u64,
    response: Response,
    /// How much of the blob was given out.
    offset: u64,
    /// Where `response` is. It lags behind `offset` if the host ignored a range.
    position: u64,
    fruitless_resumes: u32,
    resumes: u64,
    /// The bytes that came again after they were given out.
    repeated: u64,
    pace: Pace,
    failure: Option<Reason>,
}

/// Fails unless `response` can be a whole blob of `size` bytes.
fn check_whole(response: &Response, size: u64) -> Result<(), Reason> {
    let length = http::content_length(response);
    if response.status() != StatusCode::OK {
        return Err(Reason::WrongRange);
    }
    // A login page or a proxy's notice says nothing about the blob.
    if length != Some(size) && http::content_type(response) == "text/html" {
        return Err(Reason::WebPage);
    }
    match length {
        Some(found) if found != size => Err(Reason::WrongSize { expected: size, found }),
        _ => Ok(()),
    }
}

/// Asks whether `remote` has the blob, in that size.
pub fn probe(
    client: &Client<'_>,
    remote: Remote<'_>,
    digest: Digest,
    size: u64,
) -> Result<(), Reason> {
    let ask =
        |method| check_whole(&client.request(remote, method, Item::Blob(digest), None)?, size);
    match ask(Method::HEAD) {
        // Some hosts give no length for a HEAD, or redirect it to a link that is signed for a GET.
        Err(reason)
            if matches!(reason.innermost(), Reason::Status(_) | Reason::WrongSize { .. }) =>
        {
            ask(Method::GET)
        }
        result => result,
    }
}

impl<'a> Download<'a> {
    pub fn open(
        client: &'a Client<'a>,
        remote: Remote<'a>,
        digest: Digest,
        size: u64,
    ) -> Result<Self, Reason> {
        let response = client.request(remote, Method::GET, Item::Blob(digest), None)?;
        check_whole(&response, size)?;
        Ok(Self {
            client,
            remote,
            digest,
            size,
            response,
            offset: 0,
            position: 0,
            fruitless_resumes: 0,
            resumes: 0,
            repeated: 0,
            pace: Pace::new(client.http.timeout),
            failure: None,
        })
    }

    /// Why reading it gave `error`.
    pub fn reason(self, error: &io::Error) -> Reason {
        self.failure.unwrap_or_else(|| Reason::Cut(error.kind().to_string()))
    }

    fn next_bytes(&mut self, buffer: &mut [u8]) -> Result<usize, Reason> {
        loop {
            let to_skip = self.offset - self.position;
            let room = match usize::try_from(to_skip) {
                Ok(to_skip @ 1..) => to_skip.min(buffer.len()),
                _ => buffer.len(),
            };
            match self.pace.read(&mut self.response, &mut buffer[..room]) {
                Ok(0) | Err(_) if self.position == self.size => return Ok(0),
                // With no Content-Length, a broken connection looks like the end.
                Ok(0) => self.resume(Reason::Cut("the body ended early".into()))?,
                Ok(size) => {
                    self.position += size as u64;
                    if self.position > self.size {
                        return Err(Reason::WrongBytes);
                    }
                    if to_skip == 0 {
                        self.offset = self.position;
                        self.fruitless_resumes = 0;
                        return Ok(size);
                    }
                    self.repeated += size as u64;
                }
                Err(reason) => self.resume(reason)?,
            }
        }
    }

    /// Asks the registry again, and not the host that it pointed to: links and tokens expire.
    fn resume(&mut self, cause: Reason) -> Result<(), Reason> {
        self.fruitless_resumes += 1;
        self.resumes += 1;
        let is_wasteful = self.resumes > RESUMES + self.offset / BYTES_PER_RESUME
            || self.repeated / REPEATS > self.size;
        if self.fruitless_resumes > FRUITLESS_RESUMES || is_wasteful || self.pace.is_too_slow() {
            return Err(http::blame(self.remote.endpoint, self.response.url(), cause));
        }
        let rest = Some(self.offset..=self.size - 1);
        self.response =
            match self.client.request(self.remote, Method::GET, Item::Blob(self.digest), rest) {
                Ok(response) => response,
                Err(reason)
                    if *reason.innermost() == Reason::Status(StatusCode::RANGE_NOT_SATISFIABLE) =>
                {
                    return Err(cause);
                }
                Err(reason) => return Err(reason),
            };
        if self.response.status() == StatusCode::OK {
            self.position = 0;
            return check_whole(&self.response, self.size);
        }
        let range = http::text_header(&self.response, header::CONTENT_RANGE).unwrap_or_default();
        let start = range.strip_prefix("bytes ").and_then(|range| range.split_once('-'));
        match start.and_then(|(start, _)| start.parse().ok()) {
            Some(start) if start <= self.offset => self.position = start,
            _ => return Err(Reason::WrongRange),
        }
        Ok(())
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        if self.failure.is_none() {
            match self.next_bytes(buffer) {
                Ok(size) => {
                    self.client.run.advance(size as u64);
                    return Ok(size);
                }
                Err(reason) => self.failure = Some(reason),
            }
        }
        Err(io::Error::other("the download failed"))
    }
}
