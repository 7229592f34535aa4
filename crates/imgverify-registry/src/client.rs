//! Gets one answer from one host: logs in, waits out a rate limit, and remembers a host that is down.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use imgverify_engine::{Digest, Run, report::text, run::parallel::lock};
use reqwest::{
    Method, StatusCode, Url,
    blocking::Response,
    header::{self, HeaderValue},
};

use crate::{
    auth::{Authorization, Challenge},
    config::{
        Hosts, Route,
        endpoint::{Endpoint, Tls},
    },
    credentials::{Candidates, Keychain},
    failure::{Failure, Reason},
    http::{self, Http, Request},
    repository::Repository,
};

/// distribution answers 404 for an OCI manifest unless its type is listed.
const MANIFEST_TYPES: &str = "application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, */*";

/// The waits before a request is repeated, after a 429 that names none and after other failures.
const RATE_LIMIT_WAITS: [u64; 4] = [1000, 2000, 4000, 8000];
const FAILURE_WAITS: [u64; 2] = [100, 500];
/// A longer `Retry-After` is reported, and not waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// So many timeouts in a row mean that a host is down, and not busy with one large blob.
const TIMEOUTS: u32 = 3;

/// What a request is for.
#[derive(Clone, Copy, Debug)]
pub enum Item<'a> {
    Tag(&'a str),
    Manifest(Digest),
    Blob(Digest),
}

impl Item<'_> {
    /// Its path below a repository.
    pub fn path(self) -> String {
        match self {
            Self::Tag(tag) => format!("manifests/{tag}"),
            Self::Manifest(digest) => format!("manifests/{digest}"),
            Self::Blob(digest) => format!("blobs/{digest}"),
        }
    }
}

/// One repository on one host.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub endpoint: &'a Endpoint,
    pub repository: &'a Repository,
}

impl Remote<'_> {
    pub fn failure(&self, reason: Reason) -> Failure {
        Failure { host: self.endpoint.host(), reason }
    }
}

/// What the run has learned about one endpoint.
#[derive(Default)]
struct HostState {
    /// Why it is asked no more.
    down: Option<Reason>,
    timeouts: u32,
    /// It has given a successful answer.
    answered: bool,
    /// It was tried with TLS first, and has none.
    plain: bool,
    /// By repository path: the header that worked, or why none did.
    logins: HashMap<String, Result<Authorization, Reason>>,
}

/// The registry client of one run.
pub struct Client<'a> {
    pub run: &'a Run,
    pub http: Http,
    hosts: Hosts,
    keychain: Keychain,
    routes: Mutex<HashMap<String, Arc<Route>>>,
    /// Two registries can name one mirror with different certificates.
    states: Mutex<HashMap<(Url, Tls), HostState>>,
}

impl<'a> Client<'a> {
    pub fn new(run: &'a Run, http: Http, hosts: Hosts, keychain: Keychain) -> Self {
        Self { run, http, hosts, keychain, routes: Mutex::default(), states: Mutex::default() }
    }

    /// The hosts that serve the images of `registry`.
    pub fn route(&self, registry: &str) -> Arc<Route> {
        let mut routes = lock(&self.routes);
        routes.entry(registry.into()).or_insert_with(|| self.hosts.route(registry).into()).clone()
    }

    fn with_state<T>(&self, endpoint: &Endpoint, work: impl FnOnce(&mut HostState) -> T) -> T {
        work(lock(&self.states).entry((endpoint.url.clone(), endpoint.tls.clone())).or_default())
    }

    /// A successful answer for `item`, whose body is yet to be read.
    pub fn request(
        &self,
        remote: Remote<'_>,
        method: Method,
        item: Item<'_>,
        range: Option<RangeInclusive<u64>>,
    ) -> Result<Response, Reason> {
        let accept = if matches!(item, Item::Blob(_)) { "*/*" } else { MANIFEST_TYPES };
        let url = remote.endpoint.url_of(remote.repository, &item.path());
        let mut request = Request::new(method, url);
        request.headers.insert(header::ACCEPT, HeaderValue::from_static(accept));
        if let Some(range) = range {
            // Some registries refuse a range with no end.
            let value = HeaderValue::try_from(format!("bytes={}-{}", range.start(), range.end()));
            request.headers.insert(header::RANGE, value.map_err(|_| Reason::WrongRange)?);
        }

        let mut rate_limit_waits = RATE_LIMIT_WAITS.into_iter().map(Duration::from_millis);
        let mut failure_waits = FAILURE_WAITS.into_iter().map(Duration::from_millis);
        loop {
            self.run.proceed().map_err(|_| Reason::Cancelled)?;
            if let Some(reason) = self.with_state(remote.endpoint, |state| state.down.clone()) {
                return Err(reason);
            }
            let reason = match self.attempt(remote, &mut request) {
                Ok(response) => {
                    self.with_state(remote.endpoint, |state| {
                        state.timeouts = 0;
                        state.answered = true;
                    });
                    return Ok(response);
                }
                Err(reason) => reason,
            };
            let wait = match reason.innermost() {
                Reason::RateLimited(asked) => {
                    rate_limit_waits.next().map(|usual| asked.unwrap_or(usual))
                }
                Reason::Cut(_) => failure_waits.next(),
                // It may be restarting.
                Reason::Connect(_) if self.with_state(remote.endpoint, |state| state.answered) => {
                    failure_waits.next()
                }
                Reason::Status(status) if matches!(status.as_u16(), 408 | 500 | 502..=504) => {
                    failure_waits.next()
                }
                _ => None,
            };
            match wait {
                Some(wait) if wait <= LONGEST_WAIT => self.sleep(wait),
                _ => {
                    self.with_state(remote.endpoint, |state| state.record(&reason));
                    return Err(reason);
                }
            }
        }
    }

