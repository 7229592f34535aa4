//! Finds containerd, from running processes and from where each distribution puts it.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{config::Config, content};
use crate::{
    Error, Result,
    node::host::{
        Host,
        process::{self, Process},
    },
    text,
};

/// Where a distribution keeps containerd. A root that starts with `~/` is in a user's home.
#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) name: &'static str,
    /// The systemd unit whose umask containerd inherits.
    pub(crate) unit: &'static str,
    socket: &'static str,
    root: &'static str,
    pub(crate) state: &'static str,
    /// Absolute, or relative to the root's parent.
    config: &'static str,
    pub(crate) kubernetes: bool,
}

const K3S: Layout = Layout {
    name: "k3s",
    unit: "k3s or k3s-agent",
    socket: "/run/k3s/containerd/containerd.sock",
    root: "/var/lib/rancher/k3s/agent/containerd",
    state: "/run/k3s/containerd",
    config: "etc/containerd/config.toml",
    kubernetes: true,
};

const STOCK: Layout = Layout {
    name: "containerd",
    unit: "containerd",
    socket: "/run/containerd/containerd.sock",
    root: "/var/lib/containerd",
    state: "/run/containerd",
    config: "/etc/containerd/config.toml",
    kubernetes: false,
};

/// MicroK8s comes before the stock layout, whose root its own ends with.
static LAYOUTS: [Layout; 8] = [
    K3S,
    Layout { unit: "k3s-rootless", root: "~/.rancher/k3s/agent/containerd", ..K3S },
    Layout {
        name: "rke2",
        unit: "rke2-server or rke2-agent",
        root: "/var/lib/rancher/rke2/agent/containerd",
        ..K3S
    },
    Layout {
        name: "k0s",
        unit: "k0sworker or k0scontroller",
        socket: "/run/k0s/containerd.sock",
        root: "/var/lib/k0s/containerd",
        state: "/run/k0s/containerd",
        config: "/etc/k0s/containerd.toml",
        kubernetes: true,
    },
    Layout {
        name: "MicroK8s",
        unit: "snap.microk8s.daemon-containerd",
        socket: "/var/snap/microk8s/common/run/containerd.sock",
        root: "/var/snap/microk8s/common/var/lib/containerd",
        state: "/var/snap/microk8s/common/run/containerd",
        config: "/var/snap/microk8s/current/args/containerd.toml",
        kubernetes: true,
    },
    Layout {
        name: "Docker",
        unit: "docker",
        socket: "/var/run/docker/containerd/containerd.sock",
        root: "/var/lib/docker/containerd/daemon",
        state: "/var/run/docker/containerd/daemon",
        config: "/var/run/docker/containerd/containerd.toml",
        kubernetes: false,
    },
    Layout {
        name: "nerdctl",
        root: "~/.local/share/containerd",
        config: "../../.config/containerd/config.toml",
        ..STOCK
    },
    STOCK,
];

impl Layout {
    /// The distribution that keeps its store at `root`, which may be on a mounted disk.
    pub(crate) fn of_root(root: &Path) -> Option<&'static Self> {
        let known = LAYOUTS
            .iter()
            .find(|layout| root.ends_with(layout.root.trim_start_matches(['~', '/'])));
        // k3s with --data-dir.
        known.or(root.ends_with("agent/containerd").then_some(&LAYOUTS[0]))
    }

    pub(crate) fn config_file(&self, root: &Path) -> PathBuf {
        root.with_file_name("").join(self.config)
    }

    fn roots(&self, host: &Host) -> Vec<PathBuf> {
        let Some(below) = self.root.strip_prefix("~/") else { return vec![self.root.into()] };
        let own = std::env::home_dir().filter(|_| host.0 == Path::new("/"));
        let homes = host.list("/home").into_iter().chain(own).chain(["/root".into()]);
        homes.map(|home| home.join(below)).collect()
    }
}

/// What a run reads.
#[derive(Clone, Debug)]
pub(crate) enum Target {
    Socket(PathBuf),
    Root(PathBuf),
}

/// The config that a running daemon was started with, if its command line says so.
pub(crate) fn config_of(process: &Process, host: &Host) -> Option<Config> {
    let view = process.view().unwrap_or(host.clone());
    Some(Config::read(&process.path_flag(&["config", "c"])?, |path| view.find(path)))
}

