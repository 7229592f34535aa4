//! The arguments of `airgap`.

use std::path::PathBuf;

use clap::{Args, builder::TypedValueParser};
use imgverify::Importer;

use super::common::Common;

pub const EXAMPLES: &str = "\
Examples:
  imgverify airgap k3s-airgap-images-amd64.tar.zst
  imgverify airgap --checksums sha256sum-arm64.txt --expect k3s-images.txt --platform linux/arm64 k3s-airgap-images-arm64.tar.zst
  imgverify airgap /var/lib/rancher/k3s/agent/images --manifests rendered/
  docker save app:1 | imgverify airgap --importer ctr -";

#[derive(Args)]
pub struct Airgap {
    /// Archives, an OCI layout folder, a k3s images folder, or - for standard input
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Whose import rules apply
    #[arg(long, default_value = "k3s")]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(["k3s", "ctr", "any"]).try_map(|name| name.parse::<Importer>()))]
    pub importer: Importer,
    /// A sha256sum list, such as sha256sum-amd64.txt
    #[arg(long, value_name = "FILE")]
    pub checksums: Option<PathBuf>,
    /// Kubernetes YAML or JSON whose workloads must be able to start, or - for standard input; repeatable
    #[arg(long, value_name = "PATH")]
    pub manifests: Vec<PathBuf>,
    /// The target is rootless, with N subordinate ids
    #[arg(long, value_name = "N")]
    pub subids: Option<u32>,
    #[command(flatten)]
    pub common: Common,
}
