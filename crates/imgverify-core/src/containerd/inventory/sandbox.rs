//! Which image CRI would start a pod's sandbox from.

use imgverify_engine::oci::name;

use crate::{
    containerd::Containerd,
    inventory::records::{CRI_NAMESPACE, ContainerRecord, CriKind, Records},
};

/// The normalised name, if CRI is in use. Its plugin also runs on hosts that never see a pod.
pub(super) fn image_name(
    containerd: &Containerd,
    records: &Records,
    runs_kubernetes: bool,
) -> Option<String> {
    let config = &containerd.config;
    let has_plugin = match containerd.daemon {
        Some(_) => containerd.about.plugin("io.containerd.grpc.v1", "cri").is_some(),
        None => !config.disables_cri(),
    };
    if !has_plugin || !runs_kubernetes {
        return None;
    }
    if let Some(configured) = config.sandbox_image() {
        return Some(name::normalise(configured));
    }

    let containers = &records.namespaces.get(CRI_NAMESPACE)?.containers;
    let is_in_use = containers.iter().any(|record| record.cri_kind.is_some())
        || containerd.host.find("/var/lib/kubelet").is_some()
        || config.ignored_sandbox_image().is_some();
    if !is_in_use {
        return None;
    }
    let default = containerd.release().and_then(|release| release.default_sandbox_image());
    // A sandbox that exists may be from before the config or the daemon was changed.
    if config.is_known() && default.is_some() {
        return default;
    }
    newest_sandbox_image(containers).or(default)
}

fn newest_sandbox_image(containers: &[ContainerRecord]) -> Option<String> {
    let sandboxes = containers.iter().filter(|record| record.cri_kind == Some(CriKind::Sandbox));
    let newest = sandboxes.max_by_key(|record| record.created)?;
    if newest.image.is_empty() { None } else { Some(name::normalise(&newest.image)) }
}
