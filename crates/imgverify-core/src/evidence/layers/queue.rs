//! The layers of a scan, which are read a few at a time.

use std::collections::{BTreeMap, BTreeSet};

use imgverify_engine::{Digest, Result};

use super::{
    Bodies, LayerReader, Layers, holders,
    needed::{self, Needed},
    own_blobs::{self, RecordedBlob},
};
use crate::{
    evidence::{context::Context, files::Files, history::Skipped},
    inventory::{SnapshotId, Table},
};

pub(crate) struct LayerQueue<'a> {
    reader: LayerReader<'a>,
    skipped: &'a Skipped,
    needed: Needed,
    /// The node's blobs that have the right size, and have not been hashed yet.
    unread: BTreeMap<Digest, RecordedBlob>,
    /// The digests and diff IDs of those that have been, and are intact layers.
    intact: Vec<(Digest, Digest)>,
}

impl<'a> LayerQueue<'a> {
    /// Checks the sizes of the blobs, and takes from the cache what it has.
    pub(crate) fn new(
        context: &'a Context<'a>,
        files: &'a Table<SnapshotId, Files>,
        skipped: &'a Skipped,
    ) -> Result<Self> {
        let needed = Needed::of(context.inventory, skipped);
        let mut reader = LayerReader {
            context,
            started: needed::started(context.inventory, files),
            holders: holders(context.inventory, files, skipped),
            layers: Layers::default(),
            bodies: Bodies::new(),
        };
        let mut unread = own_blobs::recorded_blobs(context, &mut reader.layers.invalid);
        unread.retain(|_, recorded| reader.has_right_size(recorded));
        if !context.inventory.scope.quick {
            reader.load_cached(&needed)?;
        }
        Ok(Self { reader, skipped, needed, unread, intact: Vec::new() })
    }

    pub(crate) fn layers(&self) -> &Layers {
        &self.reader.layers
    }

    pub(crate) fn parts(&mut self) -> (&Layers, &mut Bodies) {
        (&self.reader.layers, &mut self.reader.bodies)
    }

    pub(crate) fn into_parts(self) -> (Layers, Bodies) {
        (self.reader.layers, self.reader.bodies)
    }

    /// About how much of the node's blobs is still to be read.
    pub(crate) fn unread_bytes(&self) -> u64 {
        let blobs = self.unread.values().map(|recorded| &recorded.blob);
        let unskipped = blobs.filter(|blob| !self.skipped.blobs.contains(&blob.digest));
        unskipped.fold(0, |sum, blob| sum.saturating_add(blob.size))
    }

    /// Reads the blobs that the node's manifests name for the layers `diff_ids`.
    pub(crate) fn read_blobs_of(&mut self, diff_ids: &BTreeSet<Digest>) -> Result<()> {
        let is_wanted = |_: &Digest, recorded: &mut RecordedBlob| {
            recorded.diff_id.is_some_and(|diff_id| diff_ids.contains(&diff_id))
        };
        let blobs = self.unread.extract_if(.., is_wanted).collect();
        self.read_blobs(&blobs)
    }

    /// Reads the other blobs, and gets the layers that are still lacking from elsewhere.
    pub(crate) fn read_rest(&mut self) -> Result<()> {
        let inventory = self.reader.context.inventory;
        if inventory.scope.quick {
            return Ok(());
        }
        let blobs = std::mem::take(&mut self.unread);
        self.read_blobs(&blobs)?;
        let mut lacking = self.needed.listed.clone();
        lacking.retain(|diff_id| !self.reader.layers.good.contains_key(diff_id));
        self.reader.read_elsewhere(lacking, &self.intact, &self.skipped.absent_layers)?;
        self.reader.add_headers()
    }

    fn read_blobs(&mut self, blobs: &BTreeMap<Digest, RecordedBlob>) -> Result<()> {
        let intact = self.reader.read_own_blobs(blobs, &self.needed, self.skipped)?;
        self.reader.check_against_manifests(&intact)?;
        self.intact.extend(intact.values().filter_map(|scan| Some((scan.digest, scan.diff_id?))));
        Ok(())
    }
}
