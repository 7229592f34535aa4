//! `node`: verifies a node once.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use imgverify::{Archive, Error, Node, Verdict};
use rustix::process::{Resource, Rlimit};

use crate::{
    Failure, args, inputs,
    output::{self, Output},
    progress::Bar,
};

/// Finds the node, and enters a rootless daemon's namespace. No thread may have started yet.
pub fn open(args: &args::Node) -> Result<Node, Failure> {
    let node = configure(find(&args.place)?, args, &args.against)?;
    node.enter_namespace()?;
    with_images_folder(node)
}

pub fn find(args: &args::Place) -> Result<Node, Failure> {
    let from_environment = std::env::var_os("CONTAINERD_ADDRESS")
        .filter(|address| !address.is_empty())
        .map(PathBuf::from);
    Ok(match (&args.root, args.address.clone().or(from_environment), &args.host_root) {
        (Some(root), ..) => Node::open_root(root)?,
        (None, Some(address), _) => Node::connect(address)?,
        (None, None, Some(host_root)) => Node::discover_under(host_root)?,
        (None, None, None) => discover()?,
    })
}

/// Applies the arguments that say where the node keeps its images.
pub fn narrow(mut node: Node, args: &args::Place) -> Node {
    node = args.namespace.iter().filter(is_given).fold(node, Node::namespace);
    node = args.snapshotter.iter().filter(is_given).fold(node, Node::snapshotter);
    node = args.snapshotter_root.iter().fold(node, Node::snapshotter_root);
    args.host_root.iter().fold(node, Node::host_root)
}

/// A variable that is set and empty counts as not set.
fn is_given(text: &&String) -> bool {
    !text.is_empty()
}

/// Adds the archives that the distribution imports at its start.
pub fn with_images_folder(node: Node) -> Result<Node, Failure> {
    let Some(folder) = node.images_folder()? else { return Ok(node) };
    // Without them, the node's own blobs may be enough.
    let archives = Archive::open(folder).map_err(output::warn);
    Ok(archives.into_iter().fold(node, Node::own_archives))
}

fn discover() -> Result<Node, Failure> {
    match Node::discover() {
        // The DaemonSet and `kubectl debug node` both mount the host there.
        Err(Error::NoNode) if Path::new("/host/proc").is_dir() => Err(Failure::InPod),
        found => Ok(found?),
    }
}

/// Applies every argument but those that say where the node is, with the sources `against`.
pub fn configure(mut node: Node, args: &args::Node, against: &[PathBuf]) -> Result<Node, Failure> {
    node = narrow(node, &args.place);
    node =
        args.images.iter().fold(node, Node::image).mount_views(args.mount_views).quick(args.quick);
    node = node.only_new(args.new).direct(!args.common.no_direct);
    if let Some(rate) = args.limit_rate {
        node = node.limit_rate(rate);
    }
    node = args.pod.iter().fold(node, Node::pod);
    node = args.node_name.iter().filter(is_given).fold(node, Node::name);
    node = node.repeat_in_fixes(repeated(args));
    let (roots, archives): (Vec<_>, Vec<_>) =
        against.iter().cloned().partition(|path| Node::open_root(path).is_ok());
    if !archives.is_empty() {
        node = node.against(inputs::archives(&archives)?);
    }
    node = roots.into_iter().try_fold(node, Node::against_root)?;
    #[cfg(feature = "registry")]
    if args.fetch {
        let source = imgverify::RegistrySource::new(&node, args.access.config()?);
        node = node.against(source);
    }
    raise_file_limit();
    Ok(node)
}

/// Threads, views and held blobs take descriptors. If this fails, what is past the limit is unverified.
pub fn raise_file_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// The options that a repair needs to see the node as this run does, and that the library cannot know.
fn repeated(args: &args::Node) -> Vec<OsString> {
    let mut words: Vec<OsString> = Vec::new();
    let mut add_files = |option: &str, placeholder: &str, paths: &[PathBuf]| {
        for path in paths {
            // A pipe cannot be read a second time.
            let lasts = (path.is_file() || path.is_dir()) && !path.starts_with("/dev");
            let path = if lasts { absolute(path) } else { placeholder.into() };
            words.extend([option.into(), path]);
        }
    };
    add_files("--against", "ARCHIVE", &args.against);
    #[cfg(feature = "registry")]
    if args.fetch {
        add_files("--hosts-dir", "DIR", &args.access.hosts_dir);
        add_files("--registries", "FILE", args.access.registries.as_slice());
        add_files("--auth-file", "FILE", &args.access.auth_file);
        if args.access.plain_http {
            words.push("--plain-http".into());
        }
        words.push("--fetch".into());
    }
    match args.common.cache.folder() {
        _ if !args.common.cache.is_named() => {}
        Some(folder) => words.extend(["--cache".into(), absolute(&folder)]),
        None => words.push("--no-cache".into()),
    }
    for platform in &args.common.platform {
        words.extend(["--platform".into(), platform.to_string().into()]);
    }
    // A repair leaves alone what is allowed.
    for (code, image) in &args.common.allow {
        let allowed = image.as_ref().map_or(code.to_string(), |image| format!("{code}={image}"));
        words.extend(["--allow".into(), allowed.into()]);
    }
    words
}

fn absolute(path: &Path) -> OsString {
    std::path::absolute(path).unwrap_or(path.into()).into()
}

pub fn run(args: &args::Node, output: &Output) -> Result<Verdict, Failure> {
    let (options, node) = (inputs::options(&args.common)?, open(args)?);
    let report = Bar::show(output, options, |options| node.verify(options))?;
    output.write(&report)
}
