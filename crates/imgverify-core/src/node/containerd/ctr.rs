//! The `ctr` commands that a user is told to run.

use std::path::PathBuf;

use crate::command::Command;

/// How `ctr` reaches one containerd.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ctr {
    /// The socket is named, because a host can have several daemons with images of the same names.
    pub(crate) address: Option<PathBuf>,
}

impl Ctr {
    /// The start of a command for one namespace.
    pub(crate) fn namespace(&self, namespace: &str) -> Command {
        let ctr = match &self.address {
            Some(address) => Command::new("ctr -a").path(address),
            None => Command::new("ctr"),
        };
        ctr.literal("-n").arg(namespace)
    }
}
