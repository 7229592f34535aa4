//! Where each distribution keeps containerd.

use std::path::{Path, PathBuf};

use imgverify_engine::{fs::host::Host, source::ImportTool};

use super::data_dirs;

/// The places of one distribution.
#[derive(Debug)]
pub struct Layout {
    pub(crate) name: &'static str,
    /// The services that can run containerd: a server's, and then any that an agent has instead.
    pub(crate) units: &'static [&'static str],
    /// The service of a user who runs it rootless.
    pub(crate) user_unit: &'static str,
    pub(crate) socket: &'static str,
    /// Its usual data directory. One that starts with `~/` is in a user's home.
    data_dir: &'static str,
    /// Containerd's root, relative to the data directory.
    root: &'static str,
    /// The data directories that the host's settings name in place of the usual one.
    other_data_dirs: fn(&Host) -> Vec<PathBuf>,
    pub(crate) state: &'static str,
    /// Absolute, or relative to the root's parent.
    config: &'static str,
    /// Whether it exists only to run Kubernetes.
    pub(crate) kubernetes: bool,
}

const K3S: Layout = Layout {
    name: "k3s",
    units: &["k3s", "k3s-agent"],
    user_unit: "k3s-rootless",
    socket: "/run/k3s/containerd/containerd.sock",
    data_dir: "/var/lib/rancher/k3s",
    root: "agent/containerd",
    other_data_dirs: |host| data_dirs::rancher(host, "k3s"),
    state: "/run/k3s/containerd",
    config: "etc/containerd/config.toml",
    kubernetes: true,
};

const ROOTLESS_K3S: Layout =
    Layout { data_dir: "~/.rancher/k3s", other_data_dirs: |_| Vec::new(), ..K3S };

const RKE2: Layout = Layout {
    name: "rke2",
    units: &["rke2-server", "rke2-agent"],
    data_dir: "/var/lib/rancher/rke2",
    other_data_dirs: |host| data_dirs::rancher(host, "rke2"),
    ..K3S
};

const K0S: Layout = Layout {
    name: "k0s",
    units: &["k0scontroller", "k0sworker"],
    user_unit: "k0sworker",
    socket: "/run/k0s/containerd.sock",
    data_dir: "/var/lib/k0s",
    root: "containerd",
    other_data_dirs: data_dirs::k0s,
    state: "/run/k0s/containerd",
    config: "/etc/k0s/containerd.toml",
    kubernetes: true,
};

const MICROK8S: Layout = Layout {
    name: "MicroK8s",
    units: &["snap.microk8s.daemon-containerd"],
    user_unit: "containerd",
    socket: "/var/snap/microk8s/common/run/containerd.sock",
    data_dir: "/var/snap/microk8s/common/var/lib",
    root: "containerd",
    other_data_dirs: data_dirs::microk8s,
    state: "/var/snap/microk8s/common/run/containerd",
    config: "/var/snap/microk8s/current/args/containerd.toml",
    kubernetes: true,
};

/// The containerd that dockerd starts where the system has none.
pub(crate) const DOCKER: Layout = Layout {
    name: "Docker",
    units: &["docker"],
    user_unit: "docker",
    socket: "/var/run/docker/containerd/containerd.sock",
    data_dir: "/var/lib/docker",
    root: "containerd/daemon",
    other_data_dirs: data_dirs::docker,
    state: "/var/run/docker/containerd/daemon",
    config: "/var/run/docker/containerd/containerd.toml",
    kubernetes: false,
};

const SNAP_DOCKER: Layout = Layout {
    units: &["snap.docker.dockerd"],
    socket: "/run/snap.docker/containerd/containerd.sock",
    data_dir: "/var/snap/docker/common/var-lib-docker",
    other_data_dirs: data_dirs::snap_docker,
    state: "/run/snap.docker/containerd/daemon",
    config: "/run/snap.docker/containerd/containerd.toml",
    ..DOCKER
};

const ROOTLESS_DOCKER: Layout = Layout {
    data_dir: "~/.local/share/docker",
    other_data_dirs: data_dirs::rootless_docker,
    ..DOCKER
};

const NERDCTL: Layout = Layout {
    name: "nerdctl",
    data_dir: "~/.local/share",
    config: "../../.config/containerd/config.toml",
    ..STOCK
};

pub(crate) const STOCK: Layout = Layout {
    name: "containerd",
    units: &["containerd"],
    user_unit: "containerd",
    socket: "/run/containerd/containerd.sock",
    data_dir: "/var/lib",
    root: "containerd",
    other_data_dirs: |_| Vec::new(),
    state: "/run/containerd",
    config: STOCK_CONFIG,
    kubernetes: false,
};

