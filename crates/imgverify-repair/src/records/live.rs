//! The one cure that a running daemon allows: it unpacks a layer again once its stale record is gone.

use std::path::Path;

use imgverify_core::{
    containerd::{
        Containerd,
        rebuild::{Rebuilt, Survey},
    },
    evidence::blobs::{BlobCopy, Blobs},
};
use imgverify_engine::{
    Digest, Result, Run,
    report::repair::{Action, Step},
};

/// Removes the records of the layers that their snapshotter has lost, if containerd can unpack
/// them all again and nothing else is lost by it. Says whether it did.
pub(super) fn remove_stale_layers(
    containerd: &Containerd,
    survey: &Survey,
    rebuilt: &Rebuilt,
    run: &Run,
    done: &mut Vec<Step>,
) -> Result<bool> {
    let Some(stale) = survey.stale_layers(containerd, rebuilt)? else { return Ok(false) };
    let copies: Vec<_> =
        stale.iter().map(|layer| BlobCopy::Node { digest: layer.blob, size: layer.size }).collect();
    let blobs = Blobs { root: &containerd.root, sources: &[], run };
    let scans = blobs.read_each(&copies, |position, pass, bytes| {
        Ok(copies[position].accept(pass.scan(bytes, None)?))
    })?;
    for (layer, scan) in stale.iter().zip(scans) {
        if !scan.is_ok_and(|scan| scan.diff_id == Some(layer.diff_id) && scan.listing.is_ok()) {
            return Ok(false);
        }
    }
    survey.remove_layers(containerd, &stale)?;
    done.extend(steps(&rebuilt.meta.path, stale.iter().map(|layer| layer.diff_id)));
    Ok(true)
}

/// The steps that remove the records of these layers from the database `meta`.
pub(super) fn steps(meta: &Path, diff_ids: impl Iterator<Item = Digest>) -> Vec<Step> {
    let step = |diff_id| {
        let mut step = super::step(Action::RebuildRecords, meta);
        step.layer = Some(diff_id);
        step
    };
    diff_ids.map(step).collect()
}
