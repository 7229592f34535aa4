//! Reads a snapshot that has no readable directory, through a mounted view.
//!
//! The mount is made by a short-lived thread in a mount namespace of its own, and lives on only
//! through an open descriptor. No other process ever sees it, and it goes with this one however that ends.

mod mounts;

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering},
};

use imgverify_engine::{Code, Result, fs::disk::Folder, report::Draft, run::parallel};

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
    [namespace, snapshotter, key]: [&str; 3],
    reach: Reach<'_>,
) -> Result<Result<(Folder, Lease<'a>), Box<Draft>>> {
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
    Ok(match mounted {
        Ok(top) => Ok((Folder::Detached(top.into()), lease)),
        Err(error) => Err(not_mounted(snapshotter, key, &error).into()),
    })
}

/// A gap if this process lacks something, and otherwise damage.
fn not_mounted(snapshotter: &str, key: &str, error: &io::Error) -> Draft {
    let (code, fix) = match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound => {
            (Code::Unverified, "run as root on the host, in containerd's mount namespace")
        }
        io::ErrorKind::Unsupported => {
            (Code::Unverified, "leave out --mount-views: blobs and starts are checked without it")
        }
        _ => (
            Code::ReadError,
            "save the images that use it with ctr images export; only if that works, remove them and import the file",
        ),
    };
    let message = format!("the {snapshotter} snapshot {key} cannot be mounted");
    Draft::new(code, message).found(error).fix(fix)
}
