//! One containerd as this process can reach it: its daemon, if that runs, and its root.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Result,
    fs::{
        host::Host,
        idmap::{Extent, IdMap, Ids},
    },
    run::error,
};

use super::{
    api::Introspection,
    config::{Config, Release},
    content,
    daemon::Daemon,
    discover::{self, Discovery, META_DB, Target},
    docker::{self, ClassicStore},
    layout::{DOCKER, Layout, STOCK_CONFIG},
    records::Keys,
};
use crate::{
    host::process::{self, Process},
    inventory::records::Records,
};

/// Where a containerd is to be found.
#[derive(Clone, Debug)]
pub struct Location {
    pub target: Target,
    /// Whether it was found on the host, and not named by the user.
    pub discovered: bool,
    /// Whether it is the one that discovery chooses, so that a command need not name it.
    pub is_default: bool,
    pub host_root: Option<PathBuf>,
    /// What discovery found too, and did not choose.
    pub others: Vec<Target>,
}

impl Location {
    pub fn named(target: Target) -> Self {
        Self { target, discovered: false, is_default: false, host_root: None, others: Vec::new() }
    }

    /// The daemon at `address`, if that takes a connection.
    pub fn socket(address: &Path) -> Result<Self> {
        let address = address
            .to_str()
            .and_then(|text| text.strip_prefix("unix://"))
            .map_or(address, Path::new);
        probe(address)?;
        Ok(Self::named(Target::Socket(address.into())))
    }

    /// The store in `root`, if that holds one.
    pub fn root(root: &Path) -> Result<Self> {
        root.read_dir().map_err(error::reading(root))?;
        // containerd 2 makes its content store at the first import.
        if [content::FOLDER, META_DB].iter().all(|name| !root.join(name).exists()) {
            return Err(error::not_a_root(root));
        }
        Ok(Self::named(Target::Root(root.into())))
    }

    /// Moves this process into the user namespace of a rootless daemon. Says whether it did.
    pub fn enter_namespace(&self) -> Result<bool> {
        let Target::Socket(address) = &self.target else { return Ok(false) };
        let host = Host::new(self.host_root.as_deref());
        let Some(daemon) = discover::process_of(&host, address) else { return Ok(false) };
        if daemon.id_maps().is_none() || rustix::process::geteuid().is_root() {
            return Ok(false);
        }
        let namespace = daemon.folder.join("ns/user");
        if process::same_file(&namespace, &Process::own().folder.join("ns/user")) {
            return Ok(false);
        }
        let kind = Some(rustix::thread::LinkNameSpaceType::User);
        let entered = File::open(namespace)
            .and_then(|file| Ok(rustix::thread::move_into_link_name_space(file.as_fd(), kind)?));
        entered.map(|()| true).map_err(|source| error::namespace(daemon.pid, source))
    }

    pub fn discover(host_root: Option<&Path>) -> Result<Self> {
        let Discovery { target, others } = discover::choose(&Host::new(host_root))?;
        Ok(Self {
            target,
            discovered: true,
            is_default: true,
            host_root: host_root.map(Into::into),
            others,
        })
    }
}

pub struct Containerd {
    pub(crate) location: Location,
    pub(crate) host: Host,
    pub(crate) daemon: Option<Daemon>,
    pub(crate) process: Option<Process>,
    /// Empty if there is no daemon.
    pub(crate) about: Introspection,
    /// Its root, as this process finds it.
    pub root: PathBuf,
    /// Its root, as it names it itself.
    pub(crate) own_root: PathBuf,
    pub layout: Option<&'static Layout>,
    pub(crate) config: Config,
    /// Present if the daemon is rootless.
    pub idmap: Option<IdMap>,
    /// The unprivileged user whose daemon or store this is, if this process is the host's root.
    pub(super) unprivileged_owner: Option<u32>,
}

