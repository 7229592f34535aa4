//! The mirrors and the insecure registries of dockerd.

use std::net::ToSocketAddrs;

use imgverify_engine::source::DockerHosts;
use ipnet::IpNet;

use super::{
    Hosts,
    endpoint::{ApiPath, Endpoint},
};
use crate::repository;

impl Hosts {
    /// Applies `docker` to the `endpoints` that Docker's tree of certificates gives for `registry`.
    pub fn add_docker_hosts(
        &self,
        docker: &DockerHosts,
        registry: &str,
        endpoints: &mut Vec<Endpoint>,
    ) -> Result<(), String> {
        // Mirrors in a hosts.toml displace these settings.
        let [own] = &endpoints[..] else { return Ok(()) };
        let mut mirrors = Vec::new();
        let addresses = if registry == repository::HUB { &docker.mirrors[..] } else { &[] };
        for address in addresses {
            let mut mirror = Endpoint::parse(address, "https", ApiPath::Append)?;
            // With containerd's store a mirror has Docker Hub's certificates, and before it had its own.
            mirror.tls = own.tls.clone();
            if let Some(folder) = self.folder_of(&mirror.host()) {
                let tls = self.docker_layout(&folder, &mirror.host())?.tls;
                mirror.tls.authorities.extend(tls.authorities);
                mirror.tls.clients.extend(tls.clients);
            }
            mirrors.push(mirror);
        }
        endpoints.splice(..0, mirrors);
        for endpoint in endpoints {
            if endpoint.url.scheme() == "https" && is_insecure(docker, &endpoint.host()) {
                endpoint.tls.skip_verify = true;
                endpoint.http_fallback = true;
            }
        }
        Ok(())
    }
}

/// Whether `host` is loopback, or is listed by its name or by a network that it is in.
fn is_insecure(docker: &DockerHosts, host: &str) -> bool {
    let covers = |entry: &String| match entry.parse::<IpNet>() {
        Ok(network) => {
            let name = repository::split_port(host).0.trim_matches(['[', ']']);
            let mut addresses = (name, 0).to_socket_addrs().into_iter().flatten();
            addresses.any(|address| network.contains(&address.ip()))
        }
        Err(_) => {
            let entry = entry.split_once("://").map_or(entry.as_str(), |(_, rest)| rest);
            entry.strip_suffix(":443").unwrap_or(entry) == host
        }
    };
    repository::is_loopback(host) || docker.insecure.iter().any(covers)
}
