//! A node's side of holding archives against it.

use std::sync::Arc;

use imgverify_core::import;
use imgverify_engine::{
    Options, Report, Result,
    source::{Destination, Incoming, LayerSource},
};

use super::Node;

/// What archives must suit to be imported on `node`.
pub fn destination(node: &Node, options: &Options) -> Result<Destination> {
    node.with_containerd(options, |containerd, run| {
        import::destination(containerd, &node.settings, run)
    })
}

/// Adds to the `report` on some archives what importing them would do to `node`. `archives`
/// supplies their layers, if they can be read again.
pub fn check_import(
    node: &Node,
    archives: Option<Arc<dyn LayerSource>>,
    incoming: &Incoming,
    report: Report,
    options: &Options,
) -> Result<Report> {
    let mut settings = node.settings.clone();
    settings.against.splice(0..0, archives);
    node.with_containerd(options, |containerd, run| {
        import::check(containerd, &settings, run, incoming, report)
    })
}
