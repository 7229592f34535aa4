//! The library's handle on a node: where it is, and what is asked of it.

mod boot;
pub(crate) mod import;

use std::{
    ffi::OsString,
    num::NonZero,
    path::{Path, PathBuf},
    sync::Arc,
};

use imgverify_core::{
    containerd::{Containerd, Location, pulls},
    evidence::batches::Batches,
    scan,
    settings::Settings,
    supply::neighbour::Neighbour,
};
use imgverify_engine::{
    Options, Report, Result, Run,
    fs::host::Host,
    run::{error, parallel},
    source::{LayerSource, PullConfig},
};

/// A containerd node to verify or repair: a running daemon, or the store of a stopped one.
///
/// Verifying writes only to the [cache](Options::cache), if it is given one. It takes no lock on
/// the store, and runs nothing from an image.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) settings: Settings,
}

impl Node {
    pub(crate) fn at(location: Location) -> Self {
        Self { settings: Settings::new(location) }
    }

    /// Finds this machine's containerd: stock, k3s, rke2, k0s, MicroK8s, Docker's or a rootless
    /// one. If none is running, it finds the store of a stopped one. Of several, it takes the one
    /// that serves Kubernetes and is not inside a container, and the report names the others.
    ///
    /// # Errors
    /// If there is none, if several rank alike, or if this user may not use it.
    pub fn discover() -> Result<Self> {
        Location::discover(None).map(Self::at)
    }

    /// Like [`discover`](Self::discover), for a host whose `/` is mounted at `host_root`.
    ///
    /// # Errors
    /// As for [`discover`](Self::discover).
    pub fn discover_under(host_root: impl AsRef<Path>) -> Result<Self> {
        let host_root = host_root.as_ref();
        host_root.read_dir().map_err(error::reading(host_root))?;
        Location::discover(Some(host_root)).map(Self::at)
    }

    /// The containerd that listens on the socket `address`. Verifying it needs the `grpc` feature.
    ///
    /// # Errors
    /// If the socket takes no connection.
    pub fn connect(address: impl AsRef<Path>) -> Result<Self> {
        Location::socket(address.as_ref()).map(Self::at)
    }

    /// The store in the containerd root `root`, read with no daemon.
    ///
    /// # Errors
    /// If the folder cannot be read, or holds no store.
    pub fn open_root(root: impl AsRef<Path>) -> Result<Self> {
        Location::root(root.as_ref()).map(Self::at)
    }

    /// Checks only this snapshotter. The default is every one that is in use.
    #[must_use]
    pub fn snapshotter(mut self, name: impl Into<String>) -> Self {
        self.settings.snapshotter.name = Some(name.into());
        self
    }

    /// Says where a proxy snapshotter keeps its `metadata.db` and `snapshots`, if that cannot be found.
    #[must_use]
    pub fn snapshotter_root(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.snapshotter.root = Some(folder.into());
        self
    }

    /// Adds a containerd namespace to check. The default is all of them.
    #[must_use]
    pub fn namespace(mut self, name: impl Into<String>) -> Self {
        self.settings.namespaces.push(name.into());
        self
    }

    /// Adds an image to check, with its containers, by name or id. The default is all of them.
    #[must_use]
    pub fn image(mut self, name: impl Into<String>) -> Self {
        self.settings.images.push(name.into());
        self
    }

    /// Adds a pod to check, with its containers and their images, as `NAME` or `NAMESPACE/NAME`.
    #[must_use]
    pub fn pod(mut self, name: impl Into<String>) -> Self {
        self.settings.pods.push(name.into());
        self
    }

    /// Says that the host's `/`, with its `/proc` and `/sys`, is mounted at `folder`.
    #[must_use]
    pub fn host_root(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.location.host_root = Some(folder.into());
        self
    }

    /// Adds a source for the layers that the node has discarded or damaged, such as an `Archive`.
    /// Sources are asked in the order in which they were added, and only if something is needed.
    #[must_use]
    pub fn against(mut self, source: impl LayerSource + 'static) -> Self {
        self.settings.against.push(Arc::new(source));
        self
    }

    /// Adds another containerd root as a source: that of a mounted disk, of a running daemon, or one
    /// with damaged databases. It is only read. Its blobs count, and so does each file of its
    /// snapshots that has the hash which the [cache](Options::cache) expects.
    ///
    /// # Errors
    /// If the folder cannot be read, or holds no store.
    pub fn against_root(mut self, root: impl Into<PathBuf>) -> Result<Self> {
        let neighbour = Arc::new(Neighbour::open(root.into())?);
        self.settings.against.push(neighbour.clone());
        self.settings.neighbours.push(neighbour);
        Ok(self)
    }

