//! What a user has asked of a node.

use std::{ffi::OsString, num::NonZero, path::PathBuf, sync::Arc};

use super::{containerd::Location, snapshotter::Choice};
use crate::{Options, Result, Run, error, source::LayerSource};

/// Each field is set by the method of the same name on `Node`.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) location: Location,
    pub(crate) snapshotter: Choice,
    pub(crate) namespaces: Vec<String>,
    pub(crate) images: Vec<String>,
    pub(crate) pods: Vec<String>,
    /// Asked in this order.
    pub(crate) against: Vec<Arc<dyn LayerSource>>,
    pub(crate) own_archives: Vec<Arc<dyn LayerSource>>,
    /// A repair scans several times, and cannot mend an archive.
    pub(crate) is_repair: bool,
    pub(crate) mount_views: bool,
    pub(crate) quick: bool,
    pub(crate) only_new: bool,
    pub(crate) direct: bool,
    pub(crate) limit_rate: Option<NonZero<u64>>,
    pub(crate) name: Option<String>,
    pub(crate) force: bool,
    pub(crate) quarantine: Option<PathBuf>,
    pub(crate) repeat_in_fixes: Vec<OsString>,
}

impl Settings {
    pub(crate) fn new(location: Location) -> Self {
        Self {
            location,
            snapshotter: Choice::default(),
            namespaces: Vec::new(),
            images: Vec::new(),
            pods: Vec::new(),
            against: Vec::new(),
            own_archives: Vec::new(),
            is_repair: false,
            mount_views: false,
            quick: false,
            only_new: false,
            direct: true,
            limit_rate: None,
            name: None,
            force: false,
            quarantine: None,
            repeat_in_fixes: Vec::new(),
        }
    }

    /// Starts a run that reads the node in the way that was asked for.
    pub(crate) fn run(&self, options: &Options) -> Result<Run> {
        let run = Run::on_node(options, self.direct, self.limit_rate);
        if self.only_new && run.cache().is_none() {
            return Err(error::input(
                "a scan of what is new",
                "it needs a cache; name one with --cache",
            ));
        }
        Ok(run)
    }
}
