//! One node as this process can reach it: its daemon, its folders and its snapshotters.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{
    Node,
    host::{
        Host,
        config::Config,
        discover::{self, Layout, Target},
        process::{self, Process},
    },
    snapshot::{Form, Snapshotter},
    store::{
        Daemon, Introspection, content,
        records::{Backend, CRI_NAMESPACE, Records},
    },
};
use crate::{
    Error, Result, error,
    idmap::{Extent, IdMap, Ids},
};

pub(crate) const META_DB: &str = "io.containerd.metadata.v1.bolt/meta.db";
const SNAPSHOTTER: &str = "io.containerd.snapshotter.v1";

pub(crate) struct Site<'a> {
    pub(crate) node: &'a Node,
    pub(crate) host: Host,
    pub(crate) daemon: Option<Daemon>,
    pub(crate) process: Option<Process>,
    pub(crate) about: Introspection,
    pub(crate) root: PathBuf,
    pub(crate) layout: Option<&'static Layout>,
    pub(crate) config: Config,
    /// Present if the daemon is rootless.
    pub(crate) idmap: Option<IdMap>,
}

impl<'a> Site<'a> {
    pub(crate) fn open(node: &'a Node) -> Result<Self> {
        let host = Host::new(node.host_root.as_deref());
        host.0.read_dir().map_err(error::reading(&host.0))?;
        let (root, config, about) = Default::default();
        let mut site = Self {
            node,
            host,
            daemon: None,
            process: None,
            about,
            root,
            layout: None,
            config,
            idmap: None,
        };
        let own_root = match &node.target {
            Target::Root(root) => {
                site.root = root.clone();
                std::path::absolute(root).map_err(error::reading(root))?
            }
            Target::Socket(address) => site.connect(address)?,
        };
        site.root.read_dir().map_err(error::reading(&site.root))?;

        site.layout = Layout::of_root(&own_root);
        let stated =
            site.process.as_ref().and_then(|process| discover::config_of(process, &site.host));
        site.config = stated.unwrap_or_else(|| site.usual_config(&own_root));
        site.idmap = site.find_idmap();
        Ok(site)
    }

    /// Returns the root as the daemon names it.
    fn connect(&mut self, address: &Path) -> Result<PathBuf> {
        let daemon = Daemon::connect(address)?;
        self.about = daemon.introspect()?;
        (self.daemon, self.process) = (Some(daemon), discover::process_of(&self.host, address));
        let exported = self
            .about
            .export("io.containerd.content.v1", "content", "root")
            .map(Path::new)
            .and_then(Path::parent);
        let unknown = || Error::Daemon {
            address: address.into(),
            call: "Plugins",
            message: "it has no local content store".into(),
        };
        let root = exported.ok_or_else(unknown)?.to_path_buf();
        self.root = self.reach(self.process.as_ref(), &root).unwrap_or(root.clone());
        Ok(root)
    }

    fn usual_config(&self, own_root: &Path) -> Config {
        let Some(file) = self.layout.map(|layout| layout.config_file(own_root)) else {
            return Config::default();
        };
        match &self.node.target {
            // A file beside the store travels with it, and any other belongs to the host.
            Target::Root(_) if own_root.parent().is_some_and(|parent| file.starts_with(parent)) => {
                Config::read(&file, |path| Some(path.into()))
            }
            _ if self.sees_host() => {
                Config::read(&file, |path| self.reach(self.process.as_ref(), path))
            }
            _ => Config::default(),
        }
    }

    /// Whether the host's /proc, /sys and /etc belong to this store.
    pub(crate) fn sees_host(&self) -> bool {
        self.daemon.is_some() || self.node.host_root.is_some() || self.node.discovered
    }

