//! Which containers are running. Only a live task or process tells: CRI's status file outlasts a
//! power cut, and mounts may be in another namespace.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use imgverify_engine::Result;

use super::open::Containerd;
use crate::host::process::Process;

/// The ids of the containers in `namespace` that have a process now.
pub fn running(containerd: &Containerd, namespace: &str) -> Result<HashSet<String>> {
    let mut ids = with_live_bundles(containerd, namespace);
    // The daemon's list is not enough: it leaves out a task whose shim does not answer in 2 s.
    if let Some(daemon) = &containerd.daemon {
        ids.extend(daemon.running(namespace)?);
    }
    Ok(ids)
}

/// Like [`running`], for a scan, which goes on if the daemon may not be asked or has no task service.
pub(crate) fn running_or_bundled(
    containerd: &Containerd,
    namespace: &str,
    may_ask_daemon: bool,
) -> HashSet<String> {
    if may_ask_daemon && let Ok(ids) = running(containerd, namespace) {
        return ids;
    }
    with_live_bundles(containerd, namespace)
}

pub(super) fn with_live_bundles(containerd: &Containerd, namespace: &str) -> HashSet<String> {
    let mut ids = HashSet::new();
    for bundles in bundle_folders(containerd) {
        let Ok(entries) = bundles.path.join(namespace).read_dir() else { continue };
        for bundle in entries.flatten() {
            if has_process(&bundle.path(), &bundles.proc)
                && let Ok(id) = bundle.file_name().into_string()
            {
                ids.insert(id);
            }
        }
    }
    ids
}

/// A folder with a bundle for each task, by namespace and id.
struct Bundles {
    path: PathBuf,
    /// The /proc that its pids belong to.
    proc: PathBuf,
}

/// Containers outlive a stopped daemon. Their bundles are in its state folder, which is also
/// where each shim has its working directory.
fn bundle_folders(containerd: &Containerd) -> Vec<Bundles> {
    let mut folders = Vec::new();
    let mut seen = HashSet::new();
    for process in Process::all(&containerd.host) {
        if !is_shim(&process) {
            continue;
        }
        let path = process.folder.join("cwd/../..");
        let pid_namespace = process.folder.join("ns/pid").read_link().ok();
        if seen.insert((identity(&path), pid_namespace)) {
            folders.push(Bundles { path, proc: process.folder.join("root/proc") });
        }
    }
    if let Some(state) = containerd.state() {
        let path = state.join("io.containerd.runtime.v2.task");
        folders.push(Bundles { path, proc: containerd.host.0.join("proc") });
    }
    folders
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|found| (found.dev(), found.ino()))
}

fn has_process(bundle: &Path, proc: &Path) -> bool {
    let file = bundle.join("init.pid");
    let Ok(written) = file.symlink_metadata() else { return false };
    if !written.is_file() || written.len() > 32 {
        return false;
    }
    let pid = fs::read_to_string(file).ok().and_then(|text| text.trim().parse::<u32>().ok());
    let Some(pid) = pid else { return false };
    // A state folder that is not on a tmpfs keeps the pids of an earlier boot, which others now have.
    // The file's age would not tell: a board with no battery steps its clock after it has booted.
    let process = Process { pid, folder: proc.join(pid.to_string()) };
    if !process.folder.exists() || is_in_root_mount_namespace(&process.folder, proc) {
        return false;
    }
    process.parent().is_some_and(|parent| is_shim(&parent)) || has_mounted_rootfs(bundle)
}

fn is_shim(process: &Process) -> bool {
    process.name().starts_with("containerd-shim")
}

/// The mount outlasts a shim that is killed, and not a reboot.
fn has_mounted_rootfs(bundle: &Path) -> bool {
    match bundle.join("rootfs").read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        // A FUSE mount refuses other users.
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

/// Whether a process shares its mounts with init, as no container does.
fn is_in_root_mount_namespace(process: &Path, proc: &Path) -> bool {
    let own = process.join("ns/mnt").read_link().ok();
    own.is_some() && own == proc.join("1/ns/mnt").read_link().ok()
}
