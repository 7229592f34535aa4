//! Snapshots on disk, and how they compare with their layers.

pub(crate) mod bodies;
pub(crate) mod compare;
pub(crate) mod difference;
mod directory_size;
mod hashes;
mod metadata;
pub(crate) mod owners;
pub(crate) mod reader;
pub(crate) mod stack;
#[cfg(test)]
mod tests;
pub(crate) mod usage;
pub(crate) mod views;
