//! Matches the images and pods that a user names.

use std::collections::{BTreeSet, HashSet};

use imgverify_engine::{Error, Result, oci::name, run::error};

use crate::inventory::{
    model::{Container, Image, Inventory, Scope},
    records::ImageRecord,
};

/// The shortest prefix of an image id that selects it.
const SHORT_ID: usize = 12;

pub(super) fn check_pods_exist(inventory: &Inventory, containers: &[Container]) -> Result<()> {
    for typed in &inventory.scope.pods {
        let exists = containers.iter().any(|container| container.is_in_pod(typed));
        if exists || inventory.is_inferred() {
            continue;
        }
        let mut known = BTreeSet::new();
        for label in containers.iter().map(|container| &container.details.label) {
            if let (Some(namespace), Some(pod)) = (&label.namespace, &label.pod) {
                known.insert(format!("{namespace}/{pod}"));
            }
        }
        let known = known.into_iter().collect();
        return Err(error::unknown("pod", typed.clone(), known));
    }
    Ok(())
}

/// The names and ids by which the containers of the named pods know their images.
pub(super) fn images_of_pods(scope: &Scope, containers: &[Container]) -> HashSet<String> {
    let mut names = HashSet::new();
    for container in containers.iter().filter(|container| scope.names_pod_of(container)) {
        names.insert(container.image_name.clone());
        names.extend(container.details.image_id.map(|id| id.to_string()));
    }
    names
}

pub(super) fn names_record(typed: &str, record: &ImageRecord) -> bool {
    // `docker images` gives the start of this digest as the image's id.
    let target = record.target.digest.trim_start_matches("sha256:");
    let is_docker_id = id_prefix(typed).is_some_and(|prefix| target.starts_with(prefix));
    is_docker_id || name::selects(typed, &record.name) || record.target.digest == typed
}

pub(super) fn names_image(typed: &str, image: &Image) -> bool {
    let is_id = id_prefix(typed).is_some_and(|prefix| image.content.id.hex().starts_with(prefix));
    is_id || image.records.iter().any(|record| names_record(typed, record))
}

/// The hex digits of `typed`, if it can be the start of an image id.
pub(super) fn id_prefix(typed: &str) -> Option<&str> {
    let hex = typed.strip_prefix("sha256:").unwrap_or(typed);
    if hex.len() >= SHORT_ID && hex.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        Some(hex)
    } else {
        None
    }
}

pub(super) fn unknown_image<'a>(
    typed: &str,
    records: impl Iterator<Item = &'a ImageRecord>,
) -> Error {
    let names = records.map(|record| record.name.clone());
    let tags: BTreeSet<_> = names.filter(|name| !name.contains("sha256:")).collect();
    error::unknown("image", typed, tags.into_iter().collect())
}
