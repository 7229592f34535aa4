//! One host from which a registry's images can be pulled.

use std::{path::PathBuf, time::Duration};

use regex_lite::Regex;
use reqwest::{
    Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};

use crate::repository::{self, Repository};

/// containerd's `RegistryHost`. It has no `Debug`, as a header can hold a secret.
#[derive(Clone)]
pub struct Endpoint {
    /// Up to and with the API's root, which is usually `/v2`.
    pub url: Url,
    /// Plain HTTP is tried if `url`, which is then HTTPS, takes no TLS connection.
    pub http_fallback: bool,
    pub tls: Tls,
    pub headers: HeaderMap,
    pub dial_timeout: Option<Duration>,
    /// It may be asked for content by digest.
    pub pull: bool,
    /// It may be asked what a tag means.
    pub resolve: bool,
    /// It comes after the mirrors because it is the image's own registry.
    pub upstream: bool,
    /// k3s's changes to repository paths.
    pub rewrites: Vec<(Regex, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tls {
    /// Files of certificates to trust besides the system's.
    pub authorities: Vec<PathBuf>,
    /// Files of a client certificate and of its key. One file may be both.
    pub clients: Vec<(PathBuf, PathBuf)>,
    pub skip_verify: bool,
}

/// What becomes of the path in an endpoint's address.
#[derive(Clone, Copy)]
pub enum ApiPath {
    /// `/v2` is added unless it is already last, as in hosts.toml.
    Append,
    /// It is used as it is, as with `override_path`.
    Exact,
    /// No path means `/v2`, and any other is used as it is, as with inline mirrors.
    ExactIfGiven,
}

impl Endpoint {
    /// Parses `address`, which takes `default_scheme` if it has none.
    pub fn parse(address: &str, default_scheme: &str, api_path: ApiPath) -> Result<Self, String> {
        let full = if address.contains("://") {
            address.to_owned()
        } else {
            format!("{default_scheme}://{address}")
        };
        // The address is not quoted, as it can hold a password.
        let mut url = Url::parse(&full).map_err(|error| format!("a host is invalid: {error}"))?;
        if !["http", "https"].contains(&url.scheme()) {
            return Err("a host's scheme is neither http nor https".into());
        }
        if url.host_str() == Some(repository::HUB) {
            let _ = url.set_host(Some(repository::HUB_HOST));
        }
        // containerd uses only the scheme, the host and the path.
        let _ = url.set_username("");
        let _ = url.set_password(None);
        url.set_query(None);
        url.set_fragment(None);

        let given = url.path().trim_end_matches('/').to_owned();
        let append = match api_path {
            ApiPath::Append => !given.ends_with("/v2"),
            ApiPath::Exact => false,
            ApiPath::ExactIfGiven => given.is_empty(),
        };
        url.set_path(&if append { format!("{given}/v2") } else { given });
        Ok(Self {
            url,
            http_fallback: false,
            tls: Tls::default(),
            headers: HeaderMap::new(),
            dial_timeout: None,
            pull: true,
            resolve: true,
            upstream: false,
            rewrites: Vec::new(),
        })
    }

    /// The registry itself, as containerd reaches it when no file names a host.
    pub fn upstream(registry: &str, plain_http: bool) -> Result<Self, String> {
        let loopback = repository::is_loopback(registry);
        let port = repository::split_port(registry).1;
        let plain = plain_http || (loopback && port == Some("80"));
        let mut endpoint =
            Self::parse(registry, if plain { "http" } else { "https" }, ApiPath::Append)?;
        endpoint.upstream = true;
        if loopback && !plain {
            endpoint.tls.skip_verify = true;
            endpoint.http_fallback = !matches!(port, None | Some("443"));
        }
        Ok(endpoint)
    }

    /// Sets `tls`. As in containerd, an HTTP host that has TLS settings is tried with TLS first.
    pub fn set_tls(&mut self, tls: Tls) {
        let has_settings = tls != Tls::default();
        if let Some(port) = self.url.port()
            && has_settings
            && self.url.scheme() == "http"
        {
            let _ = self.url.set_scheme("https");
            let _ = self.url.set_port(Some(port));
            self.http_fallback = true;
        }
        self.tls = tls;
    }

    /// The same host, over plain HTTP on `port`.
    pub fn without_tls(&self, port: u16) -> Self {
        let mut plain = self.clone();
        let _ = plain.url.set_scheme("http");
        let _ = plain.url.set_port(Some(port));
        plain
    }

    pub fn add_header(&mut self, name: &str, value: &str) -> Result<(), String> {
        match (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            (Ok(name), Ok(value)) => {
                self.headers.append(name, value);
                Ok(())
            }
            _ => Err("a header has a character that HTTP does not allow".into()),
        }
    }

    pub fn add_rewrite(&mut self, pattern: &str, replacement: &str) -> Result<(), String> {
        let regex = Regex::new(pattern)
            .map_err(|error| format!("the rewrite {pattern} is invalid: {error}"))?;
        self.rewrites.push((regex, replacement.into()));
        Ok(())
    }

    /// The host, with its port unless that is the scheme's usual one.
    pub fn host(&self) -> String {
        authority(&self.url)
    }

    /// Whether this host is `registry` itself, and not a mirror of it.
    pub fn serves_as_itself(&self, registry: &str) -> bool {
        let (host, port) = repository::split_port(repository::host_of(registry));
        let same_port = match port {
            Some(port) => port.parse().ok() == self.url.port_or_known_default(),
            None => self.url.port().is_none(),
        };
        same_port && self.url.host_str().is_some_and(|own| own.eq_ignore_ascii_case(host))
    }

    /// The path of `repository` on this host. The first rewrite that changes it wins.
    pub fn path_of(&self, repository: &Repository) -> String {
        for (pattern, replacement) in &self.rewrites {
            let rewritten = pattern.replace_all(&repository.path, replacement.as_str());
            if rewritten != repository.path {
                return rewritten.into_owned();
            }
        }
        repository.path.clone()
    }

    /// The URL of `item`, such as `blobs/DIGEST`, in `repository`.
    pub fn url_of(&self, repository: &Repository, item: &str) -> Url {
        let mut url = self.url.clone();
        let root = self.url.path().trim_end_matches('/');
        url.set_path(&format!("{root}/{}/{item}", self.path_of(repository)));
        if !self.serves_as_itself(&repository.registry) {
            url.query_pairs_mut().append_pair("ns", &repository.registry);
        }
        url
    }
}

/// The host of `url`, with its port unless that is the scheme's usual one.
pub fn authority(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default();
    match url.port() {
        Some(port) => format!("{host}:{port}"),
        None => host.into(),
    }
}
