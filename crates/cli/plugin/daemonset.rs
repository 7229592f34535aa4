//! imgverify's DaemonSet, whose image and settings the plugin uses where there is one.

use clap::Args;
use serde_json::Value;

use super::{
    error::PluginError,
    kubectl::{Kubectl, Right, list_at, text_at},
};
use crate::args;

/// The name of the container, and the usual namespace.
pub const NAME: &str = "imgverify";
const SELECTOR: &str = "--selector=app=imgverify";

/// The flags of `node` that narrow a run or shape its output. The plugin decides those itself.
const NOT_INHERITED: [&str; 9] =
    ["format", "output", "quiet", "verbose", "quick", "new", "pod", "expect", "limit-rate"];

/// The pods of every imgverify DaemonSet, or those on `node`.
pub fn pods(kubectl: &Kubectl, node: Option<&str>) -> Result<Vec<Value>, PluginError> {
    let fields = node.map(|node| format!("spec.nodeName={node}")).unwrap_or_default();
    let words = [SELECTOR, "--field-selector", &fields];
    let list = Right { verb: "list", resource: "pods", namespace: None };
    // The user's rights may be limited to some namespaces.
    let found = kubectl
        .get(list, &[&words[..], &["--all-namespaces"]].concat())
        .or_else(|_| kubectl.get(Right { namespace: Some(NAME), ..list }, &words))?;
    Ok(list_at(&found, "/items").iter().filter(|pod| is_ours(pod)).cloned().collect())
}

/// The pod on `node`, if there is one that the user may see.
pub fn pod_on(kubectl: &Kubectl, node: &str) -> Result<Option<Value>, PluginError> {
    match pods(kubectl, Some(node)) {
        Err(PluginError::Forbidden(_)) => Ok(None),
        found => Ok(found?.into_iter().max_by_key(is_running)),
    }
}

/// Any pod can carry the label. The plugin copies a pod's spec and sends it pull secrets, so it
/// takes only one that mounts the host's root, and so has all that on its node already.
fn is_ours(pod: &Value) -> bool {
    let mounts_host =
        list_at(pod, "/spec/volumes").iter().any(|volume| text_at(volume, "/hostPath/path") == "/");
    mounts_host
        && text_at(pod, "/metadata/ownerReferences/0/kind") == "DaemonSet"
        && container(pod).is_some()
}

pub fn container(pod: &Value) -> Option<&Value> {
    list_at(pod, "/spec/containers").iter().find(|container| container["name"] == NAME)
}

pub fn is_running(pod: &Value) -> bool {
    let statuses = list_at(pod, "/status/containerStatuses");
    pod["metadata"]["deletionTimestamp"].is_null()
        && statuses.iter().any(|one| one["name"] == NAME && one["state"]["running"].is_object())
}

/// The part of a pod's status that says why its container does not run, with a `reason` and a `message`.
pub fn trouble(pod: &Value) -> Option<&Value> {
    let state = &pod["status"]["containerStatuses"][0]["state"];
    [&pod["status"], &state["waiting"], &state["terminated"]]
        .into_iter()
        .find(|part| part["reason"].is_string())
}

pub fn describe(trouble: &Value) -> String {
    let text = format!("{}: {}", text_at(trouble, "/reason"), text_at(trouble, "/message"));
    text.trim_end_matches(": ").into()
}

/// Whether a temporary pod runs in the namespace of `pod`, and so can use its Secrets.
pub fn shares_namespace(pod: &Value, args: &args::Plugin) -> bool {
    let namespace = text_at(pod, "/metadata/namespace");
    args.helper_namespace.as_ref().is_none_or(|chosen| chosen == namespace)
}

/// The arguments of the pod's `watch` that say where the node, the cache and the registries are.
/// Each is one word.
pub fn node_arguments(pod: &Value) -> Vec<String> {
    let words = container(pod).map_or(&[][..], |container| list_at(container, "/args"));
    let mut words = words.iter().filter_map(Value::as_str);
    let node = args::Node::augment_args(clap::Command::new("node"));
    let mut inherited = Vec::new();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix("--") else { continue };
        let name = flag.split_once('=').map_or(flag, |(name, _)| name);
        let Some(known) = node.get_arguments().find(|known| known.get_long() == Some(name)) else {
            continue;
        };
        let mut word = word.to_owned();
        if known.get_action().takes_values() && name == flag {
            word = format!("{word}={}", words.next().unwrap_or_default());
        }
        if !NOT_INHERITED.contains(&name) {
            inherited.push(word);
        }
    }
    inherited
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_flags_of_node_are_inherited() {
        let words = "watch --host-root=/host --every 6h --address /host/s.sock --repair \
            --mount-views --format prometheus --output=/m.prom --allow=unverified";
        let args: Vec<_> = words.split_whitespace().collect();
        let pod =
            json!({"spec": {"containers": [{"name": "proxy"}, {"name": NAME, "args": args}]}});
        assert_eq!(
            node_arguments(&pod),
            ["--host-root=/host", "--address=/host/s.sock", "--mount-views", "--allow=unverified"]
        );
    }

    #[test]
    fn a_label_alone_does_not_make_a_pod_ours() {
        let mut pod = json!({
            "metadata": {"ownerReferences": [{"kind": "DaemonSet"}]},
            "spec": {"containers": [{"name": NAME}]},
        });
        assert!(!is_ours(&pod));
        pod["spec"]["volumes"] = json!([{"hostPath": {"path": "/"}}]);
        assert!(is_ours(&pod));
    }
}
