//! Gets one answer from one host: logs in, waits out a rate limit, and remembers a host that is down.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use imgverify_engine::{Digest, Run, oci::name::Reference, run::parallel::lock};
use reqwest::{
    Method, StatusCode, Url,
    blocking::Response,
    header::{self, HeaderValue},
};

use crate::{
    config::{
        Hosts, Route,
        endpoint::{Endpoint, Tls},
    },
    credentials::Keychain,
    failure::{Failure, Reason},
    http::{self, Http, Request},
    login::{Logins, Session},
    repository::Repository,
};

/// distribution answers 404 for an OCI manifest unless its type is listed.
const MANIFEST_TYPES: &str = "application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, */*";

/// What containerd 2 offers when it fetches.
const ENCODINGS: &str = "zstd;q=1.0, gzip;q=0.8, deflate;q=0.5";

/// The waits before a request is repeated, after a 429 that names none and after other failures.
const RATE_LIMIT_WAITS: [u64; 4] = [1000, 2000, 4000, 8000];
const FAILURE_WAITS: [u64; 2] = [100, 500];
/// A longer `Retry-After` is reported, and not waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// So many timeouts in a row mean that a host is down, and not busy with one large blob.
const TIMEOUTS: u32 = 3;

/// What the requests of a run are to find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Whether containerd can pull an image. What stops containerd is a failure.
    Pull,
    /// Whether any host has the right bytes, however it serves them.
    Fetch,
}

/// What a request is for.
#[derive(Clone, Copy, Debug)]
pub enum Item<'a> {
    Tag(&'a str),
    Manifest(Digest),
    Blob(Digest),
}

impl<'a> Item<'a> {
    /// The index or manifest that `name` stands for.
    pub fn of(name: &'a Reference) -> Self {
        match name.digest {
            Some(digest) => Self::Manifest(digest),
            None => Self::Tag(name.tag.as_deref().unwrap_or("latest")),
        }
    }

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
    /// No other host is left to ask.
    pub is_last: bool,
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
    /// It was tried with TLS first, and speaks plain HTTP on this port.
    plain_port: Option<u16>,
    /// By repository path.
    logins: HashMap<String, Arc<Mutex<Logins>>>,
}

/// The registry client of one run.
pub struct Client<'a> {
    pub run: &'a Run,
    pub job: Job,
    pub http: Http,
    hosts: Hosts,
    pub keychain: Keychain,
    routes: Mutex<HashMap<String, Arc<Route>>>,
    /// Two registries can name one mirror with different certificates.
    states: Mutex<HashMap<(Url, Tls), HostState>>,
}

impl<'a> Client<'a> {
    pub fn new(run: &'a Run, job: Job, http: Http, hosts: Hosts, keychain: Keychain) -> Self {
        Self { run, job, http, hosts, keychain, routes: Mutex::default(), states: Mutex::default() }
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
        if self.job == Job::Pull && request.method == Method::GET {
            let encodings = if matches!(item, Item::Tag(_)) { "gzip" } else { ENCODINGS };
            request.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static(encodings));
        }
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
                Reason::Cut(_) | Reason::Status(StatusCode::REQUEST_TIMEOUT) => {
                    failure_waits.next()
                }
                // containerd goes on to the next host at once.
                _ if self.job == Job::Pull && !remote.is_last => None,
                // It may be restarting.
                Reason::Connect(_) if self.with_state(remote.endpoint, |state| state.answered) => {
                    failure_waits.next()
                }
                Reason::Status(status) if matches!(status.as_u16(), 500 | 502..=504) => {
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
        let port = match self.with_state(own, |state| state.plain_port) {
            Some(port) => port,
            None => match self.send_logged_in(own, remote, request) {
                Err(Reason::NotTls) if own.http_fallback => own.url.port().unwrap_or(443),
                Err(Reason::Connect(_)) if own.http_fallback && own.url.port().is_none() => 80,
                result => return result,
            },
        };
        self.with_state(own, |state| state.plain_port = Some(port));
        let plain = own.without_tls(port);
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
        let logins = self.with_state(remote.endpoint, |state| {
            state.logins.entry(path.clone()).or_default().clone()
        });
        let session = Session { client: self, endpoint, path: &path, logins: &logins };
        successful(endpoint, session.send(request)?)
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

fn successful(endpoint: &Endpoint, response: Response) -> Result<Response, Reason> {
    let reason = match response.status() {
        status if status.is_success() => return Ok(response),
        // Also where the registry lists a blob that its storage has lost.
        StatusCode::NOT_FOUND => return Err(Reason::NotFound),
        StatusCode::TOO_MANY_REQUESTS => Reason::RateLimited(http::retry_after(&response)),
        status => Reason::Status(status),
    };
    Err(http::blame(endpoint, response.url(), reason))
}
