//! The `ctr` commands that a user is told to run.

use std::path::PathBuf;

use crate::text;

/// How `ctr` reaches one containerd.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ctr {
    /// The socket is named, because a host can have several daemons with images of the same names.
    pub(crate) address: Option<PathBuf>,
}

impl Ctr {
    /// The start of a command for one namespace.
    pub(crate) fn namespace(&self, namespace: &str) -> String {
        let namespace = text::shell(namespace);
        match &self.address {
            Some(address) => format!("ctr -a {} -n {namespace}", text::shell(address.display())),
            None => format!("ctr -n {namespace}"),
        }
    }
}
