//! The fixes that several checks share.
//!
//! A fix that is one command has no other words, so that it can be pasted whole.

use crate::{inventory::Inventory, invocation::Invocation};

/// What goes with a pod or a container. A fix that deletes one says this.
pub(crate) const LOST_WITH_POD: &str = "first copy what you need from its emptyDir volumes and from what it wrote outside volumes, as that deletes them";

pub(crate) enum Fix {
    Repair,
    /// For bytes that the node lacks, and that a layer source of this run may have.
    RepairFromSource,
    /// For bytes that neither the node nor a layer source has.
    RepairFromNewSource,
}

impl Fix {
    pub(crate) fn word(&self, inventory: &Inventory) -> String {
        let invocation = &inventory.runtime.invocation;
        let repair = invocation.plan();
        match self {
            Self::Repair => repair.to_string(),
            Self::RepairFromSource if !inventory.scope.sources.is_empty() => repair.to_string(),
            Self::RepairFromSource | Self::RepairFromNewSource => {
                invocation.with_source(Invocation::plan)
            }
        }
    }
}

/// For a snapshot that was not compared. A quick scan has not looked for its layer.
pub(crate) fn repair_uncompared(inventory: &Inventory) -> String {
    let has_source = inventory.scope.quick && !inventory.scope.sources.is_empty();
    if has_source { Fix::Repair } else { Fix::RepairFromNewSource }.word(inventory)
}
