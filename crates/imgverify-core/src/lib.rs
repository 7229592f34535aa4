//! A containerd node as a source of images, with its snapshots, containers and host.
//!
//! A scan is a line of stages, each a function from values to a value: see [`scan`].

#![allow(missing_docs, reason = "`imgverify` exports nothing of this crate")]

pub mod checks;
pub mod containerd;
pub mod diff;
pub mod evidence;
pub mod host;
pub mod import;
pub mod inventory;
pub mod invocation;
pub mod scan;
pub mod settings;
pub mod snapshotter;
pub mod supply;
