//! The machine around containerd: its files, its processes and its settings.

pub(crate) mod mounts;
pub mod process;
pub(crate) mod service;
pub mod space;
pub(crate) mod unit;
