//! The files in deploy/, as helm and promtool read them.

use std::{fs, process::Command};

use imgverify::{Cancel, Code, Options, Origin, Report, Update, Watch};
use serde_json::{Value, json};
use testkit::{Ran, node::tools};

use crate::imgverify;

fn render(options: &[&str]) -> Ran {
    let mut helm = Command::new(tools().join("helm/bin/helm"));
    helm.args(["template", "imgverify", "deploy/chart", "--namespace", "imgverify"]);
    Ran::of(helm.args(options).env("KUBECONFIG", "/dev/null"))
}

/// The container's arguments in a rendered chart.
fn arguments(rendered: &str) -> Vec<&str> {
    let lines = rendered.lines().map(str::trim).skip_while(|line| *line != "args:").skip(1);
    lines.map_while(|line| line.strip_prefix("- ")).map(|word| word.trim_matches('"')).collect()
}

#[test]
#[ignore = "needs helm: run scripts/test"]
fn the_daemonset_is_the_default_of_the_chart() {
    let rendered = render(&[]).success().stdout;
    let shipped = fs::read_to_string("deploy/daemonset.yaml").unwrap();
    let after_namespace = &shipped[shipped.find("---\n").unwrap()..];
    assert_eq!(after_namespace.trim(), rendered.trim());

    let kinds: Vec<_> = rendered.lines().filter(|line| line.starts_with("kind:")).collect();
    assert_eq!(kinds, ["kind: DaemonSet"]);
    let image = concat!("imgverify:", env!("CARGO_PKG_VERSION"), "\"");
    for part in [image, "automountServiceAccountToken: false", "readOnly: true"] {
        assert!(rendered.contains(part), "no {part}");
    }
}

#[test]
#[ignore = "needs helm: run scripts/test"]
fn watch_takes_the_arguments_that_the_values_give() {
    let values = "fetch=true,pullSecrets={a,b},repair=true,events=true,socket=/var/run/k0s/c.sock,\
        interval=2h,extraArgs={--limit-rate=20M},podMonitor.enabled=true,alertRules.enabled=true";
    let all = render(&["--set", values]).success();
    let all =
        all.says("kind: PodMonitor").says("alert: ImageVerifyError").says("hostNetwork: true");
    let words = arguments(&all.stdout);
    for word in ["--address=/host/run/k0s/c.sock", "--every=2h", "--fetch", "--repair", "--events"]
    {
        assert!(words.contains(&word), "no {word} in {words:?}");
    }
    let bare = render(&["--set", "cache=,direct=false"]).success();
    assert!(!bare.stdout.contains("/cache") && bare.stdout.contains("- --no-direct"));
    assert!(!all.stdout.contains("--no-direct"));
    assert!(arguments(&bare.stdout).contains(&"--no-cache"));

    for rendered in [&all, &bare, &render(&[])] {
        // This fails once the arguments are parsed, before any node is looked for.
        let mut watch = imgverify();
        watch.args(arguments(&rendered.stdout)).arg("--expect=/absent.txt");
        Ran::of(&mut watch).exits(2).says("/absent.txt");
    }
}

#[test]
#[ignore = "needs helm: run scripts/test"]
fn a_mistyped_value_is_refused() {
    render(&["--set", "repiar=true"]).exits(1).says("repiar");
    render(&["--set-string", "repair=false"]).exits(1).says("repair");
    render(&["--set", "interval=6"]).exits(1).says("interval");
    render(&["--set", "pullSecrets={a}"]).exits(1).says("fetch=true");
}

#[test]
#[ignore = "needs helm: run scripts/test"]
fn gke_gets_a_quota_for_the_critical_class() {
    let gke = "--kube-version=v1.33.4-gke.1350000";
    render(&[gke]).success().says("kind: ResourceQuota").says("values: [system-node-critical]");
    assert!(!render(&[gke, "--set=priorityClassName="]).success().stdout.contains("riorityClass"));
}