    /// Mounts views of snapshots that have no readable directory, such as those of erofs. This is
    /// the one way in which verifying writes: containerd records each view, under an expiring lease.
    #[must_use]
    pub fn mount_views(mut self, mount_views: bool) -> Self {
        self.settings.mount_views = mount_views;
        self
    }

    /// Reads and hashes no layer. It checks records, blob sizes, disk usage, the start on disk and the host.
    #[must_use]
    pub fn quick(mut self, quick: bool) -> Self {
        self.settings.quick = quick;
        self
    }

    /// Checks only the snapshots and blobs that no scan with the same [cache](Options::cache) has
    /// found intact on disk, and those below a container that has failed. Damage is found again
    /// until it is mended. Without a cache, verifying is an error. With one that cannot be written,
    /// everything is checked.
    #[must_use]
    pub fn only_new(mut self, only_new: bool) -> Self {
        self.settings.only_new = only_new;
        self
    }

    /// With `false`, trusts the page cache. By default blobs and files are read from the disk, and
    /// the pages that are cached must be right too.
    #[must_use]
    pub fn direct(mut self, direct: bool) -> Self {
        self.settings.direct = direct;
        self
    }

    /// Reads at most this many bytes of blobs and files in a second, on all threads together.
    #[must_use]
    pub fn limit_rate(mut self, bytes: NonZero<u64>) -> Self {
        self.settings.limit_rate = Some(bytes);
        self
    }

    /// Names the node in the report. The default is the host name.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// Lets a repair write to a layer under a running container.
    #[must_use]
    pub fn force(mut self, force: bool) -> Self {
        self.settings.force = force;
        self
    }

    /// Lets a repair also free the space that nothing can use again: what expired leases keep, dead
    /// downloads, and directories and blobs with no record. It frees nothing unless the databases
    /// are sound and in step, and never an image, a container or the quarantine.
    #[must_use]
    pub fn reclaim(mut self, reclaim: bool) -> Self {
        self.settings.reclaim = reclaim;
        self
    }

    /// Says where a repair keeps what it displaces. The default is `imgverify-quarantine` in the containerd root.
    #[must_use]
    pub fn quarantine(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.quarantine = Some(folder.into());
        self
    }

    /// Adds options to each `imgverify` command in a fix or in advice, such as the `--against` that
    /// stands for a layer source. Those that name the node are there without this.
    #[must_use]
    pub fn repeat_in_fixes(mut self, words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.settings.repeat_in_fixes.extend(words.into_iter().map(Into::into));
        self
    }

    /// Moves this process into the user namespace of a rootless daemon, so that its unprivileged
    /// user can read every file. Says whether it did: root, a rootful daemon and a stopped one need nothing.
    ///
    /// Call it before any thread starts. Paths keep their meaning, and the move cannot be undone.
    ///
    /// # Errors
    /// If the daemon is another user's, or this process has more than one thread.
    pub fn enter_namespace(&self) -> Result<bool> {
        self.settings.location.enter_namespace()
    }

    /// Checks the node's blobs, snapshots, containers and host.
    ///
    /// # Errors
    /// If the daemon or the store cannot be reached, if a chosen namespace, snapshotter, image or
    /// pod does not exist, or if the run is cancelled. Damage is not an error.
    pub fn verify(&self, options: &Options) -> Result<Report> {
        self.with_containerd(options, |containerd, run| {
            Ok(scan::scan(containerd, &self.settings, run, &mut Batches::to_the_end())?
                .into_report(run))
        })
    }

    /// [`verify`](Self::verify) on a thread of its own, for any async runtime. Dropping the future
    /// stops the run.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub async fn verify_async(&self, options: &Options) -> Result<Report> {
        let node = self.clone();
        parallel::unblock(options, move |options| node.verify(options)).await
    }

    /// What [`Report::machine`] gives for this machine, or for the one
    /// whose `/` is at `host_root`.
    pub fn machine(host_root: Option<&Path>) -> Option<String> {
        Host::new(host_root).machine()
    }

    /// The default of [`Report::node`] for this machine, or for the one whose `/` is at `host_root`.
    pub fn host_name(host_root: Option<&Path>) -> String {
        Host::name(host_root)
    }

    /// Runs `work` on a thread of its own: the daemon's runtime must not nest in the caller's.
    pub(crate) fn with_containerd<T: Send>(
        &self,
        options: &Options,
        work: impl FnOnce(&Containerd, &Run) -> Result<T> + Send,
    ) -> Result<T> {
        parallel::apart(|| {
            work(&Containerd::open(&self.settings.location)?, &self.settings.run(options)?)
        })
    }
}

/// What has been asked of `node`.
pub fn settings(node: &Node) -> &Settings {
    &node.settings
}

/// Where the daemons of `node` would pull from.
pub fn pull_config(node: &Node) -> Result<Vec<PullConfig>> {
    parallel::apart(|| Ok(pulls::read(&Containerd::open(&node.settings.location)?)))
}
