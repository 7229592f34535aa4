//! Snapshots that could not be compared with their layers: why, and whether they have shrunk.

use std::path::Path;

use super::{Scan, Snapshot};
use crate::{
    Code, Result,
    node::{
        disk::{self, Folder},
        snapshot::usage,
    },
    parallel,
    report::Draft,
    text,
};

impl Scan<'_> {
    /// Says why each of these snapshots was not compared, and checks what can be checked without its layer.
    pub(super) fn check_uncompared(&mut self, indices: &[usize]) -> Result<()> {
        let shrunk =
            parallel::map(
                self.run,
                indices,
                |index| Ok(self.check_usage(&self.snapshots[*index])),
            )?;
        for (index, shrunk) in indices.iter().zip(shrunk) {
            let snapshot = &self.snapshots[*index];
            let gap = self
                .coverage_gap(*index)
                .filter(|_| !self.settings.quick && snapshot.files.is_some());
            let users = snapshot.users.clone();
            shrunk.into_iter().chain(gap).for_each(|draft| self.claim(draft, users.clone()));
        }
        Ok(())
    }

    fn coverage_gap(&self, index: usize) -> Option<Draft> {
        let snapshot = &self.snapshots[index];
        let recorded = |layer: &crate::image::Layer| {
            self.records.namespaces[&snapshot.namespace].content.contains_key(&layer.blob.digest)
        };
        let mut lacking = snapshot
            .layers
            .iter()
            .filter(|layer| !self.references.contains_key(&layer.diff_id))
            .peekable();
        if lacking.peek().is_none() && self.ancestry(index).all(|snapshot| snapshot.lost.is_none())
        {
            return Some(Draft::new(
                Code::Unverified,
                format!(
                    "the snapshot {} was not compared: its layers do not give a tree",
                    snapshot.key()
                ),
            ));
        }
        // A blob that is recorded and of no use has its own finding, as has a damaged database.
        lacking.any(|layer| !recorded(layer) && self.records.health.is_whole()).then(|| {
            let also = self.spare.supply.map(|supply| format!(", and {} does not hold them", supply.describe())).unwrap_or_default();
            Draft::new(Code::LayerDiscarded, format!("snapshots were not compared with their layers, which this node has discarded{also}"))
                .fix("supply the layers with --against ARCHIVE, or accept this with --allow layer-discarded")
        })
    }

    fn check_usage(&self, snapshot: &Snapshot) -> Option<Draft> {
        let (backend, layer) = (snapshot.backend.as_ref()?, snapshot.layers.last()?);
        let top = snapshot
            .files
            .as_ref()
            .filter(|files| matches!(files, Folder::Below(..)))?
            .locate(b"")?;
        let top = top.trim_end_matches('/');
        let name = format!("the snapshot of layer {}", layer.diff_id.short());
        let found = match usage::measure(Path::new(top)) {
            Ok(found) => found,
            Err(error) => return Some(disk::unreadable(&name, &error).location(top)),
        };
        let show = |bytes: u64, inodes: u64| {
            format!("{} in {}", text::count(bytes, "byte"), text::count(inodes, "inode"))
        };
        (found.bytes < backend.bytes || found.inodes < backend.inodes).then(|| {
            Draft::new(Code::SnapshotShrunk, format!("{name} is smaller than when it was unpacked"))
                .layer(layer.diff_id)
                .location(top)
                .expected(show(backend.bytes, backend.inodes))
                .found(show(found.bytes, found.inodes))
                .fix("compare it in full: without --quick, and with --against ARCHIVE if the layer is discarded")
        })
    }
}
