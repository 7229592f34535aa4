//! The arguments of `repair`.

use std::path::PathBuf;

use clap::Args;

use super::node::Node;

pub const EXAMPLES: &str = "\
Examples:
  imgverify repair                                      print the plan
  imgverify repair --apply
  imgverify repair --against images.tar.zst --apply     if blobs are damaged or discarded";

#[derive(Args)]
pub struct Repair {
    /// Carry the plan out, and verify again. Without it, nothing is changed
    #[arg(long)]
    pub apply: bool,
    /// Also write to a layer under a running container
    #[arg(long)]
    pub force: bool,
    /// Where displaced bytes are kept [default: imgverify-quarantine in the containerd root]
    #[arg(long, value_name = "DIR")]
    pub quarantine: Option<PathBuf>,
    #[command(flatten)]
    pub node: Node,
}
