//! The part of an image's name that says where it is kept.

use std::fmt;

use imgverify_engine::oci::name::Reference;

/// Docker Hub's name in image names, and the host that serves it.
pub const HUB: &str = "docker.io";
pub const HUB_HOST: &str = "registry-1.docker.io";

/// A repository of a valid image name, such as `docker.io/library/nginx`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Repository {
    /// The host, with its port if the name has one.
    pub registry: String,
    pub path: String,
}

impl Repository {
    pub fn of(reference: &Reference) -> Self {
        let (registry, path) =
            reference.repository.split_once('/').unwrap_or((HUB, &reference.repository));
        Self { registry: registry.into(), path: path.into() }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.path)
    }
}

/// The host that serves `registry`.
pub fn host_of(registry: &str) -> &str {
    if registry == HUB { HUB_HOST } else { registry }
}

/// `host`, with Docker Hub's several names made one.
pub fn canonical(host: &str) -> &str {
    if [HUB_HOST, "index.docker.io"].contains(&host) { HUB } else { host }
}

/// Parts `host:port`. An IPv6 address keeps its brackets.
pub fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') => (host, Some(port)),
        _ => (authority, None),
    }
}

/// Whether `authority` is `localhost` or a loopback address, with any port.
pub fn is_loopback(authority: &str) -> bool {
    let host = split_port(authority).0.trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}
