//! The fixes that differ for Docker, which keeps records of its own that `ctr` would go behind.

use imgverify_engine::report::command::Command;

use super::{containers::findings::ContainerProblem, databases::findings::StoreProblem};
use crate::{
    containerd::{
        ctr::docker::{self, NAMESPACE},
        records::CRI_NAMESPACE,
    },
    inventory::{ContainerId, Inventory},
};

pub(crate) fn for_container(
    inventory: &Inventory,
    id: ContainerId,
    problem: &ContainerProblem,
) -> Option<String> {
    let container = &inventory.containers[id];
    if container.namespace != NAMESPACE {
        return None;
    }
    Some(match problem {
        ContainerProblem::OwnSnapshot(_) => {
            docker::removal([container.details.label.name.as_deref().unwrap_or(&container.id)])
        }
        ContainerProblem::UnexpectedTag { .. } | ContainerProblem::TagMoved { .. } => {
            docker::CREATE_AGAIN.into()
        }
        ContainerProblem::CreatedInFuture | ContainerProblem::OlderThan(_) => {
            "start Docker only after the clock is set".into()
        }
    })
}

pub(crate) fn for_store(inventory: &Inventory, problem: &StoreProblem) -> Option<String> {
    let StoreProblem::ImageMissing { name, found_in, .. } = problem else { return None };
    let ctr = &inventory.runtime.ctr;
    let fix = match found_in.as_deref() {
        Some(NAMESPACE) if inventory.scope.namespaces.contains(CRI_NAMESPACE) => {
            let import = ctr.namespace(CRI_NAMESPACE).literal("images import -");
            Command::new("docker save").arg(name).pipe(import).to_string()
        }
        _ if !inventory.is_of_docker() => return None,
        Some(holder) => {
            let export = ctr.namespace(holder).literal("images export -").arg(name);
            export.pipe(Command::new("docker load")).to_string()
        }
        None => format!("{}, or docker load", Command::new("docker pull").arg(name)),
    };
    Some(fix)
}
