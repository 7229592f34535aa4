//! Where the kubelet finds the credentials that it hands to containerd for each pull.

use std::path::{Path, PathBuf};

use imgverify_engine::{fs::host::Host, source::ProviderPaths};

use crate::host::process::Process;

/// Where distributions put the config and the programs of credential providers: EKS, GKE, AKS, and
/// k3s with rke2. They count if no running kubelet names its own.
const USUAL_PROVIDERS: [(&str, &str); 4] = [
    ("/etc/eks/image-credential-provider/config.json", "/etc/eks/image-credential-provider"),
    ("/etc/srv/kubernetes/cri_auth_config.yaml", "/home/kubernetes/bin"),
    ("/var/lib/kubelet/credential-provider-config.yaml", "/var/lib/kubelet/credential-provider"),
    ("/var/lib/rancher/credentialprovider/config.yaml", "/var/lib/rancher/credentialprovider/bin"),
];

/// The host's kubelet. Any user or pod can give a process that name, and its flags name programs
/// that root will run, so it must be root's and in the host's pid namespace.
pub(crate) fn find(host: &Host) -> Option<Process> {
    Process::all(host).find(|process| {
        let status = || std::fs::read_to_string(process.folder.join("status")).unwrap_or_default();
        process.name() == "kubelet" && is_roots_on_host(&status())
    })
}

fn is_roots_on_host(status: &str) -> bool {
    let numbers = |name: &str| -> Vec<&str> {
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        line.unwrap_or_default().split_whitespace().collect()
    };
    numbers("Uid:") == ["0"; 4] && numbers("NSpid:").len() == 1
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_roots_process_on_the_host_is_the_kubelet() {
        assert!(is_roots_on_host("Name:\tkubelet\nUid:\t0\t0\t0\t0\nNSpid:\t812\n"));
        assert!(!is_roots_on_host("Uid:\t1000\t0\t0\t0\nNSpid:\t812\n"));
        assert!(!is_roots_on_host("Uid:\t0\t0\t0\t0\nNSpid:\t812\t1\n"));
        assert!(!is_roots_on_host(""));
    }
}
