//! `summary --origin`, and logs that `kubectl logs --tail` has cut.

use serde_json::{Value, json};

use super::{report, summary};

fn with(findings: Value) -> String {
    report("n1", "2020-01-01T00:00:00Z", "sha256:1", findings)
}

fn error(code: &str, origin: Option<&str>) -> Value {
    json!({"code": code, "severity": "error", "origin": origin})
}

#[test]
fn only_the_chosen_origin_decides() {
    let gap = json!({"code": "layer-discarded", "severity": "warning"});
    let typo = error("entrypoint-not-found", Some("workload"));
    for (findings, status) in [
        (json!([typo]), 0),
        (json!([typo, error("file-modified", Some("node"))]), 1),
        (json!([typo, gap]), 3),
        (json!([error("blob-missing", Some("image"))]), 0),
        (json!([error("from-a-later-release", Some("node"))]), 1),
        // The last release gave no origins.
        (json!([error("file-modified", None)]), 1),
        (json!([error("rootfs-locked", None)]), 1),
        (json!([error("entrypoint-not-found", None)]), 0),
    ] {
        summary(&with(findings), &["--quiet", "--origin", "node"]).exits(status);
    }
    summary(&with(json!([typo])), &["--origin", "node", "--origin", "workload"]).exits(1);
    summary(&with(json!([typo])), &["--origin", "node", "--max-age", "1h"]).exits(3);
    summary(r#"{"schema":1,"verdict":"error","error":"no socket"}"#, &["--origin", "node"])
        .exits(3);
    summary(include_str!("../../../fixtures/report-v1.json"), &["--origin", "node"]).exits(1);
}

#[test]
fn a_cut_report_is_never_a_pass() {
    let damaged = with(json!([error("file-modified", Some("node"))]));
    let healthy = report("n2", "2020-01-01T00:00:00Z", "sha256:1", json!([]));
    let recap = damaged.replacen('{', r#"{"recap":true,"#, 1);
    for cut in (1..damaged.len()).step_by(7).chain([damaged.len() - 1]) {
        let rest = &damaged[cut..];
        let log = format!("[pod/a/imgverify] {rest}\n[pod/b/imgverify] {healthy}\n");
        summary(&log, &[]).exits(3).says("pod/a/imgverify");
        let log = format!("[pod/a/imgverify] {rest}\n[pod/a/imgverify] {recap}\n");
        let line = summary(&log, &["--quiet"]).exits(1);
        assert_eq!((&*line.stdout, &*line.stderr), ("failed: file-modified\n", ""));
    }
}
