//! Finds the good bytes for the steps that are chosen.

use std::collections::BTreeSet;

use imgverify_core::{
    containerd::Containerd, diff::difference::Remedy, evidence::blobs::Blobs, scan::Scan,
    settings::Settings,
};
use imgverify_engine::{Digest, Result, Run};

use super::{Lost, Wanted, blobs, fit::Chosen};
use crate::plan::work::SnapshotJob;

pub(super) struct SourceFinder<'a> {
    containerd: &'a Containerd,
    settings: &'a Settings,
    run: &'a Run,
    /// The diff IDs that have been looked for.
    searched: BTreeSet<Digest>,
}

impl<'a> SourceFinder<'a> {
    pub(super) fn new(containerd: &'a Containerd, settings: &'a Settings, run: &'a Run) -> Self {
        Self { containerd, settings, run, searched: BTreeSet::new() }
    }

    /// Says whether all that is `chosen` has a source. What has none moves from `wanted` to `lost`.
    pub(super) fn find_all(
        &mut self,
        scan: &mut Scan,
        wanted: &mut Wanted,
        chosen: &Chosen,
        lost: &mut Lost,
    ) -> Result<bool> {
        let Self { containerd, settings, run, .. } = *self;
        let jobs = wanted.snapshots.iter().zip(&chosen.changes);
        let layers: Vec<_> = jobs.map(|(job, chosen)| layers_to_read(scan, job, chosen)).collect();
        let mut diff_ids: BTreeSet<_> = layers.iter().flatten().copied().collect();
        for position in &chosen.blobs {
            diff_ids.extend(wanted.blobs[*position].diff_id(scan));
        }
        diff_ids.retain(|diff_id| self.searched.insert(*diff_id));
        scan.find_copies(containerd, settings, run, diff_ids)?;

        let sources = Blobs { root: &containerd.root, sources: &settings.against, run };
        let mut blobs = Vec::new();
        for (position, damaged) in wanted.blobs.iter_mut().enumerate() {
            if chosen.blobs.contains(&position) {
                blobs.push(damaged);
            }
        }
        blobs::find_sources(scan, sources, blobs.into_iter())?;

        let mut found_all = true;
        for position in chosen.blobs.iter().rev() {
            if !wanted.blobs[*position].has_source() {
                lost.blobs.push(wanted.blobs.remove(*position));
                found_all = false;
            }
        }
        for (position, layers) in layers.iter().enumerate().rev() {
            if layers.iter().any(|diff_id| scan.evidence.layers.copy_of(*diff_id).is_none()) {
                lost.snapshots.push(wanted.snapshots.remove(position).snapshot);
                found_all = false;
            }
        }
        Ok(found_all)
    }
}

/// The diff IDs of the layers that hold the files which the `chosen` changes of `job` restore.
fn layers_to_read(scan: &Scan, job: &SnapshotJob, chosen: &Option<Vec<bool>>) -> BTreeSet<Digest> {
    let chain = scan.inventory.diff_ids(job.snapshot);
    let mut diff_ids = BTreeSet::new();
    for ((path, remedy), is_chosen) in job.changes.iter().zip(chosen.iter().flatten()) {
        if *is_chosen && *remedy == Remedy::Restore {
            diff_ids.extend(job.body(path).map(|body| chain[usize::from(body.layer)]));
        }
    }
    diff_ids
}
