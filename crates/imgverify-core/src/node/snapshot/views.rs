//! Reads a snapshot that has no readable directory, through a mounted view.
//!
//! The mount is made by a short-lived thread in a mount namespace of its own, and lives on only
//! through an open descriptor. No other process ever sees it, and it goes with this one however that ends.

use std::{
    ffi::CString,
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicU64, Ordering},
};

use rustix::{
    fs::{self, Mode, OFlags},
    mount::{self, MountFlags, MountPropagationFlags},
    thread::UnshareFlags,
};

use crate::{
    Code, Result,
    node::{
        containerd::{api::Mount, daemon::Daemon},
        disk::Folder,
    },
    parallel,
    report::Draft,
};

/// How long containerd keeps a view that a killed scan could not remove.
const LEASE: jiff::SignedDuration = jiff::SignedDuration::from_hours(2);
/// A folder that every Linux has, and that nothing needs once the mount is made.
const MOUNT_POINT: &str = "/sys";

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
    reach: &(dyn Fn(&Path) -> Option<PathBuf> + Sync),
) -> Result<Result<(Folder, Lease<'a>), Box<Draft>>> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let now = jiff::Timestamp::now();
    let name =
        format!("imgverify-{}-{}", now.as_nanosecond(), COUNT.fetch_add(1, Ordering::Relaxed));
    let lease =
        Lease { daemon, namespace: namespace.into(), snapshotter: snapshotter.into(), name };
    let mounted = match daemon.view(
        namespace,
        snapshotter,
        &lease.name,
        key,
        now.checked_add(LEASE).unwrap_or(now),
    )? {
        Ok(mounts) => std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().spawn_scoped(scope, || mount_privately(&mounts, reach));
            parallel::joined(thread.map_err(parallel::internal)?.join())
        })?,
        Err(message) => Err(io::Error::other(message)),
    };
    Ok(match mounted {
        Ok(top) => Ok((Folder::Detached(top.into()), lease)),
        Err(error) => {
            let ours = [
                io::ErrorKind::PermissionDenied,
                io::ErrorKind::Unsupported,
                io::ErrorKind::NotFound,
            ]
            .contains(&error.kind());
            let (code, fix) = match ours {
                true => {
                    (Code::Unverified, "run as root on the host, in containerd's mount namespace")
                }
                false => (
                    Code::ReadError,
                    "remove the images that use it and import them again; imgverify repair lists the steps",
                ),
            };
            Err(Draft::new(code, format!("the {snapshotter} snapshot {key} cannot be mounted"))
                .found(error)
                .fix(fix)
                .into())
        }
    })
}

fn mount_privately(
    mounts: &[Mount],
    reach: &(dyn Fn(&Path) -> Option<PathBuf> + Sync),
) -> io::Result<OwnedFd> {
    let [wanted] = mounts else {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "it needs several mounts"));
    };
    #[allow(unsafe_code)]
    // SAFETY: the call is unsafe only for `FILES`, which would hide descriptors from other threads.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;

    let translate = |path: &str| {
        reach(Path::new(path))
            .filter(|_| path.starts_with('/'))
            .map_or(path.into(), |path| path.display().to_string())
    };
    let source = translate(&wanted.source);
    let has = |name: &str| wanted.options.iter().any(|option| option == name);
    let option = |option: &String| match option.strip_prefix("lowerdir=") {
        Some(folders) => {
            format!("lowerdir={}", folders.split(':').map(translate).collect::<Vec<_>>().join(":"))
        }
        None => option.clone(),
    };
    let data = wanted
        .options
        .iter()
        .filter(|option| !["ro", "rw", "loop"].contains(&option.as_str()))
        .map(option)
        .collect::<Vec<_>>()
        .join(",");
    if wanted.kind == "bind" || has("bind") || has("rbind") {
        mount::mount_bind(&source, MOUNT_POINT)?;
    } else if has("loop") {
        // mount(8) sets up a loop device that frees itself. Its child shares this thread's namespace.
        let mut command = Command::new("mount");
        command.args([
            "-n",
            "-t",
            &wanted.kind,
            "-o",
            &format!("ro,loop,nodev,noexec,nosuid,{data}"),
            "--",
            &source,
            "/mnt",
        ]);
        let output = command.stdin(Stdio::null()).output()?;
        if !output.status.success() {
            return Err(io::Error::other(
                String::from_utf8_lossy(&output.stderr)
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
            ));
        }
        mount::mount_bind("/mnt", MOUNT_POINT)?;
    } else {
        let flags =
            MountFlags::RDONLY | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOSUID;
        mount::mount(&source, MOUNT_POINT, &wanted.kind, flags, &*CString::new(data)?).map_err(
            |errno| match errno {
                rustix::io::Errno::NODEV => io::Error::new(
                    io::ErrorKind::Unsupported,
                    format!("this kernel cannot mount {}", wanted.kind),
                ),
                errno => errno.into(),
            },
        )?;
    }
    Ok(fs::open(MOUNT_POINT, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
