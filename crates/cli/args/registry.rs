//! The arguments of `registry`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::{access::Access, common::Common};

pub const EXAMPLES: &str = "\
Examples:
  imgverify registry registry.example.com/team/app:1.4
  imgverify registry --registries registries.yaml --expect k3s-images.txt
  helm template app ./chart | imgverify registry --hosts-dir certs.d --auth-file secret.yaml --manifests -";

#[derive(Args)]
#[command(group = ArgGroup::new("names").args(["images", "expect", "manifests"]).required(true).multiple(true))]
pub struct Registry {
    /// Images, named as pods name them [default: all that --expect and --manifests name]
    #[arg(value_name = "IMAGE")]
    pub images: Vec<String>,
    /// Kubernetes workloads that must be able to start: YAML, JSON, or - for standard input; repeatable
    #[arg(long, value_name = "PATH")]
    pub manifests: Vec<PathBuf>,
    /// The target is rootless, with N subordinate ids
    #[arg(long, value_name = "N")]
    pub subids: Option<u32>,
    /// Read indexes, manifests and configs, and only ask whether each layer is there
    #[arg(long)]
    pub quick: bool,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub common: Common,
}
