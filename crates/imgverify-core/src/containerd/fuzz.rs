//! The entry points to the bolt reader and the salvager, for the fuzz targets and property tests.

use std::io::Cursor;

use super::{
    bolt::{self, Database},
    records::MetaSink,
};

/// Reads a bolt file as meta.db. Returns how many images and damaged pages it has.
pub fn bolt(bytes: &[u8]) -> (usize, usize) {
    let mut sink = MetaSink::default();
    let database = Database::read_into(&bytes, &mut sink).unwrap_or_default();
    let images = sink.finish().namespaces.values().map(|namespace| namespace.images.len()).sum();
    (images, database.damage.len())
}

/// Salvages a bolt file, and writes what it finds as a new one. Says whether that reads back whole.
pub fn salvage(bytes: &[u8]) -> bool {
    let Ok(mut salvaged) = bolt::salvage(&bytes, bytes.len() as u64) else { return true };
    salvaged.root.accept_losses();
    let mut written = Vec::new();
    bolt::write(&salvaged.root, 0, Cursor::new(&mut written)).is_ok()
        && Database::read(&&written[..]).is_ok_and(|read| read.root == salvaged.root)
}
