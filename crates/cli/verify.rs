//! The commands that run the engine once: `airgap`, `node` and `repair`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use imgverify::{Archive, Checksums, ImageList, Manifests, Node, Options, Verdict};
use rustix::process::{Resource, Rlimit};

use crate::{Failure, args, output::Output, progress::Bar, render::Outcome};

pub fn options(args: &args::Common) -> Result<Options, Failure> {
    let mut options = args.platform.iter().cloned().fold(Options::default(), Options::platform);
    if let Some(jobs) = args.jobs {
        options = options.jobs(jobs.get());
    }
    for list in &args.expect {
        options = options.expect(ImageList::read(list)?);
    }
    Ok(args.allow.iter().fold(options, |options, (code, image)| match image {
        Some(image) => options.allow_for(*code, image),
        None => options.allow(*code),
    }))
}

fn open_all(paths: &[PathBuf]) -> Result<Archive, Failure> {
    paths.iter().try_fold(Archive::default(), |all, path| match path == Path::new("-") {
        true if io::stdin().is_terminal() => Err(Failure::Terminal),
        true => Ok(all.and(Archive::from_reader(io::stdin()))),
        false => Ok(all.and(Archive::open(path)?)),
    })
}

pub fn airgap(args: &args::Airgap, output: &Output) -> Result<Verdict, Failure> {
    let options = options(&args.common)?;
    let mut archive = open_all(&args.paths)?.importer(args.importer);
    if let Some(list) = &args.checksums {
        archive = archive.checksums(Checksums::read(list)?);
    }
    if let Some(count) = args.subids {
        archive = archive.subids(count);
    }
    for path in &args.manifests {
        archive = archive.manifests(Manifests::read(if path == "-" {
            Path::new("/dev/stdin")
        } else {
            path
        })?);
    }
    let report = Bar::show(output, options, |options| archive.verify(options))?;
    output.write(Outcome::Report(&report))
}

/// Finds the node, and enters a rootless daemon's namespace. No thread may have started yet.
fn open_node(args: &args::Node) -> Result<Node, Failure> {
    let from_environment = std::env::var_os("CONTAINERD_ADDRESS")
        .filter(|address| !address.is_empty())
        .map(PathBuf::from);
    let mut node = match (&args.root, args.address.clone().or(from_environment), &args.host_root) {
        (Some(root), ..) => Node::open_root(root),
        (None, Some(address), _) => Node::connect(address),
        (None, None, Some(host_root)) => Node::discover_under(host_root),
        (None, None, None) => Node::discover(),
    }?;
    // A variable that is set and empty counts as not set.
    let given = |text: &&String| !text.is_empty();
    node =
        args.images.iter().fold(node, Node::image).mount_views(args.mount_views).quick(args.quick);
    node = args.namespace.iter().filter(given).fold(node, Node::namespace);
    node = args.snapshotter.iter().filter(given).fold(node, Node::snapshotter);
    node = args.node_name.iter().filter(given).fold(node, Node::name);
    node = args.snapshotter_root.iter().fold(node, Node::snapshotter_root);
    node = args.host_root.iter().fold(node, Node::host_root);
    if !args.against.is_empty() {
        node = node.against(open_all(&args.against)?);
    }
    if args.mount_views {
        // Each view is an open descriptor. If this fails, those past the limit are reported as unverified.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    }
    node.enter_namespace()?;
    Ok(node)
}

pub fn node(args: &args::Node, output: &Output) -> Result<Verdict, Failure> {
    let (options, node) = (options(&args.common)?, open_node(args)?);
    let report = Bar::show(output, options, |options| node.verify(options))?;
    output.write(Outcome::Report(&report))
}

pub fn repair(args: &args::Repair, output: &Output) -> Result<Verdict, Failure> {
    let options = options(&args.node.common)?;
    let node =
        args.quarantine.iter().fold(open_node(&args.node)?, Node::quarantine).force(args.force);
    if args.apply {
        output.check_writable()?;
        let repair = Bar::show(output, options, |options| node.plan_repair(options)?.apply())?;
        output.write(Outcome::Repair(&repair))
    } else {
        let plan = Bar::show(output, options, |options| node.plan_repair(options))?;
        output.write(Outcome::Plan(&plan))
    }
}
