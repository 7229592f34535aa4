//! The state of the machine around containerd.

use super::{context::Context, files::Files};
use crate::{
    Code,
    node::{
        host::checks,
        inventory::{SnapshotId, SnapshotterId, Table},
    },
    report::Draft,
    start::Handler,
    text,
};

#[derive(Default)]
pub(crate) struct HostState {
    /// The binfmt_misc handlers, which can run programs for other machines.
    pub(crate) handlers: Vec<Handler>,
    /// The running snapshotters whose umask matters, and whose process cannot be seen.
    pub(crate) hidden_umasks: Vec<SnapshotterId>,
    /// What the checks of the host's settings and filesystems found.
    pub(crate) findings: Vec<Draft>,
}

pub(super) fn inspect(context: &Context<'_>, files: &Table<SnapshotId, Files>) -> HostState {
    let Context { containerd, inventory, .. } = *context;
    let mut state = HostState::default();
    if !containerd.sees_host() {
        return state;
    }
    state.handlers = checks::binfmt_handlers(&containerd.host);
    state.findings.extend(selinux_label(context, files));
    if inventory.runtime.runs_kubernetes {
        let rootless_root = containerd.idmap.as_ref().map(|_| &*containerd.root);
        state.findings.extend(checks::cgroup_controllers(&containerd.host, rootless_root));
    }
    state.findings.extend(checks::disk_low(&containerd.root));

    for (id, snapshotter) in inventory.snapshotters.iter() {
        let umask = snapshotter.process.as_ref().and_then(|process| process.umask());
        if inventory.runtime.is_running && snapshotter.format.is_layered() && umask.is_none() {
            state.hidden_umasks.push(id);
        }
        let Some(folder) = &snapshotter.root else { continue };
        state.findings.extend(checks::disk_low(folder));
        if snapshotter.format.kernel_overlay {
            state.findings.extend(checks::backing_filesystem(folder));
        }
    }
    state
}

fn selinux_label(context: &Context<'_>, files: &Table<SnapshotId, Files>) -> Option<Draft> {
    let containerd = context.containerd;
    if containerd.idmap.is_some() || !checks::selinux_enforcing(&containerd.host) {
        return None;
    }
    let mut folders = files.values().iter().filter_map(Files::folder);
    let (folder, found) = folders
        .find_map(|folder| Some((folder.locate(b"")?, checks::wrong_selinux_type(folder)?)))?;
    let message = format!("SELinux is enforcing, and snapshot files are labelled {found}");
    let root = text::shell(containerd.root.display());
    let draft = Draft::new(Code::SelinuxLabel, message)
        .location(folder)
        .expected("container_file_t, container_ro_file_t or container_share_t")
        .found(found)
        .symptom("sandboxes die at once; runc says lstat /proc/N/ns/ipc: no such file or directory")
        .fix(format!(
            "install the k3s-selinux or container-selinux policy, then restorecon -R {root}"
        ));
    Some(draft)
}
