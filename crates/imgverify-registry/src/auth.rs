//! Answers a registry's challenge with a password or a token.

use std::{
    collections::HashMap,
    sync::LazyLock,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use imgverify_engine::oci::image::json;
use regex_lite::Regex;
use reqwest::{
    Method, StatusCode, Url,
    blocking::Response,
    header::{self, HeaderValue},
};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    client::{Client, Job},
    config::endpoint::{Endpoint, authority},
    credentials::Secret,
    failure::Reason,
    http::{self, Body, Pace, Request},
    repository,
};

/// The life of a token that states none.
const DEFAULT_LIFE: u64 = 60;
const ANSWER_LIMIT: u64 = 1 << 20;

/// One `name=value` at the start of a text, and the comma after it if there is one.
static PARAMETER: LazyLock<Regex> = LazyLock::new(|| {
    let token = r"[\w!#$%&'*+.^`|~-]";
    Regex::new(&format!(r#"^\s*({token}+)=(?:"((?:[^"\\]|\\.)*)"|({token}*))\s*(,)?"#))
        .expect("the pattern is valid")
});

/// The host that has sent a challenge.
pub struct Challenger<'a> {
    pub client: &'a Client<'a>,
    /// The host that was asked, which is another if it has redirected.
    pub endpoint: &'a Endpoint,
    pub url: &'a Url,
    /// The repository to pull from.
    pub path: &'a str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer(TokenService),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenService {
    realm: Url,
    service: Option<String>,
    scopes: Vec<String>,
    /// The registry says that the token which it was shown is no longer valid.
    pub expired: bool,
}

/// An `Authorization` header. It has no `Debug`, so that it cannot reach a message.
#[derive(Clone)]
pub struct Authorization {
    pub header: HeaderValue,
    expires: Option<Instant>,
}

impl Authorization {
    fn new(scheme: &str, value: &str, expires: Option<Instant>) -> Result<Self, Reason> {
        let header = HeaderValue::try_from(format!("{scheme} {value}"));
        let mut header = header.map_err(|_| Reason::NoToken)?;
        header.set_sensitive(true);
        Ok(Self { header, expires })
    }

    fn basic(user: &str, password: &str) -> Result<Self, Reason> {
        Self::new("Basic", &STANDARD.encode(format!("{user}:{password}")), None)
    }

    pub fn is_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= Instant::now())
    }
}

impl Challenge {
    /// The challenge of a 401. Bearer is preferred, as in containerd.
    pub fn of(response: &Response, job: Job) -> Option<Self> {
        let headers = response.headers().get_all(header::WWW_AUTHENTICATE);
        Self::parse(headers.iter().filter_map(|value| str::from_utf8(value.as_bytes()).ok()), job)
    }

    fn parse<'a>(headers: impl Iterator<Item = &'a str>, job: Job) -> Option<Self> {
        let mut found = None;
        for header in headers {
            let mut challenges = vec![header];
            // containerd reads only the first challenge of a header.
            if job == Job::Fetch {
                challenges.extend(header.match_indices(',').map(|(at, _)| &header[at + 1..]));
            }
            for challenge in challenges {
                match Self::parse_one(challenge.trim_start()) {
                    Some(Self::Basic) => found = Some(Self::Basic),
                    Some(bearer) => return Some(bearer),
                    None => {}
                }
            }
        }
        found
    }

    /// As in containerd, the parameters end without an error where the syntax does.
    fn parse_one(text: &str) -> Option<Self> {
        let (scheme, mut rest) = text.split_at(text.find([' ', '\t', ',']).unwrap_or(text.len()));
        if !scheme.eq_ignore_ascii_case("bearer") {
            return scheme.eq_ignore_ascii_case("basic").then_some(Self::Basic);
        }
        let mut parameters = HashMap::new();
        while let Some(found) = PARAMETER.captures(rest) {
            let value = found.get(2).or(found.get(3)).map_or("", |value| value.as_str());
            parameters.insert(found[1].to_ascii_lowercase(), unescape(value));
            rest = if found.get(4).is_some() { &rest[found[0].len()..] } else { "" };
        }
        let scopes = parameters.remove("scope").unwrap_or_default();
        Some(Self::Bearer(TokenService {
            realm: parameters.get("realm")?.parse().ok()?,
            service: parameters.remove("service"),
            scopes: scopes.split_whitespace().map(String::from).collect(),
            expired: parameters.get("error").is_some_and(|error| error == "invalid_token"),
        }))
    }

    /// The header that lets `challenger` be pulled from, or `None` if `secret` gets none.
    pub fn answer(
        &self,
        challenger: &Challenger<'_>,
        secret: Option<&Secret>,
    ) -> Result<Option<Authorization>, Reason> {
        match (self, secret) {
            (_, Some(Secret::RegistryToken(token))) => {
                Authorization::new("Bearer", token, None).map(Some)
            }
            (Self::Basic, Some(Secret::Password { user, password })) => {
                Authorization::basic(user, password).map(Some)
            }
            (Self::Basic, _) => Ok(None),
            (Self::Bearer(service), _) => service.token(challenger, secret),
        }
    }
}

