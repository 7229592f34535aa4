//! Where a node would pull from: the settings of its containerd, its kubelet and its dockerd.
//!
//! A rootless daemon's settings are its user's. When root reads them, it opens the files that they
//! name as that user, takes no proxy from them, and lends them none of the kubelet's credentials.

mod docker;
pub(super) mod kubelet;

use std::{
    fs,
    path::{Path, PathBuf},
};

use imgverify_engine::{
    fs::{files::Files, host::Host},
    source::PullConfig,
};
use toml::{Table, Value};

use super::open::Containerd;
use crate::host::{
    process::Process,
    unit::{self, Variables},
};

/// The default of containerd 2.2, of nerdctl and of Docker.
const DEFAULT_HOSTS_DIRS: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
/// MicroK8s starts containerd from a script that reads this file.
const MICROK8S_VARIABLES: &str = "/var/snap/microk8s/current/args/containerd-env";

/// The settings of each daemon that has pulled images into this store.
pub fn read(containerd: &Containerd) -> Vec<PullConfig> {
    let own = of_containerd(containerd);
    if !containerd.sees_host() || containerd.docker_root().is_none() {
        return vec![own];
    }
    let namespaces = containerd.records().map(|records| records.namespaces).unwrap_or_default();
    let (mut by_docker, mut by_others) = (false, false);
    for (name, _) in namespaces.iter().filter(|(_, namespace)| !namespace.images.is_empty()) {
        if super::docker::owns(name) {
            by_docker = true;
        } else {
            by_others = true;
        }
    }
    let of_docker = docker::read(containerd, &own, &home(containerd));
    match (by_docker, by_others) {
        (true, false) => vec![of_docker],
        (false, true) => vec![own],
        // With no records to tell, too, any image may be either's.
        _ => vec![own, of_docker],
    }
}

fn of_containerd(containerd: &Containerd) -> PullConfig {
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
        config.environment = containerd_environment(containerd);
        let kubelet = kubelet::find(&containerd.host);
        config.auth_files = kubelet::auth_files(kubelet.as_ref(), &home(containerd));
        config.providers = kubelet::providers(&containerd.host, kubelet.as_ref());
        // k3s has its kubelet built in.
        let service = containerd.service();
        let unit = if config.k3s { service.unit() } else { "kubelet" };
        config.kubelet_environment = environment(&containerd.host, kubelet.as_ref(), unit);
    }
    config
}

/// The home of the kubelet and of Docker's user. That of a rootless one is this user's.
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

fn containerd_environment(containerd: &Containerd) -> Variables {
    let (host, process) = (&containerd.host, containerd.process.as_ref());
    if let Some(variables) = process.and_then(Process::environment) {
        return variables;
    }
    let mut variables = environment(host, process, containerd.service().unit());
    match containerd.layout {
        Some(layout) if layout.is_microk8s() => {
            variables.extend(unit::variables_in(host, MICROK8S_VARIABLES));
        }
        // k3s, rke2 and k0s give containerd `CONTAINERD_NAME` as `NAME`.
        Some(layout) if layout.kubernetes => {
            for (name, value) in variables.clone() {
                if let Some(name) = name.strip_prefix("CONTAINERD_") {
                    variables.insert(name.into(), value);
                }
            }
        }
        _ => {}
    }
    variables
}

/// The variables of a daemon. Where they cannot be read, the files of its service give them.
fn environment(host: &Host, daemon: Option<&Process>, usual_unit: &str) -> Variables {
    if let Some(variables) = daemon.and_then(Process::environment) {
        return variables;
    }
    let of_own_unit = daemon.and_then(Process::unit).map(|name| unit::environment(host, &name));
    of_own_unit
        .filter(|variables| !variables.is_empty())
        .unwrap_or_else(|| unit::environment(host, usual_unit))
}

/// Any user or pod can give a process a daemon's name. Its flags say what root will run and where
/// credentials go, so it must be root's and in the host's pid namespace.
fn is_roots_on_host(process: &Process) -> bool {
    let status = fs::read_to_string(process.folder.join("status")).unwrap_or_default();
    let numbers = |name: &str| -> Vec<&str> {
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        line.unwrap_or_default().split_whitespace().collect()
    };
    numbers("Uid:") == ["0"; 4] && numbers("NSpid:").len() == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_roots_process_on_the_host_is_trusted() {
        let top = tempfile::tempdir().unwrap();
        let is_trusted = |status: &str| {
            testkit::archive::save(&top, "proc/812/status", status);
            is_roots_on_host(&Process::new(top.path(), 812))
        };
        assert!(is_trusted("Name:\tkubelet\nUid:\t0\t0\t0\t0\nNSpid:\t812\n"));
        assert!(!is_trusted("Uid:\t1000\t0\t0\t0\nNSpid:\t812\n"));
        assert!(!is_trusted("Uid:\t0\t0\t0\t0\nNSpid:\t812\t1\n"));
        assert!(!is_trusted(""));
    }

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
