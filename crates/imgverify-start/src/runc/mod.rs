//! What containerd and runc do before `execve`: the user, the mounts and the search of PATH.

pub(crate) mod lookup;
pub(crate) mod mounts;
mod probes;
pub(crate) mod user;
