//! The arguments of `node`, which `repair` and `watch` take too.

use std::{num::NonZero, path::PathBuf};

use clap::Args;

#[cfg(feature = "registry")]
use super::access::{self, Access};
use super::common::{Common, rate};

pub const EXAMPLES: &str = "\
Examples:
  imgverify node
  imgverify node --snapshotter fuse-overlayfs rancher/klipper-helm
  imgverify node --pod kube-system/coredns-5d78c9869d-x7k2p
  imgverify node --root /mnt/var/lib/rancher/k3s/agent/containerd
  imgverify node --fetch
  imgverify node --against k3s-airgap-images-amd64.tar.zst";

#[derive(Args)]
#[cfg_attr(feature = "registry", command(group = access::only_with("fetch")))]
pub struct Node {
    /// Check only these images and their containers
    #[arg(value_name = "IMAGE")]
    pub images: Vec<String>,
    /// Check only this pod and its images; repeatable
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub pod: Vec<String>,
    #[command(flatten)]
    pub place: Place,
    /// Get discarded or damaged layers from here: an archive, a folder of archives, another
    /// containerd root, or - for standard input; repeatable
    #[arg(long, value_name = "ARCHIVE")]
    pub against: Vec<PathBuf>,
    /// Pull discarded or damaged layers. It uses the registries and the logins that the node would
    #[cfg(feature = "registry")]
    #[arg(long)]
    pub fetch: bool,
    /// Mount leased views of snapshots that have no readable directory, such as those of erofs
    #[arg(long)]
    pub mount_views: bool,
    /// Read and hash no layer: check records, sizes, the start on disk and the host
    #[arg(long)]
    pub quick: bool,
    /// Check only the snapshots and blobs that no scan with this cache has found intact on disk
    #[arg(long, conflicts_with = "quick")]
    pub new: bool,
    /// Read at most this much a second, such as 20M
    #[arg(long, value_name = "BYTES", value_parser = rate)]
    pub limit_rate: Option<NonZero<u64>>,
    /// The node's name in the report [default: the host name]
    #[arg(long, value_name = "NAME", env = "NODE_NAME", hide_env_values = true)]
    pub node_name: Option<String>,
    #[cfg(feature = "registry")]
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub common: Common,
}

impl Node {
    /// The files that it names to be read.
    pub fn inputs(&self) -> Vec<&PathBuf> {
        let inputs = self.against.iter();
        #[cfg(feature = "registry")]
        let inputs = inputs.chain(self.access.files());
        inputs.collect()
    }
}

/// Where the node is.
#[derive(Args, Clone)]
pub struct Place {
    /// A running containerd [env: CONTAINERD_ADDRESS] [default: discovered]
    #[arg(long, value_name = "SOCKET", conflicts_with = "root")]
    pub address: Option<PathBuf>,
    /// Read a containerd root with no daemon: a dead node, or a mounted disk
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Only this snapshotter [default: every one in use]
    #[arg(long, value_name = "NAME", env = "CONTAINERD_SNAPSHOTTER", hide_env_values = true)]
    pub snapshotter: Option<String>,
    /// The folder of a proxy snapshotter whose data cannot be found
    #[arg(long, value_name = "DIR")]
    pub snapshotter_root: Option<PathBuf>,
    /// Only this containerd namespace; repeatable [default: all]
    #[arg(long, short, value_name = "NAME", env = "CONTAINERD_NAMESPACE", hide_env_values = true)]
    pub namespace: Vec<String>,
    /// The host's /, with its /proc and /sys, is mounted here
    #[arg(long, value_name = "DIR")]
    pub host_root: Option<PathBuf>,
}
