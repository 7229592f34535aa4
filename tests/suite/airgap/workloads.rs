//! `airgap --manifests`.

use std::os::unix::fs::symlink;

use testkit::{Archive, Layer, Ran, archive::save, programs::tiny};

use super::archives::{folder, image};
use crate::{airgap, imgverify};

#[test]
fn workloads_must_be_able_to_start() {
    let folder = folder();
    let private = Layer::new().program("private", tiny()).mode(0o710).owner(0, 2000);
    let images = [
        image("app").layer(&private).user("1000:2000").command(&["absent"]),
        image("named").user("app").command(&[]).set("Cmd", ["true"]),
        image("root").named("example.test/root:latest"),
    ];
    let path = Archive::oci(&images.each_ref()).save(&folder, "a.tar");
    let own = "warning:entrypoint-not-found";
    for (pod, container, expected) in [
        ("", "image: example.test/app:v1, command: ['true']", &[own][..]),
        ("", "image: example.test/app:v1, args: [SECRET]", &["entrypoint-not-found"]),
        (
            "",
            "image: example.test/app:v1, command: [/tools/x], volumeMounts: [{mountPath: /tools}]",
            &[own],
        ),
        (
            "",
            "image: example.test/app:v1, command: [/private], securityContext: {capabilities: {drop: [ALL]}}",
            &["entrypoint-denied /private", "entrypoint-not-found"],
        ),
        (
            "fsGroup: 2000",
            "image: example.test/app:v1, command: [/private], securityContext: {capabilities: {drop: [ALL]}}",
            &[own],
        ),
        (
            "runAsNonRoot: true",
            "image: example.test/named:v1",
            &["run-as-root", "entrypoint-not-found"],
        ),
        (
            "runAsNonRoot: true, runAsUser: 5",
            "image: example.test/root",
            &["warning:pull-forced", "entrypoint-not-found"],
        ),
        (
            "runAsNonRoot: 'true', runAsUser: 0.0",
            "image: example.test/app:v1",
            &["run-as-root", "entrypoint-not-found"],
        ),
        (
            "runAsUser: app",
            "image: example.test/named:v1",
            &["warning:unverified", "entrypoint-not-found"],
        ),
        (
            "",
            "image: example.test/named:v1, command: /absent",
            &["warning:unverified", "entrypoint-not-found"],
        ),
        (
            "",
            "image: example.test/named:v1, env: [{name: A, value: /x}, {name: PATH, value: $(A)}]",
            &["warning:unverified", "entrypoint-not-found"],
        ),
        (
            "",
            "image: example.test/named:v1, args: [$(K)]",
            &["warning:unverified", "entrypoint-not-found"],
        ),
        ("", "image: example.test/app:v2", &["image-missing", "entrypoint-not-found"]),
        ("", "image: null", &["image-missing", "entrypoint-not-found"]),
    ] {
        let spec = format!(
            "{{securityContext: {{{pod}}}, initContainers: [{{name: c, env: [{{name: K, value: SECRET}}], {container}}}]}}"
        );
        let job = format!(
            "\u{feff}---\r\n# a job\r\n---\r\nkind: List\r\nitems:\r\n- kind: CronJob\r\n  metadata: {{name: nightly}}\r\n  spec: {{jobTemplate: {{spec: {{template: {{spec: {spec}}}}}}}}}\r\n"
        );
        save(&folder, "manifests/job.yml", job);
        let report =
            airgap(&path, &["--manifests", folder.path().join("manifests").to_str().unwrap()])
                .finds(expected);
        assert!(
            !report.stdout.contains("SECRET")
                && (expected == [own] || report.stdout.contains(r#""pod":"nightly""#)),
            "{report:?}"
        );
    }
    let template = save(&folder, "chart.yaml", "password: SECRET\n  image: {{ .Values.image }\n");
    assert!(
        !airgap(&path, &["--manifests", template.to_str().unwrap()])
            .exits(2)
            .says("render it first")
            .stdout
            .contains("SECRET")
    );
}

/// Checks `manifests`, given on standard input, against the image `example.test/a:v1`.
fn check(manifests: &str) -> Ran {
    let folder = folder();
    let path = Archive::oci(&[&image("a")]).save(&folder, "a.tar");
    let arguments = ["airgap", "--format", "json", "--manifests", "-"];
    Ran::fed(imgverify().args(arguments).arg(path), manifests.as_bytes())
}

fn pod(container: &str, rest: &str) -> String {
    format!(
        "kind: Pod\nmetadata: {{name: p}}\nspec: {{containers: [{{image: 'example.test/a:v1', {container}}}], {rest}}}\n"
    )
}

const ABSENT: &str = r#"{"kind":"Pod","metadata":{},"spec":{"containers":[{"image":"absent:1"}]}}"#;

#[test]
fn manifests_are_read_as_kubectl_reads_them() {
    check(&format!("{}commit: 123e456\nall: [&a x{}]", pod("", ""), ", *a".repeat(500))).finds(&[]);
    check(&format!("{{}}\n{ABSENT}\n")).finds(&["image-missing"]);
    let policy = "kind: ClusterPolicy\nmetadata: {}\npattern: {containers: [{image: '*:*'}]}";
    check(&format!("{}---\n{policy}", pod("", ""))).finds(&[]);

    let folder = folder();
    let (path, top) =
        (Archive::oci(&[&image("a")]).save(&folder, "a.tar"), folder.path().join("top"));
    save(&top, "a.yaml", pod("", ""));
    save(&folder, "elsewhere/b.json", ABSENT);
    symlink("../elsewhere", top.join("linked")).unwrap();
    symlink(".", top.join("loop")).unwrap();
    let report = airgap(path, &["--manifests", top.to_str().unwrap()]).finds(&["image-missing"]);
    assert_eq!(report.json()["totals"]["containers"], 2);
}

#[test]
fn volumes_count_where_their_contents_are_known() {
    check(&pod("", "volumes: [{name: v, image: {reference: 'absent:1'}}]"))
        .finds(&["image-missing"]);
    let (mount, volume) =
        ("volumeMounts: [{name: v, mountPath: /v}]", "volumes: [{name: v, emptyDir: {}}]");
    check(&pod(&format!("workingDir: /v/new, {mount}"), volume)).finds(&[]);
    let tool = format!("command: [/v/tool], {mount}");
    check(&pod(&tool, volume)).finds(&["entrypoint-not-found /v/tool"]);
    check(&pod(
        &tool,
        &format!("{volume}, initContainers: [{{image: 'example.test/a:v1', {mount}}}]"),
    ))
    .finds(&[]);
}

#[test]
fn a_command_in_one_string_is_told_to_split() {
    check(&pod("command: [sh -c true]", ""))
        .finds(&["entrypoint-not-found"])
        .says("each word as its own item");
}

#[test]
fn a_command_that_was_not_split_does_not_show_its_arguments() {
    let folder = folder();
    for command in ["true -a SECRET", "/bin/true -a SECRET", "true -f /SECRET", "KEY=SECRET true"] {
        let image = image("app").command(&[command]);
        let archive = Archive::docker(&[&image]).save(&folder, "a.tar");
        let report = airgap(&archive, &[]).exits(1).says("are one string");
        assert!(!report.stdout.contains("SECRET"), "{}", report.stdout);
    }
}
