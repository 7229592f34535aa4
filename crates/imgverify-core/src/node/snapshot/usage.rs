//! Disk usage, counted as containerd counts it when it commits a snapshot.

use std::{collections::HashSet, io, path::Path};

use walkdir::os::unix::MetadataExt;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) bytes: u64,
    pub(crate) inodes: u64,
}

/// The blocks and the number of the distinct inodes at and below `top`. No link is followed.
pub(crate) fn measure(top: &Path) -> io::Result<Usage> {
    let (mut usage, mut linked) = (Usage::default(), HashSet::new());
    for entry in walkdir::WalkDir::new(top).follow_root_links(false).max_open(16) {
        let found = entry?.metadata()?;
        if found.is_dir() || found.nlink() == 1 || linked.insert((found.dev(), found.ino())) {
            usage.bytes += found.blocks() * 512;
            usage.inodes += 1;
        }
    }
    Ok(usage)
}