fn unescape(quoted: &str) -> String {
    let mut text = String::new();
    let mut characters = quoted.chars();
    while let Some(character) = characters.next() {
        text.extend(if character == '\\' { characters.next() } else { Some(character) });
    }
    text
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenAnswer {
    token: String,
    access_token: String,
    expires_in: Option<Value>,
    issued_at: Option<Value>,
}

impl TokenAnswer {
    /// Why containerd would not take it as the answer to a request with `method`.
    fn fault(&self, method: &Method) -> Option<&'static str> {
        let is_time = |text: &str| text.contains('T') && text.parse::<jiff::Timestamp>().is_ok();
        if self.expires_in.as_ref().is_some_and(|seconds| !seconds.is_i64()) {
            Some("expires_in is not a whole number")
        } else if self.issued_at.as_ref().is_some_and(|time| !time.as_str().is_some_and(is_time)) {
            Some("issued_at is not a time in the form of RFC 3339")
        } else if method == Method::POST && self.access_token.is_empty() {
            Some("it has no access_token")
        } else {
            None
        }
    }
}

impl TokenService {
    fn token(
        &self,
        challenger: &Challenger<'_>,
        secret: Option<&Secret>,
    ) -> Result<Option<Authorization>, Reason> {
        let Challenger { client, endpoint, url, path } = *challenger;
        let http = &client.http;
        let downgraded = url.scheme() == "https" && self.realm.scheme() != "https";
        let host = authority(&self.realm);
        if self.realm.host() != endpoint.url.host() && http.sent.is_repeated_in(host.as_bytes()) {
            return Err(Reason::Echo);
        }
        if secret.is_some() && downgraded && !repository::is_loopback(&host) {
            return Err(Reason::InsecureRealm(host));
        }
        let mut scopes = self.scopes.clone();
        scopes.push(format!("repository:{path}:pull"));
        scopes.sort();
        scopes.dedup();

        if let Some(secret) = secret {
            let response = http.send(endpoint, &self.post(&scopes, secret))?;
            // Many services know only the older GET, and say so in all these ways.
            let wants_get = match response.status().as_u16() {
                300..=401 | 404 => true,
                405 if matches!(secret, Secret::Password { .. }) => true,
                402..=405 | 415 | 501 => client.job == Job::Fetch,
                _ => false,
            };
            if !wants_get {
                return read_token(challenger, &Method::POST, response);
            }
        }
        let response = http.send(endpoint, &self.get(&scopes, secret)?)?;
        read_token(challenger, &Method::GET, response)
    }

