//! On a node: volumes as they are, recorded start errors, and a filesystem without ACLs.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use testkit::{Archive, Image, Layer, Setup, programs::busybox_base};

use super::{DENIED, NOT_FOUND, STARTS, check_manifests, codes_of, pod};

fn image() -> Image {
    let own = Layer::new().dir("app").program("app/run", "#!/bin/sh\n").file("etc/app.toml", "");
    Image::new("app").layer(&busybox_base()).layer(&own).command(&["/app/run"])
}

fn bind(source: &str, destination: &str, options: &str) -> String {
    format!("--mount=type=bind,src=/run/volumes/{source},dst={destination},options=rbind:{options}")
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn volumes_are_looked_into() {
    let before = r"mkdir -p /run/volumes/{empty,good,plain,broken,nest/inner}; cd /run/volumes
        printf '#!/bin/sh\n' | tee good/run plain/run >file; printf '#!/bin/sh\nexec absent\n' >broken/run
        chmod +x good/run broken/run file; mkdir escapes; ln -s /usr/bin/bash escapes/run";
    let (node, image) =
        (Setup { before: before.into(), ..Setup::new("overlayfs") }.start(), image());
    node.import(&Archive::docker(&[&image]), &[]);
    let cases = [
        (vec![bind("good", "/app", "ro")], STARTS),
        (vec![bind("empty", "/app", "ro")], NOT_FOUND),
        (vec![bind("plain", "/app", "ro")], DENIED),
        (vec![bind("broken", "/app", "ro")], NOT_FOUND),
        (vec![bind("escapes", "/app", "ro")], NOT_FOUND),
        (vec![bind("good", "/app", "noexec")], DENIED),
        (vec![bind("file", "/app/run", "ro")], STARTS),
        (vec![bind("file", "/app", "ro")], "mount-invalid"),
        (vec![bind("empty", "/etc/app.toml", "ro")], "mount-invalid"),
        (vec![bind("nest", "/v", "ro"), bind("empty", "/v/inner", "rw")], STARTS),
        (vec![bind("nest", "/v", "ro"), bind("empty", "/v/other", "rw")], "mount-invalid"),
    ];
    let mut runs = Vec::new();
    for (number, (mounts, _)) in cases.iter().enumerate() {
        let mounts: Vec<_> = mounts.iter().map(String::as_str).collect();
        runs.push(node.container(&["run"], &mounts, &image, &format!("case-{number}"), &[]));
    }
    let findings = node.verify(&[]).findings();
    for (number, ((mounts, code), ran)) in cases.iter().zip(runs).enumerate() {
        assert_eq!(ran.status == 0, *code == STARTS, "{mounts:?}: {}", ran.stderr);
        assert_eq!(codes_of(&findings, "id", &format!("case-{number}")), *code, "{mounts:?}");
    }
    assert!(findings.iter().all(|finding| finding["origin"] == "workload"), "{findings:?}");
}

/// CRI's status file for an attempt that failed just now with `error`.
fn failed_with(error: &str) -> Value {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as i64;
    let message =
        format!("failed to create containerd task: failed to create shim task: {error}: unknown");
    json!({"CreatedAt": now, "FinishedAt": now, "ExitCode": 128, "Reason": "StartError", "Message": message})
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_recorded_start_error_is_explained_or_reported() {
    let before = "mkdir -p /run/volumes/late".into();
    let (node, image) = (Setup { before, ..Setup::new("overlayfs") }.start(), image());
    node.import(&Archive::docker(&[&image]), &[]);
    let absent = r#"exec: "/app/run": stat /app/run: no such file or directory"#;
    node.pod_container("late", 0, &image, &[&bind("late", "/app", "ro")], failed_with(absent));
    node.verify(&[]).finds(&["entrypoint-not-found /app/run"]).says("hides the image's file");
    node.sh(r"printf '#!/bin/sh\n' >/run/volumes/late/run; chmod +x /run/volumes/late/run")
        .success();
    let report = node.verify(&[]).finds(&["note:start-failed"]).json();
    assert_eq!(
        report["images"][0]["start"],
        json!({"end": "script-end", "path": "/app/run", "line": 1})
    );

    let in_cgroup =
        |id: &str| format!("write /sys/fs/cgroup/{}/cpu.max: invalid argument", id.repeat(64));
    for (pod, error) in
        [("a", in_cgroup("a")), ("b", in_cgroup("b")), ("c", "error running hook #0".into())]
    {
        node.pod_container(pod, 0, &image, &[], failed_with(&error));
    }
    let report = node.verify(&[]).finds(&["start-failed", "start-failed", "note:start-failed"]);
    let findings = report.says("could not start a container: error running hook #0").findings();
    let of_cgroup =
        findings.iter().find(|finding| finding["message"].as_str().unwrap().contains("cpu.max"));
    assert_eq!(of_cgroup.unwrap()["containers"].as_array().unwrap().len(), 2);

    for pod in ["a", "b", "c", "late"] {
        node.pod_container(pod, 1, &image, &[], json!({"CreatedAt": failed_with("")["CreatedAt"]}));
    }
    node.verify(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_job_that_has_completed_is_no_error() {
    let node = Setup::new("overlayfs").start();
    let image = image().command(&["supplied-by-a-hook"]);
    node.import(&Archive::docker(&[&image]), &[]);
    let now = &failed_with("")["CreatedAt"];
    node.pod_container(
        "job",
        0,
        &image,
        &[],
        json!({"CreatedAt": now, "StartedAt": now, "FinishedAt": now}),
    );
    node.verify(&[]).finds(&["warning:entrypoint-not-found"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn fuse_overlayfs_without_acls_lets_only_root_in() {
    let mut setup = Setup::new("fuse-overlayfs");
    setup.before = "mount -t ramfs ramfs $HOME".into();
    let node = setup.start();
    let (root, user) = (image(), image().named("example.test/user:v1").user("1000"));
    node.import(&Archive::docker(&[&root]), &[]);
    node.run(&root, &[]).success();
    node.verify(&[]).finds(&["warning:rootfs-locked"]).says("without POSIX ACLs");
    node.import(&Archive::docker(&[&user]), &[]);
    let ran = node.run(&user, &[]);
    assert_ne!(ran.status, 0, "{ran:?}");
    node.verify(&[]).finds(&["rootfs-locked"]).says("without POSIX ACLs");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_user_namespace_refuses_what_the_check_of_host_users_reports() {
    let node = Setup::new("overlayfs").start();
    let low = image();
    let high = image()
        .named("example.test/high:v1")
        .layer(&Layer::new().file("data", "").owner(70_000, 0));
    let archive = node.import(&Archive::docker(&[&low, &high]), &[]);
    for (image, uid, code) in [
        (&low, 65_535, STARTS),
        (&low, 65_536, "idmap-too-small"),
        (&high, 0, "warning:idmap-too-small"),
    ] {
        let ran = node.run(
            image,
            &["--uidmap=0:200000:65536", "--gidmap=0:200000:65536", &format!("--user={uid}")],
        );
        assert_eq!(ran.status == 0, code == STARTS, "{ran:?}");
        let mut pod = pod("p", image, json!({"securityContext": {"runAsUser": uid}}));
        pod["spec"]["hostUsers"] = false.into();
        assert_eq!(codes_of(&check_manifests(&archive, &[pod]).findings(), "pod", "p"), code);
    }
}
