//! Finds containerd, from running processes and from where each distribution puts it.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Error, Result,
    fs::host::{Host, Unread},
    report::text,
    run::error,
};

use super::{
    config::{Config, Release},
    content, data_dirs,
    layout::{LAYOUTS, Layout, STOCK, STOCK_CONFIG},
};
use crate::{
    host::process::{self, Process},
    inventory::records::{CRI_NAMESPACE, Records},
};

pub const META_DB: &str = "io.containerd.metadata.v1.bolt/meta.db";

/// What a run reads.
#[derive(Clone, Debug)]
pub enum Target {
    Socket(PathBuf),
    Root(PathBuf),
}

impl Target {
    /// The option that selects it.
    pub(crate) fn option(&self) -> String {
        match self {
            Self::Socket(address) => format!("--address {}", text::shell(address.display())),
            Self::Root(root) => format!("--root {}", text::shell(root.display())),
        }
    }
}

/// The containerd that was chosen, and those that were not.
pub(crate) struct Discovery {
    pub(crate) target: Target,
    pub(crate) others: Vec<Target>,
}

/// A running daemon, or a store that none serves.
struct Candidate {
    target: Target,
    /// Where this process finds its root, if that is known without asking the daemon.
    root: Option<PathBuf>,
    in_container: bool,
    /// Whether it belongs to a distribution that exists only to run Kubernetes.
    of_kubernetes: bool,
}

/// Why a candidate would be chosen, from the weakest reason to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Stopped,
    InContainer,
    Running,
    StoppedWithCriRecords,
    StoppedKubernetes,
    RunningWithCriRecords,
    RunningKubernetes,
}

impl Candidate {
    fn rank(&self) -> Rank {
        if self.in_container {
            return Rank::InContainer;
        }
        match self.target {
            Target::Socket(_) if self.of_kubernetes => Rank::RunningKubernetes,
            Target::Socket(_) if self.has_cri_records() => Rank::RunningWithCriRecords,
            Target::Socket(_) => Rank::Running,
            Target::Root(_) if self.of_kubernetes => Rank::StoppedKubernetes,
            Target::Root(_) if self.has_cri_records() => Rank::StoppedWithCriRecords,
            Target::Root(_) => Rank::Stopped,
        }
    }

    /// CRI's plugin also runs where there are no pods, so only its records tell that it is in use.
    fn has_cri_records(&self) -> bool {
        let Some(root) = &self.root else { return false };
        let Ok(records) = Records::read(&root.join(META_DB)) else { return false };
        let cri = records.namespaces.get(CRI_NAMESPACE);
        cri.is_some_and(|cri| !cri.images.is_empty() || !cri.containers.is_empty())
    }

    /// Whether it belongs to the user who runs this process.
    fn is_own(&self) -> bool {
        let owner = match &self.target {
            Target::Socket(address) => process::listening_user(address),
            Target::Root(root) => root.metadata().ok().map(|root| root.uid()),
        };
        owner == Some(rustix::process::geteuid().as_raw())
    }
}

/// The one containerd of `host`. Of several, it is the one that serves Kubernetes and is not inside
/// a container; without Kubernetes, the one that runs.
pub(crate) fn choose(host: &Host) -> Result<Discovery> {
    let mut finder = StoreFinder::run(host);
    if finder.candidates.is_empty() {
        return Err(finder.refusal.or_else(|| hidden_store(host)).unwrap_or(Error::NoNode));
    }
    if finder.candidates.len() == 1 {
        return Ok(Discovery { target: finder.candidates.remove(0).target, others: Vec::new() });
    }
    // Any user can start a daemon, and that must not turn a scan away from the caller's own.
    let rank = |candidate: &Candidate| {
        let rank = candidate.rank();
        (rank >= Rank::Running && candidate.is_own(), rank)
    };
    let ranks: Vec<_> = finder.candidates.iter().map(rank).collect();
    let best = ranks.iter().max();
    let mut chosen = Vec::new();
    let mut others = Vec::new();
    for (candidate, rank) in finder.candidates.into_iter().zip(&ranks) {
        if Some(rank) == best {
            chosen.push(candidate.target);
        } else {
            others.push(candidate.target);
        }
    }
    if chosen.len() > 1 {
        let choices = chosen.iter().chain(&others).map(Target::option).collect();
        return Err(error::several_nodes(choices));
    }
    Ok(Discovery { target: chosen.remove(0), others })
}

/// Every daemon of `host` that is not inside a container, and every store that no daemon serves,
/// as far as they belong to this user.
pub fn all(host: &Host) -> Result<Vec<Target>> {
    let StoreFinder { mut candidates, refusal, .. } = StoreFinder::run(host);
    candidates.retain(|candidate| !candidate.in_container && candidate.is_own());
    // A user is refused other users' stores, but root only by a security policy.
    if let Some(refusal) = refusal.or_else(|| hidden_store(host))
        && candidates.is_empty()
        && rustix::process::geteuid().is_root()
    {
        return Err(refusal);
    }
    Ok(candidates.into_iter().map(|candidate| candidate.target).collect())
}

