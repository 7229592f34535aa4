//! Which image CRI would start a pod's sandbox from.

use crate::{
    name,
    node::containerd::{
        Containerd,
        records::{CRI_NAMESPACE, ContainerRecord, Records},
    },
};

/// By containerd's version, the tag of the `registry.k8s.io/pause` image that it uses by default.
const DEFAULT_PAUSE: [(&str, &str); 6] = [
    ("1.6.", "3.6"),
    ("1.7.", "3.8"),
    ("2.0.", "3.10"),
    ("2.1.", "3.10"),
    ("2.2.", "3.10.1"),
    ("2.3.", "3.10.2"),
];

/// The normalised name, if CRI is in use. Its plugin also runs on hosts that never see a pod.
pub(super) fn image_name(
    containerd: &Containerd,
    records: &Records,
    runs_kubernetes: bool,
) -> Option<String> {
    let has_plugin = containerd.about.plugin("io.containerd.grpc.v1", "cri").is_some();
    if containerd.daemon.is_some() && !has_plugin {
        return None;
    }
    if runs_kubernetes && let Some(configured) = containerd.config.sandbox_image() {
        return Some(name::normalise(configured));
    }

    let containers = &records.namespaces.get(CRI_NAMESPACE)?.containers;
    let sandboxes = containers.iter().filter(|record| cri_kind(record) == Some("sandbox"));
    if let Some(newest) = sandboxes.max_by_key(|record| record.created)
        && !newest.image.is_empty()
    {
        return Some(name::normalise(&newest.image));
    }

    let has_pods = containers.iter().any(|record| cri_kind(record).is_some());
    if !has_pods && containerd.host.find("/var/lib/kubelet").is_none() {
        return None;
    }
    let version = &containerd.about.version;
    let (_, tag) = DEFAULT_PAUSE.iter().find(|(prefix, _)| version.starts_with(prefix))?;
    Some(format!("registry.k8s.io/pause:{tag}"))
}

fn cri_kind(record: &ContainerRecord) -> Option<&str> {
    record.labels.get("io.cri-containerd.kind").map(String::as_str)
}
