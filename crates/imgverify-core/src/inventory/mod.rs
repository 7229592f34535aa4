//! What a node has on record, as plain data: its images, snapshots and containers, linked both ways.

#[cfg(test)]
pub(crate) mod fixture;
mod ids;
mod images;
mod link;
mod model;
mod orphans;
pub(crate) mod read;
mod sandbox;
mod select;

pub(crate) use self::{
    ids::{ContainerId, SnapshotterId, Table},
    model::{Container, Image},
    read::{fresh_records, read},
};
pub use self::{
    ids::{ImageId, SnapshotId},
    model::Inventory,
};
