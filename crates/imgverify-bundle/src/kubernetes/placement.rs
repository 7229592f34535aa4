//! Whether a pod can be scheduled on a node of some platform.

use imgverify_engine::Platform;
use serde_json::Value;

use super::value::{items, scalar, scalars};

/// The fields of a pod spec that [`admits`] reads.
pub const FIELDS: [&str; 3] = ["os", "nodeSelector", "affinity"];

/// Whether the pod spec lets it run on `platform`. Other labels are taken to match.
pub fn admits(pod: &Value, platform: &Platform) -> bool {
    // kubelet refuses a pod for another operating system.
    if pod["os"]["name"].as_str().is_some_and(|os| os != platform.os()) {
        return false;
    }
    for (key, wanted) in pod["nodeSelector"].as_object().into_iter().flatten() {
        if let (Some(own), Some(wanted)) = (node_label(key, platform), scalar(wanted))
            && own != wanted
        {
            return false;
        }
    }
    let required =
        &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = items(&required["nodeSelectorTerms"]);
    let term_holds =
        |term: &Value| items(&term["matchExpressions"]).iter().all(|rule| holds(rule, platform));
    terms.is_empty() || terms.iter().any(term_holds)
}

fn holds(rule: &Value, platform: &Platform) -> bool {
    let Some(own) = rule["key"].as_str().and_then(|key| node_label(key, platform)) else {
        return true;
    };
    let is_listed = scalars(&rule["values"]).iter().any(|value| value == own);
    match rule["operator"].as_str() {
        Some("In") => is_listed,
        Some("NotIn") => !is_listed,
        _ => true,
    }
}

/// The value that kubelet gives the label `key`, if that follows from the platform.
fn node_label<'a>(key: &str, platform: &'a Platform) -> Option<&'a str> {
    match key.trim_start_matches("beta.") {
        "kubernetes.io/os" => Some(platform.os()),
        "kubernetes.io/arch" => Some(platform.architecture()),
        _ => None,
    }
}
