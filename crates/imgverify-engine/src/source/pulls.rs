//! Where a node would pull from: what a source that pulls is told of it.

use std::{collections::BTreeMap, path::PathBuf};

use toml::Table;

use crate::fs::files::Files;

/// It has no `Debug`, as it holds passwords.
#[derive(Clone, Default)]
pub struct PullConfig {
    /// The files as the daemon sees them.
    pub daemon_files: Files,
    /// The `registry` table of the CRI plugin.
    pub registry_table: Table,
    /// The roots of hosts.toml trees, in `daemon_files`.
    pub hosts_dirs: Vec<PathBuf>,
    /// Present if the daemon is dockerd.
    pub docker: Option<DockerHosts>,
    /// Whether the daemon is the fork of k3s and rke2.
    pub k3s: bool,
    /// Whether it is known to be containerd 1, whose TOML parser forgives more.
    pub version_1: bool,
    /// The daemon's variables, which name its proxies and its places for the system's CAs.
    pub environment: BTreeMap<String, String>,
    /// The host's files, which have the system's CAs and all that is the kubelet's.
    pub host_files: Files,
    /// The kubelet takes the first of these that exists.
    pub auth_files: Vec<PathBuf>,
    /// The kubelet's credential providers.
    pub providers: Option<ProviderPaths>,
    /// The variables that the providers inherit.
    pub kubelet_environment: BTreeMap<String, String>,
}

/// dockerd's `registry-mirrors` and `insecure-registries`.
#[derive(Clone)]
pub struct DockerHosts {
    /// The addresses of Docker Hub's mirrors.
    pub mirrors: Vec<String>,
    /// Hosts and networks that need no valid certificate, nor TLS at all.
    pub insecure: Vec<String>,
}

/// The kubelet's `--image-credential-provider-config` and `--image-credential-provider-bin-dir`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderPaths {
    /// A file, or a folder of files.
    pub config: PathBuf,
    /// The folder of the programs.
    pub programs: PathBuf,
}
