//! Where the kubelet finds the credentials that it hands to containerd for each pull.

use std::path::{Path, PathBuf};

use imgverify_engine::{fs::host::Host, source::ProviderPaths};

use super::is_roots_on_host;
use crate::host::process::Process;

/// Where distributions put the config and the programs of credential providers: EKS, GKE, AKS, and
/// k3s with rke2. They count if no running kubelet names its own.
const USUAL_PROVIDERS: [(&str, &str); 4] = [
    ("/etc/eks/image-credential-provider/config.json", "/etc/eks/image-credential-provider"),
    ("/etc/srv/kubernetes/cri_auth_config.yaml", "/home/kubernetes/bin"),
    ("/var/lib/kubelet/credential-provider-config.yaml", "/var/lib/kubelet/credential-provider"),
    ("/var/lib/rancher/credentialprovider/config.yaml", "/var/lib/rancher/credentialprovider/bin"),
];

/// The host's kubelet.
pub(crate) fn find(host: &Host) -> Option<Process> {
    Process::all(host).find(|process| process.name() == "kubelet" && is_roots_on_host(process))
}

/// The files of which the kubelet takes the first that exists.
pub(super) fn auth_files(kubelet: Option<&Process>, home: &Path) -> Vec<PathBuf> {
    let root = kubelet.and_then(|process| process.path_flag(&["root-dir"]));
    let root = root.unwrap_or("/var/lib/kubelet".into());
    // A service's working directory is the root.
    let working = Path::new("/");
    vec![
        root.join("config.json"),
        working.join("config.json"),
        home.join(".docker/config.json"),
        "/.docker/config.json".into(),
        root.join(".dockercfg"),
        working.join(".dockercfg"),
        home.join(".dockercfg"),
    ]
}

pub(super) fn providers(host: &Host, kubelet: Option<&Process>) -> Option<ProviderPaths> {
    if let Some(process) = kubelet
        && let Some(config) = process.path_flag(&["image-credential-provider-config"])
        && let Some(programs) = process.path_flag(&["image-credential-provider-bin-dir"])
    {
        return Some(ProviderPaths { config, programs });
    }
    let (config, programs) =
        USUAL_PROVIDERS.iter().find(|(config, _)| host.find(config).is_some())?;
    Some(ProviderPaths { config: config.into(), programs: programs.into() })
}
