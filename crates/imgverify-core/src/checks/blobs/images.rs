//! Whether each image is valid, is for this machine, and can be unpacked here.

use imgverify_engine::{Severity, oci::image, report::Draft};
use imgverify_start::label;

use crate::{
    checks::problem::{Kind, Problem},
    evidence::Evidence,
    inventory::{Image, Inventory},
};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut findings = evidence.layers.invalid.clone();
    for (id, image) in inventory.images.iter() {
        for finding in &image.content.problems {
            if finding.is_of_platform() && evidence.starts.mislabelled.contains(&id) {
                let warning = label::warning(&image.content, &inventory.scope.platforms[0]);
                findings.extend(warning.map(|warning| (id, warning)));
            } else {
                findings.push((id, finding.clone()));
            }
        }
    }
    for (id, tree) in &evidence.trees.images {
        if let Err(Some(refusal)) = tree {
            findings.push((*id, image::Problem::clone(refusal)));
        }
        if inventory.runtime.is_rootless {
            let unmapped = unmapped_owners(&inventory.images[*id], evidence);
            findings.extend(unmapped.into_iter().map(|finding| (*id, finding)));
        }
    }
    findings
        .into_iter()
        .map(|(id, finding)| {
            Problem::of_image(id, Kind::worded(word(&finding, &inventory.images[id], evidence)))
        })
        .collect()
}

/// An image for another machine may be meant, if someone has unpacked it and an emulator can run it.
fn word(problem: &image::Problem, image: &Image, evidence: &Evidence) -> Draft {
    let is_emulated = image.is_unpacked() && !evidence.host.handlers.is_empty();
    if problem.is_of_platform() && is_emulated {
        return problem.word().severity(Severity::Warning);
    }
    problem.word()
}

/// A rootless daemon cannot unpack a layer with an owner that its namespace lacks.
fn unmapped_owners(image: &Image, evidence: &Evidence) -> Vec<image::Problem> {
    let mut findings = Vec::new();
    for layer in image.content.layers.iter().skip(image.unpacked_layers()) {
        if let Some(good) = evidence.layers.good.get(&layer.diff_id) {
            findings.extend(evidence.idmap.check_layer(layer, &good.listing));
        }
    }
    findings
}