    /// Where this process finds what `process` calls `path`.
    pub(crate) fn reach(&self, process: Option<&Process>, path: &Path) -> Option<PathBuf> {
        let own = Host::new(None);
        let through_own_proc = process
            .filter(|process| process.folder.starts_with("/proc") && process.view().is_some());
        match through_own_proc {
            Some(_) => discover::reach(&own, process, path),
            None => discover::reach(&self.host, process, path)
                .or_else(|| own.find(path).filter(|_| self.daemon.is_some())),
        }
    }

    fn find_idmap(&self) -> Option<IdMap> {
        let daemon = self.process.as_ref().map(Process::id_maps);
        match (Process::own().id_maps(), daemon) {
            (Some((users, groups)), _) => Some(IdMap {
                users: users.seen_from_inside(),
                groups: groups.seen_from_inside(),
                complete: true,
            }),
            (None, Some(daemon)) => {
                daemon.map(|(users, groups)| IdMap { users, groups, complete: true })
            }
            // With no process to ask, the owner of the store is the namespace's root.
            (None, None) => {
                let owner = self
                    .root
                    .join(content::FOLDER)
                    .metadata()
                    .ok()
                    .filter(|owner| owner.uid() != 0)?;
                let root = |outside| Ids(vec![Extent { inside: 0, outside, count: 1 }]);
                Some(IdMap { users: root(owner.uid()), groups: root(owner.gid()), complete: false })
            }
        }
    }

    /// Reads meta.db, and asks a running daemon for the records that it serves.
    pub(crate) fn records(&self) -> Result<Records> {
        let file = self.root.join(META_DB);
        let stored = Records::read(&file)?;
        // containerd panics when it comes to a damaged page, so it is not asked to look.
        let Some(daemon) = self.daemon.as_ref().filter(|_| stored.health.is_whole()) else {
            return Ok(stored);
        };
        let live = daemon.namespaces()?;
        // Snapshots are read last, as they are created before the containers that use them.
        let mut records = Records::read(&file)?;
        for (name, mut namespace) in live {
            let stored = records.namespaces.remove(&name).unwrap_or_default();
            (namespace.snapshots, namespace.leases) = (stored.snapshots, stored.leases);
            records.namespaces.insert(name, namespace);
        }
        Ok(records)
    }

    /// Adds the databases of `snapshotters` to `records`.
    pub(crate) fn add_backends(
        &self,
        records: &mut Records,
        snapshotters: &[Snapshotter],
    ) -> Result<()> {
        for snapshotter in snapshotters {
            let Some(root) = &snapshotter.root else { continue };
            records
                .backends
                .insert(snapshotter.name.clone(), Backend::read(&root.join("metadata.db"))?);
        }
        Ok(())
    }

    /// The namespaces to check.
    pub(crate) fn namespaces(&self, records: &Records) -> Result<BTreeSet<String>> {
        let known: Vec<_> = records.namespaces.keys().cloned().collect();
        match self
            .node
            .namespaces
            .iter()
            .find(|name| !known.contains(name) && records.health.is_whole())
        {
            Some(name) => Err(Error::Unknown { kind: "namespace", name: name.clone(), known }),
            None => Ok(known
                .into_iter()
                .filter(|name| {
                    self.node.namespaces.is_empty() || self.node.namespaces.contains(name)
                })
                .collect()),
        }
    }

    /// The snapshotters to check. The first is the one that a new container would use.
    pub(crate) fn snapshotters(
        &self,
        records: &Records,
        namespaces: &BTreeSet<String>,
    ) -> Result<Vec<Snapshotter>> {
        let usage = snapshot_counts(records, namespaces);
        let mut names: Vec<&str> = usage.keys().copied().collect();
        names.sort_by_key(|name| std::cmp::Reverse(usage[name]));
        if let Some(chosen) = &self.node.snapshotter {
            let known = self.known_snapshotters(records);
            if !known.contains(chosen) && self.node.snapshotter_root.is_none() {
                return Err(Error::Unknown {
                    kind: "snapshotter",
                    name: chosen.clone(),
                    known: known.into_iter().collect(),
                });
            }
            names = vec![chosen];
        } else if let Some(cri) =
            self.config.cri_snapshotter().filter(|_| namespaces.contains(CRI_NAMESPACE))
        {
            names.retain(|name| *name != cri);
            names.insert(0, cri);
        } else if names.is_empty() {
            names.push("overlayfs");
        }
        let only = names.len() == 1;
        names.into_iter().map(|name| self.snapshotter(name, only, records)).collect()
    }

