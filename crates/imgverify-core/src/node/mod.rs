//! A containerd node as a source of images, with its snapshots, containers and host.
//!
//! A scan is a line of stages, each a function from values to a value: see `scan.rs`.

mod banner;
pub(crate) mod blobs;
mod checks;
mod confirm;
pub(crate) mod containerd;
pub(crate) mod disk;
pub(crate) mod evidence;
pub mod fuzz;
pub(crate) mod host;
pub(crate) mod inventory;
pub(crate) mod invocation;
pub(crate) mod problem;
mod remember;
mod report;
pub(crate) mod scan;
pub(crate) mod settings;
pub(crate) mod snapshot;
pub(crate) mod snapshotter;
