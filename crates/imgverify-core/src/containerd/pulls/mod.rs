//! Where a node would pull from: the settings of its containerd and its kubelet, not yet decoded.
//!
//! A rootless daemon's settings are its user's. When root reads them, it opens the files that they
//! name as that user, takes no proxy from them, and lends them none of the kubelet's credentials.

pub(super) mod kubelet;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use imgverify_engine::{fs::files::Files, source::PullConfig};
use toml::{Table, Value};

use super::open::Containerd;
use crate::host::process::Process;

/// The default of containerd 2.2, of nerdctl and of Docker.
const DEFAULT_HOSTS_DIRS: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
/// The daemon's variables that bear on a pull. Those of proxies count in lower case too.
const VARIABLES: [&str; 5] =
    ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"];

pub fn read(containerd: &Containerd) -> PullConfig {
    let process = containerd.process.as_ref();
    let owner = containerd.unprivileged_owner;
    let view = process.and_then(Process::view).unwrap_or(containerd.host.clone());
    let table = containerd.config.cri_images(&["registry"]).and_then(Value::as_table);
    let mut config = PullConfig {
        daemon_files: Files::new(view, owner),
        registry_table: table.cloned().unwrap_or_default(),
        k3s: containerd.about.version.contains("k3s"),
        version_1: containerd.about.version.trim_start_matches('v').starts_with("1."),
        host_files: Files::new(containerd.host.clone(), None),
        ..PullConfig::default()
    };
    config.hosts_dirs = hosts_dirs(&config.registry_table);
    // A store on a mounted disk has nothing to do with this host's kubelet.
    if owner.is_none() && containerd.sees_host() {
        config.environment = process.map(environment).unwrap_or_default();
        let kubelet = kubelet::find(&containerd.host);
        config.auth_files = kubelet::auth_files(kubelet.as_ref(), &home(containerd));
        config.providers = kubelet::providers(&containerd.host, kubelet.as_ref());
    }
    config
}

/// The kubelet's home. That of a rootless one is this user's.
fn home(containerd: &Containerd) -> PathBuf {
    match std::env::home_dir() {
        Some(own) if containerd.idmap.is_some() => own,
        _ => "/root".into(),
    }
}

fn hosts_dirs(registry: &Table) -> Vec<PathBuf> {
    let named = registry.get("config_path").and_then(Value::as_str).unwrap_or_default();
    let mirrors = registry.get("mirrors").and_then(Value::as_table);
    let has_mirrors = mirrors.is_some_and(|mirrors| !mirrors.is_empty());
    let list = if named.is_empty() && !has_mirrors { DEFAULT_HOSTS_DIRS } else { named };
    list.split(':').filter(|path| !path.is_empty()).map(|path| Path::new("/").join(path)).collect()
}

/// Empty if this process may not read it.
fn environment(process: &Process) -> BTreeMap<String, String> {
    let bytes = fs::read(process.folder.join("environ")).unwrap_or_default();
    let mut variables = BTreeMap::new();
    for entry in String::from_utf8_lossy(&bytes).split('\0') {
        if let Some((name, value)) = entry.split_once('=')
            && VARIABLES.contains(&name.to_ascii_uppercase().as_str())
        {
            variables.insert(name.into(), value.into());
        }
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inline_mirrors_displace_the_default_trees() {
        let dirs = |table: &str| hosts_dirs(&table.parse().unwrap());
        assert_eq!(dirs("config_path = '/a:/b'"), ["/a", "/b"].map(Path::new));
        assert_eq!(
            dirs("[mirrors]"),
            ["/etc/containerd/certs.d", "/etc/docker/certs.d"].map(Path::new)
        );
        assert!(dirs("[mirrors.'a.test']").is_empty());
    }
}
