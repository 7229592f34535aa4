//! The files of containerd and of its distributions that could not be decoded.

use imgverify_engine::fs::host::Unread;

use super::findings::HostProblem;
use crate::{
    containerd::{data_dirs, discover, docker},
    evidence::context::Context,
    host::process,
};

pub(super) fn unread(context: &Context<'_>) -> Vec<HostProblem> {
    let mut problems = unread_config(context);
    if context.inventory.scope.namespaces.iter().any(|name| docker::owns(name))
        && let Some(root) = context.containerd.docker_root()
    {
        problems
            .extend(docker::unread_containers(&root).into_iter().map(HostProblem::UnreadContainer));
    }
    problems
}

fn unread_config(context: &Context<'_>) -> Vec<HostProblem> {
    let Context { containerd, inventory, .. } = *context;
    let mut own = containerd.config.unread.clone();
    // On a mounted disk, most imports are out of reach.
    if containerd.sees_host() {
        own.extend(containerd.config.absent.iter().cloned());
    }
    let mut problems: Vec<_> = own.iter().cloned().map(HostProblem::UnreadConfig).collect();
    if !containerd.location.discovered {
        return problems;
    }

    // It is only a note where no store that the file names would have been chosen.
    let is_running = inventory.runtime.is_running;
    let of_kubernetes = containerd.layout.is_some_and(|layout| layout.kubernetes);
    for (files, is_harmless) in [
        (
            data_dirs::unread_of_kubernetes(&containerd.host),
            is_running && inventory.runtime.runs_kubernetes,
        ),
        (discover::unread_settings(&containerd.host), is_running || of_kubernetes),
    ] {
        for file in files {
            let is_same = |known: &Unread| {
                known.path == file.path || process::same_file(&known.path, &file.path)
            };
            if !own.iter().any(is_same) {
                problems.push(HostProblem::UnreadSettings { file, is_harmless });
            }
        }
    }
    problems
}
