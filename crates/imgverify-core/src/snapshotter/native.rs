//! native: `snapshots/N` holds a copy of the whole tree.

use imgverify_engine::rootfs::Rules;

use super::format::{self, ContainerRoot, Format, Marks, Storage};

pub(super) static FORMAT: Format = Format {
    is_named: |name| name == "native",
    storage: Storage::FullCopy,
    directory: format::numbered,
    rootful_rules: Rules::Mounted,
    marks: Marks::NONE,
    container_root: ContainerRoot::Copied,
    implicit_directory_modes: &[],
    copy_up_drops_set_id: false,
    writable: true,
    collects_unrecorded: false,
    kernel_overlay: false,
    usually_proxy: false,
};
