//! What a container is to run, and how its last start ended.

use std::{path::PathBuf, sync::Arc};

use imgverify_engine::{Digest, report};

use super::records::Time;

/// How a container ended, as far as CRI has recorded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    NotYet,
    Succeeded,
    Failed,
    /// A signal or a reboot ended it.
    Stopped,
}

/// A container, decoded. It holds arguments and variables, so there is no `Debug`.
pub(crate) struct Details {
    pub(crate) label: Arc<report::Container>,
    /// Those of its record. The workload is several times as large, and is decoded when it is checked.
    pub(crate) spec: Arc<[u8]>,
    pub(crate) runtime: String,
    /// The source of each bind mount, with its place among the workload's mounts.
    pub(crate) binds: Vec<(usize, PathBuf)>,
    pub(crate) start_error: Option<StartError>,
    pub(crate) exit: Exit,
    /// The image id that CRI or Docker resolved when it created the container.
    pub(crate) image_id: Option<Digest>,
    pub(crate) is_sandbox: bool,
    /// Whether it has a user namespace of its own, so that its snapshot has shifted owners.
    pub(crate) remapped: bool,
    pub(crate) attempt: u64,
    pub(crate) created: Time,
    /// When it last ended, or 0. Docker starts one container many times.
    pub(crate) finished: Time,
}

/// The error that the runtime recorded for a start.
#[derive(Clone, Debug)]
pub(crate) struct StartError {
    /// The whole text, without the values of variables and later arguments.
    pub(crate) text: String,
    /// The runtime's own error, without what differs between two containers that fail alike.
    pub(crate) gist: String,
    /// Whether runc could not find or reach the command or the working directory.
    pub(crate) is_of_lookup: bool,
    pub(crate) recorded_at: Time,
}