/// The settings of stock containerd and of Docker that may name a store, and cannot be decoded.
pub(crate) fn unread_settings(host: &Host) -> Vec<Unread> {
    let config = stock_config(host);
    let mut unread = [config.unread, config.absent].concat();
    unread.extend(data_dirs::unread_of_docker(host));
    unread
}

/// The error for a host that may have a store in a place that is not known.
fn hidden_store(host: &Host) -> Option<Error> {
    let unread = [data_dirs::unread_of_kubernetes(host), unread_settings(host)].concat();
    let Unread { path, why } = unread.into_iter().next()?;
    let problem = format!("{why}, so the store cannot be found; mend the file, or give --root");
    Some(error::input(path.display(), problem))
}

struct StoreFinder<'a> {
    host: &'a Host,
    candidates: Vec<Candidate>,
    /// The first socket or store that this user may not use.
    refusal: Option<Error>,
}

impl<'a> StoreFinder<'a> {
    fn run(host: &'a Host) -> Self {
        let mut finder = Self { host, candidates: Vec::new(), refusal: None };
        for daemon in daemons(host) {
            let socket = sockets(&daemon, host).into_iter().find(|socket| finder.answers(socket));
            if let Some(socket) = socket {
                finder.add_daemon(socket, Some(&daemon));
            }
        }
        for layout in &LAYOUTS {
            if let Some(socket) = host.find(layout.socket)
                && finder.answers(&socket)
            {
                finder.add_daemon(socket, None);
            }
        }
        // A daemon whose root is not known may be serving any store.
        if finder.candidates.iter().all(|daemon| daemon.root.is_some() || daemon.in_container) {
            for root in usual_roots(host) {
                finder.add_store(&root);
            }
        }
        finder
    }

    fn answers(&mut self, socket: &Path) -> bool {
        match process::connect(socket) {
            Ok(_) => true,
            // A full backlog is a daemon that hangs, which the first call will report.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => true,
            Err(source) if source.kind() == io::ErrorKind::PermissionDenied => {
                self.refusal.get_or_insert(error::connecting(socket, source));
                false
            }
            Err(_) => false,
        }
    }

    fn add_daemon(&mut self, socket: PathBuf, process: Option<&Process>) {
        let host = self.host;
        for known in &self.candidates {
            if matches!(&known.target, Target::Socket(own) if process::same_file(own, &socket)) {
                return;
            }
        }
        let is_socket_of = |layout: &Layout| {
            reach(host, process, Path::new(layout.socket))
                .is_some_and(|usual| process::same_file(&usual, &socket))
        };
        let of_kubernetes = LAYOUTS.iter().any(|layout| layout.kubernetes && is_socket_of(layout));
        let root = match process.and_then(|process| stated_root(process, host)) {
            Some(root) => reach(host, process, &root),
            None => only_root(host, LAYOUTS.iter().filter(|layout| is_socket_of(layout))),
        };
        let in_container = process.is_some_and(|process| process.is_in_container(host));
        let target = Target::Socket(socket);
        self.candidates.push(Candidate { target, root, in_container, of_kubernetes });
    }

    fn add_store(&mut self, root: &Path) {
        let Some(found) = self.host.find(root) else { return };
        let mut known = self.candidates.iter().filter_map(|known| known.root.as_ref());
        if known.any(|known| process::same_file(known, &found)) {
            return;
        }
        match found.join(content::FOLDER).metadata() {
            Ok(_) => {
                let layout = layout_of(self.host, root, &found);
                self.candidates.push(Candidate {
                    target: Target::Root(found.clone()),
                    root: Some(found),
                    in_container: false,
                    of_kubernetes: layout.is_some_and(|layout| layout.kubernetes),
                });
            }
            Err(source) if source.kind() == io::ErrorKind::PermissionDenied && found.exists() => {
                self.refusal.get_or_insert(error::reading(found)(source));
            }
            Err(_) => {}
        }
    }
}

/// The distribution whose store `host` calls `root`, and this process `found`.
pub(crate) fn layout_of(host: &Host, root: &Path, found: &Path) -> Option<&'static Layout> {
    Layout::of_configured_root(host, found).or_else(|| Layout::of_root(root, found))
}

/// Where the distributions, and the stock config, would have a store.
pub(super) fn usual_roots(host: &Host) -> Vec<PathBuf> {
    let mut roots: Vec<_> = LAYOUTS.iter().flat_map(|layout| layout.roots(host)).collect();
    roots.extend(stock_config(host).root().map(PathBuf::from));
    roots
}

fn stock_config(host: &Host) -> Config {
    Config::read(Path::new(STOCK_CONFIG), Release::ASSUMED, &|path| host.find(path))
}

