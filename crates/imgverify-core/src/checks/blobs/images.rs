//! Whether each image is valid, is for this machine, and can be unpacked here.

use imgverify_engine::oci::image;
use imgverify_start::platform;

use super::findings::ImageProblem;
use crate::{
    checks::problem::{Kind, Problem},
    evidence::Evidence,
    inventory::{Image, Inventory},
};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut found = evidence.layers.invalid.clone();
    for (id, image) in inventory.images.iter() {
        for problem in &image.content.problems {
            if problem.is_of_platform() && evidence.starts.mislabelled.contains(&id) {
                let warning = platform::warning(&image.content, &inventory.scope.platforms[0]);
                found.extend(warning.map(|warning| (id, warning)));
            } else {
                found.push((id, problem.clone()));
            }
        }
    }
    for (id, tree) in &evidence.trees.images {
        if let Err(Some(refusal)) = tree {
            found.push((*id, image::Problem::clone(refusal)));
        }
        if inventory.runtime.is_rootless {
            let unmapped = unmapped_owners(&inventory.images[*id], evidence);
            found.extend(unmapped.into_iter().map(|problem| (*id, problem)));
        }
    }
    let mut problems = Vec::new();
    for (id, problem) in found {
        let is_emulated = problem.is_of_platform()
            && inventory.images[id].is_unpacked()
            && !evidence.host.handlers.is_empty();
        let problem = ImageProblem { problem, is_emulated };
        problems.push(Problem::of_image(id, Kind::Image(problem.into())));
    }
    problems
}

/// A rootless daemon cannot unpack a layer with an owner that its namespace lacks.
fn unmapped_owners(image: &Image, evidence: &Evidence) -> Vec<image::Problem> {
    let mut found = Vec::new();
    for layer in image.content.layers.iter().skip(image.unpacked_layers()) {
        if let Some(good) = evidence.layers.good.get(&layer.diff_id) {
            found.extend(evidence.idmap.check_layer(layer, &good.listing));
        }
    }
    found
}
