//! The arguments of `export`.

use std::path::PathBuf;

use clap::Args;

use super::{common::Cache, node::Place};

pub const EXAMPLES: &str = "\
Examples:
  imgverify export --output images.tar
  imgverify export rancher/klipper-helm | ssh other k3s ctr images import -
  ssh peer imgverify export rancher/klipper-helm | imgverify repair --apply --against -
  imgverify export --root /mnt/var/lib/rancher/k3s/agent/containerd | zstd -o images.tar.zst

Exit status:
  0  every image is in the archive
  1  an image is not whole on the node, and is left out
  2  it could not run
  3  the node has no image";

#[derive(Args)]
pub struct Export {
    /// Only these images, each with all its names
    #[arg(value_name = "IMAGE")]
    pub images: Vec<String>,
    /// Write the archive to a file. It is replaced atomically [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub place: Place,
    #[command(flatten)]
    pub cache: Cache,
    /// Print only what is left out or changed, and no progress
    #[arg(long, short)]
    pub quiet: bool,
}
