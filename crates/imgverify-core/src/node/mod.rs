//! A containerd node as a source of images, with its snapshots, containers and host.

pub(crate) mod disk;
pub(crate) mod host;
pub(crate) mod scan;
pub(crate) mod site;
pub(crate) mod snapshot;
pub(crate) mod store;

use std::{
    fs::File,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use self::{
    host::{
        Host,
        discover::{self, Target},
        process::{self, Process},
    },
    site::Site,
};
use crate::{Error, Options, Report, Result, Run, error, parallel, repair::Plan, supply::Supply};

/// A containerd node to verify or repair: a running daemon, or the store of a stopped one.
///
/// Verifying changes nothing. It writes no file, takes no lock and runs nothing from an image.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) target: Target,
    pub(crate) discovered: bool,
    pub(crate) host_root: Option<PathBuf>,
    pub(crate) snapshotter: Option<String>,
    pub(crate) snapshotter_root: Option<PathBuf>,
    pub(crate) namespaces: Vec<String>,
    pub(crate) images: Vec<String>,
    pub(crate) against: Option<Arc<dyn Supply>>,
    pub(crate) mount_views: bool,
    pub(crate) quick: bool,
    pub(crate) name: Option<String>,
    pub(crate) force: bool,
    pub(crate) quarantine: Option<PathBuf>,
}

impl Node {
    fn new(target: Target) -> Self {
        Self {
            target,
            discovered: false,
            host_root: None,
            snapshotter: None,
            snapshotter_root: None,
            namespaces: Vec::new(),
            images: Vec::new(),
            against: None,
            mount_views: false,
            quick: false,
            name: None,
            force: false,
            quarantine: None,
        }
    }

    /// Finds this machine's containerd: stock, k3s, rke2, k0s, MicroK8s, Docker's or a rootless
    /// one. If none is running, it finds the store of a stopped one.
    ///
    /// # Errors
    /// If there is none, if there are several, or if this user may not use it.
    pub fn discover() -> Result<Self> {
        Ok(Self { discovered: true, ..Self::new(discover::discover(&Host::new(None))?) })
    }

    /// Like [`discover`](Self::discover), for a host whose `/` is mounted at `host_root`.
    ///
    /// # Errors
    /// As for [`discover`](Self::discover).
    pub fn discover_under(host_root: impl AsRef<Path>) -> Result<Self> {
        let host_root = host_root.as_ref();
        host_root.read_dir().map_err(error::reading(host_root))?;
        Ok(Self { discovered: true, ..Self::new(discover::discover(&Host::new(Some(host_root)))?) }
            .host_root(host_root))
    }

    /// The containerd that listens on the socket `address`. Verifying it needs the `grpc` feature.
    ///
    /// # Errors
    /// If the socket takes no connection.
    pub fn connect(address: impl AsRef<Path>) -> Result<Self> {
        let address = address.as_ref();
        let address = address
            .to_str()
            .and_then(|text| text.strip_prefix("unix://"))
            .map_or(address, Path::new);
        site::probe(address).map(|()| Self::new(Target::Socket(address.into())))
    }

    /// The store in the containerd root `root`, read with no daemon.
    ///
    /// # Errors
    /// If the folder cannot be read, or holds no store.
    pub fn open_root(root: impl AsRef<Path>) -> Result<Self> {
        let root = root.as_ref();
        root.read_dir().map_err(error::reading(root))?;
        // containerd 2 makes its content store at the first import.
        if [store::content::FOLDER, site::META_DB].iter().all(|name| !root.join(name).exists()) {
            return Err(Error::NotARoot { path: root.into() });
        }
        Ok(Self::new(Target::Root(root.into())))
    }

    /// Checks only this snapshotter. The default is every one that is in use.
    #[must_use]
    pub fn snapshotter(self, name: impl Into<String>) -> Self {
        Self { snapshotter: Some(name.into()), ..self }
    }

    /// Says where a proxy snapshotter keeps its `metadata.db` and `snapshots`, if that cannot be found.
    #[must_use]
    pub fn snapshotter_root(self, folder: impl Into<PathBuf>) -> Self {
        Self { snapshotter_root: Some(folder.into()), ..self }
    }

    /// Adds a containerd namespace to check. The default is all of them.
    #[must_use]
    pub fn namespace(mut self, name: impl Into<String>) -> Self {
        self.namespaces.push(name.into());
        self
    }

