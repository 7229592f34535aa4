//! Answers a registry's challenge with a password or a token.

use std::time::{Duration, Instant};

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::{
    Method, StatusCode, Url,
    blocking::Response,
    header::{self, HeaderValue},
};
use serde::Deserialize;

use crate::{
    config::endpoint::{Endpoint, authority},
    credentials::Secret,
    failure::Reason,
    http::{self, Http, Request},
    repository,
};

/// The life of a token that states none.
const DEFAULT_LIFE: u64 = 60;
const ANSWER_LIMIT: u64 = 1 << 20;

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
    pub fn of(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(header::WWW_AUTHENTICATE);
        Self::parse(headers.iter().filter_map(|value| value.to_str().ok()))
    }

    fn parse<'a>(headers: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut found = None;
        let challenges =
            headers.flat_map(|text| http_auth::ChallengeParser::new(text).map_while(Result::ok));
        for challenge in challenges {
            let parameter = |name: &str| {
                let pair = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
                pair.map(|(_, value)| value.to_unescaped())
            };
            if challenge.scheme.eq_ignore_ascii_case("basic") {
                found = Some(Self::Basic);
            } else if challenge.scheme.eq_ignore_ascii_case("bearer")
                && let Some(realm) = parameter("realm").and_then(|realm| realm.parse().ok())
            {
                let scopes = parameter("scope").unwrap_or_default();
                return Some(Self::Bearer(TokenService {
                    realm,
                    service: parameter("service"),
                    scopes: scopes.split_whitespace().map(String::from).collect(),
                    expired: parameter("error").as_deref() == Some("invalid_token"),
                }));
            }
        }
        found
    }

    /// The header with which to pull from the repository `path`, or `None` if `secret` gets none.
    pub fn answer(
        &self,
        http: &Http,
        endpoint: &Endpoint,
        path: &str,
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
            (Self::Bearer(service), _) => service.token(http, endpoint, path, secret),
        }
    }
}

#[derive(Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    access_token: Option<String>,
    /// Some services write it as a string.
    expires_in: Option<serde_json::Value>,
}

impl TokenService {
    fn token(
        &self,
        http: &Http,
        endpoint: &Endpoint,
        path: &str,
        secret: Option<&Secret>,
    ) -> Result<Option<Authorization>, Reason> {
        let downgraded = endpoint.url.scheme() == "https" && self.realm.scheme() != "https";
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
            if !matches!(response.status().as_u16(), 300..=405 | 415 | 501) {
                return read_token(http, endpoint, response);
            }
        }
        let response = http.send(endpoint, &self.get(&scopes, secret)?)?;
        read_token(http, endpoint, response)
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
        request.authorization = match secret {
            Some(Secret::Password { user, password }) => {
                Some(Authorization::basic(user, password)?.header)
            }
            Some(Secret::IdentityToken(token)) => Some(Authorization::basic("", token)?.header),
            Some(Secret::RegistryToken(_)) | None => None,
        };
        Ok(request)
    }
}

fn read_token(
    http: &Http,
    endpoint: &Endpoint,
    response: Response,
) -> Result<Option<Authorization>, Reason> {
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
    let body = http::read_body(response, ANSWER_LIMIT, http.timeout)
        .map_err(|reason| http::blame(endpoint, &url, reason))?;
    let answer: TokenAnswer = serde_json::from_slice(&body).map_err(|_| Reason::NoToken)?;
    let mut tokens = [answer.access_token, answer.token].into_iter().flatten();
    let token = tokens.find(|token| !token.is_empty()).ok_or(Reason::NoToken)?;
    let life = answer.expires_in.and_then(|seconds| seconds.as_u64()).filter(|life| *life > 0);
    // A tenth early, so that it does not expire on its way.
    let life = Duration::from_secs(life.unwrap_or(DEFAULT_LIFE)) / 10 * 9;
    Authorization::new("Bearer", &token, Instant::now().checked_add(life)).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bearer_is_preferred_and_keeps_its_scopes() {
        let parse = |headers: &[&str]| Challenge::parse(headers.iter().copied());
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
