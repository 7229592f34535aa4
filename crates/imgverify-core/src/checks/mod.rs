//! The checks, one to a file. Each is a function of the inventory and the evidence, and reads nothing else.

mod blobs;
mod clock;
mod containers;
mod coverage;
mod databases;
mod host;
mod images;
mod locks;
mod names;
mod snapshots;
mod stale;
mod starts;
mod strays;
#[cfg(test)]
mod tests;

use crate::{evidence::Evidence, inventory::Inventory, problem::Problem};

type Check = fn(&Inventory, &Evidence) -> Vec<Problem>;

const CHECKS: [Check; 13] = [
    databases::check,
    names::check,
    images::check,
    blobs::check,
    snapshots::check,
    coverage::check,
    containers::check,
    stale::check,
    clock::check,
    starts::check,
    locks::check,
    host::check,
    strays::check,
];

pub(crate) fn run(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    CHECKS.iter().flat_map(|check| check(inventory, evidence)).collect()
}
