//! Whether the expected images and the sandbox image are present, under names that a pod can use.

pub mod findings;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use imgverify_engine::oci::name;

use self::findings::NameProblem;
use super::problem::{Kind, Problem};
use crate::{
    evidence::Evidence,
    inventory::{ImageId, Inventory, records::CRI_NAMESPACE},
};

pub(crate) fn check(inventory: &Inventory, _: &Evidence) -> Vec<Problem> {
    let mut problems = expected_images(inventory);
    problems.extend(unreachable_names(inventory));
    problems.extend(sandbox_image(inventory));
    problems
}

fn expected_images(inventory: &Inventory) -> Vec<Problem> {
    let scope = &inventory.scope;
    let mut present = BTreeSet::new();
    for namespace in &scope.namespaces {
        // Where Kubernetes is in use, only its own namespace can serve a pod.
        if namespace == CRI_NAMESPACE || !scope.namespaces.contains(CRI_NAMESPACE) {
            present.extend(inventory.image_names(namespace));
        }
    }
    present.extend(inventory.images.values().iter().map(|image| image.content.id.to_string()));

    let mut problems = Vec::new();
    for name in scope.expected.iter().filter(|name| !present.contains(*name)) {
        let mut namespaces = inventory.records.namespaces.iter();
        let holder = namespaces.find(|(_, own)| own.images.iter().any(|image| image.name == *name));
        problems.push(Problem::of_node(Kind::Name(NameProblem::Missing {
            name: name.clone(),
            present: present.clone(),
            found_in: holder.map(|(namespace, _)| namespace.clone()),
        })));
    }
    problems
}

fn unreachable_names(inventory: &Inventory) -> Vec<Problem> {
    let mut by_id: BTreeMap<_, Vec<ImageId>> = BTreeMap::new();
    for (id, image) in inventory.images.iter() {
        if image.namespace == CRI_NAMESPACE && image.content.artifact.is_none() {
            by_id.entry(image.content.id).or_default().push(id);
        }
    }
    let mut problems = Vec::new();
    for images in by_id.into_values() {
        let mut tags: Vec<_> = images.iter().flat_map(|id| inventory.images[*id].names()).collect();
        // An image that has lost its tag to a newer one keeps only such names, and that is normal.
        tags.retain(|name| !name.contains("sha256:"));
        if !tags.is_empty() && !name::is_reachable(&tags) {
            problems.push(Problem::of_images(images, Kind::Name(NameProblem::Unreachable(tags))));
        }
    }
    problems
}

fn sandbox_image(inventory: &Inventory) -> Option<Problem> {
    let scope = &inventory.scope;
    let leaves_out_cri = scope.some_namespaces && !scope.namespaces.contains(CRI_NAMESPACE);
    if scope.some_images || leaves_out_cri {
        return None;
    }
    let name = inventory.runtime.sandbox_image.as_ref()?;
    if inventory.image_names(CRI_NAMESPACE).contains(name) {
        return None;
    }
    Some(Problem::of_node(Kind::Name(NameProblem::SandboxImageMissing(name.clone()))))
}
