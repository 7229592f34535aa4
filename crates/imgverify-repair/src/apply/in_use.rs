//! Which containers run on a snapshot at this moment, whatever they were when the plan was made.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use imgverify_core::{
    containerd::{Containerd, container, tasks, transactions::LastTransaction},
    inventory::records::Records,
};
use imgverify_engine::{Result, report::Container};

use crate::plan::work::{SnapshotJob, SnapshotName};

/// A crash-looping container has a process for a moment, and must not hold a repair up.
pub(crate) const CRASH_GRACE: Duration = Duration::from_millis(1200);

/// Follows the records of a node. They are read again only after a transaction.
pub(crate) struct InUse<'a> {
    containerd: &'a Containerd,
    seen: LastTransaction,
    /// Each snapshot's key in its snapshotter's database.
    backend_keys: HashMap<SnapshotName, String>,
    users: Users,
}

impl<'a> InUse<'a> {
    pub(crate) fn new(containerd: &'a Containerd) -> Self {
        Self {
            containerd,
            seen: LastTransaction::default(),
            backend_keys: HashMap::new(),
            users: Users::default(),
        }
    }

    /// Whether containerd still has the snapshot that `job` was planned for.
    pub(crate) fn exists(&mut self, job: &SnapshotJob) -> Result<bool> {
        self.refresh()?;
        Ok(self.backend_keys.get(&job.name) == Some(&job.backend_key))
    }

    /// The containers that have a process now, and the snapshot below them.
    pub(crate) fn running_on(&mut self, snapshot: &SnapshotName) -> Result<Vec<Container>> {
        self.refresh()?;
        let mut containers = self.users.on(snapshot);
        if !containers.is_empty() {
            let running = tasks::running(self.containerd, &snapshot.namespace)?;
            containers.retain(|own| own.id.as_ref().is_some_and(|id| running.contains(id)));
        }
        Ok(copies(&containers))
    }

    /// Like [`running_on`](Self::running_on), after those that only crash have had a moment to end.
    pub(crate) fn still_running_on(&mut self, snapshot: &SnapshotName) -> Result<Vec<Container>> {
        std::thread::sleep(CRASH_GRACE);
        self.running_on(snapshot)
    }

    fn refresh(&mut self) -> Result<()> {
        let Some(records) = self.seen.newer_records(self.containerd)? else { return Ok(()) };
        self.backend_keys.clear();
        for (namespace_name, namespace) in &records.namespaces {
            for (snapshotter, snapshots) in &namespace.snapshots {
                for (key, record) in snapshots {
                    let name = SnapshotName::new(namespace_name, snapshotter, key);
                    self.backend_keys.insert(name, record.backend_key.clone());
                }
            }
        }
        self.users = Users::of(&records);
        Ok(())
    }
}

pub(crate) fn copies(containers: &[Arc<Container>]) -> Vec<Container> {
    containers.iter().map(|container| Container::clone(container)).collect()
}

/// The containers that have each snapshot below their root, or below an image volume.
#[derive(Default)]
pub(crate) struct Users {
    /// Positions in `containers`.
    above: HashMap<SnapshotName, BTreeSet<usize>>,
    containers: Vec<Arc<Container>>,
}

impl Users {
    pub(crate) fn of(records: &Records) -> Self {
        let mut users = Self::default();
        for (namespace_name, namespace) in &records.namespaces {
            for record in &namespace.containers {
                let mut mounted = container::volume_snapshots(namespace, record);
                mounted.extend(namespace.snapshot_of(record));
                for (snapshotter, key) in mounted {
                    for (lower, _) in namespace.ancestry(snapshotter, key) {
                        let name = SnapshotName::new(namespace_name, snapshotter, lower);
                        users.above.entry(name).or_default().insert(users.containers.len());
                    }
                }
                users.containers.push(container::label(namespace_name, record).into());
            }
        }
        users
    }

    pub(crate) fn on(&self, snapshot: &SnapshotName) -> Vec<Arc<Container>> {
        let positions = self.above.get(snapshot).into_iter().flatten();
        positions.map(|position| self.containers[*position].clone()).collect()
    }
}
