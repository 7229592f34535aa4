//! One HTTP exchange on behalf of one registry host, with its redirects.

mod address;
mod body;
mod cause;
mod environment;
mod sent;
mod tls;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use imgverify_engine::{fs::files::Files, run::parallel::lock};
use reqwest::{
    Method, Url,
    blocking::{Client, Response},
    header::{self, HeaderMap, HeaderValue},
};
use rustls::pki_types::CertificateDer;

pub use self::{
    body::{Body, Pace, encodings},
    environment::Environment,
};
use crate::{
    config::endpoint::{Endpoint, Tls, authority},
    failure::{Failure, Reason},
};

/// containerd's limit on the requests in one chain of redirects.
const REQUESTS: usize = 10;

/// It has no `Debug`, as it holds credentials.
pub struct Request {
    pub method: Method,
    pub url: Url,
    /// Sent to every host on the way.
    pub headers: HeaderMap,
    /// `Authorization` headers, by the one [`origin`] that each is sent to.
    pub logins: HashMap<String, HeaderValue>,
    /// A form to post. A request that has one follows no redirect.
    pub form: Option<String>,
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), logins: HashMap::new(), form: None }
    }
}

/// All that one pool of connections depends on.
#[derive(PartialEq, Eq, Hash)]
struct PoolKey {
    origin: String,
    /// The registry that pointed here, unless this is that registry.
    referrer: Option<String>,
    tls: Tls,
}

struct Pool {
    client: Client,
    proxy: Option<String>,
}

/// The connections of one run.
pub struct Http {
    /// Where the certificates that endpoints name are read.
    files: Files,
    /// Where the system's CAs are read.
    system_files: Files,
    environment: Environment,
    /// The longest wait for a connection, an answer, or the next bytes of a body.
    pub timeout: Duration,
    pub sent: sent::Sent,
    system_authorities: OnceLock<Vec<CertificateDer<'static>>>,
    pools: Mutex<HashMap<PoolKey, Arc<Pool>>>,
}

impl Http {
    pub fn new(
        files: Files,
        system_files: Files,
        environment: Environment,
        timeout: Duration,
    ) -> Self {
        let (sent, system_authorities, pools) = Default::default();
        Self { files, system_files, environment, timeout, sent, system_authorities, pools }
    }

    /// Sends `request`, which is for `endpoint` or for a host that it has named. Any status counts
    /// as an answer.
    pub fn send(&self, endpoint: &Endpoint, request: &Request) -> Result<Response, Reason> {
        let mut url = request.url.clone();
        for _ in 0..REQUESTS {
            let response = self.send_once(endpoint, request, &url)?;
            let redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
            let location = text_header(&response, header::LOCATION).unwrap_or_default();
            if !redirect || location.is_empty() || request.form.is_some() {
                return Ok(response);
            }
            url = url.join(location).map_err(|_| Reason::BadRedirect)?;
        }
        Err(Reason::BadRedirect)
    }

    fn send_once(
        &self,
        endpoint: &Endpoint,
        request: &Request,
        url: &Url,
    ) -> Result<Response, Reason> {
        if !["http", "https"].contains(&url.scheme()) {
            return Err(Reason::BadRedirect);
        }
        // A failure names the host, which a redirect or a challenge has chosen.
        if url.host() != endpoint.url.host() && self.sent.is_repeated_in(authority(url).as_bytes())
        {
            return Err(Reason::Echo);
        }
        let mut headers = request.headers.clone();
        if url.origin() == endpoint.url.origin() {
            headers.extend(endpoint.headers.clone());
        }
        if let Some(authorization) = request.logins.get(&origin(url)) {
            headers.insert(header::AUTHORIZATION, authorization.clone());
        }
        self.sent.note(&headers);
        headers.entry(header::ACCEPT_ENCODING).or_insert(HeaderValue::from_static("identity"));

        let pool = self.pool(endpoint, url)?;
        let mut builder = pool.client.request(request.method.clone(), url.clone()).headers(headers);
        if let Some(form) = &request.form {
            let form_type = "application/x-www-form-urlencoded; charset=utf-8";
            builder = builder.header(header::CONTENT_TYPE, form_type).body(form.clone());
        }
        builder
            .send()
            .map_err(|error| blame(endpoint, url, cause::of_request(&error, pool.proxy.as_deref())))
    }

