//! `node`: verifies a node once.

use std::path::{Path, PathBuf};

use imgverify::{Error, Node, Verdict};
use rustix::process::{Resource, Rlimit};

use crate::{Failure, args, inputs, output::Output, progress::Bar, render::Outcome};

/// Finds the node, and enters a rootless daemon's namespace. No thread may have started yet.
pub fn open(args: &args::Node) -> Result<Node, Failure> {
    let from_environment = std::env::var_os("CONTAINERD_ADDRESS")
        .filter(|address| !address.is_empty())
        .map(PathBuf::from);
    let node = match (&args.root, args.address.clone().or(from_environment), &args.host_root) {
        (Some(root), ..) => Node::open_root(root)?,
        (None, Some(address), _) => Node::connect(address)?,
        (None, None, Some(host_root)) => Node::discover_under(host_root)?,
        (None, None, None) => discover()?,
    };
    let node = configure(node, args)?;
    node.enter_namespace()?;
    Ok(node)
}

fn discover() -> Result<Node, Failure> {
    match Node::discover() {
        // The DaemonSet and `kubectl debug node` both mount the host there.
        Err(Error::NoNode) if Path::new("/host/proc").is_dir() => Err(Failure::InPod),
        found => Ok(found?),
    }
}

/// Applies every argument but those that say where the node is.
pub fn configure(mut node: Node, args: &args::Node) -> Result<Node, Failure> {
    // A variable that is set and empty counts as not set.
    let given = |text: &&String| !text.is_empty();
    node =
        args.images.iter().fold(node, Node::image).mount_views(args.mount_views).quick(args.quick);
    node = node.only_new(args.new).direct(!args.common.no_direct);
    if let Some(rate) = args.limit_rate {
        node = node.limit_rate(rate);
    }
    node = args.pod.iter().fold(node, Node::pod);
    node = args.namespace.iter().filter(given).fold(node, Node::namespace);
    node = args.snapshotter.iter().filter(given).fold(node, Node::snapshotter);
    node = args.node_name.iter().filter(given).fold(node, Node::name);
    node = args.snapshotter_root.iter().fold(node, Node::snapshotter_root);
    node = args.host_root.iter().fold(node, Node::host_root);
    if !args.against.is_empty() {
        node = node.against(inputs::archives(&args.against)?);
    }
    #[cfg(feature = "registry")]
    if args.fetch {
        let source = imgverify::RegistrySource::new(&node, args.access.config()?);
        node = node.against(source);
    }
    // Each thread and each view holds descriptors. If this fails, what is past the limit is unverified.
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    Ok(node)
}

pub fn run(args: &args::Node, output: &Output) -> Result<Verdict, Failure> {
    let (options, node) = (inputs::options(&args.common)?, open(args)?);
    let report = Bar::show(output, options, |options| node.verify(options))?;
    output.write(Outcome::Report(&report))
}
