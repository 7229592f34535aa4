//! The Plan of system-upgrade-controller, with which k3s and rke2 upgrade their nodes.

use imgverify_engine::oci::name::{self, Reference};
use serde_json::{Value, json};

use super::{references::Named, template, yaml::Node};

/// The fields of a Plan's spec that become the containers of its Jobs.
pub const CONTAINERS: [&str; 2] = ["prepare", "upgrade"];

/// The image that the controller makes of `image`, unless a placeholder hides it. One with no tag
/// gets the Plan's version, with `-` for `+`. With no version, a channel's server gives the tag.
pub fn image(spec: &Node, image: &str) -> Option<Named> {
    if template::has_placeholder(image) {
        return None;
    }
    let is_pinned = image.rsplit('/').next().unwrap_or_default().contains(':');
    let unpinned = if is_pinned { None } else { Reference::parse(image) };
    let Some(reference) = unpinned else {
        return Some(Named::Exact(name::normalise(image)));
    };
    match spec.get("version").scalar() {
        Some(version) if template::has_placeholder(&version) => None,
        Some(version) => {
            Some(Named::Exact(format!("{}:{}", reference.repository, version.replace('+', "-"))))
        }
        None => Some(Named::AnyTag(reference.repository)),
    }
}

/// The Plan's selector of nodes, as the scheduling fields of a pod.
pub fn placement(spec: &Node) -> Value {
    let selector = spec.get("nodeSelector").to_value();
    let required = json!({"nodeSelectorTerms": [selector]});
    json!({
        "nodeSelector": selector["matchLabels"],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
    })
}