impl Containerd {
    pub fn open(location: &Location) -> Result<Self> {
        let host = Host::new(location.host_root.as_deref());
        host.0.read_dir().map_err(error::reading(&host.0))?;
        let mut containerd = Self {
            location: location.clone(),
            host,
            daemon: None,
            process: None,
            about: Introspection::default(),
            root: PathBuf::new(),
            own_root: PathBuf::new(),
            layout: None,
            config: Config::default(),
            idmap: None,
            unprivileged_owner: None,
        };
        let own_root = match &location.target {
            Target::Root(root) => {
                containerd.root = root.clone();
                std::path::absolute(root).map_err(error::reading(root))?
            }
            Target::Socket(address) => containerd.connect(address)?,
        };
        containerd.root.read_dir().map_err(error::reading(&containerd.root))?;
        containerd.unprivileged_owner = containerd.find_unprivileged_owner();
        if !containerd.may_read(&containerd.root) {
            let reason = "the unprivileged user whose daemon names this root does not own it";
            let source = io::Error::new(io::ErrorKind::PermissionDenied, reason);
            return Err(error::reading(containerd.root)(source));
        }
        containerd.layout = if containerd.sees_host() {
            discover::layout_of(&containerd.host, &own_root, &containerd.root)
        } else {
            Layout::of_root(&own_root, &containerd.root)
        };
        containerd.config = containerd.read_config(&own_root);
        containerd.idmap = containerd.find_idmap();
        containerd.own_root = own_root.components().collect();
        Ok(containerd)
    }

    /// Returns the root as the daemon names it.
    fn connect(&mut self, address: &Path) -> Result<PathBuf> {
        let daemon = Daemon::connect(address)?;
        self.about = daemon.introspect()?;
        self.daemon = Some(daemon);
        self.process = discover::process_of(&self.host, address);
        let content_root = self.about.export("io.containerd.content.v1", "content", "root");
        let Some(root) = content_root.map(Path::new).and_then(Path::parent) else {
            return Err(error::daemon(address, "Plugins", "it has no local content store"));
        };
        let root = root.to_path_buf();
        self.root = self.reach(self.process.as_ref(), &root).unwrap_or(root.clone());
        Ok(root)
    }

    /// The daemon's release, if it runs and gives one.
    pub(crate) fn release(&self) -> Option<Release> {
        Release::parse(&self.about.version)
    }

    /// The config that the daemon's command line names, or else its distribution's usual one.
    fn read_config(&self, own_root: &Path) -> Config {
        let named = self.process.as_ref().and_then(discover::config_flag);
        let file = match (named, self.layout) {
            (Some(file), _) => file,
            (None, Some(layout)) => layout.config_file(own_root),
            (None, None) if self.process.is_some() || self.location.discovered => {
                STOCK_CONFIG.into()
            }
            (None, None) => return Config::default(),
        };
        // A file beside a stopped store travels with it, and any other belongs to the host.
        let store_folder = own_root.parent().filter(|parent| file.starts_with(parent));
        let find = |path: &Path| {
            let found = match store_folder {
                Some(folder) if self.daemon.is_none() && path.starts_with(folder) => path.into(),
                _ if self.sees_host() => self.reach(self.process.as_ref(), path)?,
                _ => return None,
            };
            let is_public = found.metadata().ok()?.mode() & 0o004 != 0;
            (is_public || self.may_read(&found)).then_some(found)
        };
        let release = self.release().unwrap_or_else(|| Release::of_store(&self.root));
        Config::read(&file, release, &find)
    }

    fn find_unprivileged_owner(&self) -> Option<u32> {
        if !rustix::process::geteuid().is_root() || Process::own().id_maps().is_some() {
            return None;
        }
        let owner = match &self.location.target {
            Target::Socket(address) => process::listening_user(address)?,
            Target::Root(root) => root.metadata().ok()?.uid(),
        };
        (owner != 0).then_some(owner)
    }

    /// Whether a path that the daemon or its config names may be read. An unprivileged user must
    /// not lead root into what is not theirs.
    pub(crate) fn may_read(&self, path: &Path) -> bool {
        let Some(owner) = self.unprivileged_owner else { return true };
        path.metadata().is_ok_and(|found| found.uid() == owner)
    }

    /// Whether the host's /proc, /sys and /etc belong to this store.
    pub(crate) fn sees_host(&self) -> bool {
        self.daemon.is_some() || self.location.host_root.is_some() || self.location.discovered
    }

