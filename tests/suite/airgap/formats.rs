//! `--format junit` and `--format sarif`, as other programs read them.

use std::{path::PathBuf, process::Command};

use serde_json::{Value, json};
use testkit::{Archive, Ran, archive::save};

use super::archives::{folder, image};
use crate::imgverify;

const HOSTILE: &str = "]]><a\"&\u{1b}[2J\u{ffff}[link](http://x){0}";

const MANIFESTS: &str = "\
kind: Pod
metadata: {name: p}
spec:
  containers:
  - {name: a, image: 'absent:1', args: ['--image=helper:1']}
  - {name: b, image: 'absent:1'}
---
kind: HelmChart
metadata: {name: chart}
";

/// A good image, a broken one, a missing one, a warning and a gap.
fn run(format: &str) -> String {
    let folder = folder();
    let bad = image("bad").layer(&testkit::Layer::new().symlink("app", HOSTILE)).command(&["/app"]);
    Archive::oci(&[&image("good"), &bad]).save(&folder, "a.tar");
    save(&folder, "my app.yaml", MANIFESTS);
    let arguments = ["airgap", "a.tar", "--manifests", "./my app.yaml", "--format", format];
    let ran = Ran::of(imgverify().current_dir(&folder).args(arguments)).exits(1);
    assert!(!ran.stdout.contains(|c: char| c.is_control() && c != '\n'), "{ran:?}");
    ran.stdout
}

fn failed_run(format: &str) -> String {
    Ran::of(imgverify().args(["airgap", "absent.tar", "--format", format])).exits(2).stdout
}

#[test]
#[ignore = "needs xmllint: run scripts/test"]
fn junit_has_a_case_for_each_image() {
    let query = |xml: &str, path: &str| {
        let mut xmllint = Command::new("xmllint");
        let ran = Ran::fed(xmllint.args(["--xpath", path, "-"]), xml.as_bytes());
        ran.success().stdout.trim().to_owned()
    };
    let xml = run("junit");
    for (path, expected) in [
        ("count(//testcase)", "5"),
        ("concat(/testsuites/@tests, /testsuites/@failures, /testsuites/@errors)", "521"),
        ("count(/testsuites/@skipped)", "0"),
        ("string(//testsuite/@skipped)", "1"),
        ("count(//testcase[starts-with(@name, 'example.test/good:v1')][not(*)])", "1"),
        ("string(//testcase[contains(@name, '/bad:v1')]/failure/@type)", "entrypoint-not-found"),
        ("contains(//failure[@type='image-missing'], 'Pod p (a) at ./my app.yaml:5')", "true"),
        ("string(//error/@type)", "unverified"),
        ("string(//skipped/@type)", "image-referenced"),
        ("count(//a)", "0"),
    ] {
        assert_eq!(query(&xml, path), expected, "{path}\n{xml}");
    }
    assert_eq!(query(&failed_run("junit"), "contains(//error/@message, 'absent.tar')"), "true");
}

/// The SARIF 2.1.0 schema, which comes with the source of serde-sarif.
fn sarif_schema() -> PathBuf {
    let host = Ran::of(Command::new("rustc").args(["--print", "host-tuple"])).success().stdout;
    let arguments = ["metadata", "--format-version=1", "--offline", "--filter-platform"];
    let metadata = Ran::of(Command::new(env!("CARGO")).args(arguments).arg(host.trim())).success();
    let metadata = metadata.json();
    let packages = metadata["packages"].as_array().unwrap();
    let package = packages.iter().find(|package| package["name"] == "serde-sarif").unwrap();
    PathBuf::from(package["manifest_path"].as_str().unwrap()).with_file_name("src/schema.json")
}

#[test]
#[ignore = "needs python3-jsonschema: run scripts/test"]
fn sarif_is_valid_and_points_at_lines() {
    let schema = sarif_schema();
    let validate = |log: &str| {
        let mut python = Command::new("/usr/bin/python3");
        Ran::fed(python.args(["-m", "jsonschema"]).arg(&schema), log.as_bytes())
    };
    let log = run("sarif");
    validate(&log).success();
    validate(&log.replace(r#""level":"error""#, r#""level":"fatal""#)).exits(1);

    let log: Value = serde_json::from_str(&log).unwrap();
    let results = log["runs"][0]["results"].as_array().unwrap();
    let place = |location: &Value| {
        let place = &location["physicalLocation"];
        json!([place["artifactLocation"]["uri"], place["region"]["startLine"]])
    };
    let row = |each: &Value| json!([each["ruleId"], each["level"], place(&each["locations"][0])]);
    assert_eq!(
        results.iter().map(row).collect::<Value>(),
        json!([
            ["image-missing", "error", ["my%20app.yaml", 5]],
            ["entrypoint-not-found", "error", ["example.test/bad%3Av1", 1]],
            ["image-referenced", "warning", ["my%20app.yaml", 5]],
            ["unverified", "warning", ["my%20app.yaml", 8]],
        ])
    );
    assert_eq!(place(&results[0]["relatedLocations"][0]), json!(["my%20app.yaml", 6]));
    let message = results[1]["message"]["text"].as_str().unwrap();
    assert!(message.contains(r"\[link\](http://x){{0}}"), "{message}");

    let failed = failed_run("sarif");
    validate(&failed).success();
    let failed: Value = serde_json::from_str(&failed).unwrap();
    assert_eq!(failed["runs"][0]["invocations"][0]["executionSuccessful"], false);
    assert_eq!(failed["runs"][0]["results"], Value::Null);
}
