//! The fixes that differ for Docker, which keeps records of its own that `ctr` would go behind.

use std::collections::BTreeSet;

use super::{
    blob::BlobProblem, container::ContainerProblem, start::StartProblem, store::StoreProblem,
};
use crate::{
    command::Command,
    node::{
        containerd::{
            content::BlobFault,
            ctr::docker::{self, NAMESPACE},
            records::CRI_NAMESPACE,
        },
        evidence::roots::{Root, RootCause},
        inventory::{ContainerId, Image, Inventory},
    },
};

const CREATE_AGAIN: &str = "docker compose up --force-recreate, or docker rm --force and docker run; \
    this deletes what the containers wrote outside volumes";

pub(super) fn for_blob(inventory: &Inventory, problem: &BlobProblem) -> Option<String> {
    if problem.namespace.as_deref() != Some(NAMESPACE)
        || matches!(problem.fault, BlobFault::Unreadable(_))
    {
        return None;
    }
    let has_blob = |image: &&Image| {
        let layers = image.content.layers.iter().map(|layer| &layer.blob);
        layers.chain(&image.content.documents).any(|blob| blob.digest == problem.blob.digest)
    };
    let mut names = BTreeSet::new();
    for image in inventory.images.values().iter().filter(has_blob) {
        if image.namespace == NAMESPACE {
            // Docker's name for an image with no tag is not one that its commands take.
            let own = image.records.iter().map(|record| &record.name);
            names.extend(own.map(|name| name.trim_start_matches("moby-dangling@")));
        }
    }
    let remove = Command::new("docker image rm").args(names);
    Some(format!(
        "imgverify repair with --fetch or --against ARCHIVE; or {remove}, and then docker pull or docker load"
    ))
}

pub(super) fn for_container(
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
            CREATE_AGAIN.into()
        }
        ContainerProblem::CreatedInFuture | ContainerProblem::OlderThan(_) => {
            "start Docker only after the clock is set".into()
        }
    })
}

pub(super) fn for_start(inventory: &Inventory, problem: &StartProblem) -> Option<String> {
    if !is_of_docker(inventory) {
        return None;
    }
    match problem {
        StartProblem::OwnLayer(_)
        | StartProblem::LockedOut { root: Root { cause: RootCause::Past, .. }, .. } => {
            Some(CREATE_AGAIN.into())
        }
        StartProblem::Mended { .. } => Some("start it again with docker start".into()),
        _ => None,
    }
}

pub(super) fn for_store(inventory: &Inventory, problem: &StoreProblem) -> Option<String> {
    let StoreProblem::ImageMissing { name, found_in, .. } = problem else { return None };
    let ctr = &inventory.runtime.ctr;
    let fix = match found_in.as_deref() {
        Some(NAMESPACE) if inventory.scope.namespaces.contains(CRI_NAMESPACE) => {
            let import = ctr.namespace(CRI_NAMESPACE).literal("images import -");
            Command::new("docker save").arg(name).pipe(import).to_string()
        }
        _ if !is_of_docker(inventory) => return None,
        Some(holder) => {
            let export = ctr.namespace(holder).literal("images export -").arg(name);
            export.pipe(Command::new("docker load")).to_string()
        }
        None => format!("{}, or docker load", Command::new("docker pull").arg(name)),
    };
    Some(fix)
}

/// Whether Docker, and not Kubernetes, runs the containers that are checked.
fn is_of_docker(inventory: &Inventory) -> bool {
    let namespaces = &inventory.scope.namespaces;
    namespaces.contains(NAMESPACE) && !namespaces.contains(CRI_NAMESPACE)
}
