//! Pods in manifests. `tests/kube/cases/starts.sh` has a real kubelet judge the same file.

use serde_json::{Value, json};
use testkit::{
    Archive, Image, Layer, Ran,
    programs::{busybox_base, tiny, tiny_base},
};

use super::{check_manifests, codes_of, pod};
use crate::airgap;

const PODS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kube/starts.yaml");

fn check(image: &Image, objects: &[Value]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    check_manifests(&Archive::docker(&[image]).save(&folder, "a.tar"), objects)
}

#[test]
#[ignore = "needs busybox: run scripts/test"]
fn each_pod_gets_the_finding_that_it_is_labelled_with() {
    let own = Layer::new()
        .dir("run")
        .dir("var")
        .symlink("var/run", "/run")
        .file("etc/app.toml", "")
        .dir("app")
        .program("app/run", "#!/bin/sh\nexec sleep 999\n");
    let image = Image::new("starts").layer(&busybox_base()).layer(&own).command(&["/app/run"]);
    let folder = tempfile::tempdir().unwrap();
    let report = airgap(Archive::docker(&[&image]).save(&folder, "a.tar"), &["--manifests", PODS]);
    let (findings, text) = (report.findings(), std::fs::read_to_string(PODS).unwrap());
    let mut count = 0;
    for line in text.lines() {
        let Some((name, rest)) = line
            .trim()
            .strip_prefix("metadata: {name: ")
            .and_then(|rest| rest.split_once(", labels: {finding: "))
        else {
            continue;
        };
        let expected = rest.trim_end_matches('}').replace("none", "").replace('.', ":");
        assert_eq!(codes_of(&findings, "pod", name), expected, "{name}");
        count += 1;
    }
    assert_eq!(report.json()["totals"]["containers"], count);
    assert!(findings.iter().all(|finding| finding["origin"] == "workload"), "{findings:?}");
    assert!(!report.stdout.contains("do-not-print"));
}

#[test]
fn what_another_runtime_supplies_is_no_error() {
    let image = Image::new("a")
        .layer(&tiny_base().program("app.wasm", b"\0asm\x01\0\0\0"))
        .command(&["true"]);
    let mut pods = Vec::new();
    for (name, command, class) in [
        ("gpu", "nvidia-smi", Value::Null),
        ("wasm", "/app.wasm", "crun".into()),
        ("spin", "/", "wasmtime-spin-v2".into()),
        ("no-class", "/app.wasm", Value::Null),
        ("other-class", "/", "gvisor".into()),
    ] {
        pods.push(pod(name, &image, json!({"command": [command]})));
        pods.last_mut().unwrap()["spec"]["runtimeClassName"] = class;
    }
    let findings = check(&image, &pods).findings();
    let codes = ["gpu", "wasm", "spin", "no-class", "other-class"]
        .map(|name| codes_of(&findings, "pod", name));
    assert_eq!(codes, ["", "", "", "entrypoint-format", "entrypoint-denied"]);
}

#[test]
fn a_pods_user_namespace_ends_at_65535() {
    let layer = tiny_base().file("data", "").owner(70_000, 0);
    let (image, low) = (
        Image::new("a").layer(&layer).command(&["true"]),
        Image::new("a").layer(&tiny_base()).command(&["true"]),
    );
    let with = |image: &Image, uid: u32, host_users: bool| {
        let mut pod = pod("p", image, json!({"securityContext": {"runAsUser": uid}}));
        pod["spec"]["hostUsers"] = host_users.into();
        check(image, &[pod])
    };
    with(&image, 70_000, true).finds(&[]);
    with(&image, 1000, false).finds(&["warning:idmap-too-small /data"]);
    with(&low, 65_535, false).finds(&[]);
    with(&low, 65_536, false).finds(&["idmap-too-small"]);
}

#[test]
fn a_volume_of_unknown_contents_may_hide_the_command_or_supply_it() {
    let layer = tiny_base().program("bin/dash", tiny()).program("app/run", tiny());
    let image = Image::new("a").layer(&layer).command(&["true"]);
    let with = |command: &[&str], mount_path: &str| {
        let mounts = json!([{"name": "v", "mountPath": mount_path}]);
        let mut pod = pod("p", &image, json!({"command": command, "volumeMounts": mounts}));
        pod["spec"]["volumes"] =
            json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
        check(&image, &[pod])
    };
    with(&["/app/run"], "/app").finds(&["warning:entrypoint-not-found /app/run"]).says("may hide");
    with(&["/app/run"], "/app/data").finds(&[]);
    with(&["/app/other"], "/app").finds(&[]);
    with(&["dash", "-c", ". /vault/secrets/env"], "/data").finds(&[]);
    with(&["dash", "-c", ". /secrets/env"], "/data").finds(&["entrypoint-not-found /secrets/env"]);
}

#[test]
fn capabilities_in_the_pods_own_context_do_not_count() {
    let layer = tiny_base().program("bin/gosu", tiny());
    let image = Image::new("a").layer(&layer).command(&["gosu", "1000", "true"]);
    let dropped = json!({"capabilities": {"drop": ["ALL"]}});
    check(&image, &[pod("p", &image, json!({"securityContext": dropped}))]).exits(1);
    let mut misplaced = pod("p", &image, json!({}));
    misplaced["spec"]["securityContext"] = dropped;
    check(&image, &[misplaced]).success();
}

#[test]
fn no_word_of_a_secret_is_shown_as_a_command() {
    let image = Image::new("a").layer(&tiny_base().program("bin/dash", tiny())).command(&["true"]);
    let with_script = |kind: &str, script: &str| {
        let mounts = json!([{"name": "v", "mountPath": "/v"}]);
        let mut pod = pod("p", &image, json!({"command": ["/v/run"], "volumeMounts": mounts}));
        let (source, data) =
            if kind == "Secret" { ("secret", "stringData") } else { ("configMap", "data") };
        pod["spec"]["volumes"] =
            json!([{"name": "v", source: {"name": "s", "secretName": "s", "defaultMode": 0o755}}]);
        let object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "s"}, data: {"run": script}});
        check(&image, &[pod, object])
    };
    let unquoted = "#!/bin/dash\nset -e\nWORD=ab;hunter2\n";
    let report =
        with_script("ConfigMap", unquoted).exits(1).says("the command at line 3 of /v/run");
    assert!(!report.stdout.contains("hunter2"));
    with_script("Secret", unquoted).finds(&[]);
    with_script("Secret", "#!/bin/bash\n").finds(&["interpreter-missing /bin/bash"]);

    for script in ["echo $(NAME)", "exec $NAME"] {
        let with_variable = |name: &str| {
            let command = ["dash", "-c", &script.replace("NAME", name)];
            let env = json!([{"name": name, "value": "ab;hunter2"}]);
            check(&image, &[pod("p", &image, json!({"command": command, "env": env}))])
        };
        for name in ["PROGRAM", "DB_PASSWORD"] {
            assert!(
                !with_variable(name).finds(&["entrypoint-not-found"]).stdout.contains("hunter2")
            );
        }
    }
}
