//! `watch`, `summary`, metrics, and the files that are generated or shipped.

mod deploy;
mod follow;
mod help;
mod origins;
mod packages;
mod server;
mod summary;
mod watch;

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use testkit::{Ran, Setup, node::tools, run::wait_for};

use crate::{imgverify, node::faults::Fixture};

const BUNDLE: &str = "fixtures/bundle.tar.zst";

fn report(node: &str, finished: &str, id: &str, findings: Value) -> String {
    let verdict = if findings[0]["severity"] == "error" { "failed" } else { "ok" };
    let images =
        json!([{"id": id, "names": ["app:1"], "platform": "linux/amd64", "status": verdict}]);
    json!({"schema": 1, "verdict": verdict, "node": node, "finished": finished, "images": images, "findings": findings}).to_string()
}

/// The reports here have fixed dates, so their age counts only where `options` say so.
fn summary(input: &str, options: &[&str]) -> Ran {
    let mut command = imgverify();
    command.args(["summary", "-"]).args(options);
    if !options.contains(&"--max-age") {
        command.args(["--max-age", "99999d"]);
    }
    Ran::fed(&mut command, input.as_bytes())
}

#[test]
fn a_summary_uses_each_nodes_newest_report() {
    let (old, new) = ("2020-01-01T00:00:00Z", "2020-01-02T00:00:00Z");
    let (damage, low) = (
        json!({"code": "from-a-later-release", "severity": "error", "message": "é\u{1b}"}),
        json!({"code": "disk-low", "severity": "warning"}),
    );
    let lines = [
        format!("[pod/imgverify-1/imgverify] {}", report("mended", new, "sha256:1", json!([low]))),
        report("mended", old, "sha256:1", json!([damage])),
        "imgverify: something from standard error".into(),
        format!(
            "{:#}",
            serde_json::from_str::<Value>(&report("bröken", new, "sha256:2", json!([damage, low])))
                .unwrap()
        ),
    ];
    let input = format!("\u{feff}{}", lines.join("\r\n"));
    let table = summary(&input, &[])
        .exits(1)
        .says("2 nodes: 1 failed, 1 ok")
        .says("all 2, everywhere")
        .says("TAG THAT DIFFERS")
        .says("line 3");
    assert!(
        table.stdout.lines().nth(1).is_some_and(|row| row.starts_with("failed  bröken"))
            && !table.stdout.contains('\u{1b}'),
        "{table:?}"
    );

    let line = summary(&input.replace("bröken", &"ö".repeat(99)), &["--quiet"]).exits(1).stdout;
    assert!(line.is_ascii() && line.len() == 80 && line.lines().count() == 1, "{line}");
    summary(&lines[0], &["--quiet"]).success().says("ok: 1 image");
    summary(&input, &["--max-age", "2d", "--quiet"]).exits(3).says("too old");
    summary(&format!("{}\n{}", lines[0], &lines[1][..60]), &[])
        .exits(3)
        .says("1 unreadable report");
    summary(r#"{"schema":1,"verdict":"error","error":"no socket"}"#, &[])
        .exits(3)
        .says("could not run: no socket");
    summary("", &[]).exits(2);

    let future = report("mended", "9000-01-01T00:00:00Z", "sha256:1", json!([]));
    summary(&format!("{future}\n{}", lines[1]), &[]).exits(1);
    summary(&future, &["--max-age", "2d"]).exits(3).says("check the clock");
    let quick = report("a", new, "sha256:1", json!([])).replacen('{', r#"{"mode":"quick","#, 1);
    summary(&quick, &[]).success().says("quick scan only");
}

#[test]
fn five_thousand_reports_make_a_short_table() {
    let input: Vec<_> = (0..5000)
        .map(|node| report(&format!("node-{node}"), "2020-01-01T00:00:00Z", "sha256:1", json!([])))
        .collect();
    assert!(
        summary(&input.join("\n"), &[])
            .success()
            .says("5,000 nodes: 5,000 ok")
            .stdout
            .lines()
            .count()
            < 60
    );
}

#[test]
fn the_generated_docs_are_current() {
    let folder = tempfile::tempdir().unwrap();
    Ran::of(imgverify().args(["generate", "docs"]).arg(folder.path())).success();
    for name in ["findings.md", "report.schema.json"] {
        let same = fs::read(folder.path().join(name)).unwrap()
            == fs::read(Path::new("docs").join(name)).unwrap();
        assert!(same, "docs/{name} is out of date: cargo run -- generate docs docs");
    }
    Ran::of(imgverify().args(["explain", "rootfs-locked"])).success().says("UMask=0022");
    Ran::of(imgverify().args(["completions", "bash"])).success().says("--snapshotter-root");
}

#[test]
fn a_report_of_schema_1_opens_whole() {
    let stored = fs::read_to_string("fixtures/report-v1.json").unwrap();
    let report: imgverify::Report = serde_json::from_str(&stored).unwrap();
    assert_eq!(
        serde_json::to_value(report).unwrap(),
        serde_json::from_str::<Value>(&stored).unwrap()
    );
    summary(&stored, &[]).exits(1).says("file-modified");
}

#[test]
fn the_codes_keep_their_names() {
    let promised = "\
        archive-truncated archive-corrupt archive-not-image archive-import-refused \
        checksum-mismatch image-missing image-name-conflict image-name-unreachable pull-forced \
        image-referenced blob-missing blob-corrupt manifest-invalid config-invalid layer-invalid \
        diff-id-mismatch platform-missing snapshot-missing file-missing file-added file-modified \
        file-metadata read-error metadata-corrupt snapshot-shrunk leftover entrypoint-not-found \
        entrypoint-denied entrypoint-format interpreter-missing library-missing user-unknown \
        workdir-invalid run-as-root mount-invalid cpu-unsupported start-failed command-unset \
        container-image-stale container-clock-skew rootfs-locked idmap-too-small \
        sandbox-image-missing selinux-label cgroup-controllers backing-filesystem disk-low \
        layer-discarded unverified";
    assert_eq!(
        imgverify::Code::ALL.iter().map(|code| code.as_str()).collect::<Vec<_>>().join(" "),
        promised
    );
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn promtool_accepts_the_metrics_and_the_rules() {
    let (folder, promtool) = (tempfile::tempdir().unwrap(), || {
        Command::new(tools().join("prometheus/usr/bin/promtool"))
    });
    let file = folder.path().join("imgverify.prom");
    for (archive, status, success) in [(BUNDLE, 0, 1), ("absent.tar", 2, 0)] {
        let ran = Ran::of(
            imgverify().args(["airgap", archive, "--format", "prometheus", "--output"]).arg(&file),
        )
        .exits(status);
        let metrics = fs::read_to_string(&file).unwrap();
        assert!(
            ran.stdout.is_empty()
                && metrics.contains("imgverify_images{status=\"failed\"} 0\n")
                && !metrics.contains("imgverify_findings{")
                && metrics.ends_with(&format!("imgverify_run_success {success}\n"))
        );
        Ran::fed(promtool().args(["check", "metrics"]), metrics.as_bytes()).success();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
    Ran::of(promtool().args(["check", "rules", "deploy/prometheus-rules.yaml"])).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn watch_outlives_a_rootless_daemon_and_stops_on_sigterm() {
    let mut fixture = Fixture::new(Setup { rootless: true, ..Setup::new("overlayfs") });
    let log = fixture.node.folder().join("watch.log");
    let mut command = fixture.node.json_command(
        "watch",
        &["--every", "200ms", "--listen", "127.0.0.1:9847", "--node-name", "n1"],
    );
    let mut watch = command
        .stdout(fs::File::create(&log).unwrap())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    let get = |fixture: &Fixture, path: &str| {
        fixture.node.sh(&format!("exec 3<>/dev/tcp/127.0.0.1/9847; printf 'GET {path} HTTP/1.1\\r\\n\\r\\n' >&3; cat <&3")).stdout
    };
    let shows =
        |fixture: &Fixture, line: &str| wait_for(line, || get(fixture, "/metrics").contains(line));
    shows(&fixture, "imgverify_images{status=\"ok\"} 3");
    let snapshots = fixture.snapshots();
    fixture.node.stop();
    shows(&fixture, "imgverify_run_success 0");
    assert!(get(&fixture, "/healthz").starts_with("HTTP/1.1 200"));
    fixture.damage(&snapshots, "flip $MIDDLE/opt/private/key 0");
    fixture.node.start();
    shows(&fixture, "imgverify_findings{code=\"file-modified\",severity=\"error\"} 1");

    // In these namespaces the oldest process of that name is the one started above.
    fixture.node.sh("kill -TERM $(pgrep -o -x imgverify)").success();
    assert!(watch.wait().unwrap().success());
    let lines = fs::read_to_string(&log).unwrap();
    assert!(lines.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["node"] == "n1"));
    summary(&lines, &["--quiet"]).exits(1).says("failed: file-modified");
}
