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
    #[error("it limits the rate of requests (429){}", asked_to_wait(*.0))]
    RateLimited(Option<Duration>),
    #[error("it answers {0}")]
    Status(StatusCode),
    #[error("it answers with a web page, so it is not a registry")]
    WebPage,
    #[error("its answer repeats the credential that it was sent")]
    Echo,
    #[error("it re-encodes what it serves, though it was asked not to")]
    Encoded,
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

    /// The reason at the end of a chain of hosts.
    pub fn innermost(&self) -> &Self {
        match self {
            Self::Elsewhere(failure) => failure.reason.innermost(),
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
