//! What a node has on record, as plain data: its images, snapshots and containers, linked both ways.
//!
//! `containerd/inventory/` makes it. Nothing here reads a file or asks a daemon.

mod blob_fault;
pub(crate) mod details;
#[cfg(test)]
pub(crate) mod fixture;
mod idle;
mod ids;
pub mod inferred;
pub(crate) mod link;
pub(crate) mod model;
pub mod records;

pub use self::{
    blob_fault::BlobFault,
    ids::{ImageId, SnapshotId, SnapshotterId},
    model::Inventory,
};
pub(crate) use self::{
    ids::{ContainerId, Table},
    model::{Container, Image},
};
