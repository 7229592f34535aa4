//! What applying layers may cost. A short path can imply thousands of directories, and one layer
//! can lie on many others, so the size of a tar says little about it.
//!
//! Costs count against [`Limit::Expansion`], as the bytes that the tree would take on a disk.

use std::cell::Cell;

use crate::{Limit, Run};

/// One block, for an entry.
pub(super) const ENTRY: u64 = 4096;
/// For a directory that a layer lists, implies or changes. In memory it is as large as 4 entries.
pub(super) const DIRECTORY: u64 = 4 * ENTRY;
/// For a name that is looked up in one layer.
pub(super) const LOOKUP: u64 = 256;
/// For a byte that is copied and kept in memory.
pub(super) const KEPT_BYTE: u64 = 32;

pub(super) struct Budget<'a> {
    left: Cell<u64>,
    /// A run that bears the costs too.
    run: Option<&'a Run>,
}

impl<'a> Budget<'a> {
    pub(super) fn new(bytes: u64, run: Option<&'a Run>) -> Self {
        Self { left: Cell::new(bytes), run }
    }

    pub(super) fn left(&self) -> u64 {
        self.left.get()
    }

    pub(super) fn spend(&self, count: usize, cost: u64) -> Result<(), Limit> {
        let bytes = cost.saturating_mul(count as u64);
        let left = self.left.get().checked_sub(bytes);
        self.left.set(left.unwrap_or(0));
        left.ok_or(Limit::Expansion)?;
        self.run.map_or(Ok(()), |run| run.charge(bytes))
    }
}
