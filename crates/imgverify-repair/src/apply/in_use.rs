//! Which containers run on a snapshot at this moment, whatever they were when the plan was made.

use std::{collections::HashMap, sync::Arc, time::Duration};

use imgverify_core::{
    containerd::{Containerd, container, tasks, transactions::LastTransaction},
    inventory::records::Records,
};
use imgverify_engine::{Digest, Result, report::Container};

use crate::plan::work::{Site, SnapshotJob};

/// A crash-looping container has a process for a moment, and must not hold a repair up.
pub(crate) const CRASH_GRACE: Duration = Duration::from_millis(1200);

/// Follows the records of a node. They are read again only after a transaction.
pub(crate) struct InUse<'a> {
    containerd: &'a Containerd,
    seen: LastTransaction,
    records: Records,
    users: Users,
}

impl<'a> InUse<'a> {
    pub(crate) fn new(containerd: &'a Containerd) -> Self {
        Self {
            containerd,
            seen: LastTransaction::default(),
            records: Records::default(),
            users: Users::default(),
        }
    }

    /// Whether containerd still has the snapshot that `job` was planned for.
    pub(crate) fn exists(&mut self, job: &SnapshotJob) -> Result<bool> {
        self.refresh()?;
        let namespace = self.records.namespaces.get(&job.site.namespace);
        let key = job.chain_id.to_string();
        let record = namespace.and_then(|own| own.snapshot(&job.site.snapshotter, &key));
        Ok(record.is_some_and(|record| record.backend_key == job.backend_key))
    }

    /// The containers that have a process now, and the snapshot below them.
    pub(crate) fn running_on(&mut self, job: &SnapshotJob) -> Result<Vec<Container>> {
        self.refresh()?;
        let Site { namespace, snapshotter, .. } = &*job.site;
        let mut containers = self.users.on(namespace, snapshotter, job.chain_id).to_vec();
        if !containers.is_empty() {
            let running = tasks::running(self.containerd, namespace)?;
            containers.retain(|own| own.id.as_ref().is_some_and(|id| running.contains(id)));
        }
        Ok(copies(&containers))
    }

    /// Like [`running_on`](Self::running_on), after those that only crash have had a moment to end.
    pub(crate) fn still_running_on(&mut self, job: &SnapshotJob) -> Result<Vec<Container>> {
        std::thread::sleep(CRASH_GRACE);
        self.running_on(job)
    }

    fn refresh(&mut self) -> Result<()> {
        let Some(records) = self.seen.newer_records(self.containerd)? else { return Ok(()) };
        self.users = Users::of(&records);
        self.records = records;
        Ok(())
    }
}

pub(crate) fn copies(containers: &[Arc<Container>]) -> Vec<Container> {
    containers.iter().map(|container| Container::clone(container)).collect()
}

/// The containers that have each layer's snapshot below their root, or below an image volume.
#[derive(Default)]
pub(crate) struct Users(HashMap<(String, String), ByChainId>);

/// For one namespace and snapshotter.
type ByChainId = HashMap<Digest, Vec<Arc<Container>>>;

impl Users {
    pub(crate) fn of(records: &Records) -> Self {
        let mut users = Self::default();
        for (namespace_name, namespace) in &records.namespaces {
            for record in &namespace.containers {
                let label = &record.label;
                let mut mounted = container::volume_snapshots(namespace, record);
                mounted.extend(namespace.snapshot_of(record));
                for (snapshotter, key) in mounted {
                    let site = (namespace_name.clone(), snapshotter.into());
                    let layers = users.0.entry(site).or_default();
                    for (lower, _) in namespace.ancestry(snapshotter, key) {
                        let Ok(chain_id) = lower.parse() else { continue };
                        let above = layers.entry(chain_id).or_default();
                        if above.last() != Some(label) {
                            above.push(label.clone());
                        }
                    }
                }
            }
        }
        users
    }

    pub(crate) fn on(
        &self,
        namespace: &str,
        snapshotter: &str,
        chain_id: Digest,
    ) -> &[Arc<Container>] {
        let layers = self.0.get(&(namespace.into(), snapshotter.into()));
        layers.and_then(|layers| layers.get(&chain_id)).map_or(&[], Vec::as_slice)
    }
}
