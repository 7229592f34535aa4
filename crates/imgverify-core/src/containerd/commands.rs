//! The `ctr` and `docker` commands that a user is told to run.
//!
//! Docker keeps records of its own beside containerd's, which `ctr` would go behind. So what is in
//! its namespace is changed with `docker`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use imgverify_engine::{
    Digest,
    report::{Container, command::Command, text},
};

use super::{Containerd, docker};
use crate::inventory::{ImageId, Inventory, inferred::ImageName, records::CRI_NAMESPACE};

pub(crate) const CREATE_AGAIN_WITH_DOCKER: &str = "keep what the containers wrote outside volumes with docker cp, as the next step deletes it; \
    then docker compose up --force-recreate, or docker rm --force and docker run";

/// Whether Docker, and not Kubernetes, runs the containers that are checked.
pub(crate) fn checks_only_docker(inventory: &Inventory) -> bool {
    let namespaces = &inventory.scope.namespaces;
    namespaces.contains(docker::NAMESPACE) && !namespaces.contains(CRI_NAMESPACE)
}

fn ctr(inventory: &Inventory, namespace: &str, verb: &'static str) -> Command {
    let runtime = &inventory.runtime;
    ctr_at(runtime.client.as_deref(), runtime.socket.as_deref(), namespace, verb)
}

fn ctr_at(
    client: Option<&Path>,
    socket: Option<&Path>,
    namespace: &str,
    verb: &'static str,
) -> Command {
    let mut ctr = client.map_or(Command::new("ctr"), Command::program);
    // k0s has it built in.
    if client.is_some_and(|program| !program.ends_with("ctr")) {
        ctr = ctr.literal("ctr");
    }
    // A host can have several daemons with images of the same names.
    if let Some(socket) = socket {
        ctr = ctr.literal("-a").path(socket);
    }
    ctr.literal("-n").arg(namespace).literal(verb)
}

fn with_daemon(inventory: &Inventory, command: &Command) -> String {
    if inventory.runtime.is_running {
        return command.to_string();
    }
    format!("once this store's containerd runs: {command}")
}

/// Only for a blob that has no file: containerd collects all that only a removed blob refers to.
pub(crate) fn remove_blob(inventory: &Inventory, namespace: &str, digest: Digest) -> String {
    with_daemon(inventory, &ctr(inventory, namespace, "content rm").arg(digest.to_string()))
}

pub(crate) fn remove_snapshot(
    inventory: &Inventory,
    namespace: &str,
    snapshotter: &str,
    key: &str,
) -> String {
    if docker::owns(namespace)
        && let Some(container) = docker::container_of(key)
    {
        return remove_with_docker([container]);
    }
    let snapshots = ctr(inventory, namespace, "snapshots --snapshotter").arg(snapshotter);
    let remove = with_daemon(inventory, &snapshots.literal("rm").arg(key));
    // Any other key than a chain ID is a container's or a build's own.
    if key.parse::<Digest>().is_ok() {
        return remove;
    }
    format!("first copy any directory with no record that you need, as this deletes them: {remove}")
}

/// Docker's leases that are no container's are those of its builds.
pub fn remove_lease(inventory: &Inventory, namespace: &str, id: &str) -> String {
    if docker::owns(namespace) {
        return Command::new("docker builder prune --all").to_string();
    }
    with_daemon(inventory, &ctr(inventory, namespace, "leases rm --sync").arg(id))
}

pub(crate) fn remove_with_docker<'a>(containers: impl IntoIterator<Item = &'a str>) -> String {
    let command = Command::new("docker rm --force").args(containers);
    format!(
        "this deletes what these containers wrote outside volumes, so first keep what you need with docker cp: {command}"
    )
}

pub(crate) fn pull_with_docker(name: &str) -> String {
    format!("{}, or docker load", Command::new("docker pull").arg(name))
}

/// Copies the image `name` from one namespace to another.
pub(crate) fn copy_image(inventory: &Inventory, name: &str, from: &str, to: &str) -> String {
    let export = ctr(inventory, from, "images export -").arg(name);
    let import = ctr(inventory, to, "images import -");
    if docker::owns(from) && inventory.scope.namespaces.contains(CRI_NAMESPACE) {
        Command::new("docker save").arg(name).pipe(import).to_string()
    } else if checks_only_docker(inventory) {
        export.pipe(Command::new("docker load")).to_string()
    } else {
        with_daemon(inventory, &export.pipe(import))
    }
}

/// Gives `image` the name that the user puts in the place of `NAME`.
pub fn tag_image(containerd: &Containerd, image: &ImageName) -> Command {
    let tag = if docker::owns(&image.namespace) {
        Command::new("docker tag").arg(image.name.trim_start_matches("moby-dangling@"))
    } else {
        let (client, socket) = (containerd.client(), containerd.socket());
        ctr_at(client.as_deref(), Some(&socket), &image.namespace, "images tag").arg(&image.name)
    };
    tag.literal("NAME")
}

