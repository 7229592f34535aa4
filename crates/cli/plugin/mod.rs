//! The kubectl plugin. It runs imgverify on a node, in the DaemonSet's pod or in a temporary one.

mod daemonset;
mod error;
mod fleet;
mod helper;
mod kubectl;
mod peer;
mod pod;
mod remote;

use std::{path::Path, time::Duration};

use imgverify::Verdict;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use self::error::PluginError;
use self::kubectl::Kubectl;
use crate::{Failure, args, stop::Stop};

/// Whether this program was started under the name by which kubectl finds the plugin.
pub fn is_invoked() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).ends_with("kubectl-imgverify")
}

pub fn run(args: &args::Plugin) -> Result<Verdict, Failure> {
    // These end the run with an error, so that its pods are deleted on the way out.
    let kubectl = Kubectl::new(args, Stop::on(&[SIGINT, SIGTERM, SIGHUP])?);
    kubectl.log_in()?;
    match &args.pod {
        Some(pod) => pod::run(&kubectl, args, pod),
        None => fleet::run(&kubectl, args),
    }
}

/// Keeps a temporary pod alive until it is deleted. The image has no `sleep`.
pub fn idle() -> Result<(), Failure> {
    Stop::on(&[SIGINT, SIGTERM])?.sleep(Duration::MAX);
    Ok(())
}
