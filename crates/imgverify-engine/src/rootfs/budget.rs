//! What applying layers may cost. A short path can imply thousands of directories, and one layer
//! can lie on many others, so the size of a tar says little about it.
//!
//! Costs count against [`Limit::Expansion`], at about [`KEPT_BYTE`](crate::run::limit::KEPT_BYTE)
//! for each byte of memory.

use std::cell::Cell;

use crate::{Limit, Run};

/// For an entry, without its name.
pub(super) const ENTRY: u64 = 8 << 10;
/// For a directory that a layer lists, implies or changes. In memory it is as large as 3 entries.
pub(super) const DIRECTORY: u64 = 3 * ENTRY;
/// For a name that is looked up in one layer.
pub(super) const LOOKUP: u64 = 256;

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
