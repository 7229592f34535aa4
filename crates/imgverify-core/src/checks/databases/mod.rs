//! Whether meta.db and the snapshotters' databases are whole, and in step with each other and the disk.

mod faults;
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
    if let Some(inferred) = &inventory.records.inferred {
        problems.push(StoreProblem::Faulty(inferred.clone()));
    }
    for (database, page) in inventory.records.bad_meta_pages.iter().cloned() {
        problems.push(StoreProblem::BadMetaPage { database, page });
    }
    let of_all =
        |problem| Problem::of_images(inventory.images.ids().collect(), Kind::Store(problem));
    problems.into_iter().map(of_all).collect()
}
