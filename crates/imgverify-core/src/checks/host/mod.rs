//! Causes on the host that stop pods whose images are intact.

pub(crate) mod archives;
mod labels;
mod machine;
pub(crate) mod read;
mod selinux;
mod settings;

use super::problem::{Kind, Problem};
use crate::{evidence::Evidence, inventory::Inventory};

pub(crate) fn check(_: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let findings = evidence.host.findings.iter().cloned();
    findings.map(|finding| Problem::of_node(Kind::worded(finding))).collect()
}
