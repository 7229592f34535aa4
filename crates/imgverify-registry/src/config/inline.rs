//! The `registry` table of containerd's CRI plugin.

use std::{collections::BTreeMap, path::PathBuf};

use imgverify_engine::report::text;
use serde::Deserialize;

use super::{
    endpoint::{ApiPath, Endpoint, Tls},
    hosts::OneOrMany,
};
use crate::{credentials::Login, repository};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Inline {
    mirrors: BTreeMap<String, Mirror>,
    configs: BTreeMap<String, HostConfig>,
    /// The older place for `configs.HOST.auth`, keyed by URL.
    auths: BTreeMap<String, Login>,
    headers: BTreeMap<String, OneOrMany<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mirror {
    endpoint: Vec<String>,
    /// Older releases of k3s write their rewrites here.
    rewrite: BTreeMap<String, String>,
}

/// The settings for one host that is contacted. registries.yaml has the same.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct HostConfig {
    pub auth: Option<Login>,
    pub tls: Option<TlsFiles>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct TlsFiles {
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    insecure_skip_verify: bool,
}

impl TlsFiles {
    pub fn settings(&self) -> Tls {
        let given = |file: &Option<PathBuf>| file.clone().filter(|file| file != "");
        let mut tls = Tls { skip_verify: self.insecure_skip_verify, ..Tls::default() };
        tls.authorities.extend(given(&self.ca_file));
        if let Some(certificate) = given(&self.cert_file) {
            let key = given(&self.key_file).unwrap_or_else(|| certificate.clone());
            tls.clients.push((certificate, key));
        }
        tls
    }
}

/// Parses a mirror's address. Loopback on an unusual port means plain HTTP.
pub fn mirror_endpoint(address: &str, plain_http: bool) -> Result<Endpoint, String> {
    let authority = address.split('/').next().unwrap_or_default();
    let unusual_port = !matches!(repository::split_port(authority).1, None | Some("443"));
    let plain = plain_http || (repository::is_loopback(authority) && unusual_port);
    Endpoint::parse(address, if plain { "http" } else { "https" }, ApiPath::ExactIfGiven)
}

/// The entry of `configs` for the host of `endpoint`.
pub fn config_of<'a, T>(configs: &'a BTreeMap<String, T>, endpoint: &Endpoint) -> Option<&'a T> {
    let exact = configs.get(&endpoint.host());
    exact.or_else(|| {
        let mut entries = configs.iter();
        entries.find(|(host, _)| endpoint.serves_as_itself(host)).map(|(_, config)| config)
    })
}

impl Inline {
    pub fn decode(table: toml::Table) -> Result<Self, String> {
        table.try_into().map_err(|error| {
            let problem = text::without_values(error.message());
            format!("the registry table of containerd's config is invalid: {problem}")
        })
    }

    /// Each host that has credentials, and those.
    pub fn logins(&self) -> Vec<(&str, &Login)> {
        let mut logins = Vec::new();
        for (host, config) in &self.configs {
            logins.extend(config.auth.as_ref().map(|login| (host.as_str(), login)));
        }
        logins.extend(self.auths.iter().map(|(url, login)| (url.as_str(), login)));
        logins
    }

    /// The mirrors of `registry`, and then the registry itself unless it is among them.
    pub fn endpoints(&self, registry: &str, plain_http: bool) -> Result<Vec<Endpoint>, String> {
        let mut endpoints = Vec::new();
        if let Some(mirror) = self.mirrors.get(registry).or(self.mirrors.get("*")) {
            for address in &mirror.endpoint {
                let mut endpoint = mirror_endpoint(address, plain_http)?;
                for (pattern, replacement) in &mirror.rewrite {
                    endpoint.add_rewrite(pattern, replacement)?;
                }
                endpoints.push(endpoint);
            }
        }
        if !endpoints.iter().any(|endpoint| endpoint.serves_as_itself(registry)) {
            endpoints.push(Endpoint::upstream(registry, plain_http)?);
        }
        for endpoint in &mut endpoints {
            let config = config_of(&self.configs, endpoint);
            match config.and_then(|config| config.tls.as_ref()) {
                Some(files) => endpoint.set_tls(files.settings()),
                None if endpoint.url.scheme() == "http" => {}
                None => endpoint.tls.skip_verify = repository::is_loopback(&endpoint.host()),
            }
        }
        Ok(endpoints)
    }

    /// Adds the headers that the table gives for every host.
    pub fn add_headers(&self, endpoint: &mut Endpoint) -> Result<(), String> {
        for (name, values) in &self.headers {
            for value in values.as_slice() {
                endpoint.add_header(name, value)?;
            }
        }
        Ok(())
    }
}
