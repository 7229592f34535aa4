//! Snapshotters that download a layer's files when they are first read. They are never read or
//! asked anything, so that nothing can start a download.

use super::{
    format::{Format, Marks, Storage},
    other,
};

const NAMES: [&str; 6] = ["stargz", "nydus", "soci", "overlaybd", "cvmfs", "gcfs"];

pub(super) static FORMAT: Format = Format {
    is_named: |name| NAMES.iter().any(|remote| name.contains(remote)),
    storage: Storage::Remote,
    marks: Marks::NONE,
    ..other::FORMAT
};