/// The containerd processes of `host`, each with the sockets that it may be serving, likeliest first.
fn daemons(host: &Host) -> impl Iterator<Item = (Process, Vec<PathBuf>)> {
    host.processes().filter(|process| process.name() == "containerd").map(move |process| {
        let stated = process
            .path_flag(&["address", "a"])
            .or_else(|| Some(config_of(&process, host)?.address()?.into()));
        let mut listening = process.listening();
        listening.retain(|path| {
            path.extension().is_some_and(|end| end == "sock")
                && !path.ends_with("nri.sock")
                && !path.to_string_lossy().contains("debug")
        });
        let usual = LAYOUTS
            .iter()
            .map(|layout| layout.socket.into())
            .filter(|_| stated.is_none() && listening.is_empty());
        let sockets: Vec<PathBuf> = stated.iter().chain(&listening).cloned().chain(usual).collect();
        let reachable =
            sockets.iter().filter_map(|socket| reach(host, Some(&process), socket)).collect();
        (process, reachable)
    })
}

/// Where this process finds what `process` calls `path`. The plain path is preferred, if it is the same file.
pub(crate) fn reach(host: &Host, process: Option<&Process>, path: &Path) -> Option<PathBuf> {
    let outside = host.find(path);
    match process.and_then(Process::view) {
        Some(view) => view.find(path).map(|inside| {
            outside.filter(|outside| process::same_file(outside, &inside)).unwrap_or(inside)
        }),
        None => outside,
    }
}

/// The process behind `socket`.
pub(crate) fn process_of(host: &Host, socket: &Path) -> Option<Process> {
    let serves = |sockets: &[PathBuf]| sockets.iter().any(|own| process::same_file(own, socket));
    Process::serving(socket)
        .or_else(|| daemons(host).find(|(_, sockets)| serves(sockets)).map(|(process, _)| process))
}

/// The one containerd of `host`: a running one, or else the store of a stopped one.
pub(crate) fn discover(host: &Host) -> Result<Target> {
    let usual =
        LAYOUTS.iter().filter_map(|layout| host.find(layout.socket)).map(|socket| vec![socket]);
    let (mut live, mut refused): (Vec<PathBuf>, _) = (Vec::new(), None);
    for sockets in usual.chain(daemons(host).map(|(_, sockets)| sockets)) {
        let answers = |socket: &PathBuf| match process::connect(socket) {
            Err(source) if source.kind() == io::ErrorKind::PermissionDenied => {
                refused.get_or_insert(Error::Connect { address: socket.clone(), source });
                false
            }
            // A full backlog is a daemon that hangs, which the first call will report.
            connected => {
                connected.err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
            }
        };
        add_distinct(&mut live, sockets.into_iter().find(answers));
    }
    if !live.is_empty() {
        return only(live, "--address").map(Target::Socket);
    }

    let mut stores = Vec::new();
    let configured =
        Config::read(Path::new(STOCK.config), |path| host.find(path)).root().map(PathBuf::from);
    for root in LAYOUTS
        .iter()
        .flat_map(|layout| layout.roots(host))
        .chain(configured)
        .filter_map(|root| host.find(root))
    {
        match root.join(content::FOLDER).metadata() {
            Ok(_) => add_distinct(&mut stores, Some(root)),
            Err(source) if source.kind() == io::ErrorKind::PermissionDenied && root.exists() => {
                refused.get_or_insert(Error::Read { path: root, source });
            }
            Err(_) => {}
        }
    }
    match refused {
        Some(error) if stores.is_empty() => Err(error),
        _ => only(stores, "--root").map(Target::Root),
    }
}

fn add_distinct(paths: &mut Vec<PathBuf>, new: Option<PathBuf>) {
    let new = new.filter(|new| !paths.iter().any(|known| process::same_file(known, new)));
    paths.extend(new);
}

fn only(mut paths: Vec<PathBuf>, option: &str) -> Result<PathBuf> {
    if paths.len() > 1 {
        let choices =
            paths.iter().map(|path| format!("{option} {}", text::shell(path.display()))).collect();
        return Err(Error::SeveralNodes { choices });
    }
    paths.pop().ok_or(Error::NoNode)
}
