//! Whether each container was made from the image that its tag names now, and that is expected.

use std::collections::HashMap;

use imgverify_engine::oci::name::{self, Reference};

use super::findings::ContainerProblem;
use crate::{
    checks::problem::{Kind, Problem},
    evidence::Evidence,
    inventory::{Container, Image, Inventory},
};

/// By repository, the expected names.
type Expected = HashMap<String, Vec<String>>;
/// By namespace and normalised name, the images that can run here.
type Tagged<'a> = HashMap<(&'a str, String), Vec<&'a Image>>;

pub(crate) fn check(inventory: &Inventory, _: &Evidence) -> Vec<Problem> {
    let mut expected = Expected::new();
    for name in &inventory.scope.expected {
        if let Some(reference) = Reference::parse(name) {
            expected.entry(reference.repository).or_default().push(name.clone());
        }
    }
    let mut tagged = Tagged::new();
    for image in inventory.images.values() {
        if image.content.config.is_none() || image.content.foreign {
            continue;
        }
        for record in &image.records {
            tagged
                .entry((&image.namespace, name::normalise(&record.name)))
                .or_default()
                .push(image);
        }
    }

    let mut problems = Vec::new();
    for (id, container) in inventory.containers.iter().filter(|(_, own)| own.is_current()) {
        let Some(own) = Reference::parse(&container.image_name) else { continue };
        let problem = unexpected_tag(inventory, &expected, container, &own)
            .or_else(|| moved_tag(inventory, &tagged, container));
        problems.extend(problem.map(|own| Problem::of_container(id, Kind::Container(id, own))));
    }
    problems
}

fn unexpected_tag(
    inventory: &Inventory,
    expected: &Expected,
    container: &Container,
    own: &Reference,
) -> Option<ContainerProblem> {
    own.tag.as_ref()?;
    let expected = expected.get(&own.repository)?;
    // An image can have several tags, and the record holds only one of them.
    let mut names = container.image.map(|id| inventory.images[id].names()).unwrap_or_default();
    names.push(own.to_string());
    if expected.iter().any(|name| names.contains(name)) {
        return None;
    }
    Some(ContainerProblem::UnexpectedTag { expected: expected.clone() })
}

fn moved_tag(
    inventory: &Inventory,
    tagged: &Tagged<'_>,
    container: &Container,
) -> Option<ContainerProblem> {
    let images = tagged.get(&(&*container.namespace, name::normalise(&container.image_name)))?;
    if images.iter().any(|image| may_be_made_from(inventory, container, image)) {
        return None;
    }
    Some(ContainerProblem::TagMoved { now: images.first()?.content.id })
}

fn may_be_made_from(inventory: &Inventory, container: &Container, image: &Image) -> bool {
    if let Some(id) = container.details.image_id {
        let mut targets = image.records.iter().map(|record| record.target.sha256());
        return id == image.content.id || targets.any(|target| target == Some(id));
    }
    let (Some(own), Some(top)) = (&container.snapshot, image.content.layers.last()) else {
        return true;
    };
    let namespace = inventory.namespace(&container.namespace);
    let chain: Vec<_> =
        namespace.ancestry(&own.snapshotter, &own.key).map(|(key, _)| key).collect();
    chain.is_empty() || chain.contains(&&*top.chain_id.to_string())
}
