//! The start check past the first program: wrappers, scripts, symbols, volumes and probes.

mod budget;
mod commands;
mod generated;
mod launchers;
mod limits;
mod loader;
mod node;
mod pods;
mod refusals;
mod secrets;

use std::path::Path;

use serde_json::{Value, json};
use testkit::{Image, Ran, archive::save};

const STARTS: &str = "";
const NOT_FOUND: &str = "entrypoint-not-found";
const FORMAT: &str = "entrypoint-format";
const DENIED: &str = "entrypoint-denied";

/// A pod called `name` whose one container has `image` and the fields of `container`.
fn pod(name: &str, image: &Image, mut container: Value) -> Value {
    container["name"] = "main".into();
    container["image"] = image.name.as_str().into();
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [container]}})
}

/// Checks `objects` against `archive`.
fn check_manifests(archive: &Path, objects: &[Value]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let path = save(&folder, "pods.json", serde_json::to_string_pretty(&list).unwrap());
    crate::airgap(archive, &["--manifests", path.to_str().unwrap()])
}

/// The findings that list a container whose `field` is `name`, each as `code` or `severity:code`.
fn codes_of(findings: &[Value], field: &str, name: &str) -> String {
    let mut codes = Vec::new();
    for finding in findings {
        let mut containers = finding["containers"].as_array().into_iter().flatten();
        if containers.any(|container| container[field] == name) {
            let [severity, code] = ["severity", "code"].map(|key| finding[key].as_str().unwrap());
            codes.push(format!("{severity}:{code}").replace("error:", ""));
        }
    }
    codes.join(" ")
}
