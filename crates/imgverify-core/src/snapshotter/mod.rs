//! Snapshotters: one file for each kind, and how those of a node are found.

mod btrfs;
mod erofs;
pub(crate) mod find;
pub mod format;
mod fuse_overlayfs;
mod kinds;
mod native;
mod other;
mod overlayfs;
mod remote;

pub use self::format::Format;
pub(crate) use self::{
    find::{Choice, find, find_all, read_databases, snapshot_counts},
    format::{ContainerRoot, Storage},
    kinds::Snapshotter,
};
