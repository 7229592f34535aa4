//! What only one folder of the source may know.

use std::process::Command;

/// The lines below `folder` that match `pattern` in any case. `exclude` is an option of grep.
fn grep(pattern: &str, folder: &str, exclude: &str) -> Vec<String> {
    let output = Command::new("grep").args(["-rniE", exclude, pattern, folder]).output().unwrap();
    assert!(output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().map(String::from).collect()
}

#[test]
fn only_the_containerd_folder_knows_its_formats_and_clients() {
    let pattern = r#"bolt|grpc|\btonic|moby|new\("(ctr|docker)"#;
    assert!(!grep(pattern, "crates/imgverify-core/src/containerd", "--exclude=mod.rs").is_empty());
    for folder in ["crates/imgverify-core/src", "crates/imgverify-repair/src"] {
        let mut lines = grep(pattern, folder, "--exclude-dir=containerd");
        lines.retain(|line| !line.contains("`grpc` feature"));
        assert_eq!(lines, [""; 0]);
    }
}

#[test]
fn the_inventory_uses_nothing_of_that_folder() {
    let lines = grep("containerd::", "crates/imgverify-core/src/inventory", "--exclude=fixture.rs");
    assert_eq!(lines, [""; 0]);
}
