//! The checks, one to a file. Each is a function of the inventory and the evidence, and reads nothing else.

pub mod blobs;
pub(crate) mod containers;
pub(crate) mod coverage;
pub mod databases;
mod fix;
pub(crate) mod host;
pub(crate) mod names;
pub mod problem;
pub mod snapshots;
pub mod starts;
#[cfg(test)]
mod table;
mod unreadable;

use self::problem::Problem;
use crate::{evidence::Evidence, inventory::Inventory};

type Check = fn(&Inventory, &Evidence) -> Vec<Problem>;

const CHECKS: [Check; 13] = [
    databases::check,
    names::check,
    blobs::images::check,
    blobs::check,
    snapshots::check,
    coverage::check,
    containers::check,
    containers::stale::check,
    containers::clock::check,
    starts::check,
    starts::locks::check,
    host::check,
    databases::inconsistencies::check,
];

pub(crate) fn run(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    run_each(&CHECKS, inventory, evidence)
}

/// Only the checks of what is stored: the databases, the blobs and the snapshots.
pub(crate) fn run_on_stored(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let checks = [databases::check, blobs::check, snapshots::check, coverage::check];
    run_each(&checks, inventory, evidence)
}

fn run_each(checks: &[Check], inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut problems: Vec<_> = checks.iter().flat_map(|check| check(inventory, evidence)).collect();
    // One cause is one finding: what else the records get wrong follows from the databases' fault.
    if inventory.is_inferred() {
        problems.retain(|problem| problem.kind.is_of_files());
    }
    problems
}
