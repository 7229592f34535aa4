//! Reads a snapshot that has no readable directory, through a mounted view.
//!
//! The mount is made by a short-lived thread in a mount namespace of its own, and lives on only
//! through an open descriptor. No other process ever sees it, and it goes with this one however that ends.

mod mounts;

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering},
};

use imgverify_engine::{Result, fs::disk::Folder, run::parallel};

use self::mounts::{Reach, mount_privately};
use crate::containerd::daemon::Daemon;

/// How long containerd keeps a view that a killed scan could not remove.
const LEASE: jiff::SignedDuration = jiff::SignedDuration::from_hours(2);

/// A view in containerd's records, which is removed when this is dropped.
pub(crate) struct Lease<'a> {
    daemon: &'a Daemon,
    namespace: String,
    snapshotter: String,
    name: String,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.daemon.release(&self.namespace, &self.snapshotter, &self.name);
    }
}

/// Mounts a view of the snapshot `key`, or says why that fails. `reach` translates the daemon's paths.
pub(crate) fn mount_view<'a>(
    daemon: &'a Daemon,
    namespace: &str,
    snapshotter: &str,
    key: &str,
    reach: Reach<'_>,
) -> Result<io::Result<(Folder, Lease<'a>)>> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let now = jiff::Timestamp::now();
    let name =
        format!("imgverify-{}-{}", now.as_nanosecond(), COUNT.fetch_add(1, Ordering::Relaxed));
    let lease =
        Lease { daemon, namespace: namespace.into(), snapshotter: snapshotter.into(), name };
    let expiry = now.checked_add(LEASE).unwrap_or(now);
    let mounted = match daemon.view(namespace, snapshotter, &lease.name, key, expiry)? {
        Ok(mounts) => std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().spawn_scoped(scope, || mount_privately(&mounts, reach));
            parallel::joined(thread.map_err(parallel::internal)?.join())
        })?,
        Err(message) => Err(io::Error::other(message)),
    };
    Ok(mounted.map(|top| (Folder::Detached(top.into()), lease)))
}
