//! One scan of a node, from its records to its report.

mod containers;
mod cross;
mod images;
mod layers;
mod locked;
mod settle;
mod snapshots;
mod sources;
mod starts;
mod surroundings;
mod trees;
mod uncompared;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

pub(crate) use self::{
    settle::settled,
    sources::{Origin, Spare, read_each},
};
use super::{
    banner,
    containerd::Containerd,
    containerd::{
        container::Details,
        content,
        records::{BackendRecord, ContainerRecord, ImageRecord, Records},
    },
    disk::Folder,
    settings::Settings,
    snapshot::{bodies::Compared, difference::Difference, reader::Reader, views::Lease},
    snapshotter::{self, Snapshotter},
};
use crate::{
    Digest, Report, Result, Run,
    idmap::IdMap,
    image::{Blob, Image, Layer},
    layer::Listing,
    report::{Draft, Ledger, Mode},
    rootfs::Tree,
};

/// An image in one namespace, with every record that has its target.
pub(crate) struct Instance {
    pub(crate) namespace: String,
    pub(crate) records: Vec<ImageRecord>,
    pub(crate) image: Image,
    /// For each snapshotter, the snapshots of its layers from the lowest up, as far as they exist.
    pub(crate) chains: Vec<Vec<usize>>,
    /// Its tree from its layers alone, if it is not unpacked.
    tree: Option<Arc<Tree>>,
    /// Whether it was removed during the scan.
    pub(crate) gone: bool,
}

impl Instance {
    /// The top snapshot in each snapshotter that has all its layers.
    fn tops(&self) -> impl Iterator<Item = usize> {
        self.chains
            .iter()
            .filter(|chain| chain.len() == self.image.layers.len())
            .filter_map(|chain| chain.last().copied())
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.records.iter().map(|record| record.name.clone()).collect()
    }
}

/// The committed snapshot of one chain of layers.
pub(crate) struct Snapshot {
    pub(crate) namespace: String,
    pub(crate) snapshotter: usize,
    /// Its chain, from the lowest layer to its own.
    pub(crate) layers: Vec<Layer>,
    pub(crate) parent: Option<usize>,
    pub(crate) backend: Option<BackendRecord>,
    /// Where its files can be read.
    pub(crate) files: Option<Folder>,
    /// Whether its record, its directory or its place in the chain is lost.
    pub(crate) lost: Option<Loss>,
    /// The instances that have it in their chain.
    pub(crate) users: Vec<usize>,
    /// By diff ID, what came of comparing that layer's bodies with its files.
    bodies: HashMap<Digest, Compared>,
    /// What it should hold. Where a layer is discarded, its own snapshot stands in.
    pub(crate) tree: Option<Arc<Tree>>,
    /// Whether its own layer was compared with it.
    compared: bool,
    pub(crate) differences: Vec<Difference>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    Directory,
    /// Only containerd could mend it.
    Record,
}

impl Snapshot {
    /// Its key in containerd: the chain ID.
    pub(crate) fn key(&self) -> String {
        self.layers.last().map(|layer| layer.chain_id.to_string()).unwrap_or_default()
    }
}

/// A container record of the namespaces that are checked.
pub(crate) struct Tenant {
    pub(crate) namespace: String,
    pub(crate) record: ContainerRecord,
    pub(crate) details: Details,
    /// The image that it was made from.
    instance: Option<usize>,
    /// The nearest snapshot of an image below its own.
    base: Option<usize>,
    /// Whether kubelet has since made another attempt.
    superseded: bool,
    gone: bool,
}

/// A layer whose bytes have proved good.
pub(crate) struct Reference {
    listing: Arc<Listing>,
    pub(crate) origin: Origin,
    unpacked_size: u64,
}

/// A finding, with what it is about. It is dropped if all of that is gone by the end of the scan.
pub(crate) struct Claim {
    pub(crate) draft: Draft,
    instances: Vec<usize>,
    tenants: Vec<usize>,
}

impl Claim {
    fn new(draft: Draft, instances: impl IntoIterator<Item = usize>) -> Self {
        Self { draft, instances: instances.into_iter().collect(), tenants: Vec::new() }
    }
}

pub(crate) struct Scan<'a> {
    pub(crate) containerd: &'a Containerd,
    pub(crate) settings: &'a Settings,
    pub(crate) run: &'a Run,
    pub(crate) spare: &'a Spare<'a>,
    ledger: Ledger,
    pub(crate) records: Records,
    namespaces: BTreeSet<String>,
    pub(crate) snapshotters: Vec<Snapshotter>,
    pub(crate) idmap: IdMap,
    pub(crate) instances: Vec<Instance>,
    /// Parents come before their children.
    pub(crate) snapshots: Vec<Snapshot>,
    pub(crate) tenants: Vec<Tenant>,
    /// By diff ID.
    pub(crate) references: HashMap<Digest, Reference>,
    /// Blobs whose file is gone or wrong, although containerd has a record of them.
    pub(crate) damaged_blobs: HashMap<Digest, Blob>,
    pub(crate) claims: Vec<Claim>,
    /// Kept until the scan ends.
    views: Vec<Lease<'a>>,
}

