//! The node's own blobs, as a source for those whose bytes in memory are not those on the disk.
//!
//! One of the two may be right, and it may be the last good copy.

use std::path::PathBuf;

use imgverify_core::containerd::content;
use imgverify_engine::{
    Result,
    source::{LayerSource, Request},
};

#[derive(Debug)]
pub(crate) struct OtherCopy {
    /// containerd's root.
    pub(crate) root: PathBuf,
}

impl LayerSource for OtherCopy {
    fn describe(&self) -> String {
        "this node's good copy in memory or on the disk".into()
    }

    fn fetch(&self, request: &Request<'_>) -> Result<()> {
        let reading = imgverify_engine::source::run_of(request).reading();
        for wanted in request.wanted() {
            if let Ok((file, size)) = content::open(&self.root, wanted.digest()) {
                wanted.offer(size, &mut reading.stream_from_memory(file, size))?;
            }
        }
        for wanted in request.wanted() {
            if let Ok((file, size)) = content::open(&self.root, wanted.digest()) {
                wanted.offer(size, &mut reading.stream_from_disk(file, size))?;
            }
        }
        Ok(())
    }
}