    fn known_snapshotters(&self, records: &Records) -> BTreeSet<String> {
        let loaded = self
            .about
            .plugins
            .iter()
            .filter(|plugin| plugin.kind == SNAPSHOTTER)
            .map(|plugin| plugin.id.clone());
        let folders =
            self.root.read_dir().into_iter().flatten().flatten().filter(|_| self.daemon.is_none());
        let folders = folders.filter_map(|entry| {
            Some(
                entry
                    .file_name()
                    .to_str()?
                    .strip_prefix(SNAPSHOTTER)?
                    .strip_prefix('.')?
                    .to_owned(),
            )
        });
        let used =
            records.namespaces.values().flat_map(|namespace| namespace.snapshots.keys().cloned());
        loaded.chain(folders).chain(used).collect()
    }

    fn snapshotter(&self, name: &str, only: bool, records: &Records) -> Result<Snapshotter> {
        let export = |key| self.about.export(SNAPSHOTTER, name, key);
        let proxy = export("address")
            .or(self.config.proxy_address(name))
            .map(|address| address.trim_start_matches("unix://"));
        let maker = match proxy {
            Some(address) => self.proxy_process(name, Path::new(address), records)?,
            None => self.process.clone(),
        };
        let stated = export("root").or(self.config.snapshotter_root(name)).map(PathBuf::from);
        let proxied = maker.iter().filter(|_| proxy.is_some()).flat_map(|process| {
            let databases = process.open_files().filter(|file| file.ends_with("metadata.db"));
            // Its files cannot be listed without ptrace rights, and upstream's plugin takes its root as an argument.
            databases
                .map(|file| file.with_file_name(""))
                .chain(process.arguments().into_iter().skip(1).map(PathBuf::from))
        });
        let reached = stated
            .into_iter()
            .chain(proxied)
            .filter(|_| self.sees_host())
            .filter_map(|path| self.reach(maker.as_ref(), &path));
        // The second is where rootless nerdctl and kind keep a proxy's data.
        let usual = [
            self.root.join(format!("{SNAPSHOTTER}.{name}")),
            self.root.with_file_name(format!("containerd-{name}")),
        ];
        let candidates: Vec<_> = reached.chain(usual).collect();
        let holds = |entry: &str| {
            candidates
                .iter()
                .find(|root| root.join(entry).try_exists().unwrap_or(root.is_dir()))
                .cloned()
        };
        let found = holds("metadata.db").or_else(|| holds("snapshots"));

        let given = self.node.snapshotter_root.as_ref().filter(|_| only || found.is_none());
        if let Some(given) = given {
            given
                .join("metadata.db")
                .metadata()
                .map_err(error::reading(given.join("metadata.db")))?;
        }
        let form = Form::of(name);
        let root = given.cloned().or(found).filter(|_| form != Form::Lazy);
        // With no daemon to ask: only the one that is built into k3s keeps its data in the root.
        let apart = form == Form::Fuse
            && self.daemon.is_none()
            && root.as_ref().is_some_and(|root| !root.starts_with(&self.root));
        Ok(Snapshotter { name: name.into(), form, root, maker, proxy: proxy.is_some() || apart })
    }