    fn pool(&self, endpoint: &Endpoint, url: &Url) -> Result<Arc<Pool>, Reason> {
        let mut key = PoolKey { origin: origin(url), referrer: None, tls: endpoint.tls.clone() };
        if url.host() != endpoint.url.host() {
            key.referrer = Some(endpoint.host());
            key.tls.clients.clear();
        }
        let mut pools = lock(&self.pools);
        if let Some(pool) = pools.get(&key) {
            return Ok(pool.clone());
        }
        let pool = Arc::new(self.new_pool(endpoint, url, &key)?);
        pools.insert(key, pool.clone());
        Ok(pool)
    }

    fn new_pool(&self, endpoint: &Endpoint, url: &Url, key: &PoolKey) -> Result<Pool, Reason> {
        let chosen = self.environment.proxy_for(url).map_err(Reason::Config)?;
        // A proxy can have TLS too.
        let verifies = !key.tls.skip_verify && (url.scheme() == "https" || chosen.is_some());
        let system = if verifies { self.system_authorities() } else { &[] };
        let tls = tls::configure(&key.tls, &self.files, system).map_err(Reason::Config)?;
        let mut builder = Client::builder()
            .user_agent(concat!("imgverify/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(tls)
            // reqwest would give a host's own headers to the next host.
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .timeout(self.timeout)
            .connect_timeout(endpoint.dial_timeout.unwrap_or(self.timeout / 2));
        if key.referrer.is_some() {
            let addresses = address::checked(&endpoint.url, url)?;
            if let Some(name) = url.domain() {
                builder = builder.resolve_to_addrs(name, &addresses);
            }
        }
        if let Some(chosen) = &chosen {
            builder = builder.proxy(chosen.proxy.clone());
        }
        let client = builder.build().map_err(|error| cause::of_request(&error, None))?;
        Ok(Pool { client, proxy: chosen.map(|chosen| chosen.host) })
    }

    fn system_authorities(&self) -> &[CertificateDer<'static>] {
        self.system_authorities.get_or_init(|| {
            let mut found = tls::system_authorities(&self.system_files, &self.environment);
            // This process can be given a CA that the daemon or its host lacks.
            let own = Environment::over(Default::default());
            let differs = |name| own.get(name) != self.environment.get(name);
            if self.system_files.mounted_at().is_some()
                || ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().any(differs)
            {
                found.extend(tls::system_authorities(&Files::default(), &own));
            }
            found
        })
    }
}

/// The scheme, host and port of `url`.
pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// `reason` as a failure of `endpoint`, given that it arose at `url`.
pub fn blame(endpoint: &Endpoint, url: &Url, reason: Reason) -> Reason {
    if url.origin() == endpoint.url.origin() {
        return reason;
    }
    Reason::Elsewhere(Box::new(Failure { host: authority(url), reason }))
}

pub fn text_header(response: &Response, name: impl header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// The header's value. `Response::content_length` is that of the body, which a HEAD lacks.
pub fn content_length(response: &Response) -> Option<u64> {
    text_header(response, header::CONTENT_LENGTH)?.parse().ok()
}

/// The media type, without its parameters. As in containerd, a space before them is part of it.
pub fn content_type(response: &Response) -> &str {
    let value = text_header(response, header::CONTENT_TYPE).unwrap_or_default();
    value.split(';').next().unwrap_or_default()
}

/// The wait that `Retry-After` asks for, in seconds or as a date.
pub fn retry_after(response: &Response) -> Option<Duration> {
    let value = text_header(response, header::RETRY_AFTER)?.trim();
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
    Some(time.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
}
