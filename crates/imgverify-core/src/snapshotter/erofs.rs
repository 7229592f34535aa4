//! erofs: a layer is the filesystem image `snapshots/N/layer.erofs`. The erofs differ makes the
//! directories that a layer does not list 1777.

use std::{path::Path, sync::Arc};

use imgverify_engine::{fs::disk::Folder, rootfs::Rules};

use super::format::{self, ContainerRoot, Format, Marks, Storage};
use crate::inventory::records::BackendRecord;

pub(super) static FORMAT: Format = Format {
    is_named: |name| name == "erofs",
    storage: Storage::ImageFile("layer.erofs"),
    directory,
    rootful_rules: Rules::Direct,
    marks: Marks::NONE,
    container_root: ContainerRoot::NewDirectory,
    implicit_directory_modes: &[0o1777],
    copy_up_drops_set_id: false,
    writable: false,
    collects_unrecorded: true,
    kernel_overlay: false,
    usually_proxy: false,
};

/// A container's own snapshot is an overlay's upper directory.
fn directory(snapshots: Arc<Path>, record: &BackendRecord) -> Folder {
    if record.committed {
        format::numbered(snapshots, record)
    } else {
        format::numbered_fs(snapshots, record)
    }
}
