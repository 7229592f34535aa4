//! Which node was checked, for the top of a report.

use imgverify_engine::{fs::host::Host, report::text};

use crate::{
    containerd::{Containerd, discover::Target},
    inventory::{Inventory, records::CRI_NAMESPACE},
    settings::Settings,
};

/// The name of the node.
pub(crate) fn node_name(containerd: &Containerd, settings: &Settings) -> String {
    settings.name.clone().unwrap_or_else(|| Host::name(containerd.location.host_root.as_deref()))
}

/// One line for the runtime, one for where it is, and one if the host has others.
pub(crate) fn sources(containerd: &Containerd, inventory: &Inventory) -> Vec<String> {
    let (snapshotters, namespaces) = (inventory.snapshotters.values(), &inventory.scope.namespaces);
    let names: Vec<_> = snapshotters.iter().map(|snapshotter| &*snapshotter.name).collect();
    let mut parts = vec![runtime(containerd), names.join(" and ")];
    if !namespaces.is_empty() {
        let plural = if namespaces.len() > 1 { "s" } else { "" };
        parts.push(format!("namespace{plural} {}", text::some_of(namespaces, 8)));
    }
    let root = containerd.root.display();
    let place = match &containerd.location.target {
        Target::Socket(address) => format!("socket {}, root {root}", address.display()),
        Target::Root(_) => format!("root {root}"),
    };
    let mut lines = vec![parts.join(", "), place];
    let others = &containerd.location.others;
    if !others.is_empty() {
        let serves_kubernetes = namespaces.contains(CRI_NAMESPACE)
            || containerd.layout.is_some_and(|layout| layout.kubernetes);
        let reason = if serves_kubernetes { "serves Kubernetes" } else { "runs on the host" };
        let others = text::some_of(others.iter().map(Target::option), 4);
        lines.push(format!("chosen as the one that {reason}; not checked: {others}"));
    }
    lines
}

fn runtime(containerd: &Containerd) -> String {
    let is_rootless = containerd.idmap.is_some();
    let rootless = if is_rootless { " (rootless)" } else { "" };
    let runtime = match containerd.daemon {
        Some(_) => format!("containerd {}", containerd.about.version),
        None => "containerd store, read with no daemon".into(),
    };
    match containerd.layout.map(|layout| layout.name) {
        Some("containerd") if is_rootless => format!("nerdctl{rootless}, {runtime}"),
        Some("containerd") | None => format!("{runtime}{rootless}"),
        Some(distribution) => format!("{distribution}{rootless}, {runtime}"),
    }
}
