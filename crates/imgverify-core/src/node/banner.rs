//! The head of a report: which node was checked, and how much of it.

use std::collections::BTreeSet;

use super::{
    containerd::{Containerd, discover::Target, records::CRI_NAMESPACE},
    host::Host,
    inventory::Inventory,
    settings::Settings,
    snapshotter::{self, Snapshotter},
};
use crate::{Digest, ledger::Ledger, report::Scope, text};

/// Machines that were cloned from one disk share the first of these, so the hardware counts too.
const MACHINE_IDS: [&str; 3] = [
    "/etc/machine-id",
    "/sys/class/dmi/id/product_uuid",
    "/sys/firmware/devicetree/base/serial-number",
];

pub(super) fn describe(
    ledger: &mut Ledger,
    containerd: &Containerd,
    settings: &Settings,
    inventory: &Inventory,
) {
    ledger.node = Some(node_name(containerd, settings));
    ledger.machine = machine(&containerd.host);
    ledger.scope = scope(containerd, settings, inventory);
    ledger.sources =
        sources(containerd, inventory.snapshotters.values(), &inventory.scope.namespaces);
}

/// A hash, because the ids themselves are confidential.
pub(super) fn machine(host: &Host) -> Option<String> {
    let ids: String = MACHINE_IDS.iter().filter_map(|file| host.read(file)).collect();
    if ids.is_empty() {
        return None;
    }
    let hash = Digest::of(format!("imgverify\n{ids}").as_bytes()).to_string();
    Some(hash[hash.len() - 16..].into())
}

fn scope(containerd: &Containerd, settings: &Settings, inventory: &Inventory) -> Scope {
    let asked = &inventory.scope;
    let mut scope = Scope {
        platforms: asked.platforms.iter().map(ToString::to_string).collect(),
        root: Some(containerd.own_root.display().to_string()),
        images: settings.images.clone(),
        pods: asked.pods.clone(),
        page_cache: !asked.direct,
        ..Scope::default()
    };
    if inventory.records.namespaces.keys().any(|name| !asked.namespaces.contains(name)) {
        scope.namespaces = asked.namespaces.iter().cloned().collect();
    }
    let in_use = snapshotter::snapshot_counts(&inventory.records, &asked.namespaces);
    if let Some(chosen) = &asked.snapshotter
        && in_use.keys().any(|name| name != chosen)
    {
        scope.snapshotter = Some(chosen.clone());
    }
    scope
}

/// The name of the node.
fn node_name(containerd: &Containerd, settings: &Settings) -> String {
    if let Some(name) = &settings.name {
        return name.clone();
    }
    if containerd.location.host_root.is_some()
        && let Some(name) = containerd.host.read("/etc/hostname")
    {
        return name.trim().into();
    }
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// One line for the runtime, one for where it is, and one if the host has others.
fn sources(
    containerd: &Containerd,
    snapshotters: &[Snapshotter],
    namespaces: &BTreeSet<String>,
) -> Vec<String> {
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
