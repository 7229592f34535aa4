//! What to get from another node, for the damage that has no source.

use std::{cmp::Reverse, collections::BTreeMap};

use imgverify_core::{
    checks::{
        problem::Kind,
        snapshots::findings::SnapshotProblem,
        starts::findings::{Compared, StartProblem},
    },
    inventory::{ImageId, Inventory},
    scan::Scan,
};
use imgverify_engine::{
    Run,
    oci::name::Reference,
    report::{repair::Advice, text},
};

use super::{Lost, accepted::Accepted};

/// A few small images that together hold all that is lacking.
pub(super) fn needed_images(scan: &Scan, run: &Run, lost: &Lost) -> Vec<ImageId> {
    let inventory = &scan.inventory;
    // For each thing that is lacking, the images of which any one would do.
    let mut choices: Vec<_> = lost.blobs.iter().map(|blob| blob.images.clone()).collect();
    choices.extend(lost.snapshots.iter().map(|id| inventory.snapshots[*id].images.clone()));
    let accepted = Accepted::new(scan, run);
    for problem in scan.problems.iter().filter(|problem| lacks_layer(&problem.kind)) {
        let images = problem.images(inventory);
        let error = problem.kind.advice(inventory);
        if error.is_some_and(|(code, _)| !accepted.for_all(code, &images)) {
            choices.push(images);
        }
    }

    let size = |id: ImageId| {
        let blobs = inventory.images[id].content.blobs();
        blobs.fold(0u64, |sum, blob| sum.saturating_add(blob.size))
    };
    let mut needed = Vec::new();
    loop {
        let mut counts: BTreeMap<ImageId, usize> = BTreeMap::new();
        for image in choices.iter().flatten() {
            *counts.entry(*image).or_default() += 1;
        }
        let best = counts.into_iter().min_by_key(|(id, count)| (Reverse(*count), size(*id)));
        let Some((best, _)) = best else { return needed };
        choices.retain(|images| !images.contains(&best));
        needed.push(best);
    }
}

/// Whether it shows damage in a snapshot that there was no layer to compare with.
fn lacks_layer(kind: &Kind) -> bool {
    matches!(
        kind,
        Kind::Snapshot(_, SnapshotProblem::Shrunk { .. } | SnapshotProblem::Emptied { .. })
            | Kind::Start(StartProblem::Fails(_, Compared::Uncompared))
    )
}

pub(super) fn advice(inventory: &Inventory, needed: &[ImageId]) -> Option<Advice> {
    if needed.is_empty() {
        return None;
    }
    let mut names = Vec::from_iter(needed.iter().map(|id| name(inventory, *id)));
    names.sort();
    names.dedup();
    let problem =
        "another node can supply the bytes that this one lacks; put its name in place of peer";
    let step = inventory.runtime.invocation.with_peer(&names);
    Some(Advice::new(problem.into(), vec![step.to_string()]))
}

/// A tag, or else the id. ssh hands it to a second shell, so it must need no quotes.
fn name(inventory: &Inventory, id: ImageId) -> String {
    let image = &inventory.images[id];
    let is_plain_tag = |name: &String| {
        let has_tag = Reference::parse(name).is_some_and(|own| own.tag.is_some());
        has_tag && text::shell(name) == *name && !name.starts_with('-')
    };
    image.names().into_iter().find(is_plain_tag).unwrap_or(image.content.id.to_string())
}