impl<'a> Scan<'a> {
    fn new(
        containerd: &'a Containerd,
        settings: &'a Settings,
        run: &'a Run,
        spare: &'a Spare<'a>,
    ) -> Result<Self> {
        let ledger = Ledger::default();
        let mut records = containerd.records()?;
        let namespaces = namespaces(settings, &records)?;
        let snapshotters =
            snapshotter::find(containerd, &settings.snapshotter, &records, &namespaces)?;
        snapshotter::read_databases(&mut records, &snapshotters)?;
        let idmap = containerd.idmap.clone().unwrap_or_else(IdMap::identity);
        let (instances, snapshots, tenants, references, damaged_blobs, claims, views) =
            Default::default();
        let mut scan = Self {
            containerd,
            settings,
            run,
            spare,
            ledger,
            records,
            namespaces,
            snapshotters,
            idmap,
            instances,
            snapshots,
            tenants,
            references,
            damaged_blobs,
            claims,
            views,
        };
        scan.find_images()?;
        scan.find_snapshots()?;
        scan.find_containers();
        scan.read_layers()?;
        scan.compare_snapshots()?;
        scan.check_containers()?;
        scan.check_starts()?;
        scan.check_surroundings();
        Ok(scan)
    }

    fn claim(&mut self, draft: Draft, instances: impl IntoIterator<Item = usize>) {
        self.claims.push(Claim::new(draft, instances));
    }

    pub(crate) fn reader(&self, snapshotter: usize) -> Reader<'_> {
        Reader {
            format: self.snapshotters[snapshotter].format,
            rootless: self.containerd.idmap.is_some(),
            idmap: &self.idmap,
        }
    }

    /// The finding for one difference in one snapshot.
    fn difference_draft(&self, snapshot: &Snapshot, difference: &Difference) -> Option<Draft> {
        difference.draft(
            snapshot.layers.get(usize::from(difference.layer))?.diff_id,
            snapshot.files.as_ref()?,
        )
    }

    pub(crate) fn report(mut self) -> Report {
        let mut ledger = std::mem::take(&mut self.ledger);
        ledger.node = Some(banner::node_name(self.containerd, self.settings));
        ledger.mode = if self.settings.quick { Mode::Quick } else { Mode::Full };
        ledger.sources = banner::sources(self.containerd, &self.snapshotters, &self.namespaces);

        let present = || self.instances.iter().filter(|instance| !instance.gone);
        for instance in present() {
            let image = ledger.image(&instance.image, &instance.names());
            image.namespaces.push(instance.namespace.clone());
            // Without its config, an image's snapshots cannot be looked up.
            if instance.image.config.is_some() {
                *image.unpacked.get_or_insert(false) |= instance.tops().next().is_some();
            }
        }
        let layers: BTreeSet<_> = present()
            .flat_map(|instance| &instance.image.layers)
            .map(|layer| layer.diff_id)
            .collect();
        let read = || layers.iter().filter_map(|diff_id| self.references.get(diff_id));
        let totals = &mut ledger.totals;
        totals.layers = layers.len() as u64;
        totals.files = read().map(|reference| u64::from(reference.listing.count())).sum();
        totals.bytes = read().map(|reference| reference.unpacked_size).sum();
        totals.snapshots =
            Some(self.snapshots.iter().filter(|snapshot| snapshot.compared).count() as u64);
        totals.containers =
            Some(self.tenants.iter().filter(|tenant| !tenant.gone && !tenant.superseded).count()
                as u64);

        let mut add = |draft: Draft, instances: &[usize], tenants: &[usize]| {
            let images = instances
                .iter()
                .map(|index| &self.instances[*index])
                .filter(|instance| !instance.gone);
            let containers =
                tenants.iter().map(|index| &self.tenants[*index]).filter(|tenant| !tenant.gone);
            let ctr = || {
                images
                    .clone()
                    .next()
                    .map(|instance| self.containerd.ctr().namespace(&instance.namespace))
            };
            let draft = content::with_ctr(draft, ctr)
                .images(images.map(|instance| instance.image.id))
                .containers(containers.map(|tenant| tenant.details.label.clone()));
            let stands = if tenants.is_empty() {
                instances.is_empty() || !draft.0.images.is_empty()
            } else {
                !draft.0.containers.is_empty()
            };
            if stands {
                ledger.add(draft);
            }
        };
        for snapshot in &self.snapshots {
            let drafts = snapshot
                .differences
                .iter()
                .filter_map(|difference| self.difference_draft(snapshot, difference));
            drafts.for_each(|draft| add(draft, &snapshot.users, &[]));
        }
        for claim in &self.claims {
            add(claim.draft.clone(), &claim.instances, &claim.tenants);
        }
        ledger.finish(self.run)
    }
}

/// The namespaces to check.
fn namespaces(settings: &Settings, records: &Records) -> Result<BTreeSet<String>> {
    let mut known: Vec<_> = records.namespaces.keys().cloned().collect();
    for name in &settings.namespaces {
        if !known.contains(name) && records.health.is_whole() {
            return Err(crate::Error::Unknown { kind: "namespace", name: name.clone(), known });
        }
    }
    if !settings.namespaces.is_empty() {
        known.retain(|name| settings.namespaces.contains(name));
    }
    Ok(known.into_iter().collect())
}
