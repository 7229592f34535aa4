//! The `ctr` commands that a user is told to run.

use std::path::PathBuf;

use imgverify_engine::report::command::Command;

/// How `ctr` reaches one containerd.
#[derive(Clone, Debug, Default)]
pub struct Ctr {
    /// The distribution's own `ctr`, which is not in PATH.
    pub(crate) program: Option<PathBuf>,
    /// The socket is named, because a host can have several daemons with images of the same names.
    pub(crate) address: Option<PathBuf>,
}

impl Ctr {
    /// The start of a command for one namespace.
    pub fn namespace(&self, namespace: &str) -> Command {
        let mut ctr = self.program.as_deref().map_or(Command::new("ctr"), Command::program);
        // k0s has it built in.
        if self.program.as_ref().is_some_and(|program| !program.ends_with("ctr")) {
            ctr = ctr.literal("ctr");
        }
        if let Some(address) = &self.address {
            ctr = ctr.literal("-a").path(address);
        }
        ctr.literal("-n").arg(namespace)
    }
}

/// Docker keeps records of its own beside containerd's, so its containers are removed with `docker`.
pub mod docker {
    use imgverify_engine::{Digest, report::command::Command};

    pub const NAMESPACE: &str = "moby";

    pub(crate) const CREATE_AGAIN: &str = "keep what the containers wrote outside volumes with docker cp, as the next step deletes it; \
        then docker compose up --force-recreate, or docker rm --force and docker run";

    /// The id of the container that a snapshot or a lease with this name belongs to.
    pub fn container_of(name: &str) -> Option<&str> {
        let id = name.strip_suffix("-init").unwrap_or(name);
        Digest::from_hex(id.as_bytes()).map(|_| id)
    }

    /// The step that removes these containers.
    pub fn removal<'a>(ids: impl IntoIterator<Item = &'a str>) -> String {
        let command = Command::new("docker rm --force").args(ids);
        format!(
            "this deletes what these containers wrote outside volumes, so first keep what you need with docker cp: {command}"
        )
    }
}
