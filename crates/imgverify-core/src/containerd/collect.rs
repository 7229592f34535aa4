//! Has a running containerd free what nothing refers to.
//!
//! An idle daemon never collects. And a collection looks at the files of a snapshotter, or of the
//! content store, only if it has removed one of their records. So such a record is made for it.

use imgverify_engine::{Result, run::error};

use super::{Containerd, daemon::Daemon};

/// How far a collection must go.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sweep {
    /// The records that nothing refers to, with their files.
    Records,
    /// Also the blobs and downloads that have no record.
    Content,
    /// Also what this snapshotter has, and meta.db does not.
    Snapshotter(String),
}

impl Containerd {
    /// Runs a collection to its end. It covers all namespaces, and its lease is made in `namespace`.
    ///
    /// With a database that is not sound, this deletes the last copy of what that has forgotten.
    pub fn collect(&self, namespace: &str, sweep: &Sweep) -> Result<()> {
        let daemon = self.running()?;
        let now = jiff::Timestamp::now();
        let (name, expiry) = (
            format!("imgverify-{}", now.as_nanosecond()),
            now + jiff::SignedDuration::from_hours(1),
        );
        let prepared = match sweep {
            Sweep::Records => daemon.create_lease(namespace, &name, expiry),
            Sweep::Content => daemon
                .create_lease(namespace, &name, expiry)
                .and_then(|()| daemon.begin_ingest(namespace, &name)),
            Sweep::Snapshotter(snapshotter) => {
                daemon.view(namespace, snapshotter, &name, "", expiry).and_then(|answer| {
                    let refused = |why| error::input(format!("the {snapshotter} snapshotter"), why);
                    answer.map(drop).map_err(refused)
                })
            }
        };
        prepared.and(daemon.delete_lease_and_collect(namespace, &name))
    }

    /// Removes an unfinished download, by its namespace and its ref.
    pub fn abort_ingest(&self, namespace: &str, name: &str) -> Result<()> {
        self.running()?.abort_ingest(namespace, name)
    }

    fn running(&self) -> Result<&Daemon> {
        self.daemon.as_ref().ok_or(error::input(self.root.display(), "its containerd is stopped"))
    }
}
