//! Logs in to each host that challenges a request: the registry, and any that it redirects to.

use std::{
    collections::{HashMap, HashSet},
    sync::Mutex,
};

use imgverify_engine::{report::text, run::parallel::lock};
use reqwest::{StatusCode, Url, blocking::Response, header};

use crate::{
    auth::{Authorization, Challenge, Challenger},
    client::{Client, Job},
    config::endpoint::{Endpoint, authority},
    credentials::{Candidates, Secret},
    failure::Reason,
    http::{self, Request},
    repository,
};

/// How many hosts may challenge one request.
const CHALLENGERS: usize = 3;

/// What the run has learned about the logins for one repository on one endpoint. Hosts are given
/// by their [`http::origin`].
#[derive(Default)]
pub struct Logins {
    accepted: HashMap<String, Authorization>,
    /// A password that was refused is not sent again for each layer: that can lock an account.
    refused: Vec<(String, Secret)>,
    /// Some host has several credentials, of which another may see what the accepted one does not.
    has_choice: bool,
    /// Why the endpoint itself lets nobody in.
    denied: Option<Reason>,
}

/// The requests for one repository on one endpoint.
pub struct Session<'a> {
    pub client: &'a Client<'a>,
    pub endpoint: &'a Endpoint,
    /// The repository's path on the endpoint.
    pub path: &'a str,
    pub logins: &'a Mutex<Logins>,
}

impl Session<'_> {
    /// Sends `request`, and answers the challenges on its way.
    pub fn send(&self, request: &mut Request) -> Result<Response, Reason> {
        let known = lock(self.logins);
        if let Some(reason) = &known.denied {
            return Err(reason.clone());
        }
        let valid = known.accepted.iter().filter(|(_, login)| !login.is_expired());
        request.logins = valid.map(|(host, login)| (host.clone(), login.header.clone())).collect();
        let has_choice = known.has_choice;
        drop(known);

        let mut response = self.client.http.send(self.endpoint, request)?;
        if has_choice && !request.logins.is_empty() && is_withheld(&response) {
            request.logins.clear();
            response = self.client.http.send(self.endpoint, request)?;
        }
        for _ in 0..CHALLENGERS {
            if !self.is_challenge(&response) {
                break;
            }
            response = self.log_in(request, &response)?;
        }
        Ok(response)
    }

    /// containerd answers only a 401.
    fn is_challenge(&self, response: &Response) -> bool {
        let forbidden = response.status() == StatusCode::FORBIDDEN && self.client.job == Job::Fetch;
        (response.status() == StatusCode::UNAUTHORIZED || forbidden)
            && response.headers().contains_key(header::WWW_AUTHENTICATE)
    }

    /// Tries each credential of the host that gave `refusal`, as the kubelet tries each pull secret.
    fn log_in(&self, request: &mut Request, refusal: &Response) -> Result<Response, Reason> {
        let (client, url) = (self.client, refusal.url());
        let blame = |reason| http::blame(self.endpoint, url, reason);
        let challenge =
            Challenge::of(refusal, client.job).ok_or_else(|| blame(Reason::UnknownChallenge))?;
        let origin = http::origin(url);
        let is_own = origin == http::origin(&self.endpoint.url);
        let path = if is_own { self.path } else { repository_in(url).unwrap_or(self.path) };
        let candidates = client.keychain.candidates(client.run, &authority(url), path);
        let mut secrets: Vec<_> =
            candidates.credentials.iter().map(|each| Some(&each.secret)).collect();
        lock(self.logins).has_choice |= secrets.len() > 1;

        let mut failure = None;
        if !secrets.is_empty() && !is_own && !may_get_credentials(&self.endpoint.url, url) {
            failure = Some(blame(Reason::InsecureRedirect));
            secrets.clear();
        }
        // A pull with credentials that are refused fails, even if the image is public.
        if secrets.is_empty() || client.job == Job::Fetch {
            secrets.push(None);
        }
        let mut withheld: Option<Response> = None;
        for secret in secrets {
            let key = secret.map(|secret| (origin.clone(), secret.clone()));
            if key.as_ref().is_some_and(|key| lock(self.logins).refused.contains(key)) {
                continue;
            }
            match self.try_secret(request, url, &challenge, secret) {
                Ok(Some(response)) if !is_withheld(&response) => return Ok(response),
                Ok(Some(response)) => {
                    withheld = withheld.filter(is_not_found).or(Some(response));
                }
                Ok(None) => lock(self.logins).refused.extend(key),
                Err(reason) => failure = failure.or(Some(reason)),
            }
        }
        match (failure, withheld) {
            (Some(reason), _) => Err(reason),
            (None, Some(answer))
                if is_not_found(&answer) || http::origin(answer.url()) != origin =>
            {
                Ok(answer)
            }
            // A 403 can be about one image, such as one that a scanner has blocked.
            (None, Some(_)) => Err(blame(why_refused(&candidates))),
            (None, None) => {
                let reason = blame(why_refused(&candidates));
                if is_own {
                    lock(self.logins).denied = Some(reason.clone());
                }
                Err(reason)
            }
        }
    }

    /// The answer to `request` with `secret` for the host of `url`, or `None` if that refuses it.
    fn try_secret(
        &self,
        request: &mut Request,
        url: &Url,
        challenge: &Challenge,
        secret: Option<&Secret>,
    ) -> Result<Option<Response>, Reason> {
        let Self { client, endpoint, path, .. } = *self;
        let origin = http::origin(url);
        // A token can expire before its first use, which earns one more.
        for _ in 0..2 {
            let challenger = Challenger { client, endpoint, url, path };
            let Some(login) = challenge.answer(&challenger, secret)? else { break };
            request.logins.insert(origin.clone(), login.header.clone());
            let response = client.http.send(endpoint, request)?;
            let is_refused = response.status() == StatusCode::UNAUTHORIZED
                && http::origin(response.url()) == origin;
            if !is_refused {
                lock(self.logins).accepted.insert(origin, login);
                return Ok(Some(response));
            }
            match Challenge::of(&response, client.job) {
                Some(Challenge::Bearer(service)) if service.expired => {}
                _ => break,
            }
        }
        Ok(None)
    }
}

fn is_not_found(response: &Response) -> bool {
    response.status() == StatusCode::NOT_FOUND
}

/// Registries answer in both ways to a user who may not see a repository.
fn is_withheld(response: &Response) -> bool {
    is_not_found(response) || response.status() == StatusCode::FORBIDDEN
}

/// The repository that `url` names, if it is one of the registry API.
fn repository_in(url: &Url) -> Option<&str> {
    let (_, path) = url.path().split_once("/v2/")?;
    Some(path.rsplit_once("/manifests/").or_else(|| path.rsplit_once("/blobs/"))?.0)
}

/// Whether the host that `registry` has redirected to may be sent its own credentials. Otherwise
/// one redirect to port 80 of any registry would put its password on the wire.
fn may_get_credentials(registry: &Url, target: &Url) -> bool {
    target.scheme() == "https"
        || repository::is_loopback(&authority(target))
        || (registry.scheme() == "http" && target.port().is_some())
}

fn why_refused(candidates: &Candidates) -> Reason {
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
