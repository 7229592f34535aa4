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
