//! All that knows containerd's own formats: where it is, its config, its API, its databases and
//! its content store.

pub(crate) mod api;
pub(crate) mod bolt;
pub mod commands;
pub(crate) mod config;
mod config_file;
pub mod container;
pub mod content;
#[cfg_attr(not(feature = "grpc"), path = "no_daemon.rs")]
pub(crate) mod daemon;
pub mod discover;
pub(crate) mod docker;
mod open;
pub mod pulls;
pub mod records;
mod release;
mod service;
pub(crate) mod start_error;
pub mod tasks;

pub use self::open::{Containerd, Location, META_DB};
