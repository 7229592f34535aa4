//! Tells cheaply whether meta.db has changed.

use std::{io, os::unix::fs::FileExt, path::Path};

use imgverify_engine::{Result, fs::disk};

use super::{Containerd, bolt::Database, discover::META_DB, docker};
use crate::inventory::records::Records;

/// The part of a bolt meta page that ends with its transaction id and checksum.
const META_SIZE: usize = 80;
/// Where a meta page gives the page size.
const PAGE_SIZE_AT: usize = 24;

/// The last transaction that was seen.
#[derive(Default)]
pub struct LastTransaction(Option<[[u8; META_SIZE]; 2]>);

impl LastTransaction {
    /// The records on disk, unless there has been no transaction since the last call.
    pub fn newer_records(&mut self, containerd: &Containerd) -> Result<Option<Records>> {
        let path = containerd.root.join(META_DB);
        let pages = meta_pages(&path).ok();
        if pages.is_some() && pages == self.0 {
            return Ok(None);
        }
        let mut records = Records::read(&path)?;
        containerd.add_docker_containers(&mut records);
        self.0 = pages;
        Ok(Some(records))
    }
}

/// Whether it is certain that reading `records` again would give the same.
pub(crate) fn are_current(records: &Records) -> bool {
    let last = |path| Database::last_transaction(&disk::open_regular(path).ok()?);
    // Docker keeps its containers in files of its own.
    !records.namespaces.contains_key(docker::NAMESPACE)
        && !records.transactions.is_empty()
        && records.transactions.iter().all(|(path, number)| last(path) == Some(*number))
}

/// The starts of a bolt file's two meta pages, one of which changes with every transaction.
fn meta_pages(path: &Path) -> io::Result<[[u8; META_SIZE]; 2]> {
    let file = disk::open_regular(path)?;
    let mut pages = [[0; META_SIZE]; 2];
    file.read_exact_at(&mut pages[0], 0)?;
    let mut page_size = [0; 4];
    page_size.copy_from_slice(&pages[0][PAGE_SIZE_AT..][..4]);
    file.read_exact_at(&mut pages[1], u32::from_ne_bytes(page_size).into())?;
    Ok(pages)
}
