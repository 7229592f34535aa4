//! Whether each snapshot exists, and holds what its layers say.

pub mod findings;
#[cfg(test)]
pub(super) mod tests;

use self::findings::SnapshotProblem;
use super::problem::{Kind, Problem};
use crate::{
    evidence::{Evidence, contents::Contents, files::Files},
    inventory::{Inventory, SnapshotId},
};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    for id in inventory.snapshots.ids() {
        if let Some(kind) = snapshot(inventory, evidence, id) {
            problems.push(Problem::of_snapshot(id, kind));
        }
    }
    problems
}

fn snapshot(inventory: &Inventory, evidence: &Evidence, id: SnapshotId) -> Option<Kind> {
    let problem = match (&evidence.files[id], &evidence.contents[id]) {
        (Files::Lost(loss), _) => SnapshotProblem::Lost(loss.clone()),
        (Files::Unreadable { location, failure }, _) => {
            SnapshotProblem::Unreadable { location: location.clone(), failure: *failure }
        }
        (Files::Unopened(why), _) => return Some(Kind::Unopened(id, why.clone())),
        (_, Contents::Compared(differences)) => {
            let has_fault = differences.iter().any(|difference| difference.fault.is_some());
            return has_fault.then(|| Kind::Differences(id, differences.clone()));
        }
        _ => usage(inventory, evidence, id)?,
    };
    Some(Kind::Snapshot(id, problem))
}

/// For a snapshot that was not compared, holds its usage against what containerd counted at its commit.
pub(crate) fn usage(
    inventory: &Inventory,
    evidence: &Evidence,
    id: SnapshotId,
) -> Option<SnapshotProblem> {
    let Contents::Uncompared(Some(measured)) = &evidence.contents[id] else { return None };
    let record = inventory.snapshots[id].backend.as_ref()?;
    let location = evidence.files[id].folder()?.locate(b"")?;
    let usage = match measured {
        Ok(usage) => usage.clone(),
        Err(failure) => return Some(SnapshotProblem::Unreadable { location, failure: *failure }),
    };
    let has_lost_bytes = usage.has_lost_bytes(record);
    if has_lost_bytes && usage.empty_files > 0 {
        return Some(SnapshotProblem::Emptied { location, usage });
    }
    let is_certain = has_lost_bytes || usage.has_lost_files(record);
    if is_certain || usage.inodes < record.inodes {
        return Some(SnapshotProblem::Shrunk { location, usage, is_certain });
    }
    if usage.has_grown(record) {
        let has_more_files = usage.inodes > record.inodes;
        return Some(SnapshotProblem::Grown { location, usage, has_more_files });
    }
    None
}
