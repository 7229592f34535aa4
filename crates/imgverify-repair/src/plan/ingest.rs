//! containerd's unfinished writes, as a source of blobs.
//!
//! An import or a pull that is cut between a blob's last byte and its commit leaves a good copy there.

use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use imgverify_core::containerd::content;
use imgverify_engine::{
    Result,
    fs::disk::{self, links},
    source::{LayerSource, Request},
};

/// The `data` files under `ingest/`. Their folders are not named by digest, so they are told by size.
#[derive(Debug)]
pub(crate) struct Ingests {
    by_size: HashMap<u64, Vec<PathBuf>>,
}

impl Ingests {
    /// Those of the store in `root`, if it has any.
    pub(crate) fn of(root: &Path) -> Option<Self> {
        let folder = root.join(content::FOLDER).join("ingest");
        let mut by_size: HashMap<u64, Vec<PathBuf>> = HashMap::new();
        for name in links::open_directory(&folder).and_then(disk::names).ok()? {
            let path = folder.join(OsStr::from_bytes(&name)).join("data");
            if let Ok(data) = disk::open_regular(&path).and_then(|file| file.metadata()) {
                by_size.entry(data.len()).or_default().push(path);
            }
        }
        if by_size.is_empty() { None } else { Some(Self { by_size }) }
    }
}

impl LayerSource for Ingests {
    fn describe(&self) -> String {
        "this node's unfinished downloads".into()
    }

    fn fetch(&self, request: &Request<'_>) -> Result<()> {
        for wanted in request.wanted() {
            let Some(size) = wanted.size() else { continue };
            for path in self.by_size.get(&size).into_iter().flatten() {
                // containerd may have committed or removed it since.
                if let Ok(mut file) = disk::open_regular(path) {
                    wanted.offer(size, &mut file)?;
                }
            }
        }
        Ok(())
    }
}
