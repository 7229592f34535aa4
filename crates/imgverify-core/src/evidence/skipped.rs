//! What a scan with `--new` need not check.

use std::collections::HashSet;

use imgverify_engine::Digest;

use crate::inventory::{ImageId, SnapshotId};

#[derive(Default)]
pub(crate) struct Skipped {
    pub(crate) snapshots: HashSet<SnapshotId>,
    pub(crate) blobs: HashSet<Digest>,
    /// Images that are not unpacked, and whose start has been checked on their layers.
    pub(crate) images: HashSet<ImageId>,
    /// By diff ID, the layers that the sources were searched for in vain.
    pub(crate) absent_layers: HashSet<Digest>,
}
