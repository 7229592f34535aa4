//! Which containers run on a snapshot at this moment, whatever they were when the plan was made.

use std::{collections::HashMap, io, os::unix::fs::FileExt, path::Path, time::Duration};

use super::work::{SnapshotJob, SnapshotName};
use crate::{
    Result,
    node::{
        containerd::{Containerd, META_DB, container, records::Records, tasks},
        disk,
    },
    report::Container,
};

/// A crash-looping container has a process for a moment, and must not hold a repair up.
pub(super) const SECOND_LOOK: Duration = Duration::from_millis(1200);
/// The part of a bolt meta page that ends with its transaction id and checksum.
const META_SIZE: usize = 80;
/// Where a meta page gives the page size.
const PAGE_SIZE_AT: usize = 24;

/// Follows the records of a node. They are read again only after a transaction.
pub(super) struct InUse<'a> {
    containerd: &'a Containerd,
    meta_pages: Option<[[u8; META_SIZE]; 2]>,
    /// Each snapshot's key in its snapshotter's database.
    backend_keys: HashMap<SnapshotName, String>,
    /// Each snapshot, with the positions in `containers` of those that have it below them.
    above: HashMap<SnapshotName, Vec<usize>>,
    containers: Vec<Container>,
}

impl<'a> InUse<'a> {
    pub(super) fn new(containerd: &'a Containerd) -> Self {
        Self {
            containerd,
            meta_pages: None,
            backend_keys: HashMap::new(),
            above: HashMap::new(),
            containers: Vec::new(),
        }
    }

    /// Whether containerd still has the snapshot that `job` was planned for.
    pub(super) fn exists(&mut self, job: &SnapshotJob) -> Result<bool> {
        self.refresh()?;
        Ok(self.backend_keys.get(&job.name) == Some(&job.backend_key))
    }

    /// The containers that have a process now, and the snapshot below them.
    pub(super) fn running_on(&mut self, snapshot: &SnapshotName) -> Result<Vec<Container>> {
        self.refresh()?;
        let Some(positions) = self.above.get(snapshot) else {
            return Ok(Vec::new());
        };
        let running = tasks::running(self.containerd, &snapshot.namespace)?;
        let mut containers = Vec::new();
        for position in positions {
            let container = &self.containers[*position];
            if container.id.as_ref().is_some_and(|id| running.contains(id)) {
                containers.push(container.clone());
            }
        }
        Ok(containers)
    }

    /// Like [`running_on`](Self::running_on), after those that only crash have had a moment to end.
    pub(super) fn still_running_on(&mut self, snapshot: &SnapshotName) -> Result<Vec<Container>> {
        std::thread::sleep(SECOND_LOOK);
        self.running_on(snapshot)
    }

    fn refresh(&mut self) -> Result<()> {
        let path = self.containerd.root.join(META_DB);
        let pages = meta_pages(&path).ok();
        if pages.is_some() && pages == self.meta_pages {
            return Ok(());
        }
        let records = Records::read(&path)?;
        self.meta_pages = pages;
        self.index(&records);
        Ok(())
    }

    fn index(&mut self, records: &Records) {
        self.backend_keys.clear();
        self.above.clear();
        self.containers.clear();
        for (namespace_name, namespace) in &records.namespaces {
            let name = |snapshotter: &str, key: &str| SnapshotName {
                namespace: namespace_name.clone(),
                snapshotter: snapshotter.into(),
                key: key.into(),
            };
            for (snapshotter, snapshots) in &namespace.snapshots {
                for (key, record) in snapshots {
                    self.backend_keys.insert(name(snapshotter, key), record.backend_key.clone());
                }
            }
            for record in &namespace.containers {
                let Some((snapshotter, key)) = namespace.snapshot_of(record) else { continue };
                for (lower, _) in namespace.ancestry(snapshotter, key) {
                    let above = self.above.entry(name(snapshotter, lower)).or_default();
                    above.push(self.containers.len());
                }
                self.containers.push(container::label(namespace_name, record));
            }
        }
    }
}

/// The starts of a bolt file's two meta pages, one of which changes with every transaction.
fn meta_pages(path: &Path) -> io::Result<[[u8; META_SIZE]; 2]> {
    let file = disk::open_regular(path)?;
    let mut pages = [[0; META_SIZE]; 2];
    file.read_exact_at(&mut pages[0], 0)?;
    let mut page_size = [0; 4];
    page_size.copy_from_slice(&pages[0][PAGE_SIZE_AT..][..4]);
    file.read_exact_at(&mut pages[1], u32::from_ne_bytes(page_size).into())?;
    Ok(pages)
}
