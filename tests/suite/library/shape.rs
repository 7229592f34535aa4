//! The shape of the workspace: which of its crates may depend on which.

use std::process::Command;

use serde_json::Value;

/// Each inner crate, with all those that lie below it.
const BELOW: [(&str, &[&str]); 8] = [
    ("engine", &[]),
    ("start", &["engine"]),
    ("core", &["start", "engine"]),
    ("repair", &["core", "start", "engine"]),
    ("fleet", &["repair", "core", "start", "engine"]),
    ("bundle", &["start", "engine"]),
    ("airgap", &["bundle", "start", "engine"]),
    ("registry", &["bundle", "start", "engine"]),
];

/// The short name of a package or a dependency, if it is an inner crate.
fn inner_name(package: &Value) -> Option<&str> {
    package["name"].as_str()?.strip_prefix("imgverify-")
}

#[test]
fn each_crate_depends_only_on_those_below_it() {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version", "1", "--no-deps", "--offline"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();

    let packages = metadata["packages"].as_array().unwrap();
    assert_eq!(packages.iter().filter_map(inner_name).count(), BELOW.len(), "list each crate");
    for (name, below) in BELOW {
        let package = packages.iter().find(|package| inner_name(package) == Some(name)).unwrap();
        for used in package["dependencies"].as_array().unwrap().iter().filter_map(inner_name) {
            assert!(below.contains(&used), "{name} must not depend on {used}");
        }
    }
}
