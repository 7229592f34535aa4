//! Whether the store has records with no files, or files with no records.

use std::{collections::BTreeMap, path::PathBuf};

use super::{findings::StoreProblem, read::Inconsistency};
use crate::{
    checks::problem::{Kind, Problem},
    evidence::Evidence,
    inventory::Inventory,
};

pub(crate) fn check(_: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut leftovers: BTreeMap<_, (Vec<PathBuf>, u64)> = BTreeMap::new();
    problems.extend(evidence.bad_state.iter().cloned().map(StoreProblem::BadState));
    let is_bad_state = |path: &PathBuf| evidence.bad_state.iter().any(|own| own.path == *path);
    for inconsistency in evidence.inconsistencies.iter().cloned() {
        match inconsistency {
            Inconsistency::Leftover { path, .. } if is_bad_state(&path) => {}
            Inconsistency::Leftover { kind, path, bytes, .. } => {
                let (paths, total) = leftovers.entry(kind).or_default();
                paths.push(path);
                *total = total.saturating_add(bytes);
            }
            Inconsistency::Snapshot { snapshotter, namespace, key, .. } => {
                problems.push(StoreProblem::UnusedSnapshotLost { snapshotter, namespace, key });
            }
            Inconsistency::Emptied { snapshotter, namespace, key, files } => {
                problems.push(StoreProblem::UnusedSnapshotEmptied {
                    snapshotter,
                    namespace,
                    key,
                    files,
                });
            }
            Inconsistency::Blob { namespace, digest } => {
                problems.push(StoreProblem::UnusedBlobGone { namespace, digest });
            }
        }
    }
    for (kind, (paths, bytes)) in leftovers {
        problems.push(StoreProblem::Leftovers { kind, paths, bytes });
    }
    problems.into_iter().map(|problem| Problem::of_node(Kind::Store(problem))).collect()
}
