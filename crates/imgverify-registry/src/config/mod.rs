//! Which hosts serve a registry's images, and in which order.

pub(crate) mod endpoint;
pub(crate) mod hosts;
pub(crate) mod inline;
pub(crate) mod k3s;
mod k3s_yaml;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use imgverify_engine::fs::files::Files;

use self::{endpoint::Endpoint, inline::Inline, k3s::RegistriesFile};

/// Every source of hosts. The first that has a registry decides for it.
#[derive(Default)]
pub struct Hosts {
    pub registries_file: Option<RegistriesFile>,
    /// The roots of hosts.toml trees.
    pub roots: Vec<PathBuf>,
    pub inline: Inline,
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
}

impl Route {
    /// The hosts that may be asked for content by digest.
    pub fn for_content(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().filter(|endpoint| endpoint.pull)
    }

    /// The hosts that may be asked what a tag means.
    pub fn for_tags(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().filter(|endpoint| endpoint.resolve)
    }

    /// Leaves to the registry itself only what no mirror may be asked.
    fn prefer_mirrors(&mut self) {
        let pull = self.for_content().all(|endpoint| endpoint.upstream);
        let resolve = self.for_tags().all(|endpoint| endpoint.upstream);
        for endpoint in self.endpoints.iter_mut().filter(|endpoint| endpoint.upstream) {
            endpoint.pull &= pull;
            endpoint.resolve &= resolve;
        }
        self.endpoints.retain(|endpoint| endpoint.pull || endpoint.resolve);
    }
}

impl Hosts {
    pub fn route(&self, registry: &str) -> Route {
        let mut route = match self.try_route(registry) {
            Ok(route) => route,
            Err(problem) => Route { endpoints: Vec::new(), problem: Some(problem) },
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
            return Ok(Route { endpoints, problem: None });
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
        for endpoint in &mut route.endpoints {
            self.inline.add_headers(endpoint)?;
        }
        Ok(route)
    }
}
