//! Causes on the host that stop pods whose images are intact.

mod archives;
pub mod findings;
mod labels;
mod machine;
pub(crate) mod read;
mod selinux;
mod settings;
#[cfg(test)]
mod tests;

pub(crate) use self::machine::{binfmt_entries, disk_low, is_low};
use super::problem::{Kind, Problem};
use crate::{evidence::Evidence, inventory::Inventory};

pub(crate) fn check(_: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let problems = evidence.host.problems.iter().cloned();
    problems.map(|problem| Problem::of_node(Kind::Host(problem))).collect()
}
