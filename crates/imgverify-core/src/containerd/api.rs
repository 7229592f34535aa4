//! What a daemon answers, in types that need no gRPC.

use std::collections::HashMap;

use imgverify_engine::Platform;

/// What a daemon says about itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Introspection {
    pub(crate) version: String,
    /// The plugins that loaded.
    pub(crate) plugins: Vec<Plugin>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plugin {
    pub(crate) kind: String,
    pub(crate) id: String,
    pub(crate) exports: HashMap<String, String>,
    pub(crate) platforms: Vec<Platform>,
}

/// One mount of a snapshot, with paths as the daemon sees them.
#[derive(Clone, Debug)]
pub(crate) struct Mount {
    pub(crate) kind: String,
    pub(crate) source: String,
    pub(crate) options: Vec<String>,
}

/// One of the daemon's events.
#[cfg_attr(not(feature = "grpc"), allow(dead_code))]
pub(crate) enum Event {
    SnapshotPrepared { key: String },
    SnapshotCommitted { key: String, name: String, snapshotter: String },
    SnapshotRemoved { key: String },
    ImageNamed,
    ImageDeleted,
    Container { id: String, step: Step },
}

/// A step in the life of a container.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "grpc"), allow(dead_code))]
pub(crate) enum Step {
    Created,
    Started,
    /// Its first process has ended with this status.
    Exited(u32),
    Deleted,
}

impl Introspection {
    pub(crate) fn plugin(&self, kind: &str, id: &str) -> Option<&Plugin> {
        self.plugins.iter().find(|plugin| plugin.kind == kind && plugin.id == id)
    }

    /// The platform that the daemon was built for. Its walking differ states it, whatever the config.
    pub(crate) fn platform(&self) -> Option<&Platform> {
        self.plugin("io.containerd.differ.v1", "walking")?.platforms.first()
    }

    pub(crate) fn export(&self, kind: &str, id: &str, name: &str) -> Option<&str> {
        self.plugin(kind, id)?.exports.get(name).map(String::as_str)
    }
}
