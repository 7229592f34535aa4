//! The lines at the head of a report that say which hosts stood for each registry.

use std::collections::BTreeMap;

use imgverify_engine::oci::name::Reference;

use crate::{client::Client, config::endpoint::Endpoint, repository::Repository};

pub fn describe(client: &Client<'_>, names: &[Reference]) -> Vec<String> {
    let mut registries: BTreeMap<String, Vec<Repository>> = BTreeMap::new();
    for repository in names.iter().map(Repository::of) {
        registries.entry(repository.registry.clone()).or_default().push(repository);
    }
    let mut lines = Vec::new();
    for (registry, repositories) in registries {
        let endpoints = &client.route(&registry).endpoints;
        if endpoints.iter().all(|endpoint| endpoint.upstream) {
            lines.push(format!("{registry}: the registry itself"));
        } else {
            let hosts: Vec<_> = endpoints.iter().map(|each| host(each, &repositories)).collect();
            lines.push(format!("{registry}: at {}", hosts.join(", then ")));
        }
    }
    lines
}

/// A wrong rewrite makes every image look missing, so one result of the rewrites is shown.
fn host(endpoint: &Endpoint, repositories: &[Repository]) -> String {
    if endpoint.rewrites.is_empty() {
        return endpoint.host();
    }
    for repository in repositories {
        let path = endpoint.path_of(repository);
        if path != repository.path {
            return format!("{} ({} as {path})", endpoint.host(), repository.path);
        }
    }
    format!("{} (no rewrite matches)", endpoint.host())
}
