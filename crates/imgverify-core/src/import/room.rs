//! Whether an import fits, and whether the kubelet then deletes images.

use std::collections::HashSet;

use imgverify_engine::{
    Result, Run,
    source::{self, Incoming},
};

use super::{Site, estimate::Estimate, findings::ImportProblem, names};
use crate::{
    checks::host,
    containerd::{Containerd, thresholds::Thresholds},
    host::space::Amount,
    inventory::{ImageId, records::CRI_NAMESPACE},
    settings::Settings,
};

pub(super) fn check(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    site: &Site,
    incoming: &Incoming,
    estimate: &Estimate,
) -> Result<Vec<ImportProblem>> {
    let mut problems = Vec::new();
    for need in &estimate.needs {
        let (space, peak) = (need.filesystem.space, need.peak());
        if space.is_below(peak.bytes, peak.inodes) {
            let folder = need.filesystem.folder.clone();
            problems.push(ImportProblem::NoRoom { folder, space, needed: peak });
        }
    }
    if !problems.is_empty() {
        return Ok(problems);
    }

    // The kubelet watches the filesystem of the snapshots, and can look while the import runs.
    let need = &estimate.needs[0];
    let (folder, mut space, peak) =
        (need.filesystem.folder.clone(), need.filesystem.space, need.peak());
    let less = |amount: Amount, used| Amount { free: amount.free.saturating_sub(used), ..amount };
    (space.bytes, space.inodes) = (less(space.bytes, peak.bytes), less(space.inodes, peak.inodes));
    if site.namespace != CRI_NAMESPACE {
        if host::is_low(space.bytes) {
            problems.push(ImportProblem::Fills {
                folder,
                space,
                passed: Vec::new(),
                at_risk: Vec::new(),
            });
        }
        return Ok(problems);
    }
    let (thresholds, unread) = Thresholds::read(containerd);
    problems.extend(unread.into_iter().map(ImportProblem::ThresholdsUnread));
    let passed = thresholds.passed(&space);
    if !passed.is_empty() {
        problems.push(ImportProblem::Fills {
            folder,
            space,
            passed,
            at_risk: at_risk(settings, run, site, incoming, estimate.replaces_archive)?,
        });
    }
    Ok(problems)
}

/// A name of each image that the kubelet may delete, and that no archive at hand would bring back.
///
/// k3s pins what its images folder holds, anew at each start. So neither the pins nor that folder
/// can be relied on if one of its archives is replaced.
fn at_risk(
    settings: &Settings,
    run: &Run,
    site: &Site,
    incoming: &Incoming,
    replaces_archive: bool,
) -> Result<Vec<String>> {
    let inventory = &site.inventory;
    let is_spared = |id: &ImageId| {
        if replaces_archive { inventory.is_sandbox_image(*id) } else { inventory.is_pinned(*id) }
    };
    let mut idle = names::idle(site, incoming);
    idle.retain(|_, images| !images.iter().any(is_spared));

    let mut archived = HashSet::new();
    if !replaces_archive && !idle.is_empty() {
        for archives in &settings.own_archives {
            archived.extend(archives.diff_ids(&source::empty_request(run))?);
        }
    }
    let mut at_risk = Vec::new();
    for images in idle.into_values() {
        let layers = &inventory.images[images[0]].content.layers;
        if layers.is_empty() || !layers.iter().all(|layer| archived.contains(&layer.diff_id)) {
            let names = images.iter().flat_map(|id| inventory.images[*id].names());
            at_risk.extend(names.min_by_key(|name| (name.contains("sha256:"), name.clone())));
        }
    }
    at_risk.sort();
    Ok(at_risk)
}
