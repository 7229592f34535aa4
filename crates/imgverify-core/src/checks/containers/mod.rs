//! Whether each container has a sound snapshot of its own.

pub(super) mod clock;
pub mod findings;
pub(crate) mod read;
pub(super) mod stale;
#[cfg(test)]
mod tests;

use self::findings::ContainerProblem;
use super::{
    coverage::findings::Gap,
    problem::{Kind, Problem},
};
use crate::{evidence::Evidence, inventory::Inventory};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (id, container) in inventory.containers.iter() {
        if container.is_current() && container.snapshot.is_none() {
            problems.push(Problem::of_container(id, Kind::Gap(Gap::ContainerWithoutSnapshot)));
        }
        if let Some(fault) = &evidence.containers[id] {
            let problem = ContainerProblem::OwnSnapshot(fault.clone());
            problems.push(Problem::of_container(id, Kind::Container(id, problem)));
        }
    }
    problems
}
