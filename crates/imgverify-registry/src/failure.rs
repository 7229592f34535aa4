//! Why a registry did not give what it was asked for.

use std::{collections::BTreeSet, fmt, time::Duration};

use imgverify_engine::{Digest, report::text};
use reqwest::StatusCode;

/// One host's failure. It holds no secret, URL or text from the host's answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{host}: {reason}")]
pub struct Failure {
    /// The host that was asked, with its port.
    pub host: String,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("not found")]
    NotFound,
    #[error("it serves other bytes, {found}")]
    WrongDigest { expected: Digest, size: u64, found: Digest },
    #[error("it serves other bytes")]
    WrongBytes,
    #[error("it serves {} in place of {}", text::count(*found, "byte"), text::grouped(*expected))]
    WrongSize { expected: u64, found: u64 },
    #[error("the image of that name there does not have this layer")]
    OtherImage,
    #[error("the image of that name there could not be read")]
    PartOfImage,
    #[error("it refuses access without credentials, and there are none for it")]
    NoCredentials,
    #[error("it refuses the credentials of {0}, or the repository does not exist")]
    CredentialsRefused(String),
    #[error("it asks for credentials, and {0}")]
    CredentialsUnavailable(String),
    #[error("it asks for a kind of authentication other than Basic and Bearer")]
    UnknownChallenge,
    #[error("its token service gave no token")]
    NoToken,
    #[error("its token service {0} has no TLS, so it is given no credentials")]
    InsecureRealm(String),
    #[error("it asks for a login without TLS, so it is given no credentials")]
    InsecureRedirect,
    #[error("containerd cannot read the answer of its token service: {0}")]
    TokenAnswer(&'static str),
    #[error("it limits the rate of requests (429){}", asked_to_wait(*.0))]
    RateLimited(Option<Duration>),
    #[error("it answers {0}")]
    Status(StatusCode),
    #[error("it answers with a web page, so it is not a registry")]
    WebPage,
    #[error("it answers with a message in place of the content")]
    Message,
    #[error("it answers 404 to the HEAD that containerd sends, though a GET finds the manifest")]
    HeadNotFound,
    #[error("it resolves the name, but answers 404 to a GET of the digest")]
    NotByDigest,
    #[error("its Docker-Content-Digest header is not a digest")]
    DigestHeader,
    #[error("its Content-Type is not that of the manifest, but {0}")]
    MediaType(&'static str),
    #[error("it gives the manifest's length wrongly, as {}", text::count(*.0, "byte"))]
    ManifestLength(u64),
    #[error("its manifest is larger than the 4 MiB that containerd takes")]
    ManifestTooLarge,
    #[error("its answer repeats the credential that it was sent")]
    Echo,
    #[error("its Content-Encoding is unknown, or is not that of its bytes")]
    Encoding,
    #[error("its answer is larger than a document may be")]
    TooLarge,
    #[error("it answers with another range than the one that was asked for")]
    WrongRange,
    #[error("it redirects without end, or to an invalid URL")]
    BadRedirect,
    #[error("it points to {0}, a loopback or link-local address, which is not followed")]
    ForbiddenAddress(String),
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error("TLS failed: {0}")]
    Certificate(String),
    #[error("it answers without TLS; give --plain-http, or write http:// in its address")]
    NotTls,
    #[error("timed out")]
    Timeout,
    #[error("the connection broke: {0}")]
    Cut(String),
    /// The failure of a host that this one pointed to: a token service, or a redirect's target.
    #[error("it points to {0}")]
    Elsewhere(Box<Failure>),
    /// A failure after which containerd asks no other host.
    #[error("{0}")]
    Final(Box<Reason>),
    #[error("{0}")]
    Config(String),
    #[error("cancelled")]
    Cancelled,
}

fn asked_to_wait(wait: Option<Duration>) -> String {
    match wait {
        Some(wait) => format!(" and asks for a wait of {} s", wait.as_secs()),
        None => String::new(),
    }
}

impl Reason {
    /// Whether the host answered, and has other bytes under the digest.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::WrongDigest { .. } | Self::WrongBytes | Self::WrongSize { .. })
    }

    /// Marks it as one after which containerd asks no other host.
    pub fn ending_pull(self) -> Self {
        if self.ends_pull() { self } else { Self::Final(self.into()) }
    }

    pub fn ends_pull(&self) -> bool {
        self.is_damage() || matches!(self, Self::Final(_))
    }

    /// The status that a host answered with, if that is all that is wrong.
    pub fn status(&self) -> Option<StatusCode> {
        match self.innermost() {
            Self::Status(status) => Some(*status),
            _ => None,
        }
    }

    /// The reason at the end of a chain of hosts.
    pub fn innermost(&self) -> &Self {
        match self {
            Self::Elsewhere(failure) => failure.reason.innermost(),
            Self::Final(reason) => reason.innermost(),
            _ => self,
        }
    }
}

impl Failure {
    /// What a user can do about it.
    pub fn advice(&self) -> &'static str {
        match self.reason.innermost() {
            Reason::NoCredentials
            | Reason::CredentialsRefused(_)
            | Reason::CredentialsUnavailable(_) => {
                "check the name, and give its login with --auth-file"
            }
            Reason::Certificate(_) => {
                "name its CA and any client certificate in --hosts-dir or --registries"
            }
            Reason::RateLimited(_) => "try again later, or log in with --auth-file",
            Reason::Config(_) => "correct the setting",
            _ if self.reason.ends_pull() => {
                "containerd fails on this too: correct the host or the proxy before it, or remove it from the mirrors"
            }
            _ => {
                "check the host and the way to it, or name a mirror with --hosts-dir or --registries"
            }
        }
    }
}

/// The failures of the hosts that were asked for one thing, in their order.
#[derive(Clone, Debug, Default)]
pub struct Failures(pub Vec<Failure>);

impl Failures {
    pub fn push(&mut self, failure: Failure) {
        if !self.0.contains(&failure) {
            self.0.push(failure);
        }
    }

    /// Whether every host said that it does not have it.
    pub fn all_not_found(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|failure| failure.reason == Reason::NotFound)
    }

    /// Whether containerd would give up after these, whatever other hosts there are.
    pub fn end_the_pull(&self) -> bool {
        self.0.iter().any(|failure| failure.reason.ends_pull())
    }

    pub fn hosts(&self) -> String {
        let hosts: BTreeSet<_> = self.0.iter().map(|failure| &failure.host).collect();
        text::some_of(hosts, 5)
    }

    pub fn append(&mut self, other: &Failures) {
        for failure in &other.0 {
            self.push(failure.clone());
        }
    }

    /// The first host that has other bytes under the digest.
    pub fn damage(&self) -> Option<&Failure> {
        self.0.iter().find(|failure| failure.reason.is_damage())
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.0.iter().map(Failure::to_string).collect();
        f.write_str(&lines.join("; "))
    }
}
