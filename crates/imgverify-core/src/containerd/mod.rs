//! All that knows containerd's own formats: where it is, its config, its API, its databases and
//! its content store.

pub(crate) mod api;
mod bolt;
pub mod collect;
pub mod commands;
pub(crate) mod config;
mod config_file;
pub mod container;
pub mod content;
#[cfg_attr(not(feature = "grpc"), path = "no_daemon.rs")]
pub(crate) mod daemon;
pub(crate) mod data_dirs;
pub mod discover;
pub(crate) mod docker;
pub mod events;
pub mod fuzz;
mod gc;
pub mod holdings;
mod importer;
pub mod inventory;
pub(crate) mod layout;
mod open;
pub mod pulls;
pub mod rebuild;
pub(crate) mod records;
mod release;
mod service;
mod start_error;
pub mod state;
pub mod tasks;
pub(crate) mod thresholds;
pub mod transactions;

pub use self::open::{Containerd, Location};