/// What containerd reads when it is given no `--config`.
pub(crate) const STOCK_CONFIG: &str = "/etc/containerd/config.toml";

/// MicroK8s comes before the stock layout, whose root its own ends with.
pub(crate) static LAYOUTS: [Layout; 10] =
    [K3S, ROOTLESS_K3S, RKE2, K0S, MICROK8S, DOCKER, SNAP_DOCKER, ROOTLESS_DOCKER, NERDCTL, STOCK];

impl Layout {
    /// The distribution that keeps its store at `root`, which may be on a mounted disk. `found` is
    /// where this process finds that folder.
    pub(crate) fn of_root(root: &Path, found: &Path) -> Option<&'static Self> {
        for layout in &LAYOUTS {
            let usual = Path::new(layout.data_dir.trim_start_matches(['~', '/'])).join(layout.root);
            if root.ends_with(usual) {
                return Some(layout);
            }
        }
        // In another data directory, each is known by the files that it keeps beside the root.
        let beside = |name: &str| found.join("..").join(name).exists();
        if root.ends_with(K3S.root) {
            return Some(if beside("rke2controller.kubeconfig") { &RKE2 } else { &K3S });
        }
        if root.ends_with(DOCKER.root) {
            return Some(&DOCKER);
        }
        if root.ends_with(K0S.root) && beside("kubelet.conf") && beside("bin/kubelet") {
            return Some(&K0S);
        }
        None
    }

    /// The distribution whose settings on `host` put a store at `found`.
    pub(crate) fn of_configured_root(host: &Host, found: &Path) -> Option<&'static Self> {
        let is_found = |root: PathBuf| host.find(root).is_some_and(|root| root == found);
        LAYOUTS.iter().find(|layout| {
            let data_dirs = (layout.other_data_dirs)(host);
            data_dirs.iter().any(|folder| is_found(folder.join(layout.root)))
        })
    }

    pub(crate) fn config_file(&self, root: &Path) -> PathBuf {
        root.with_file_name("").join(self.config)
    }

    pub(crate) fn is_microk8s(&self) -> bool {
        self.name == MICROK8S.name
    }

    /// Whether the data around `root` is that of a kubelet with no control plane.
    pub(crate) fn is_agent(&self, root: &Path) -> bool {
        let beside = |name: &str| root.with_file_name(name).exists();
        if self.name == K0S.name {
            return beside("kubelet.conf") && !beside("pki/admin.conf");
        }
        beside("kubelet.kubeconfig") && !beside("../server/tls")
    }

    /// Where the distribution with a store at `root` installs its own `ctr`.
    pub(crate) fn ctr(&self, root: &Path) -> Option<PathBuf> {
        let data_dir = root.parent()?.parent()?;
        match self.name {
            name if name == K3S.name => Some(data_dir.join("data/current/bin/ctr")),
            name if name == RKE2.name => Some(data_dir.join("bin/ctr")),
            name if name == K0S.name => Some("/usr/local/bin/k0s".into()),
            name if name == MICROK8S.name => Some("/snap/microk8s/current/bin/ctr".into()),
            _ => None,
        }
    }

    /// The folder of archives that the distribution imports when it starts.
    pub fn images_folder(&self, root: &Path) -> Option<PathBuf> {
        self.folder_importer().map(|_| root.with_file_name("images"))
    }

    /// What imports that folder.
    pub(crate) fn folder_importer(&self) -> Option<ImportTool> {
        match self.name {
            name if name == K3S.name => Some(ImportTool::K3s),
            name if name == RKE2.name => Some(ImportTool::Rke2),
            name if name == K0S.name => Some(ImportTool::K0s),
            _ => None,
        }
    }

    /// Where it may keep its data on `host`. Settings that name another place rule the usual one
    /// out, as a store that was left there is not in use. One user's settings rule out no home.
    pub(crate) fn data_dirs(&self, host: &Host) -> Vec<PathBuf> {
        let others = (self.other_data_dirs)(host);
        let Some(below_home) = self.data_dir.strip_prefix("~/") else {
            return if others.is_empty() { vec![self.data_dir.into()] } else { others };
        };
        let mut homes = host.list("/home");
        if host.0 == Path::new("/") {
            homes.extend(std::env::home_dir());
        }
        homes.push("/root".into());
        homes.iter().map(|home| home.join(below_home)).chain(others).collect()
    }

    /// Where it may keep containerd's root on `host`.
    pub(crate) fn roots(&self, host: &Host) -> Vec<PathBuf> {
        self.data_dirs(host).iter().map(|folder| folder.join(self.root)).collect()
    }
}