    fn proxy_process(
        &self,
        name: &str,
        address: &Path,
        records: &Records,
    ) -> Result<Option<Process>> {
        // A lazy snapshotter is asked nothing, so that nothing can start a download.
        let Some(daemon) = self.daemon.as_ref().filter(|_| Form::of(name) != Form::Lazy) else {
            return Ok(None);
        };
        let known = records.namespaces.iter().find_map(|(namespace, records)| {
            Some((namespace, records.snapshots.get(name)?.keys().next()?))
        });
        if let Some((namespace, key)) = known.filter(|_| records.health.is_whole()) {
            daemon.touch(namespace, name, key)?;
        }
        let serving =
            self.reach(self.process.as_ref(), address).and_then(|socket| Process::serving(&socket));
        let names_it = |process: &Process| {
            process.arguments().iter().skip(1).any(|word| Path::new(word) == address)
        };
        Ok(serving.or_else(|| self.host.processes().find(names_it)))
    }

    /// What was chosen, in words.
    pub(crate) fn describe(
        &self,
        snapshotters: &[Snapshotter],
        namespaces: &BTreeSet<String>,
    ) -> Vec<String> {
        let rootless = if self.idmap.is_some() { " (rootless)" } else { "" };
        let nerdctl =
            self.idmap.is_some() && self.layout.is_some_and(|layout| layout.name == "containerd");
        let distribution = if nerdctl {
            Some("nerdctl")
        } else {
            self.layout.map(|layout| layout.name).filter(|name| *name != "containerd")
        };
        let runtime = if self.daemon.is_some() {
            format!("containerd {}", self.about.version)
        } else {
            "containerd store, read with no daemon".into()
        };
        let mut parts = vec![match distribution {
            Some(name) => format!("{name}{rootless}, {runtime}"),
            None => format!("{runtime}{rootless}"),
        }];
        parts.push(
            snapshotters
                .iter()
                .map(|snapshotter| &*snapshotter.name)
                .collect::<Vec<_>>()
                .join(" and "),
        );
        if !namespaces.is_empty() {
            parts.push(format!(
                "namespace{} {}",
                if namespaces.len() > 1 { "s" } else { "" },
                crate::text::some_of(namespaces, 8)
            ));
        }
        let socket = if let Target::Socket(address) = &self.node.target {
            format!("socket {}, ", address.display())
        } else {
            String::new()
        };
        vec![parts.join(", "), format!("{socket}root {}", self.root.display())]
    }

    /// The start of a `ctr` command to paste on the host. It names the socket, because a host
    /// can have several daemons, and the default one may hold images of the same names.
    pub(crate) fn ctr(&self, namespace: &str) -> String {
        let namespace = crate::text::shell(namespace);
        let Target::Socket(address) = &self.node.target else {
            return format!("ctr -n {namespace}");
        };
        let on_host = match address.strip_prefix(&self.host.0) {
            Ok(inside) => Path::new("/").join(inside),
            Err(_) => address.clone(),
        };
        format!("ctr -a {} -n {namespace}", crate::text::shell(on_host.display()))
    }

    /// The daemon's state folder, as this process finds it.
    pub(crate) fn state(&self) -> Option<PathBuf> {
        let flag = self.process.as_ref().and_then(|process| process.path_flag(&["state"]));
        let own = flag.or(self
            .config
            .state()
            .or(self.layout.map(|layout| layout.state))
            .map(PathBuf::from))?;
        self.reach(self.process.as_ref(), &own)
    }
}

/// How many snapshots each snapshotter has in `namespaces`, for those that have any.
pub(crate) fn snapshot_counts<'a>(
    records: &'a Records,
    namespaces: &BTreeSet<String>,
) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for (_, namespace) in records.namespaces.iter().filter(|(name, _)| namespaces.contains(*name)) {
        for (name, snapshots) in
            namespace.snapshots.iter().filter(|(_, snapshots)| !snapshots.is_empty())
        {
            *counts.entry(name.as_str()).or_default() += snapshots.len();
        }
    }
    counts
}

/// Checks that `address` takes a connection, so that a wrong one is reported plainly.
pub(crate) fn probe(address: &Path) -> Result<()> {
    process::connect(address)
        .map(drop)
        .map_err(|source| Error::Connect { address: address.into(), source })
}
