//! Where dockerd pulls from. It does that itself, so containerd's settings play no part.

use std::path::{Path, PathBuf};

use imgverify_engine::source::{DockerHosts, PullConfig};
use serde::Deserialize;

use super::{environment, is_roots_on_host};
use crate::{
    containerd::open::Containerd,
    host::{
        process::{self, Process},
        unit,
    },
};

/// daemon.json.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Settings {
    registry_mirrors: Option<Vec<String>>,
    insecure_registries: Option<Vec<String>>,
    proxies: serde_json::Value,
}

/// dockerd's settings. `base` has the files as its containerd sees them.
pub(super) fn read(containerd: &Containerd, base: &PullConfig, home: &Path) -> PullConfig {
    let host = &containerd.host;
    let dockerd = find(containerd);
    let mut variables = environment(host, dockerd.as_ref(), "docker");
    let arguments = dockerd.map_or_else(|| unit::command(host, "docker"), |own| own.arguments());

    let mut folder = PathBuf::from("/etc/docker");
    if variables.contains_key("ROOTLESSKIT_STATE_DIR") {
        let in_home = || Some(Path::new(variables.get("HOME")?).join(".config"));
        let user = variables.get("XDG_CONFIG_HOME").map(PathBuf::from).or_else(in_home);
        folder = user.unwrap_or_default().join("docker");
    }
    let file = process::flag(&arguments, &["config-file"]);
    let file = file.map_or(folder.join("daemon.json"), PathBuf::from);
    // dockerd does not start with an invalid file, and the scan reports that.
    let text = base.daemon_files.read_text(&file).unwrap_or_default();
    let settings: Settings = serde_json::from_str(&text).unwrap_or_default();

    let list = |configured: Option<Vec<String>>, flag: &str| {
        [configured.unwrap_or_default(), process::flags(&arguments, &[flag])].concat()
    };
    let hosts = DockerHosts {
        mirrors: list(settings.registry_mirrors, "registry-mirror"),
        insecure: list(settings.insecure_registries, "insecure-registry"),
    };
    for (key, name) in
        [("http-proxy", "HTTP_PROXY"), ("https-proxy", "HTTPS_PROXY"), ("no-proxy", "NO_PROXY")]
    {
        let configured = settings.proxies[key].as_str().map(String::from);
        let value = process::flag(&arguments, &[key]).or(configured);
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            variables.insert(name.into(), value);
        }
    }

    let mut config = PullConfig {
        daemon_files: base.daemon_files.clone(),
        hosts_dirs: vec![folder.join("certs.d")],
        docker: Some(hosts),
        host_files: base.host_files.clone(),
        ..PullConfig::default()
    };
    if containerd.unprivileged_owner.is_none() {
        config.environment = variables;
        config.auth_files = vec![home.join(".docker/config.json")];
    }
    config
}

/// The dockerd that has started this containerd, or else the host's own.
fn find(containerd: &Containerd) -> Option<Process> {
    let is_dockerd = |process: &Process| process.name() == "dockerd";
    let parent = containerd.process.as_ref().and_then(Process::parent).filter(is_dockerd);
    parent.or_else(|| Process::all(&containerd.host).filter(is_dockerd).find(is_roots_on_host))
}