    fn post(&self, scopes: &[String], secret: &Secret) -> Request {
        // A query is encoded as a form is.
        let mut encoder = self.realm.clone();
        let mut form = encoder.query_pairs_mut();
        form.clear().append_pair("client_id", "imgverify").append_pair("scope", &scopes.join(" "));
        form.append_pair("service", self.service.as_deref().unwrap_or_default());
        match secret {
            Secret::Password { user, password } => {
                form.append_pair("grant_type", "password");
                form.append_pair("username", user).append_pair("password", password);
            }
            Secret::IdentityToken(token) | Secret::RegistryToken(token) => {
                form.append_pair("grant_type", "refresh_token").append_pair("refresh_token", token);
            }
        }
        drop(form);
        let form = encoder.query().map(String::from);
        Request { form, ..Request::new(Method::POST, self.realm.clone()) }
    }

    fn get(&self, scopes: &[String], secret: Option<&Secret>) -> Result<Request, Reason> {
        let mut request = Request::new(Method::GET, self.realm.clone());
        if let Some(service) = &self.service {
            request.url.query_pairs_mut().append_pair("service", service);
        }
        for scope in scopes {
            request.url.query_pairs_mut().append_pair("scope", scope);
        }
        let login = match secret {
            Some(Secret::Password { user, password }) => Authorization::basic(user, password)?,
            Some(Secret::IdentityToken(token)) => Authorization::basic("", token)?,
            Some(Secret::RegistryToken(_)) | None => return Ok(request),
        };
        request.logins.insert(http::origin(&self.realm), login.header);
        Ok(request)
    }
}

fn read_token(
    challenger: &Challenger<'_>,
    method: &Method,
    response: Response,
) -> Result<Option<Authorization>, Reason> {
    let Challenger { client, endpoint, .. } = *challenger;
    let url = response.url().clone();
    match response.status() {
        status if status.is_success() => {}
        StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            return Ok(None);
        }
        StatusCode::TOO_MANY_REQUESTS => {
            let reason = Reason::RateLimited(http::retry_after(&response));
            return Err(http::blame(endpoint, &url, reason));
        }
        status => return Err(http::blame(endpoint, &url, Reason::Status(status))),
    }
    let mut body = Vec::new();
    Body::open(response, ANSWER_LIMIT, Pace::new(client.http.timeout))
        .and_then(|mut opened| opened.fill(&mut body, ANSWER_LIMIT))
        .map_err(|reason| http::blame(endpoint, &url, reason))?;
    let answer: TokenAnswer = json::decode_first(&body).map_err(|_| Reason::NoToken)?;
    let mut tokens = [&answer.access_token, &answer.token].into_iter();
    let token = tokens.find(|token| !token.is_empty()).ok_or(Reason::NoToken)?;
    if client.job == Job::Pull
        && let Some(fault) = answer.fault(method)
    {
        return Err(Reason::TokenAnswer(fault));
    }
    let life = answer.expires_in.as_ref().and_then(Value::as_u64).filter(|life| *life > 0);
    // A tenth early, so that it does not expire on its way.
    let life = Duration::from_secs(life.unwrap_or(DEFAULT_LIFE)) / 10 * 9;
    Authorization::new("Bearer", token, Instant::now().checked_add(life)).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bearer_is_preferred_and_keeps_its_scopes() {
        let parse = |headers: &[&str]| Challenge::parse(headers.iter().copied(), Job::Fetch);
        let bearer = r#"bearer Realm="https://a.test/token",scope="repository:a:pull,push x:y:z",error="invalid_token""#;
        let expected = Challenge::Bearer(TokenService {
            realm: "https://a.test/token".parse().unwrap(),
            service: None,
            scopes: vec!["repository:a:pull,push".into(), "x:y:z".into()],
            expired: true,
        });
        assert_eq!(parse(&[r#"Basic realm="a""#, bearer]), Some(expected));
        assert_eq!(parse(&[r#"Negotiate, BASIC realm="a""#]), Some(Challenge::Basic));
        assert_eq!(parse(&["Negotiate", r#"Bearer realm="no url""#, "\"", ""]), None);
    }
}
