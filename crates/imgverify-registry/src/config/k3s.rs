//! The registries.yaml of k3s and rke2.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use imgverify_engine::{Result, run::error};
use serde::{Deserialize, de::IgnoredAny};
use serde_saphyr::options::DuplicateKeyPolicy;

use super::{
    endpoint::Endpoint,
    inline::{self, HostConfig},
    k3s_yaml::Normalised,
};
use crate::{credentials::AuthFile, decode, repository};

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct RegistriesFile {
    #[serde(skip)]
    pub path: PathBuf,
    mirrors: BTreeMap<String, Mirror>,
    configs: BTreeMap<String, HostConfig>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Mirror {
    endpoint: Option<Vec<String>>,
    rewrite: Option<BTreeMap<String, String>>,
    endpoints: Option<IgnoredAny>,
    rewrites: Option<IgnoredAny>,
}

impl RegistriesFile {
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let invalid = |problem: &str| error::input(path.display(), problem);
        // k3s reads only the first document.
        let documents = decode::yaml(path, text, DuplicateKeyPolicy::PassThrough)?;
        let fields =
            documents.into_iter().next().map(|Normalised(fields)| fields).unwrap_or_default();
        // Empty sections are what a template leaves. Beside other keys, they are wrong indentation.
        let is_blank_form =
            !fields.is_empty() && fields.keys().all(|key| key == "mirrors" || key == "configs");
        let Self { mirrors, configs, .. } = serde_json::from_value(fields.into())
            .map_err(|_| invalid("a setting is given under two names; remove one"))?;
        if mirrors.is_empty() && configs.is_empty() && !is_blank_form {
            return Err(invalid("it has no mirrors and no configs; give a registries.yaml"));
        }
        let file = Self { path: path.into(), mirrors, configs };
        file.validate().map_err(|problem| invalid(&problem))?;
        Ok(file)
    }

    /// k3s passes over these mistakes, and a check would then pass on another registry's images.
    fn validate(&self) -> Result<(), String> {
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

    /// The credentials that it gives for hosts.
    pub fn credentials(&self) -> Result<AuthFile> {
        let configs = self.configs.iter();
        let logins =
            configs.filter_map(|(host, config)| Some((host.as_str(), config.auth.as_ref()?)));
        AuthFile::from_logins(&self.path.display().to_string(), logins)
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