    fn sleep(&self, time: Duration) {
        let started = Instant::now();
        while let Some(left) = time.checked_sub(started.elapsed())
            && self.run.proceed().is_ok()
        {
            thread::sleep(left.min(Duration::from_millis(50)));
        }
    }

    /// One try, with TLS or without it as the host turns out to need.
    fn attempt(&self, remote: Remote<'_>, request: &mut Request) -> Result<Response, Reason> {
        let own = remote.endpoint;
        if !self.with_state(own, |state| state.plain) {
            match self.send_logged_in(own, remote, request) {
                Err(Reason::NotTls) if own.http_fallback => {
                    self.with_state(own, |state| state.plain = true);
                }
                result => return result,
            }
        }
        let plain = own.without_tls();
        let _ = request.url.set_scheme("http");
        let _ = request.url.set_port(plain.url.port());
        self.send_logged_in(&plain, remote, request)
    }

    /// Sends `request` to `endpoint`, which is that of `remote` under the scheme that works.
    fn send_logged_in(
        &self,
        endpoint: &Endpoint,
        remote: Remote<'_>,
        request: &mut Request,
    ) -> Result<Response, Reason> {
        let path = endpoint.path_of(remote.repository);
        let known = self.with_state(remote.endpoint, |state| state.logins.get(&path).cloned());
        // A password that was refused is not sent again for each layer: that can lock an account.
        request.authorization = match known.transpose()? {
            Some(known) if !known.is_expired() => Some(known.header),
            _ => None,
        };
        let response = self.http.send(endpoint, request)?;
        if !is_refusal(endpoint, &response) {
            return successful(endpoint, response);
        }
        let Some(challenge) = Challenge::of(&response) else {
            if response.headers().contains_key(header::WWW_AUTHENTICATE) {
                return Err(Reason::UnknownChallenge);
            }
            return Err(Reason::Status(response.status()));
        };

        let candidates = self.keychain.candidates(self.run, &endpoint.host(), &path);
        let mut secrets: Vec<_> =
            candidates.credentials.iter().map(|each| Some(&each.secret)).collect();
        if secrets.is_empty() {
            secrets.push(None);
        }
        let mut forbidden = false;
        for secret in secrets {
            // A token can expire before its first use, which earns one more.
            for _ in 0..2 {
                let Some(login) = challenge.answer(&self.http, endpoint, &path, secret)? else {
                    break;
                };
                request.authorization = Some(login.header.clone());
                let response = self.http.send(endpoint, request)?;
                if !is_refusal(endpoint, &response) {
                    self.with_state(remote.endpoint, |state| state.logins.insert(path, Ok(login)));
                    return successful(endpoint, response);
                }
                forbidden |= response.status() == StatusCode::FORBIDDEN;
                match Challenge::of(&response) {
                    Some(Challenge::Bearer(service)) if service.expired => {}
                    _ => break,
                }
            }
        }
        let reason = refusal(&candidates);
        // A 403 can be about one image, such as one that a scanner has blocked.
        if !forbidden {
            self.with_state(remote.endpoint, |state| {
                state.logins.insert(path, Err(reason.clone()))
            });
        }
        Err(reason)
    }
}

impl HostState {
    fn record(&mut self, reason: &Reason) {
        if *reason.innermost() == Reason::Timeout {
            self.timeouts += 1;
        }
        let lasting = matches!(
            reason.innermost(),
            Reason::Connect(_) | Reason::Certificate(_) | Reason::NotTls | Reason::RateLimited(_)
        );
        if lasting || self.timeouts >= TIMEOUTS {
            self.down = Some(reason.clone());
        }
    }
}

/// Whether the host itself refuses access. Another host's challenge is never answered.
fn is_refusal(endpoint: &Endpoint, response: &Response) -> bool {
    matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        && response.url().origin() == endpoint.url.origin()
}

fn refusal(candidates: &Candidates) -> Reason {
    let mut seen = HashSet::new();
    let mut sources: Vec<_> = candidates.credentials.iter().map(|each| &each.source).collect();
    sources.retain(|source| seen.insert(*source));
    if !candidates.problems.is_empty() {
        Reason::CredentialsUnavailable(candidates.problems.join(", and "))
    } else if sources.is_empty() {
        Reason::NoCredentials
    } else {
        Reason::CredentialsRefused(text::some_of(sources, 3))
    }
}

fn successful(endpoint: &Endpoint, response: Response) -> Result<Response, Reason> {
    let encoding = http::text_header(&response, header::CONTENT_ENCODING).unwrap_or("identity");
    let reason = match response.status() {
        StatusCode::OK | StatusCode::PARTIAL_CONTENT => {
            if encoding.is_empty() || encoding.eq_ignore_ascii_case("identity") {
                return Ok(response);
            }
            Reason::Encoded
        }
        // Also where the registry lists a blob that its storage has lost.
        StatusCode::NOT_FOUND => return Err(Reason::NotFound),
        StatusCode::TOO_MANY_REQUESTS => Reason::RateLimited(http::retry_after(&response)),
        status => Reason::Status(status),
    };
    Err(http::blame(endpoint, response.url(), reason))
}