/// Saves `images`, which are all in `namespace`.
pub fn save_images(
    inventory: &Inventory,
    namespace: &str,
    images: &[ImageId],
    file: &Path,
) -> Command {
    let save = if docker::owns(namespace) {
        Command::new("docker save -o")
    } else {
        // On a busy machine, `ctr images export` can leave a short file and exit 0.
        inventory.runtime.invocation.export(namespace).literal("--output")
    };
    save.path(file).args(names(inventory, namespace, images))
}

pub fn load_images(inventory: &Inventory, namespace: &str, file: &Path) -> Command {
    if docker::owns(namespace) {
        return Command::new("docker load -i").path(file);
    }
    // The snapshotter unpacks each image when a container first needs it.
    ctr(inventory, namespace, "images import --no-unpack").path(file)
}

/// Removes `images`, which are all in `namespace`.
pub fn remove_images(inventory: &Inventory, namespace: &str, images: &[ImageId]) -> Command {
    let remove = if docker::owns(namespace) {
        Command::new("docker image rm")
    } else {
        ctr(inventory, namespace, "images rm --sync")
    };
    remove.args(names(inventory, namespace, images))
}

fn names<'a>(inventory: &'a Inventory, namespace: &str, images: &[ImageId]) -> BTreeSet<&'a str> {
    let records = images.iter().flat_map(|id| &inventory.images[*id].records);
    let names = records.map(|record| record.name.as_str());
    if !docker::owns(namespace) {
        return names.collect();
    }
    // Docker's name for an image with no tag is not one that its commands take.
    names.map(|name| name.trim_start_matches("moby-dangling@")).collect()
}

/// The steps that run `command` while `containers` are stopped. Only Docker's can be started again.
pub fn while_stopped(
    namespace: &str,
    containers: &[Container],
    command: &Command,
) -> Option<Vec<String>> {
    if !docker::owns(namespace) {
        return None;
    }
    let names: Vec<_> =
        containers.iter().filter_map(|own| own.name.as_ref().or(own.id.as_ref())).collect();
    let stop = Command::new("docker stop").args(&names);
    Some(vec![
        format!("a container that was run with --rm loses its own files when it stops: {stop}"),
        command.to_string(),
        Command::new("docker start").args(&names).to_string(),
    ])
}

/// The steps that remove the containers and leases which hold a snapshot.
pub fn release(
    inventory: &Inventory,
    namespace: &str,
    containers: Vec<Container>,
    leases: &[&str],
) -> Vec<String> {
    if docker::owns(namespace) {
        return release_with_docker(containers, leases);
    }
    let ctr = |verb| ctr(inventory, namespace, verb);
    let (pods, others): (Vec<_>, Vec<_>) =
        containers.into_iter().partition(|container| container.pod.is_some());
    let mut steps = Vec::new();
    if !pods.is_empty() {
        steps.push(format!(
                "keep these off the node until `{}` drops them, which deletes their emptyDir volumes and what they wrote outside volumes: {}",
                ctr("containers ls"),
                text::some_of(pods, usize::MAX)
            ));
    }
    let others: BTreeSet<_> = others.into_iter().filter_map(|container| container.id).collect();
    if !others.is_empty() {
        steps.push(format!(
                "stop these, and copy what you need from them, as this deletes what they wrote outside volumes: {}",
                ctr("containers rm").args(others)
            ));
    }
    let leases = BTreeSet::from_iter(leases);
    if !leases.is_empty() {
        steps.push(format!(
                "this deletes whatever only these leases keep, such as a build's or a container's files: {}",
                ctr("leases rm").args(leases)
            ));
    }
    steps
}

/// A stopped container of Docker's has no record in containerd, only a lease with its id.
fn release_with_docker(holders: Vec<Container>, leases: &[&str]) -> Vec<String> {
    // Each by its id, with the name that `docker ps` shows.
    let mut containers = BTreeMap::new();
    for container in holders {
        if let Some(id) = container.id {
            containers.insert(id.clone(), container.name.unwrap_or(id));
        }
    }
    let mut has_other_leases = false;
    for lease in leases {
        match docker::container_of(lease) {
            Some(container) => {
                containers.entry(container.into()).or_insert_with(|| container.into());
            }
            None => has_other_leases = true,
        }
    }
    let mut steps = Vec::new();
    if !containers.is_empty() {
        steps.push(remove_with_docker(containers.values().map(String::as_str)));
    }
    if has_other_leases {
        steps.push("this deletes the build cache: docker builder prune --all --force".into());
    }
    steps
}
