//! Finds another node that can supply what a repair lacks. The node that is mended judges its bytes.

use imgverify::{Report, Step};

use super::{
    daemonset,
    error::PluginError,
    fleet,
    helper::Runner,
    kubectl::{Right, list_at, text_at},
    remote::{self, Remote},
};
use crate::{args, output};

/// Each node that is tried may cost a pod and a transfer.
const MOST_TRIED: usize = 5;
/// The flags of `node` that say where a store and its cache are.
const PLACE: [&str; 6] =
    ["--host-root", "--address", "--root", "--snapshotter", "--snapshotter-root", "--cache"];

/// A pod on another node, and the `imgverify export` to run in it.
pub struct Peer<'a> {
    pub node: String,
    pub runner: Runner<'a>,
    pub export: Vec<String>,
}

/// The first node with which `command` plans more than it did `alone`, and the report of that plan.
pub fn find<'a>(
    remote: &Remote<'a>,
    args: &args::Plugin,
    command: &[&str],
    alone: &Report,
) -> Result<Option<(Peer<'a>, Report)>, PluginError> {
    let needed = alone.plan().map_or(&[][..], |plan| &plan.needed_images);
    if needed.is_empty() {
        return Ok(None);
    }
    let images = alone.images().iter().filter(|image| needed.contains(&image.id));
    let names: Vec<_> = images.flat_map(|image| &image.names).collect();
    let list = remote.kubectl.get(Right { verb: "list", resource: "nodes", namespace: None }, &[]);
    let list = list
        .inspect_err(|error| output::warn(format!("asked no other node: {error}")))
        .unwrap_or_default();
    let mut nodes = Vec::from_iter(list_at(&list, "/items"));
    nodes.retain(|node| node["metadata"]["name"] != remote.node && fleet::kubelet_answers(node));
    // A node lists only its largest images, so one that lists none of these may still have them.
    nodes.sort_by_cached_key(|node| {
        let mut listed =
            list_at(node, "/status/images").iter().flat_map(|own| list_at(own, "/names"));
        !listed.any(|listed| names.iter().any(|name| listed == *name))
    });

    // Its pod only reads.
    let args = args::Plugin { repair: false, fetch: false, no_fetch: true, ..args.clone() };
    let steps = |report: &Report| report.plan().map_or(0, |plan| Step::count(&plan.steps));
    let try_node = |node: &str| {
        let daemon = daemonset::pod_on(remote.kubectl, node)?;
        let mut export = vec!["export".into()];
        export.extend(needed.iter().map(ToString::to_string));
        let mut flags = remote::arguments(&args, daemon.as_ref());
        flags.retain(|word| PLACE.contains(&remote::flag_of(word)));
        if !flags.iter().any(|word| remote::flag_of(word) == "--cache") {
            flags.push("--cache=/host/var/cache/imgverify".into());
        }
        export.extend(flags);
        let runner = Runner::on(remote.kubectl, &args, node, daemon.as_ref())?;
        let peer = Peer { node: node.into(), runner, export };
        let report = remote::parse(&remote.run_with(command, Some(&peer))?)?;
        Ok((peer, report))
    };
    for node in nodes.iter().take(MOST_TRIED).map(|node| text_at(node, "/metadata/name")) {
        match try_node(node) {
            Ok((peer, report)) if steps(&report) > steps(alone) => return Ok(Some((peer, report))),
            Ok(_) => output::warn(format!("{node} has no sound copy of what is lacking")),
            Err(PluginError::Interrupted) => return Err(PluginError::Interrupted),
            Err(error) => output::warn(format!("got nothing from {node}: {error}")),
        }
    }
    Ok(None)
}
