//! One blob as a stream, which resumes after a broken connection.

use std::io::{self, Read};

use imgverify_engine::Digest;
use reqwest::{Method, StatusCode, blocking::Response, header};

use crate::{
    client::{Client, Item, Job, Remote},
    content::Head,
    failure::Reason,
    http::{self, Body, Pace},
};

/// How often in a row a connection may break without a new byte. containerd's limit.
pub const FRUITLESS_RESUMES: u32 = 3;

/// How often it may break in all, and how many bytes earn one time more.
pub const RESUMES: u64 = 100;
const BYTES_PER_RESUME: u64 = 1 << 20;
/// How often a host that ignores ranges may send the whole blob's worth of bytes again.
const REPEATS: u64 = 8;

/// How much of a body is kept, to tell a message from a damaged blob.
const START: u64 = 4 << 10;

/// Gives exactly the blob's size in bytes, or fails. It does not check their digest.
pub struct Download<'a> {
    client: &'a Client<'a>,
    remote: Remote<'a>,
    digest: Digest,
    size: u64,
    head: Head,
    body: Body,
    /// The first bytes that were given out.
    start: Vec<u8>,
    /// How much of the blob was given out.
    offset: u64,
    /// Where `body` is. It lags behind `offset` if the host ignored a range.
    position: u64,
    fruitless_resumes: u32,
    resumes: u64,
    /// The bytes that came again after they were given out.
    repeated: u64,
    pace: Pace,
    failure: Option<Reason>,
}

/// Asks whether `remote` has the blob, in that size.
pub fn probe(
    client: &Client<'_>,
    remote: Remote<'_>,
    digest: Digest,
    size: u64,
) -> Result<(), Reason> {
    match client.request(remote, Method::HEAD, Item::Blob(digest), None) {
        Ok(response) if http::content_length(&response) == Some(size) => return Ok(()),
        Err(reason) if *reason.innermost() == Reason::Timeout => return Err(reason),
        // containerd sends no HEAD for a blob, so only a GET can show a fault.
        _ => {}
    }
    let mut download = Download::open(client, remote, digest, size)?;
    if download.stated_size().is_some_and(|stated| stated != size) {
        return Err(download.mismatch());
    }
    let mut buffer = [0; START as usize];
    while download.offset < START && download.next_bytes(&mut buffer)? > 0 {}
    if download.head.is_web_page() && download.stated_size().is_none() {
        return Err(download.mismatch());
    }
    Ok(())
}

fn open_body(
    client: &Client<'_>,
    mut response: Response,
    size: u64,
    pace: &Pace,
) -> Result<(Head, Body), Reason> {
    // Some stores label a gzip layer as encoded. Its length shows that these are its own bytes.
    if client.job == Job::Fetch && http::content_length(&response) == Some(size) {
        response.headers_mut().remove(header::CONTENT_ENCODING);
    }
    Ok((Head::of(&response), Body::open(response, size, pace.clone())?))
}

impl<'a> Download<'a> {
    pub fn open(
        client: &'a Client<'a>,
        remote: Remote<'a>,
        digest: Digest,
        size: u64,
    ) -> Result<Self, Reason> {
        let response = client.request(remote, Method::GET, Item::Blob(digest), None)?;
        let pace = Pace::new(client.http.timeout);
        let (head, body) = open_body(client, response, size, &pace)?;
        Ok(Self {
            client,
            remote,
            digest,
            size,
            head,
            body,
            start: Vec::new(),
            offset: 0,
            position: 0,
            fruitless_resumes: 0,
            resumes: 0,
            repeated: 0,
            pace,
            failure: None,
        })
    }

    /// Why reading it gave `error`.
    pub fn reason(self, error: &io::Error) -> Reason {
        self.failure.unwrap_or_else(|| Reason::Cut(error.kind().to_string()))
    }

    /// The size of the host's copy, if its answer gives that.
    fn stated_size(&self) -> Option<u64> {
        if self.head.status == StatusCode::OK && !self.head.is_encoded {
            self.head.length
        } else {
            None
        }
    }

    fn ending_pull(&self, reason: Reason) -> Reason {
        http::blame(self.remote.endpoint, &self.head.url, reason).ending_pull()
    }

    /// Why the body does not have the blob's size.
    fn mismatch(&mut self) -> Reason {
        // What has arrived is judged, also if no more comes.
        let _ = self.body.fill(&mut self.start, START);
        if let Some(reason) = self.head.stand_in(&self.start, Some(self.digest)) {
            return self.ending_pull(reason);
        }
        match self.stated_size() {
            Some(found) => Reason::WrongSize { expected: self.size, found },
            None if self.head.is_encoded => self.ending_pull(Reason::Encoding),
            None => Reason::WrongBytes,
        }
    }

    /// Whether a body that has ended early is all that the host has to give. With no
    /// Content-Length, a broken connection looks like the end.
    fn is_complete(&self) -> bool {
        self.stated_size().is_some()
            || self.head.is_encoded
            || self.head.stand_in(&self.start, Some(self.digest)).is_some()
    }

    fn next_bytes(&mut self, buffer: &mut [u8]) -> Result<usize, Reason> {
        loop {
            let to_skip = self.offset - self.position;
            let room = match usize::try_from(to_skip) {
                Ok(to_skip @ 1..) => to_skip.min(buffer.len()),
                _ => buffer.len(),
            };
            match self.body.read(&mut buffer[..room]) {
                Ok(0) | Err(_) if self.position == self.size => return Ok(0),
                Ok(0) if self.is_complete() => return Err(self.mismatch()),
                // containerd does not open such a body again, and so gets to no other host.
                Ok(0) => self
                    .resume(Reason::Cut("the body ended early".into()))
                    .map_err(Reason::ending_pull)?,
                Ok(size) => {
                    if to_skip == 0 && self.offset < START {
                        self.start.extend(buffer[..size].iter().take(START as usize));
                    }
                    self.position += size as u64;
                    if self.position > self.size {
                        return Err(self.mismatch());
                    }
                    if to_skip == 0 {
                        self.offset = self.position;
                        self.fruitless_resumes = 0;
                        return Ok(size);
                    }
                    self.repeated += size as u64;
                }
                Err(Reason::Encoding) => return Err(self.ending_pull(Reason::Encoding)),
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
            return Err(self.ending_pull(cause));
        }
        let rest = Some(self.offset..=self.size - 1);
        let response =
            match self.client.request(self.remote, Method::GET, Item::Blob(self.digest), rest) {
                Err(reason) if reason.status() == Some(StatusCode::RANGE_NOT_SATISFIABLE) => {
                    return Err(cause);
                }
                result => result?,
            };
        self.position = match range_start(&response) {
            Some(start) if start == self.offset => start,
            // containerd takes whatever a range holds for the bytes that it asked for.
            Some(start) if start < self.offset && self.client.job == Job::Fetch => start,
            Some(_) => return Err(Reason::WrongRange.ending_pull()),
            None if response.status() == StatusCode::PARTIAL_CONTENT => self.offset,
            None => 0,
        };
        (self.head, self.body) = open_body(self.client, response, self.size, &self.pace)?;
        if self.stated_size().is_some_and(|stated| stated != self.size - self.position) {
            // This body is judged by its own first bytes.
            self.start.clear();
            return Err(self.mismatch());
        }
        Ok(())
    }
}

/// Where the body starts, by its `Content-Range`.
pub fn range_start(response: &Response) -> Option<u64> {
    let range = http::text_header(response, header::CONTENT_RANGE)?;
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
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
