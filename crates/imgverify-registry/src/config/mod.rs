//! Which hosts serve a registry's images, and in which order.

mod docker;
pub(crate) mod endpoint;
pub(crate) mod hosts;
pub(crate) mod inline;
pub(crate) mod k3s;
mod k3s_yaml;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use imgverify_engine::{fs::files::Files, source::DockerHosts};

use self::{endpoint::Endpoint, inline::Inline, k3s::RegistriesFile};
use crate::client::Item;

/// Every source of hosts. The first that has a registry decides for it.
#[derive(Default)]
pub struct Hosts {
    pub registries_file: Option<RegistriesFile>,
    /// The roots of hosts.toml trees.
    pub roots: Vec<PathBuf>,
    pub inline: Inline,
    pub docker: Option<DockerHosts>,
    /// Where the trees, and the certificates that any source names, are read.
    pub files: Files,
    /// k3s's containerd reads the trees, and goes to the registry itself only if a file has `server`.
    pub k3s: bool,
    /// The daemon is known to be containerd 1. Otherwise a file is read as strictly as by 2.
    pub version_1: bool,
    pub plain_http: bool,
    /// A registry that has mirrors is not asked itself, as it would hide what they lack.
    pub mirrors_only: bool,
}

/// The hosts for one registry.
#[derive(Default)]
pub struct Route {
    pub endpoints: Vec<Endpoint>,
    /// What is wrong with a setting that was passed over.
    pub problem: Option<String>,
    /// The registry itself is asked only what a tag means.
    upstream_only_resolves: bool,
}

impl Route {
    /// The hosts that are asked for content by digest. If any has the capability `pull`,
    /// containerd asks them all.
    pub fn for_content(&self) -> Vec<&Endpoint> {
        let any_pulls = self.endpoints.iter().any(|endpoint| endpoint.pull);
        let is_spared = |endpoint: &Endpoint| endpoint.upstream && self.upstream_only_resolves;
        self.endpoints.iter().filter(|endpoint| any_pulls && !is_spared(endpoint)).collect()
    }

    /// The hosts that may say what a name stands for. A tag needs the capability `resolve` too.
    pub fn for_names(&self, name: Item<'_>) -> Vec<&Endpoint> {
        if matches!(name, Item::Tag(_)) {
            return self.endpoints.iter().filter(|host| host.pull && host.resolve).collect();
        }
        self.for_content().into_iter().filter(|endpoint| endpoint.pull).collect()
    }

    /// Leaves to the registry itself only what no mirror may be asked.
    fn prefer_mirrors(&mut self) {
        let mirrors = || self.endpoints.iter().filter(|host| host.pull && !host.upstream);
        self.upstream_only_resolves = mirrors().next().is_some();
        if mirrors().any(|mirror| mirror.resolve) {
            self.endpoints.retain(|endpoint| !endpoint.upstream);
        }
    }
}

impl Hosts {
    pub fn route(&self, registry: &str) -> Route {
        let mut route = match self.try_route(registry) {
            Ok(route) => route,
            Err(problem) => Route { problem: Some(problem), ..Route::default() },
        };
        if self.mirrors_only {
            route.prefer_mirrors();
        }
        route
    }

    fn try_route(&self, registry: &str) -> Result<Route, String> {
        if let Some(file) = &self.registries_file
            && let Some(endpoints) = file.endpoints(registry, self.plain_http)?
        {
            return Ok(Route { endpoints, ..Route::default() });
        }
        let mut route = Route::default();
        route.endpoints = match self.folder_of(registry) {
            Some(folder) => match self.read_file(&folder, registry) {
                Ok(Some(endpoints)) => endpoints,
                Ok(None) => vec![self.docker_layout(&folder, registry)?],
                // containerd passes over an invalid file too.
                Err(error @ imgverify_engine::Error::Input { .. }) => {
                    route.problem = Some(error.to_string());
                    vec![self.docker_layout(&folder, registry)?]
                }
                // The daemon can read it, and it may forbid the registry itself.
                Err(error) => return Err(error.to_string()),
            },
            None => self.inline.endpoints(registry, self.plain_http)?,
        };
        if let Some(docker) = &self.docker {
            self.add_docker_hosts(docker, registry, &mut route.endpoints)?;
        }
        for endpoint in &mut route.endpoints {
            self.inline.add_headers(endpoint)?;
        }
        Ok(route)
    }
}
