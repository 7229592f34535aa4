//! Whether a container that does not run as root may enter its own `/`.

use imgverify_engine::oci::name::Reference;

use super::{findings::StartProblem, read::Lockout};
use crate::{
    checks::problem::{Kind, Problem},
    evidence::Evidence,
    inventory::{Image, Inventory},
};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    for root in evidence.next_roots.values().iter().flatten() {
        if root.locks_others_out() {
            problems.push(Problem::of_node(Kind::Start(StartProblem::WouldLockOut(root.clone()))));
        }
    }
    for start in &evidence.starts.containers {
        if let Some(lockout) = &start.lockout {
            problems.push(Problem::of_container(start.container, locked_out(lockout)));
        }
    }
    for start in &evidence.starts.images {
        // A sandbox keeps the capability that lets it in.
        if let Some(lockout) = &start.lockout
            && !is_sandbox_image(inventory, &inventory.images[start.image])
        {
            problems.push(Problem::of_image(start.image, locked_out(lockout)));
        }
    }
    problems
}

pub(crate) fn locked_out(lockout: &Lockout) -> Kind {
    let Lockout { root, symptom } = lockout.clone();
    Kind::Start(StartProblem::LockedOut { root, symptom })
}

fn is_sandbox_image(inventory: &Inventory, image: &Image) -> bool {
    image.records.iter().any(|record| is_sandbox_name(inventory, &record.name))
}

pub(crate) fn is_sandbox_name(inventory: &Inventory, name: &str) -> bool {
    let repository = Reference::parse(name).map(|name| name.repository);
    let is_pause = repository
        .is_some_and(|name| name.ends_with("/pause") || name.ends_with("/mirrored-pause"));
    is_pause || inventory.runtime.sandbox_image.as_deref() == Some(name)
}
