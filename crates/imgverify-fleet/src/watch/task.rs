//! The runs that a watch asks for.

use imgverify_engine::{Options, Report, Result};
use imgverify_repair::{Node, Unattended};

/// One run of a [`Watch`](super::Watch).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Verifies everything.
    Scan,
    /// Verifies what the cache does not record as intact.
    Look,
    /// Mends what a scan or a look has found.
    Repair,
}

impl Task {
    /// Does it on `node`. Only a repair uses `unattended`.
    ///
    /// # Errors
    /// As for [`Node::verify`] and [`Node::repair_unattended`].
    pub fn perform(
        self,
        node: &Node,
        options: &Options,
        unattended: &Unattended,
    ) -> Result<Report> {
        let mut node = node.clone();
        // A scan has just noted the damage in the cache, so a repair need not read the rest again.
        if self != Self::Scan && options.has_cache() {
            node = node.only_new(true);
        }
        match self {
            Self::Scan | Self::Look => node.verify(options),
            Self::Repair => Ok(node.repair_unattended(options, unattended)?.report),
        }
    }
}
