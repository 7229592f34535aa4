//! Snapshots on disk, and how they compare with their layers.

pub(crate) mod bodies;
pub mod compare;
pub mod difference;
mod directory_size;
pub(crate) mod hashes;
pub(crate) mod identify;
mod metadata;
pub(crate) mod owners;
pub(crate) mod reader;
pub(crate) mod stack;
#[cfg(test)]
mod tests;
pub(crate) mod usage;
pub(crate) mod views;
