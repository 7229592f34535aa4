//! The entry point to the bolt reader, for the fuzz target and property tests.

use std::io;

use super::{
    bolt::{Database, Pages},
    records,
};

impl Pages for &[u8] {
    fn read(&self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        let range = usize::try_from(offset).ok().zip(usize::try_from(size).ok());
        Ok(range.and_then(|(offset, size)| self.get(offset..)?.get(..size)).map(<[u8]>::to_vec))
    }
}

/// Reads a bolt file as meta.db. Returns how many images and damaged pages it has.
pub fn bolt(bytes: &[u8]) -> (usize, usize) {
    let database = Database::read(&bytes).unwrap_or_default();
    (
        records::namespaces(&database.root).values().map(|namespace| namespace.images.len()).sum(),
        database.damage.len(),
    )
}