    /// Adds an image to check, with its containers, by name or id. The default is all of them.
    #[must_use]
    pub fn image(mut self, name: impl Into<String>) -> Self {
        self.images.push(name.into());
        self
    }

    /// Says that the host's `/`, with its `/proc` and `/sys`, is mounted at `folder`.
    #[must_use]
    pub fn host_root(self, folder: impl Into<PathBuf>) -> Self {
        Self { host_root: Some(folder.into()), ..self }
    }

    /// Takes the layers that the node has discarded or damaged from an `Archive`, which must be
    /// a file or a folder. It is read only if something is needed from it.
    #[must_use]
    pub fn against(self, archive: impl Supply + 'static) -> Self {
        Self { against: Some(Arc::new(archive)), ..self }
    }

    /// Mounts views of snapshots that have no readable directory, such as those of erofs. This is
    /// the one way in which verifying writes: containerd records each view, under an expiring lease.
    #[must_use]
    pub fn mount_views(self, mount_views: bool) -> Self {
        Self { mount_views, ..self }
    }

    /// Reads and hashes no layer. It checks records, blob sizes, disk usage, the start on disk and the host.
    #[must_use]
    pub fn quick(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    /// Names the node in the report. The default is the host name.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Lets a repair write to a layer under a running container.
    #[must_use]
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Says where a repair keeps what it displaces. The default is `imgverify-quarantine` in the containerd root.
    #[must_use]
    pub fn quarantine(self, folder: impl Into<PathBuf>) -> Self {
        Self { quarantine: Some(folder.into()), ..self }
    }

    /// Moves this process into the user namespace of a rootless daemon, so that its unprivileged
    /// user can read every file. Says whether it did: root, a rootful daemon and a stopped one need nothing.
    ///
    /// Call it before any thread starts. Paths keep their meaning, and the move cannot be undone.
    ///
    /// # Errors
    /// If the daemon is another user's, or this process has more than one thread.
    pub fn enter_namespace(&self) -> Result<bool> {
        let Target::Socket(address) = &self.target else { return Ok(false) };
        let daemon = discover::process_of(&Host::new(self.host_root.as_deref()), address);
        let Some(daemon) = daemon
            .filter(|daemon| daemon.id_maps().is_some() && !rustix::process::geteuid().is_root())
        else {
            return Ok(false);
        };
        let namespace = daemon.folder.join("ns/user");
        if process::same_file(&namespace, &Process::own().folder.join("ns/user")) {
            return Ok(false);
        }
        let kind = Some(rustix::thread::LinkNameSpaceType::User);
        let entered = File::open(namespace)
            .and_then(|file| Ok(rustix::thread::move_into_link_name_space(file.as_fd(), kind)?));
        entered.map(|()| true).map_err(|source| Error::Namespace { pid: daemon.pid, source })
    }

    /// Checks the node's blobs, snapshots, containers and host.
    ///
    /// # Errors
    /// If the daemon or the store cannot be reached, if a chosen namespace, snapshotter or image
    /// does not exist, or if the run is cancelled. Damage is not an error.
    pub fn verify(&self, options: &Options) -> Result<Report> {
        self.with_site(options, |site, run| scan::settled(site, run, |scan| Ok(scan.report())))
    }

    /// [`verify`](Self::verify) on a thread of its own, for any async runtime.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub async fn verify_async(&self, options: &Options) -> Result<Report> {
        let (node, options) = (self.clone(), options.clone());
        parallel::unblock(move || node.verify(&options)).await
    }

    /// Verifies the node in full, and works out how to mend it. It changes nothing.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub fn plan_repair(&self, options: &Options) -> Result<Plan> {
        self.clone().quick(false).with_site(options, |site, run| {
            scan::settled(site, run, |scan| Plan::new(scan, options))
        })
    }

    /// Runs `work` on a thread of its own: the daemon's runtime must not nest in the caller's.
    pub(crate) fn with_site<T: Send>(
        &self,
        options: &Options,
        work: impl FnOnce(&Site<'_>, &Run) -> Result<T> + Send,
    ) -> Result<T> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(8 << 20)
                .spawn_scoped(scope, || work(&Site::open(self)?, &Run::new(options)));
            parallel::joined(thread.map_err(parallel::internal)?.join())?
        })
    }
}