#[test]
fn the_chart_has_the_same_alert_rules() {
    assert_eq!(
        fs::read_to_string("deploy/chart/prometheus-rules.yaml").unwrap(),
        fs::read_to_string("deploy/prometheus-rules.yaml").unwrap()
    );
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn only_a_fault_of_the_node_is_critical() {
    let series = |text: String, value: u8| json!({"series": text, "values": format!("{value}x20")});
    let errors = |node: &str, origin: &str, value| {
        series(format!(r#"imgverify_errors{{instance="{node}",origin="{origin}"}}"#), value)
    };
    let finding = |node: &str, code: Code| {
        let labels = format!(r#"instance="{node}",code="{code}",severity="error""#);
        series(format!("imgverify_findings{{{labels}}}"), 1)
    };
    let firing = |node: &str, origin: &str| {
        let labels = format!(r#"{{instance="{node}",origin="{origin}"}}"#);
        json!({"labels": labels, "value": 1})
    };
    let mut input = vec![
        errors("damaged", "node", 1),
        finding("damaged", Code::FileModified),
        errors("typo", "node", 0),
        errors("typo", "workload", 1),
        finding("typo", Code::EntrypointNotFound),
        // Where there are origins, they decide, and not the code.
        errors("bad-image", "node", 0),
        errors("bad-image", "image", 1),
        finding("bad-image", Code::BlobMissing),
    ];
    let mut critical = vec![firing("damaged", "node")];
    // A node with the last release for each code. A leftover is never more than a note there.
    for code in Code::ALL.iter().copied().filter(|code| *code != Code::Leftover) {
        let is_released = !matches!(code, Code::CpuUnsupported | Code::StartFailed);
        if is_released {
            input.push(finding(code.as_str(), code));
        }
        if is_released && code.usual_origin() == Some(Origin::Node) {
            critical.push(firing(code.as_str(), ""));
        }
    }
    let expect = |selector: &str, samples: Vec<Value>| {
        let expr = format!("count by (instance, origin) (ALERTS{{{selector}}})");
        json!({"expr": expr, "eval_time": "18m", "exp_samples": samples})
    };
    let others = vec![firing("typo", "workload"), firing("bad-image", "image")];
    let queries = vec![
        expect(r#"severity="critical""#, critical),
        expect(r#"severity="warning",alertstate="firing""#, others),
    ];
    assert_queries(input, queries);
}

/// Has promtool run `queries` on the `input` series, which have a sample a minute, and the rules.
fn assert_queries(input: Vec<Value>, queries: Vec<Value>) {
    let test = json!({
        "rule_files": [fs::canonicalize("deploy/prometheus-rules.yaml").unwrap()],
        "tests": [{"interval": "1m", "input_series": input, "promql_expr_test": queries}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, test.to_string().replace(r#",origin=\"\""#, "")).unwrap();
    let mut promtool = Command::new(tools().join("prometheus/usr/bin/promtool"));
    Ran::of(promtool.args(["test", "rules"]).arg(file.path())).success().says("SUCCESS");
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn an_exporter_that_falls_silent_raises_an_alert() {
    let (always, gone) = ("1x60", "1x5 stale");
    let mut input = Vec::new();
    for (node, job, up, metrics) in [
        ("sound", "node", always, Some(always)),
        ("removed", "node", gone, Some(gone)),
        ("other", "node", "0x60", None),
        ("down", "hosts", "1x5 0x54", Some(gone)),
        ("no-textfile", "node", always, Some(gone)),
        ("never-up", "imgverify/imgverify", "0x60", None),
    ] {
        for (name, values) in [("up", Some(up)), ("imgverify_run_success", metrics)] {
            let series = format!(r#"{name}{{instance="{node}",job="{job}"}}"#);
            input.extend(values.map(|values| json!({"series": series, "values": values})));
        }
    }
    let firing = |by: &str, values: &[&str]| {
        let sample = |value| json!({"labels": format!(r#"{{{by}="{value}"}}"#), "value": 1});
        let expr = format!(r#"count by ({by}) (ALERTS{{alertstate="firing"}})"#);
        let samples: Vec<_> = values.iter().map(sample).collect();
        vec![json!({"expr": expr, "eval_time": "50m", "exp_samples": samples})]
    };
    assert_queries(input, firing("instance", &["down", "no-textfile", "never-up"]));
    assert_queries(Vec::new(), firing("alertname", &["ImageVerifyAbsent"]));
}

#[test]
#[ignore = "needs promtool: run scripts/test"]
fn each_query_of_the_dashboard_finds_series_that_the_program_writes() {
    let mut report: Value =
        serde_json::from_slice(&fs::read("fixtures/report-v1.json").unwrap()).unwrap();
    let repair = json!({"finished": report["finished"], "steps": 1, "bytes": 1, "actions": []});
    report["node"] = "n".into();
    report["boot_repairs"] =
        json!({"done": 1, "failed": 0, "steps": 1, "bytes": 1, "recent": [repair]});
    let report: Report = serde_json::from_value(report).unwrap();

    let (cancel, mut metrics) = (Cancel::default(), String::new());
    let watch = Watch::new(&Options::default().cancel_with(cancel.clone())).repair(true);
    watch.run_with(
        |_| Ok(report.clone()),
        |update| {
            if let Update::Report { metrics: now, .. } = update {
                metrics = now.to_string();
                cancel.cancel();
            }
        },
    );
    let mut input = Vec::new();
    for line in metrics.lines().filter(|line| !line.starts_with('#')) {
        let (series, value) = line.split_once(' ').unwrap();
        input.push(json!({"series": series, "values": format!("{value}x5")}));
    }

    let dashboard: Value =
        serde_json::from_slice(&fs::read("deploy/grafana-dashboard.json").unwrap()).unwrap();
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap().replace("$node", ".*");
            let found = json!([{"labels": "{}", "value": 1}]);
            let expr = format!("count({query}) > bool 0");
            queries.push(json!({"expr": expr, "eval_time": "5m", "exp_samples": found}));
        }
    }
    assert!(queries.len() > 10);
    assert_queries(input, queries);
}
