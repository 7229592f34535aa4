//! Whether the clock has stepped back since containers were created. kubelet orders attempts by time.

use super::findings::ContainerProblem;
use crate::{
    checks::problem::{Kind, Problem, Subject},
    evidence::Evidence,
    inventory::{Inventory, records::Time},
};

/// How far a clock may be off before a container counts as being from the future.
const SLACK: Time = 60_000_000_000;

pub(crate) fn check(inventory: &Inventory, _: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (id, container) in inventory.containers.iter() {
        let own = &container.details;
        if own.created > inventory.read_at + SLACK {
            let kind = Kind::Container(id, ContainerProblem::CreatedInFuture);
            problems.push(Problem::of_container(id, kind));
        }
        let Some(next_id) = container.next_attempt else { continue };
        let next = &inventory.containers[next_id].details;
        if next.attempt > own.attempt && next.created < own.created {
            let kind = Kind::Container(next_id, ContainerProblem::OlderThan(id));
            problems.push(Problem { kind, subject: Subject::Containers(vec![id, next_id]) });
        }
    }
    problems
}
