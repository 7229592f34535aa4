//! Causes on the host that stop pods whose images are intact.

use crate::{
    evidence::Evidence,
    inventory::Inventory,
    problem::{Kind, Problem},
};

pub(super) fn check(_: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let findings = evidence.host.findings.iter().cloned();
    findings.map(|finding| Problem::of_node(Kind::worded(finding))).collect()
}
