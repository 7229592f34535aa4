//! Finds the good bytes for the steps that are chosen.

use std::collections::BTreeSet;

use imgverify_core::{
    containerd::Containerd, diff::difference::Remedy, evidence::blobs::Blobs, scan::Scan,
    settings::Settings, supply::files::WantedFile,
};
use imgverify_engine::{Digest, Result, Run, rootfs::tree::EntryId, source::LayerSource};

use super::{Lost, Wanted, blobs, fit::Chosen};
use crate::plan::work::{FileCopy, SnapshotJob};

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
        let mut diff_ids = BTreeSet::new();
        for (job, chosen) in wanted.snapshots.iter().zip(&chosen.changes) {
            diff_ids.extend(bodies(scan, job, chosen).map(|body| body.layer));
        }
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
        for (position, chosen) in chosen.changes.iter().enumerate().rev() {
            let bodies: Vec<_> = bodies(scan, &wanted.snapshots[position], chosen)
                .filter(|body| scan.evidence.layers.copy_of(body.layer).is_none())
                .collect();
            if !bodies.is_empty()
                && !self.find_files(scan, &mut wanted.snapshots[position], bodies)?
            {
                lost.snapshots.push(wanted.snapshots.remove(position).snapshot);
                found_all = false;
            }
        }
        Ok(found_all)
    }

    /// Looks for `bodies` in the snapshots of other stores, and says whether `job` has them all.
    fn find_files(&self, scan: &Scan, job: &mut SnapshotJob, bodies: Vec<Body>) -> Result<bool> {
        if self.settings.neighbours.is_empty() {
            return Ok(false);
        }
        let mut lacking = Vec::new();
        for Body { entry, layer, path } in bodies {
            let size = job.tree.entry(entry).size;
            match scan.evidence.layers.hash_of(layer, entry.index) {
                Some(hash) => lacking.push((entry, WantedFile { path, size, hash })),
                None if size == 0 => drop(job.files.insert(entry, FileCopy::Empty)),
                None => return Ok(false),
            }
        }
        for neighbour in &self.settings.neighbours {
            lacking.retain(|(entry, _)| !job.files.contains_key(entry));
            let wanted = Vec::from_iter(lacking.iter().map(|(_, file)| file));
            let found = neighbour.directories()?.find(self.run, &wanted)?;
            for ((entry, wanted), file) in lacking.iter().zip(found) {
                if let Some(file) = file {
                    let (hash, source) = (wanted.hash, neighbour.describe());
                    job.files.insert(*entry, FileCopy::Found { file, hash, source });
                }
            }
        }
        Ok(lacking.iter().all(|(entry, _)| job.files.contains_key(entry)))
    }
}

/// A file that a job restores.
struct Body {
    entry: EntryId,
    /// The diff ID of the layer that holds it.
    layer: Digest,
    path: Vec<u8>,
}

/// The files that the `chosen` changes of `job` restore.
fn bodies(
    scan: &Scan,
    job: &SnapshotJob,
    chosen: &Option<Vec<bool>>,
) -> impl Iterator<Item = Body> {
    let chain = scan.inventory.diff_ids(job.snapshot);
    let changes = job.changes.iter().zip(chosen.iter().flatten());
    changes.filter_map(move |((path, remedy), is_chosen)| {
        if !*is_chosen || *remedy != Remedy::Restore {
            return None;
        }
        let entry = job.body(path)?;
        Some(Body { entry, layer: chain[usize::from(entry.layer)], path: path.to_vec() })
    })
}
