//! The state of the machine around containerd.

use imgverify_engine::{Code, Severity, report::Draft};
use imgverify_start::Handler;

use super::{labels, machine, settings};
use crate::{
    containerd::docker::ClassicStore,
    evidence::{context::Context, files::Files},
    inventory::{SnapshotId, SnapshotterId, Table},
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

pub(crate) fn inspect(context: &Context<'_>, files: &Table<SnapshotId, Files>) -> HostState {
    let Context { containerd, inventory, .. } = *context;
    let mut state = HostState::default();
    state.findings.extend(classic_docker_store(context));
    state.findings.extend(settings::unread(context));
    if !containerd.sees_host() {
        return state;
    }
    state.handlers = machine::binfmt_handlers(&containerd.host);
    state.findings.extend(labels::check(context, files));
    let is_running = inventory.runtime.is_running;
    let runs_kubernetes = inventory.runtime.runs_kubernetes;
    if runs_kubernetes {
        let rootless_root = inventory.runtime.is_rootless.then_some(&*containerd.root);
        state.findings.extend(machine::cgroup_controllers(
            &containerd.host,
            is_running,
            rootless_root,
        ));
    }
    state.findings.extend(machine::disk_low(&containerd.root, runs_kubernetes));

    for (id, snapshotter) in inventory.snapshotters.iter() {
        let umask = snapshotter.process.as_ref().and_then(|process| process.umask());
        if is_running && snapshotter.format.is_layered() && umask.is_none() {
            state.hidden_umasks.push(id);
        }
        let Some(folder) = &snapshotter.root else { continue };
        state.findings.extend(machine::disk_low(folder, runs_kubernetes));
        if snapshotter.format.kernel_overlay {
            state.findings.extend(machine::backing_filesystem(folder));
        }
    }
    state
}

/// A gap, or only a note beside images that were checked.
fn classic_docker_store(context: &Context<'_>) -> Option<Draft> {
    let store = context.containerd.classic_docker_store(&context.inventory.records)?;
    let draft = Draft::new(Code::Unverified, store.message())
        .location(store.folder.display())
        .fix(ClassicStore::FIX);
    let checked_others = !context.inventory.images.values().is_empty();
    Some(if checked_others { draft.severity(Severity::Note) } else { draft })
}
