//! Snapshotters that download a layer's files when they are first read. They are never read or
//! asked anything, so that nothing can start a download.

use imgverify_engine::rootfs::Rules;

use super::format::{self, ContainerRoot, Format, Marks, Storage};

const NAMES: [&str; 6] = ["stargz", "nydus", "soci", "overlaybd", "cvmfs", "gcfs"];

pub(super) static FORMAT: Format = Format {
    is_named: |name| NAMES.iter().any(|remote| name.contains(remote)),
    storage: Storage::Remote,
    directory: format::numbered,
    rootful_rules: Rules::Mounted,
    marks: Marks::NONE,
    container_root: ContainerRoot::Unknown,
    implicit_directory_modes: &[],
    copy_up_drops_set_id: false,
    writable: false,
    collects_unrecorded: true,
    kernel_overlay: false,
    usually_proxy: false,
};
