//! The repair at boot, and what it needs to run with no arguments: every store, and its archives.

use std::{path::PathBuf, sync::Arc};

use imgverify_core::containerd::{Containerd, Location, discover};
use imgverify_engine::{
    Options, Result,
    fs::{disk::links, host::Host},
    report::{Origin, Verdict, repair::Repair},
    run::parallel,
    source::LayerSource,
};

use super::Node;
use crate::Unattended;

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

    /// [`repair_unattended`](Self::repair_unattended), for before the runtime starts. With a
    /// [cache](Options::cache) it reads [only what is new](Self::only_new), and records its result
    /// there for the [`boot_repairs`](imgverify_engine::Report::boot_repairs) of later reports.
    ///
    /// # Errors
    /// As for [`repair`](Self::repair).
    pub fn repair_at_boot(&self, options: &Options, unattended: &Unattended) -> Result<Repair> {
        if !options.has_cache() {
            return self.repair_unattended(options, unattended);
        }
        let result = self.clone().only_new(true).repair_unattended(options, unattended);
        let (steps, error) = match &result {
            Ok(repair) => {
                let is_damaged = repair.report.verdict_for(&[Origin::Node]) == Verdict::Failed;
                (&repair.steps[..], is_damaged.then(|| "the node still has errors".into()))
            }
            Err(error) => match error.unfinished() {
                Some(stopped) => (&stopped.done.steps[..], Some(stopped.cause.to_string())),
                None => (&[][..], Some(error.to_string())),
            },
        };
        if !steps.is_empty() || error.is_some() {
            // If the store cannot be opened, the repair has failed for the same reason and says so.
            let _ = self.with_containerd(options, |containerd, run| {
                if let Some(cache) = run.cache() {
                    cache.add_boot_repair(&containerd.root, steps, error);
                }
                Ok(())
            });
        }
        result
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
