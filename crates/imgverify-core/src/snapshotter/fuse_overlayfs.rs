//! fuse-overlayfs: the layout of overlayfs, but layers are applied through a mount, which leaves
//! marks of its own. It copies a directory up with mkdir, which drops setuid and setgid.

use imgverify_engine::rootfs::Rules;

use super::format::{
    self, ContainerRoot, FUSE_OPAQUE, Format, Marked, Marks, Storage, TRUSTED_OPAQUE, USER_OPAQUE,
};

const OPAQUE: &[&[u8]] = &[TRUSTED_OPAQUE, USER_OPAQUE, FUSE_OPAQUE];

pub(super) static FORMAT: Format = Format {
    is_named: |name| name.starts_with("fuse"),
    storage: Storage::Diff,
    directory: format::numbered_fs,
    rootful_rules: Rules::Mounted,
    marks: Marks {
        rootful_opaque: OPAQUE,
        rootless_opaque: OPAQUE,
        marker_files: true,
        marked: Marked::New,
    },
    container_root: ContainerRoot::NewDirectory,
    implicit_directory_modes: &[],
    copy_up_drops_set_id: true,
    writable: true,
    collects_unrecorded: true,
    kernel_overlay: false,
    usually_proxy: true,
};
