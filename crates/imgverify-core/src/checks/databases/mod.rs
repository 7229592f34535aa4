//! Whether meta.db and the snapshotters' databases are whole.

pub mod findings;
pub(super) mod inconsistencies;
pub mod read;
#[cfg(test)]
mod tests;

use self::findings::StoreProblem;
use super::problem::{Kind, Problem};
use crate::{evidence::Evidence, inventory::Inventory};

pub(crate) fn check(inventory: &Inventory, _: &Evidence) -> Vec<Problem> {
    let mut problems = Vec::new();
    let health = &inventory.records.health;
    if !health.damage.is_empty() {
        let kind = Kind::Store(StoreProblem::Database(health.clone()));
        problems.push(Problem::of_images(inventory.images.ids().collect(), kind));
    }
    for (id, snapshotter) in inventory.snapshotters.iter() {
        let Some(database) = inventory.records.backends.get(&snapshotter.name) else { continue };
        if database.health.damage.is_empty() {
            continue;
        }
        let mut images = Vec::new();
        for snapshot in inventory.snapshots.values() {
            if snapshot.snapshotter == id && snapshot.backend.is_none() {
                images.extend(&snapshot.images);
            }
        }
        let kind = Kind::Store(StoreProblem::Database(database.health.clone()));
        problems.push(Problem::of_images(images, kind));
    }
    problems
}
