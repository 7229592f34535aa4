//! What a user has asked of a node.

use std::{ffi::OsString, num::NonZero, path::PathBuf, sync::Arc};

use imgverify_engine::{Options, Result, Run, run::error, source::LayerSource};

use crate::{containerd::Location, snapshotter::Choice, supply::neighbour::Neighbour};

/// Each field is set by the method of the same name on `Node`.
#[derive(Clone, Debug)]
pub struct Settings {
    pub location: Location,
    pub snapshotter: Choice,
    pub namespaces: Vec<String>,
    pub images: Vec<String>,
    pub pods: Vec<String>,
    /// Asked in this order.
    pub against: Vec<Arc<dyn LayerSource>>,
    pub own_archives: Vec<Arc<dyn LayerSource>>,
    /// Those of `against` that can supply single files too. `Node::against_root` sets it.
    pub neighbours: Vec<Arc<Neighbour>>,
    /// A repair scans several times, and cannot mend an archive.
    pub is_repair: bool,
    pub mount_views: bool,
    pub quick: bool,
    pub only_new: bool,
    pub direct: bool,
    pub limit_rate: Option<NonZero<u64>>,
    pub name: Option<String>,
    pub force: bool,
    pub reclaim: bool,
    pub quarantine: Option<PathBuf>,
    pub repeat_in_fixes: Vec<OsString>,
}

impl Settings {
    pub fn new(location: Location) -> Self {
        Self {
            location,
            snapshotter: Choice::default(),
            namespaces: Vec::new(),
            images: Vec::new(),
            pods: Vec::new(),
            against: Vec::new(),
            own_archives: Vec::new(),
            neighbours: Vec::new(),
            is_repair: false,
            mount_views: false,
            quick: false,
            only_new: false,
            direct: true,
            limit_rate: None,
            name: None,
            force: false,
            reclaim: false,
            quarantine: None,
            repeat_in_fixes: Vec::new(),
        }
    }

    /// Starts a run that reads the node in the way that was asked for.
    pub fn run(&self, options: &Options) -> Result<Run> {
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
