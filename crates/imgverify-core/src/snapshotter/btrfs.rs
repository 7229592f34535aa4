//! btrfs: `snapshots/N` holds the whole tree, as a read-only subvolume.

use std::{path::Path, sync::Arc};

use imgverify_engine::{fs::disk::Folder, rootfs::Rules};

use super::format::{self, ContainerRoot, Format, Marks, Storage};
use crate::inventory::records::BackendRecord;

pub(super) static FORMAT: Format = Format {
    is_named: |name| name == "btrfs",
    storage: Storage::FullCopy,
    directory,
    rootful_rules: Rules::Mounted,
    marks: Marks::NONE,
    container_root: ContainerRoot::Copied,
    implicit_directory_modes: &[],
    copy_up_drops_set_id: false,
    writable: false,
    collects_unrecorded: false,
    kernel_overlay: false,
    usually_proxy: false,
};

/// A snapshot that is not committed lies in `active` or `view`, beside `snapshots`.
fn directory(snapshots: Arc<Path>, record: &BackendRecord) -> Folder {
    if !record.committed {
        for kind in ["active", "view"] {
            let folder = snapshots.with_file_name(kind);
            if folder.join(record.id.to_string()).exists() {
                return format::numbered(folder.into(), record);
            }
        }
    }
    format::numbered(snapshots, record)
}
