//! The machine around containerd: its files, its processes and its settings.

pub(crate) mod checks;
pub(crate) mod data_dirs;
pub(crate) mod layout;
pub(crate) mod mounts;
pub(crate) mod process;
mod root;
pub(crate) mod selinux;
pub(crate) mod service;

pub(crate) use self::root::{Host, Unread, read_bytes};
