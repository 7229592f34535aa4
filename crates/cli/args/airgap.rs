//! The arguments of `airgap`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, builder::TypedValueParser};
use imgverify::Importer;

use super::{common::Common, node::Place};

pub const EXAMPLES: &str = "\
Examples:
  imgverify airgap k3s-airgap-images-amd64.tar.zst
  imgverify airgap /var/lib/rancher/k3s/agent/images --manifests rendered/
  imgverify airgap --node k3s-airgap-images-amd64.tar.zst
  imgverify airgap --checksums sha256sum-arm64.txt --expect k3s-images.txt --platform linux/arm64 k3s-airgap-images-arm64.tar.zst
  docker save app:1 | imgverify airgap --importer ctr -";

#[derive(Args)]
#[command(group = ArgGroup::new("of_node").args(["address", "root", "host_root", "snapshotter_root"]).multiple(true).requires("node"))]
pub struct Airgap {
    /// Archives, an images folder, or - for standard input. Also an OCI layout, or what Zarf, Hauler or skopeo wrote
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Whose import rules apply [default: k3s; k0s for its folder and its bundle; none for Zarf, Hauler and skopeo]
    #[arg(long)]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(["k3s", "rke2", "k0s", "ctr", "any"]).try_map(|name| name.parse::<Importer>()))]
    pub importer: Option<Importer>,
    /// The system-default-registry of k3s or rke2, under which each image is stored too
    #[arg(long, value_name = "HOST")]
    pub default_registry: Option<String>,
    /// The archives' checksums: a list from sha256sum, openssl, Get-FileHash or certutil, or one SHA-256 hash
    #[arg(long, value_name = "FILE")]
    pub checksums: Option<PathBuf>,
    /// Kubernetes workloads that must be able to start: YAML, JSON, or - for standard input; repeatable
    #[arg(long, value_name = "PATH")]
    pub manifests: Vec<PathBuf>,
    /// The target is rootless, with N subordinate ids
    #[arg(long, value_name = "N")]
    pub subids: Option<u32>,
    /// Also hold them against this node: the space that they need, and the layers that they reuse
    #[arg(long)]
    pub node: bool,
    /// The import will be made with this option of ctr, so it keeps no layer's blob
    #[arg(long, requires = "node")]
    pub discard_unpacked_layers: bool,
    #[command(flatten)]
    pub place: Place,
    #[command(flatten)]
    pub common: Common,
}