/// The store of `layouts`, which share a socket, if just one of them has a store.
fn only_root<'a>(host: &Host, layouts: impl Iterator<Item = &'a Layout>) -> Option<PathBuf> {
    let mut roots = Vec::new();
    for layout in layouts {
        roots.extend(layout.roots(host));
        if layout.config_file(Path::new("/")) == Path::new(STOCK_CONFIG) {
            roots.extend(stock_config(host).root().map(PathBuf::from));
        }
    }
    let mut stores: Vec<_> = roots.iter().filter_map(|root| host.find(root)).collect();
    stores.retain(|root| root.join(META_DB).exists());
    stores.dedup();
    if stores.len() == 1 { stores.pop() } else { None }
}

/// A daemon's root as it names it: where its database is open, or else where it was told to be.
fn stated_root(process: &Process, host: &Host) -> Option<PathBuf> {
    if let Some(database) = process.open_files().find(|file| file.ends_with(META_DB)) {
        return Some(database.parent()?.parent()?.into());
    }
    process.path_flag(&["root"]).or_else(|| Some(stated_config(process, host)?.root()?.into()))
}

/// The file that a daemon's command line names as its config.
pub(crate) fn config_flag(process: &Process) -> Option<PathBuf> {
    process.path_flag(&["config", "c"])
}

fn stated_config(process: &Process, host: &Host) -> Option<Config> {
    let view = process.view().unwrap_or(host.clone());
    Some(Config::read(&config_flag(process)?, Release::ASSUMED, &|path| view.find(path)))
}

/// The containerd processes of `host`. Those in containers come last: if their files cannot be
/// seen, their sockets' paths lead to the host's own daemon.
fn daemons(host: &Host) -> Vec<Process> {
    let mut daemons: Vec<_> =
        Process::all(host).filter(|process| process.name() == "containerd").collect();
    daemons.sort_by_cached_key(|process| process.is_in_container(host));
    daemons
}

/// The sockets that a daemon may be serving its API on, likeliest first.
fn sockets(process: &Process, host: &Host) -> Vec<PathBuf> {
    let mut sockets = Vec::new();
    if let Some(address) = process.path_flag(&["address", "a"]) {
        sockets.push(address);
    } else if let Some(config) = stated_config(process, host) {
        sockets.extend(config.address().map(PathBuf::from));
    }
    for socket in process.listening() {
        let name = socket.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".sock") && name != "nri.sock" && !name.contains("debug") {
            sockets.push(socket);
        }
    }
    if sockets.is_empty() {
        // k3s and rke2 hide their daemon's arguments behind a bare title. A service is run by path.
        if process.arguments().first().is_some_and(|program| program.starts_with('/')) {
            sockets.push(STOCK.socket.into());
        }
        sockets.extend(LAYOUTS.iter().map(|layout| PathBuf::from(layout.socket)));
    }
    sockets.iter().filter_map(|socket| reach(host, Some(process), socket)).collect()
}

/// Where this process finds what `process` calls `path`. The plain path is preferred, if it is the
/// same file.
pub(crate) fn reach(host: &Host, process: Option<&Process>, path: &Path) -> Option<PathBuf> {
    let Some(view) = process.and_then(Process::view) else { return host.find(path) };
    let inside = view.find(path)?;
    match host.find(path) {
        Some(outside) if process::same_file(&outside, &inside) => Some(outside),
        _ => Some(inside),
    }
}

/// Whether a process of `host` serves the store `root`, or has one of its `databases` open. It
/// connects to nothing.
pub(crate) fn is_in_use(
    host: &Host,
    root: &Path,
    layout: Option<&Layout>,
    databases: &[PathBuf],
) -> bool {
    let leads_to = |process: &Process, path: &Path, own: &Path| {
        reach(host, Some(process), path).is_some_and(|found| process::same_file(&found, own))
    };
    // A daemon with an invalid meta.db stays up, and has no database open.
    for daemon in daemons(host) {
        let is_served = match (stated_root(&daemon, host), layout) {
            (Some(stated), _) => leads_to(&daemon, &stated, root),
            (None, Some(layout)) => {
                daemon.listening().iter().any(|socket| socket == Path::new(layout.socket))
                    && usual_roots(host).iter().any(|usual| leads_to(&daemon, usual, root))
            }
            (None, None) => false,
        };
        if is_served {
            return true;
        }
    }
    // A file that was deleted or replaced has lost its lock's name, and /proc says so after its path.
    for process in Process::all(host) {
        for file in process.open_files() {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let name = name.trim_end_matches(" (deleted)");
            let is_database = |own: &PathBuf| {
                own.ends_with(name)
                    && file
                        .parent()
                        .zip(own.parent())
                        .is_some_and(|(one, other)| leads_to(&process, one, other))
            };
            if name.ends_with(".db")
                && databases.iter().any(is_database)
                && process.name() != Process::own().name()
            {
                return true;
            }
        }
    }
    false
}

/// The process behind `socket`.
pub(crate) fn process_of(host: &Host, socket: &Path) -> Option<Process> {
    let serves =
        |daemon: &Process| sockets(daemon, host).iter().any(|own| process::same_file(own, socket));
    Process::serving(socket).or_else(|| daemons(host).into_iter().find(serves))
}
