//! Any other snapshotter, such as devmapper or zfs. Only a mounted view can read it.

use imgverify_engine::rootfs::Rules;

use super::format::{self, ContainerRoot, Format, Marks, Storage};

pub(super) static FORMAT: Format = Format {
    is_named: |_| true,
    storage: Storage::Unknown,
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
