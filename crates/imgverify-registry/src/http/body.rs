//! Reads bodies, and gives up on a host that sends only a trickle.

use std::{
    io::Read,
    time::{Duration, Instant},
};

use reqwest::blocking::Response;

use super::cause;
use crate::failure::Reason;

/// The fewest bytes that must arrive in two timeouts.
const LEAST_PROGRESS: usize = 16 << 10;

/// How long one transfer has waited since it last made progress. It spans a resumed connection.
pub struct Pace {
    timeout: Duration,
    waited: Duration,
    received: usize,
}

impl Pace {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, waited: Duration::ZERO, received: 0 }
    }

    pub fn is_too_slow(&self) -> bool {
        self.waited / 2 >= self.timeout
    }

    pub fn read(&mut self, response: &mut Response, buffer: &mut [u8]) -> Result<usize, Reason> {
        if self.is_too_slow() {
            return Err(Reason::Timeout);
        }
        let started = Instant::now();
        let result = response.read(buffer);
        self.waited += started.elapsed();
        let size = result.map_err(|error| cause::of_body(&error))?;
        self.received += size;
        if self.received >= LEAST_PROGRESS {
            *self = Self::new(self.timeout);
        }
        Ok(size)
    }
}

/// Reads a body of at most `limit` bytes.
pub fn read_body(mut response: Response, limit: u64, timeout: Duration) -> Result<Vec<u8>, Reason> {
    if response.content_length().is_some_and(|length| length > limit) {
        return Err(Reason::TooLarge);
    }
    let mut body = Vec::new();
    let mut pace = Pace::new(timeout);
    let mut buffer = [0; 16 << 10];
    loop {
        match pace.read(&mut response, &mut buffer)? {
            0 => return Ok(body),
            size if (body.len() + size) as u64 > limit => return Err(Reason::TooLarge),
            size => body.extend_from_slice(&buffer[..size]),
        }
    }
}
