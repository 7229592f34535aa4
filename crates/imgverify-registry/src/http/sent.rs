//! The credentials that a run has sent. An answer that repeats one could carry it into a report.

use std::{collections::HashSet, sync::Mutex};

use imgverify_engine::run::parallel::lock;
use reqwest::header::HeaderMap;

/// Anything shorter can be in an answer by chance.
const SHORTEST: usize = 8;

/// In lower case, as a URL's host is. It has no `Debug`.
#[derive(Default)]
pub struct Sent(Mutex<HashSet<String>>);

impl Sent {
    /// Notes the `Authorization` among `headers`, without its scheme.
    pub fn note(&self, headers: &HeaderMap) {
        let value =
            headers.get(reqwest::header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        if let Some(secret) = value.and_then(|value| value.rsplit(' ').next())
            && secret.len() >= SHORTEST
        {
            lock(&self.0).insert(secret.to_ascii_lowercase());
        }
    }

    pub fn is_repeated_in(&self, answer: &[u8]) -> bool {
        let answer = String::from_utf8_lossy(answer).to_ascii_lowercase();
        lock(&self.0).iter().any(|secret| answer.contains(secret))
    }
}
