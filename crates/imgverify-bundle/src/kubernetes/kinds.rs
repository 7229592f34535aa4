//! What an object's kind says about the images that it brings.

use std::path::Path;

use super::yaml::Node;

/// How an object is searched for images.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Kubernetes makes pods of its template just as it is, so every container needs an image.
    Workload,
    /// It may name images in any field, and an operator may add to its pod templates.
    Other,
    /// Only its pod templates count, as in a policy, which names images in order to judge them.
    PodsOnly,
    /// It makes a controller install objects that are not in the input.
    Installer,
    /// It starts nothing, or it must not be read.
    Ignored,
}

const WORKLOADS: [&str; 8] = [
    "Pod",
    "Deployment",
    "DaemonSet",
    "StatefulSet",
    "ReplicaSet",
    "ReplicationController",
    "Job",
    "CronJob",
];

const IGNORED: [&str; 6] =
    ["Secret", "SealedSecret", "CustomResourceDefinition", "ControllerRevision", "Event", "Node"];

const POLICY_GROUPS: [&str; 5] = [
    "admissionregistration.k8s.io",
    "gatekeeper.sh",
    "image.toolkit.fluxcd.io",
    "kyverno.io",
    "policy.sigstore.dev",
];

/// By group and kind.
const INSTALLERS: [(&str, &str); 13] = [
    ("argoproj.io", "Application"),
    ("argoproj.io", "ApplicationSet"),
    ("fleet.cattle.io", "Bundle"),
    ("fleet.cattle.io", "GitRepo"),
    ("fleet.cattle.io", "HelmOp"),
    ("helm.cattle.io", "HelmChart"),
    ("helm.crossplane.io", "Release"),
    ("helm.k0sproject.io", "Chart"),
    ("helm.toolkit.fluxcd.io", "HelmRelease"),
    ("kappctrl.k14s.io", "App"),
    ("kustomize.toolkit.fluxcd.io", "Kustomization"),
    ("operators.coreos.com", "Subscription"),
    ("packaging.carvel.dev", "PackageInstall"),
];

const KUSTOMIZE_CHANGES: [&str; 7] =
    ["bases", "components", "generators", "helmCharts", "images", "replacements", "transformers"];

/// Whether `node` is a Kubernetes object, and not just a map with a field called `kind`.
pub fn is_object(node: &Node) -> bool {
    node.get("kind").as_str().is_some() && node.get("metadata").is_map()
}

pub fn role(object: &Node) -> Role {
    let kind = object.get("kind").as_str().unwrap_or_default();
    let group = group(object);
    let installs = |(known_group, known_kind): &(&str, &str)| {
        kind == *known_kind && group.is_none_or(|group| group == *known_group)
    };
    // The groups of custom resources have a dot.
    let is_built_in = !group.unwrap_or_default().contains('.');
    if WORKLOADS.contains(&kind) && is_built_in {
        Role::Workload
    } else if IGNORED.contains(&kind) {
        Role::Ignored
    } else if INSTALLERS.iter().any(installs) {
        Role::Installer
    } else if POLICY_GROUPS.iter().any(|known| group.unwrap_or_default().ends_with(known)) {
        Role::PodsOnly
    } else {
        Role::Other
    }
}

/// Whether the object is a Plan of system-upgrade-controller.
pub fn is_upgrade_plan(object: &Node) -> bool {
    object.get("kind").as_str() == Some("Plan") && group(object) == Some("upgrade.cattle.io")
}

/// Whether only `helm test` creates the object.
pub fn is_helm_test(object: &Node) -> bool {
    let hooks = object.get("metadata").get("annotations").get("helm.sh/hook");
    let is_test = |hook: &str| matches!(hook.trim(), "test" | "test-success" | "test-failure");
    hooks.as_str().is_some_and(|hooks| hooks.split(',').all(is_test))
}

/// Whether the document is input to kustomize, where the kind is optional.
pub fn is_kustomization(file: &str, document: &Node) -> bool {
    let is_named_so = Path::new(file).file_stem().is_some_and(|stem| stem == "kustomization");
    match group(document) {
        Some(group) => group == "kustomize.config.k8s.io",
        None => is_named_so,
    }
}

/// Whether a kustomization can yield images other than those in the files beside it.
pub fn changes_images(kustomization: &Node) -> bool {
    let changes = |key: &str| key.starts_with("patches") || KUSTOMIZE_CHANGES.contains(&key);
    let is_elsewhere = |path: &str| path.starts_with("..") || path.contains([':', '?']);
    let resources = kustomization.get("resources").items();
    kustomization.fields().iter().any(|field| changes(&field.key))
        || resources.iter().filter_map(Node::as_str).any(is_elsewhere)
}

fn group(object: &Node) -> Option<&str> {
    let version = object.get("apiVersion").as_str()?;
    Some(version.split_once('/').map_or("", |(group, _)| group))
}