    /// Where this process finds what `process` calls `path`.
    pub(crate) fn reach(&self, process: Option<&Process>, path: &Path) -> Option<PathBuf> {
        let own = Host::new(None);
        let in_own_proc = |process: &Process| process.folder.starts_with("/proc");
        if process.is_some_and(|process| in_own_proc(process) && process.view().is_some()) {
            return discover::reach(&own, process, path);
        }
        match discover::reach(&self.host, process, path) {
            None if self.daemon.is_some() => own.find(path),
            found => found,
        }
    }

    fn find_idmap(&self) -> Option<IdMap> {
        if let Some((users, groups)) = Process::own().id_maps() {
            let (users, groups) = (users.seen_from_inside(), groups.seen_from_inside());
            return Some(IdMap { users, groups, complete: true });
        }
        if let Some(process) = &self.process {
            let (users, groups) = process.id_maps()?;
            return Some(IdMap { users, groups, complete: true });
        }
        // With no process to ask, the owner of the store is the namespace's root.
        let owner = self.root.join(content::FOLDER).metadata().ok()?;
        if owner.uid() == 0 {
            return None;
        }
        let root = |outside| Ids(vec![Extent { inside: 0, outside, count: 1 }]);
        Some(IdMap { users: root(owner.uid()), groups: root(owner.gid()), complete: false })
    }

    /// Whether this process talks to its daemon.
    pub fn is_running(&self) -> bool {
        self.daemon.is_some()
    }

    /// Whether a daemon runs on this store, or any process has one of its `databases` open.
    pub fn is_in_use(&self, databases: &[PathBuf]) -> bool {
        self.daemon.is_some() || discover::is_in_use(&self.host, &self.root, self.layout, databases)
    }

    /// containerd's records, and those of Docker's containers.
    pub(crate) fn records(&self) -> Result<Records> {
        self.records_after(&Records::default())
    }

    /// Like [`records`](Self::records). They share memory with the `earlier` ones.
    pub(super) fn records_after(&self, earlier: &Records) -> Result<Records> {
        let served = self.daemon.as_ref().map(Daemon::namespaces).transpose()?.unwrap_or_default();
        // Snapshots are read last, as they are created before the containers that use them.
        let mut records =
            Records::read_beside(&self.root.join(META_DB), served, Keys::of(earlier))?;
        self.add_docker_containers(&mut records);
        Ok(records)
    }

    pub(super) fn add_docker_containers(&self, records: &mut Records) {
        if let Some(namespace) = records.namespaces.get_mut(docker::NAMESPACE)
            && let Some(docker_root) = self.docker_root()
        {
            docker::add_containers(namespace, docker::containers(&docker_root));
        }
    }

    /// The root of the Docker that would use this containerd.
    pub(crate) fn docker_root(&self) -> Option<PathBuf> {
        let root = match self.layout {
            Some(layout) if layout.kubernetes => return None,
            Some(layout) if layout.name == DOCKER.name => self.root.parent()?.parent()?.into(),
            _ if self.sees_host() => {
                DOCKER.data_dirs(&self.host).iter().find_map(|folder| self.host.find(folder))?
            }
            // On a mounted disk, both are in /var/lib.
            _ => self.root.with_file_name("docker"),
        };
        self.may_read(&root).then_some(root)
    }

    /// Where Docker has its images, if it has none in containerd.
    pub(crate) fn classic_docker_store(&self, records: &Records) -> Option<ClassicStore> {
        let docker = records.namespaces.get(docker::NAMESPACE);
        if docker.is_some_and(|namespace| !namespace.images.is_empty()) {
            return None;
        }
        // Docker runs its containers in that namespace, whatever its store.
        if docker.is_none() && records.namespaces.values().any(|other| !other.images.is_empty()) {
            return None;
        }
        ClassicStore::find(&self.docker_root()?)
    }

    /// The daemon's state folder, as this process finds it.
    pub(crate) fn state(&self) -> Option<PathBuf> {
        let flag = self.process.as_ref().and_then(|process| process.path_flag(&["state"]));
        let configured = self.config.state().or(self.layout.map(|layout| layout.state));
        self.reach(self.process.as_ref(), &flag.or(configured.map(PathBuf::from))?)
    }
}

/// Checks that `address` takes a connection, so that a wrong one is reported plainly.
fn probe(address: &Path) -> Result<()> {
    match process::connect(address) {
        Ok(_) => Ok(()),
        Err(source) => Err(error::connecting(address, source)),
    }
}
