//! The arguments of `kubectl imgverify`, which is this program under the name `kubectl-imgverify`.

use std::{path::PathBuf, time::Duration};

use clap::Parser;

use super::{common::duration, help::Layout};

const EXAMPLES: &str = "\
Examples:
  kubectl imgverify                          the table of all nodes
  kubectl imgverify -n shop cart-0           verify that pod on its node
  kubectl imgverify -n shop cart-0 --repair  show the plan, ask, mend, and verify again

The exit status is imgverify's: 0 ok, 1 an error was found, 2 could not run, 3 incomplete.";

/// Verifies and repairs a pod's images, or shows the state of every node
#[derive(Clone, Parser)]
#[command(name = "kubectl-imgverify", bin_name = "kubectl imgverify", version, after_help = EXAMPLES, with_layout())]
pub struct Plugin {
    /// The pod, as NAME, pod/NAME or NAMESPACE/NAME
    pub pod: Option<String>,
    /// The pod's namespace [default: the context's]
    #[arg(long, short, value_name = "NAME")]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// The kubeconfig file [env: KUBECONFIG]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Show the plan, ask, mend, and verify again. It implies --fetch, and gets what is still
    /// lacking from another node
    #[arg(long, requires = "pod")]
    pub repair: bool,
    /// Repair without asking
    #[arg(long, short, requires = "repair")]
    pub yes: bool,
    /// Also write to a layer under a running container
    #[arg(long, requires = "repair")]
    pub force: bool,
    /// Get discarded or damaged layers from where the node would pull them, with the pod's pull secrets
    #[arg(long)]
    pub fetch: bool,
    /// Reach no registry, even with --repair or if the DaemonSet does
    #[arg(long, conflicts_with = "fetch")]
    pub no_fetch: bool,
    /// imgverify's image [default: the DaemonSet's, or localhost/imgverify with this version]
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<String>,
    /// Where a temporary pod runs [default: the DaemonSet's namespace, or kube-system]
    #[arg(long, value_name = "NAME")]
    pub helper_namespace: Option<String>,
    /// How long a temporary pod may take to start
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub start_timeout: Duration,
    /// List every node, path and container
    #[arg(long, short)]
    pub verbose: bool,
    /// More arguments for imgverify on the node. One such is --address=/host/run/k0s/containerd.sock
    #[arg(last = true, value_name = "ARGUMENT")]
    pub node_arguments: Vec<String>,
}
