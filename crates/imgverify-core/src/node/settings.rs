//! What a user has asked of a node.

use std::{path::PathBuf, sync::Arc};

use super::{containerd::Location, snapshotter::Choice};
use crate::source::LayerSource;

/// Each field is set by the method of the same name on [`Node`](super::Node).
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) location: Location,
    pub(crate) snapshotter: Choice,
    pub(crate) namespaces: Vec<String>,
    pub(crate) images: Vec<String>,
    pub(crate) pods: Vec<String>,
    /// Asked in this order.
    pub(crate) against: Vec<Arc<dyn LayerSource>>,
    pub(crate) mount_views: bool,
    pub(crate) quick: bool,
    pub(crate) name: Option<String>,
    pub(crate) force: bool,
    pub(crate) quarantine: Option<PathBuf>,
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
            mount_views: false,
            quick: false,
            name: None,
            force: false,
            quarantine: None,
        }
    }
}
