//! What a repair at boot needs to run with no arguments: every store, and each one's archives.

use std::{path::PathBuf, sync::Arc};

use imgverify_core::containerd::{Containerd, Location, discover};
use imgverify_engine::{
    Result,
    fs::{disk::links, host::Host},
    run::parallel,
    source::LayerSource,
};

use super::Node;

impl Node {
    /// Finds every containerd on this machine that belongs to this user, running or stopped.
    /// A host with k3s and Docker has two.
    ///
    /// # Errors
    /// If root finds none but one that it may not use.
    pub fn discover_all() -> Result<Vec<Self>> {
        let mut nodes = Vec::new();
        for target in discover::all(&Host::new(None))? {
            let location = Location { discovered: true, ..Location::named(target) };
            nodes.push(Self::at(location));
        }
        Ok(nodes)
    }

    /// Adds the archives that this node imports its images from, such as an `Archive` of its
    /// [images folder](Self::images_folder). They supply layers, as with [`against`](Self::against),
    /// and a full scan reports their damage too: they may be a site's last source.
    #[must_use]
    pub fn own_archives(mut self, archives: impl LayerSource + 'static) -> Self {
        let archives = Arc::new(archives);
        self.settings.against.push(archives.clone());
        self.settings.own_archives.push(archives);
        self
    }

    /// The folder of archives that this node's k3s, rke2 or k0s imports when it starts, if there is
    /// one. Root is not given the folder of an unprivileged user, whose links could lead anywhere.
    ///
    /// # Errors
    /// If the daemon or the store cannot be reached.
    pub fn images_folder(&self) -> Result<Option<PathBuf>> {
        parallel::apart(|| {
            let containerd = Containerd::open(&self.settings.location)?;
            if containerd.idmap.is_some() && links::is_host_root() {
                return Ok(None);
            }
            let folder =
                containerd.layout.and_then(|layout| layout.images_folder(&containerd.root));
            Ok(folder.filter(|folder| folder.is_dir()))
        })
    }
}
