//! Who keeps each blob, snapshot and download of a store, and how much space it takes.

mod read;
mod size;

use std::{cmp::Reverse, collections::BTreeMap, path::PathBuf, sync::Arc};

use imgverify_engine::{
    Digest,
    report::{DiskUse, Holder},
};

pub use self::read::{IDLE, read};

/// The name of the quarantine in the containerd root, unless another place is chosen.
pub const QUARANTINE: &str = "imgverify-quarantine";
/// How many leases or paths a report names for one holder.
const NAMED: usize = 3;

/// One file or folder of the store.
#[derive(Clone, Debug)]
pub struct Holding {
    pub path: PathBuf,
    pub item: Item,
    pub owner: Owner,
    /// A file with several names counts once, for the first holding that has it.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Blob(Digest),
    /// An unfinished download, with the length of its data and whether the daemon is writing it.
    Ingest {
        size: u64,
        is_open: bool,
    },
    /// A snapshot's directory. Some snapshotters never collect one that has no record.
    Directory {
        snapshotter: String,
        collects_unrecorded: bool,
    },
    /// Something that containerd does not know.
    Foreign,
}

/// Of several owners, the first in this order counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Image,
    Container,
    /// A label such as `gc.root`.
    Label,
    Lease(Arc<Lease>),
    /// A client with no lease, which may go on with its download.
    Client,
    ExpiredLease(Arc<Lease>),
    /// A download that has had no writer for [`IDLE`].
    Abandoned(Arc<Download>),
    /// It has a record, which nothing refers to.
    Unreferenced,
    Unrecorded,
    /// A repair's staging folder.
    Staging,
    /// A repair, or a command in imgverify's advice, has set it aside.
    SetAside,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease {
    pub namespace: String,
    pub id: String,
    pub expiry: Option<jiff::Timestamp>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Download {
    pub namespace: String,
    /// Its ref.
    pub name: String,
}

impl Holding {
    /// Whether nothing can use it again, given that the databases are sound.
    pub fn is_waste(&self) -> bool {
        match self.owner {
            Owner::ExpiredLease(_)
            | Owner::Abandoned(_)
            | Owner::Unreferenced
            | Owner::Unrecorded
            | Owner::Staging => true,
            Owner::Image
            | Owner::Container
            | Owner::Label
            | Owner::Lease(_)
            | Owner::Client
            | Owner::SetAside => false,
        }
    }

    /// What a report calls it: its lease, or else its path.
    pub fn name(&self) -> String {
        match &self.owner {
            Owner::Lease(lease) | Owner::ExpiredLease(lease) => {
                format!("lease {}/{}", lease.namespace, lease.id)
            }
            _ => self.path.display().to_string(),
        }
    }

    fn holder(&self) -> Holder {
        match (&self.item, &self.owner) {
            (Item::Ingest { .. }, _) => Holder::Ingests,
            (_, Owner::Image) => Holder::Images,
            (_, Owner::Container) => Holder::Containers,
            (_, Owner::Label | Owner::Lease(_) | Owner::ExpiredLease(_)) => Holder::Leases,
            (_, Owner::SetAside) => Holder::Quarantine,
            _ => Holder::NoRecord,
        }
    }
}

/// The bytes of `holdings` by their names, the largest first.
pub fn by_name<'a>(holdings: impl IntoIterator<Item = &'a Holding>) -> Vec<(String, u64)> {
    let mut sums: BTreeMap<String, u64> = BTreeMap::new();
    for holding in holdings {
        let sum = sums.entry(holding.name()).or_default();
        *sum = sum.saturating_add(holding.bytes);
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_key(|(_, bytes)| Reverse(*bytes));
    sums
}

pub fn total<'a>(holdings: impl IntoIterator<Item = &'a Holding>) -> u64 {
    holdings.into_iter().fold(0, |sum, holding| sum.saturating_add(holding.bytes))
}

/// One entry for each holder.
pub(crate) fn by_holder(holdings: &[Holding]) -> Vec<DiskUse> {
    let mut disk = Vec::new();
    for holder in Holder::ALL {
        let own = || holdings.iter().filter(|holding| holding.holder() == holder);
        let mut used = DiskUse::new(holder);
        used.bytes = total(own());
        used.reclaimable = total(own().filter(|holding| holding.is_waste()));
        if !matches!(holder, Holder::Images | Holder::Containers) {
            used.largest = by_name(own()).into_iter().take(NAMED).map(|(name, _)| name).collect();
        }
        disk.push(used);
    }
    disk
}
