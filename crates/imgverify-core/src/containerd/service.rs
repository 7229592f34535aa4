//! How a user on the host reaches, stops and starts one containerd.

use std::path::{Path, PathBuf};

use super::{
    discover::{self, Target},
    layout::{Layout, STOCK},
    open::Containerd,
};
use crate::host::{
    process::{self, Process},
    service::{Owner, Service},
};

impl Containerd {
    /// Its socket, as the host names it.
    pub(crate) fn socket(&self) -> PathBuf {
        match &self.location.target {
            Target::Socket(address) => self.on_host(address),
            Target::Root(_) => {
                let usual = self.host_layout().map(|layout| layout.socket);
                // The usual socket of a mounted disk's daemon is that of this machine's too.
                usual.map_or("SOCKET", |usual| self.config.address().unwrap_or(usual)).into()
            }
        }
    }

    /// The distribution's own `ctr`, if the host has it.
    pub(crate) fn client(&self) -> Option<PathBuf> {
        let program = self.host_layout()?.ctr(&self.on_host(&self.root))?;
        self.host.find(&program).is_some().then_some(program)
    }

    /// The service of the host that runs this containerd.
    pub(crate) fn service(&self) -> Service {
        let Some(layout) = self.host_layout() else { return Service::Unknown };
        // In a system container, such as one of LXC, every daemon has an id mapping.
        let is_rootless = self.idmap.is_some() && !self.on_host(&self.root).starts_with("/var");
        let owner = match self.unprivileged_owner {
            _ if !is_rootless => Owner::System,
            Some(uid) => Owner::user(&self.host, uid),
            None => Owner::Caller,
        };
        Service::find(&self.host, layout, self.process.as_ref(), &self.root, owner)
    }

    /// What the host calls the file that this process finds at `path`.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        let path = std::path::absolute(path).unwrap_or(path.into());
        let top = std::path::absolute(&self.host.0).unwrap_or_default();
        match path.strip_prefix(top) {
            Ok(inside) => Path::new("/").join(inside),
            Err(_) => path,
        }
    }

    /// Its distribution, if this is the host's own store, and not that of a container or of a
    /// mounted disk.
    fn host_layout(&self) -> Option<&'static Layout> {
        if self.process.as_ref().is_some_and(|daemon| daemon.is_in_container(&self.host)) {
            return None;
        }
        let is_this = |root: &PathBuf| {
            self.host.find(root).is_some_and(|root| process::same_file(&root, &self.root))
        };
        let is_usual = discover::usual_roots(&self.host).iter().any(is_this);
        if self.layout.is_some() && (is_usual || self.daemon.is_some()) {
            return self.layout;
        }
        let unit = self.process.as_ref().and_then(Process::unit);
        let is_stock = is_usual || unit.is_some_and(|unit| STOCK.units.contains(&&*unit));
        is_stock.then_some(&STOCK)
    }
}
