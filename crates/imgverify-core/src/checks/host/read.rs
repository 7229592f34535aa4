//! The state of the machine around containerd.

use imgverify_engine::Result;
use imgverify_start::Handler;

use super::{archives, findings::HostProblem, labels, machine, settings};
use crate::{
    evidence::{context::Context, files::Files},
    inventory::{SnapshotId, SnapshotterId, Table},
};

#[derive(Default)]
pub(crate) struct HostState {
    /// The binfmt_misc handlers, which can run programs for other machines.
    pub(crate) handlers: Vec<Handler>,
    /// The running snapshotters whose umask matters, and whose process cannot be seen.
    pub(crate) hidden_umasks: Vec<SnapshotterId>,
    pub(super) problems: Vec<HostProblem>,
}

pub(crate) fn inspect(context: &Context<'_>, files: &Table<SnapshotId, Files>) -> HostState {
    let Context { containerd, inventory, .. } = *context;
    let mut state = HostState::default();
    if let Some(store) = containerd.classic_docker_store(&inventory.records) {
        let checked_others = !inventory.images.values().is_empty();
        state.problems.push(HostProblem::ClassicDocker { store, checked_others });
    }
    state.problems.extend(settings::unread(context));
    if !containerd.sees_host() {
        return state;
    }
    state.handlers = machine::binfmt_handlers(&containerd.host);
    state.problems.extend(labels::check(context, files));
    let is_running = inventory.runtime.is_running;
    if inventory.runtime.runs_kubernetes {
        let rootless_root = inventory.runtime.is_rootless.then_some(&*containerd.root);
        state.problems.extend(machine::cgroup_controllers(
            &containerd.host,
            is_running,
            rootless_root,
        ));
    }
    state.problems.extend(machine::disk_low(&containerd.root));

    for (id, snapshotter) in inventory.snapshotters.iter() {
        let umask = snapshotter.process.as_ref().and_then(|process| process.umask());
        if is_running && snapshotter.format.is_layered() && umask.is_none() {
            state.hidden_umasks.push(id);
        }
        let Some(folder) = &snapshotter.root else { continue };
        state.problems.extend(machine::disk_low(folder));
        if snapshotter.format.kernel_overlay {
            state.problems.extend(machine::backing_filesystem(folder));
        }
    }
    state
}

impl HostState {
    /// This comes last in a scan, as it can take long and no other check waits for it.
    pub(crate) fn add_archives(&mut self, context: &Context<'_>) -> Result<()> {
        self.problems.extend(archives::check(context)?);
        Ok(())
    }
}
