//! The arguments of `repair`.

use std::path::PathBuf;

use clap::Args;

use super::{common::size, node::Node};

pub const EXAMPLES: &str = "\
Examples:
  imgverify repair                                      print the plan
  imgverify repair --apply
  imgverify repair --against images.tar.zst --apply     if blobs are damaged or discarded
  imgverify repair --fetch --apply                      or get them from the node's registries
  imgverify repair --reclaim                            also plan to free leaked space";

#[derive(Args)]
pub struct Repair {
    /// Carry the plan out, and verify again. Without it, nothing is changed
    #[arg(long)]
    pub apply: bool,
    /// Also write to a layer under a running container
    #[arg(long)]
    pub force: bool,
    /// Also free the space that nothing can use again
    #[arg(long, conflicts_with_all = ["images", "pod"])]
    pub reclaim: bool,
    /// Where displaced bytes are kept [default: imgverify-quarantine in the containerd root]
    #[arg(long, value_name = "DIR")]
    pub quarantine: Option<PathBuf>,
    /// For when nobody is watching: bound the quarantine, and leave what goes bad again
    #[arg(long, requires = "apply", conflicts_with = "force", group = "nobody_watches")]
    pub unattended: bool,
    /// The bound on the quarantine of an unattended repair [default: 1 GiB, or 5% of the filesystem]
    #[arg(long, value_name = "BYTES", value_parser = size, requires = "nobody_watches")]
    pub quarantine_limit: Option<u64>,
    /// Repair every store of this user before its runtime starts. It implies --apply, --unattended and --new
    #[arg(long, group = "nobody_watches")]
    #[arg(conflicts_with_all = ["force", "address", "root", "host_root", "output"])]
    pub boot: bool,
    #[command(flatten)]
    pub node: Node,
}
