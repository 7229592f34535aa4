//! Joins a node to the registry client, which knows nothing of nodes.

use crate::{LayerSource, Node, RegistryConfig, Request, Result};

/// The registries and mirrors of a node, as a source of the layers that it has discarded or damaged.
///
/// It uses the daemon's own hosts, certificates, credentials and proxy, and the kubelet's
/// config.json and credential provider plugins. It connects only when a blob is wanted.
#[derive(Clone, Debug)]
pub struct RegistrySource {
    node: Node,
    config: RegistryConfig,
}

impl RegistrySource {
    /// The source for `node`, to be given to its `against`. Mirrors in `config` displace the node's,
    /// and credentials in `config` are tried before the node's.
    pub fn new(node: &Node, config: RegistryConfig) -> Self {
        Self { node: node.clone(), config }
    }
}

impl LayerSource for RegistrySource {
    fn describe(&self) -> String {
        "the registry".into()
    }

    fn fetch(&self, request: &Request<'_>) -> Result<()> {
        // The settings are read each time, as containerd reads hosts.toml for each pull.
        let settings = imgverify_repair::pull_config(&self.node)?;
        imgverify_registry::fetch(&self.config, settings, request)
    }
}
