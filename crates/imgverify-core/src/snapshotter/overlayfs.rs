//! overlayfs: `snapshots/N/fs` holds one layer's changes, with the kernel's marks.

use imgverify_engine::rootfs::Rules;

use super::format::{
    self, ContainerRoot, Format, Marked, Marks, Storage, TRUSTED_OPAQUE, USER_OPAQUE,
};

pub(super) static FORMAT: Format = Format {
    is_named: |name| matches!(name, "overlayfs" | "overlay"),
    storage: Storage::Diff,
    directory: format::numbered_fs,
    rootful_rules: Rules::Direct,
    marks: Marks {
        rootful_opaque: &[TRUSTED_OPAQUE],
        rootless_opaque: &[USER_OPAQUE, TRUSTED_OPAQUE],
        marker_files: false,
        marked: Marked::Hiding,
    },
    container_root: ContainerRoot::NewDirectory,
    implicit_directory_modes: &[],
    copy_up_drops_set_id: false,
    writable: true,
    collects_unrecorded: true,
    kernel_overlay: true,
    usually_proxy: false,
};
