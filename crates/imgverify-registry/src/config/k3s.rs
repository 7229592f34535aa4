//! The registries.yaml of k3s and rke2.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use imgverify_core::{Result, error};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    endpoint::Endpoint,
    inline::{self, HostConfig},
};
use crate::{credentials::Login, decode, repository};

#[derive(Clone)]
pub struct RegistriesFile {
    pub path: PathBuf,
    mirrors: BTreeMap<String, Mirror>,
    configs: BTreeMap<String, HostConfig>,
}

/// Any key may be left without a value.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    mirrors: Option<BTreeMap<String, Option<Mirror>>>,
    configs: Option<BTreeMap<String, Option<HostConfig>>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Mirror {
    endpoint: Option<Vec<String>>,
    rewrite: Option<BTreeMap<String, String>>,
    endpoints: Option<IgnoredAny>,
    rewrites: Option<IgnoredAny>,
}

fn filled<T: Default>(entries: Option<BTreeMap<String, Option<T>>>) -> BTreeMap<String, T> {
    let entries = entries.unwrap_or_default().into_iter();
    entries.map(|(host, value)| (host, value.unwrap_or_default())).collect()
}

impl RegistriesFile {
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let document = decode::yaml::<Option<Document>>(path, text)?.unwrap_or_default();
        let file = Self {
            path: path.into(),
            mirrors: filled(document.mirrors),
            configs: filled(document.configs),
        };
        file.validate().map_err(|problem| error::input(path.display(), problem))?;
        Ok(file)
    }

    /// k3s passes over these mistakes, and a check would then pass on another registry's images.
    fn validate(&self) -> Result<(), String> {
        if self.mirrors.is_empty() && self.configs.is_empty() {
            return Err("it has no mirrors and no configs; give a registries.yaml".into());
        }
        for (registry, mirror) in &self.mirrors {
            if registry.contains('/') {
                return Err(
                    "a key of mirrors is a URL, which k3s never matches; give a host".into()
                );
            }
            if mirror.endpoints.is_some() || mirror.rewrites.is_some() {
                return Err(format!(
                    "k3s ignores a key in the mirror of {registry}; write endpoint and rewrite, with no s"
                ));
            }
            self.mirror_endpoints(mirror, false)
                .map_err(|problem| format!("in the mirror of {registry}, {problem}"))?;
        }
        Ok(())
    }

    /// Each host that has credentials, and those.
    pub fn logins(&self) -> Vec<(&str, &Login)> {
        let configs = self.configs.iter();
        configs.filter_map(|(host, config)| Some((host.as_str(), config.auth.as_ref()?))).collect()
    }

    fn mirror_endpoints(&self, mirror: &Mirror, plain_http: bool) -> Result<Vec<Endpoint>, String> {
        let mut endpoints: Vec<Endpoint> = Vec::new();
        for address in mirror.endpoint.iter().flatten() {
            let mut endpoint = inline::mirror_endpoint(address.trim(), plain_http)?;
            for (pattern, replacement) in mirror.rewrite.iter().flatten() {
                endpoint.add_rewrite(pattern, replacement)?;
            }
            self.add_tls(&mut endpoint);
            if endpoints.iter().all(|earlier| earlier.url != endpoint.url) {
                endpoints.push(endpoint);
            }
        }
        Ok(endpoints)
    }

    fn add_tls(&self, endpoint: &mut Endpoint) {
        let config = inline::config_of(&self.configs, endpoint);
        if let Some(files) = config.and_then(|config| config.tls.as_ref()) {
            endpoint.set_tls(files.settings());
        }
    }

    /// The hosts that k3s would write into hosts.toml for `registry`, or `None` if it writes none.
    pub fn endpoints(
        &self,
        registry: &str,
        plain_http: bool,
    ) -> Result<Option<Vec<Endpoint>>, String> {
        let listed = |key: &str| match self.mirrors.get(key) {
            Some(mirror) => self.mirror_endpoints(mirror, plain_http),
            None => Ok(Vec::new()),
        };
        let configured = |key: &str| {
            self.configs
                .get(key)
                .is_some_and(|config| config.auth.is_some() || config.tls.is_some())
        };
        let mut upstream = Endpoint::upstream(registry, plain_http)?;
        let mut endpoints = listed(registry)?;
        // A registry that gets a folder of its own takes nothing from the wildcard.
        if endpoints.is_empty() && !configured(registry) {
            endpoints = listed("*")?;
            if let Some(files) = self.configs.get("*").and_then(|config| config.tls.as_ref()) {
                upstream.set_tls(files.settings());
            } else if endpoints.is_empty() && !configured(repository::host_of(registry)) {
                return Ok(None);
            }
        }
        self.add_tls(&mut upstream);
        if endpoints.last().is_none_or(|last| last.url != upstream.url) {
            endpoints.push(upstream);
        }
        Ok(Some(endpoints))
    }
}
