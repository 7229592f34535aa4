//! `summary` and the metrics never turn a failure, or a lack of reports, into a pass.

use serde_json::{Value, json};
use testkit::{Ran, Setup, archive::save};

use crate::{
    airgap::{archives::folder, inputs::utf16},
    imgverify,
    node::faults::Fixture,
};

fn hours_ago(hours: i64) -> String {
    (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(hours)).to_string()
}

/// A line with a healthy full report of the node `n`, and `fields` laid over it.
fn ok(hours: i64, fields: Value) -> String {
    let mut report = json!({
        "schema": 1, "verdict": "ok", "mode": "full", "node": "n", "finished": hours_ago(hours),
        "scope": {}, "images": [], "findings": [],
    });
    report.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    format!("{report}\n")
}

fn failed(hours: i64, mut fields: Value) -> String {
    fields["verdict"] = "failed".into();
    fields["images"] = json!([{"id": "sha256:1", "status": "failed"}]);
    fields["findings"] = json!([{"code": "file-modified", "severity": "error"}]);
    ok(hours, fields)
}

fn summary(input: impl AsRef<[u8]>) -> Ran {
    Ran::fed(imgverify().args(["summary", "-"]), input.as_ref())
}

#[test]
fn a_report_clears_only_what_it_covers() {
    let damage = failed(5, json!({}));
    for narrow in [
        json!({"mode": "quick"}),
        json!({"mode": "new"}),
        json!({"mode": "from-a-later-release"}),
        json!({"mode": "partial", "scope": {"images": ["a"]}}),
        json!({"mode": "partial", "scope": {"pods": ["a"]}}),
        json!({"mode": "partial", "scope": {"namespaces": ["a"]}}),
        json!({"mode": "partial", "scope": {"snapshotter": "a"}}),
        json!({"scope": {"page_cache": true}}),
    ] {
        let later = ok(1, narrow.clone());
        summary(format!("{damage}{later}")).exits(1).says("1 node: 1 failed");
        summary(format!("{later}{damage}")).exits(1);
        summary(format!("{damage}{later}{}", ok(3, json!({})))).success();
        summary(failed(5, narrow.clone()) + &later).success();
        summary(failed(5, narrow.clone()) + &ok(1, json!({}))).success();
        summary(ok(5, json!({})) + &failed(1, narrow)).exits(1);
    }
    let stopped = json!({"verdict": "error", "error": "no socket"});
    summary(damage.clone() + &ok(1, stopped.clone())).exits(1);
    summary(ok(5, stopped) + &ok(1, json!({"mode": "quick"}))).success();

    // A report with no scope speaks for the images that it lists.
    let of_image = |id: &str| ok(1, json!({"scope": null, "images": [{"id": id}]}));
    summary(damage.clone() + &of_image("sha256:2")).exits(1);
    summary(damage.clone() + &of_image("sha256:1")).success();

    let look = |scan: i64| ok(1, json!({"mode": "new", "follows": hours_ago(scan)}));
    summary(damage.clone() + &look(5)).success();
    summary(damage + &look(6)).exits(1);
}

#[test]
fn a_week_is_the_default_age_limit() {
    summary(ok(167, json!({}))).success();
    summary(ok(169, json!({}))).exits(3).says("too old");
    summary(ok(169, json!({})) + &ok(1, json!({"mode": "quick"}))).exits(3);
    summary(ok(169, json!({"mode": "new"})) + &ok(1, json!({"mode": "quick"}))).success();
    summary(ok(0, json!({"finished": null}))).exits(3).says("no time");
}

#[test]
fn nodes_of_one_name_are_kept_apart() {
    let legacy = |root: &str| json!({"scope": null, "sources": ["", format!("root {root}")]});
    for (one, other) in [
        (json!({"machine": "1"}), json!({"machine": "2"})),
        (json!({"scope": {"root": "/a"}}), json!({"scope": {"root": "/b"}})),
        (legacy("/a"), legacy("/b")),
    ] {
        summary(failed(5, one) + &ok(1, other)).exits(1).says("2 nodes: 1 failed, 1 ok");
    }
    let pods = |fields: Value| {
        summary(format!("[pod/a/c] {}[pod/b/c] {}", failed(5, fields.clone()), ok(1, fields)))
    };
    pods(json!({})).exits(1).says("n (pod/a/c)");
    pods(json!({"machine": "1"})).success().says("1 node");
}

#[test]
fn an_input_with_no_report_is_no_pass() {
    let (folder, healthy) = (folder(), ok(1, json!({})));
    let other = failed(1, json!({"node": "m"}));
    let even = if other.len().is_multiple_of(2) { other.clone() } else { format!("{other} ") };
    let good = save(&folder, "good", &healthy);
    for bytes in [
        Vec::new(),
        vec![0; 4096],
        b"ssh: connection refused\n".into(),
        [&[0; 99], healthy.as_bytes()].concat(),
        [healthy.as_bytes(), &utf16(&other)].concat(),
        [healthy.as_bytes(), &utf16(&other)[2..]].concat(),
        [&utf16(&healthy), even.as_bytes()].concat(),
        format!("[pod/a/c] {healthy}[pod/b/c] exec format error\n").into(),
    ] {
        let bad = save(&folder, "bad", bytes);
        Ran::of(imgverify().arg("summary").args([&good, &bad])).exits(3);
    }
    summary([utf16(&healthy), utf16(&other)].concat()).exits(1).says("2 nodes: 1 failed, 1 ok");
    summary([b"\xff\n", other.as_bytes()].concat()).exits(1).says("line 1 is not valid UTF-8");
}

#[test]
fn failed_nodes_come_first_and_healthy_ones_are_counted() {
    let mut input: String = (0..300).map(|n| ok(1, json!({"node": format!("a{n}")}))).collect();
    input += &ok(1, json!({"node": "b", "mode": "quick"}));
    input += &ok(200, json!({"node": "c"}));
    input += &failed(1, json!({"node": "d"}));
    let table = summary(&input).exits(1).stdout;
    let starts: Vec<Vec<_>> =
        table.lines().skip(1).take(4).map(|row| row.split_whitespace().take(2).collect()).collect();
    assert_eq!(starts, [["failed", "d"], ["incomplete", "c"], ["ok", "b"], ["and", "300"]]);

    let with = |option| Ran::fed(imgverify().args(["summary", "-", option]), input.as_bytes());
    with("--verbose").exits(1).says(" a299 ");
    let all = with("--format=json").exits(1).json();
    assert_eq!((&all["verdict"], all["nodes"].as_array().unwrap().len()), (&json!("failed"), 303));
    assert_eq!((&all["nodes"][0]["node"], &all["nodes"][0]["errors"]), (&json!("d"), &json!(1)));
    assert_eq!(all["findings"][0]["nodes"], json!(["d"]));
    let absent = Ran::of(imgverify().args(["summary", "--format=json", "absent"])).exits(2);
    assert_eq!(absent.json()["verdict"], "error");
}

#[test]
fn a_folder_is_read_whole_and_a_listed_node_must_be_in_it() {
    let folder = folder();
    std::fs::create_dir_all(folder.path().join("site/empty")).unwrap();
    save(&folder, "one.json", ok(1, json!({"node": "One"})));
    save(&folder, "site/two", ok(1, json!({"node": "two"})));
    save(&folder, ".imgverify-1.tmp", "{");
    let of = |path: &str| {
        let mut command = imgverify();
        command.arg("summary").arg(folder.path().join(path));
        command
    };
    Ran::of(&mut of("")).success().says("2 nodes: 2 ok");
    Ran::of(&mut of("site/empty")).exits(2);
    Ran::of(of("one.json").arg(folder.path().join("site/empty"))).exits(3).says("folder is empty");

    let listed = |list: &[u8]| Ran::of(of("").arg("--nodes").arg(save(&folder, "nodes.txt", list)));
    listed(b"one\ntwo\n").success().says("2 nodes: 2 ok");
    for list in [
        &b"# the site\r\none\r\n\r\ntwo\r\nthree # new"[..],
        b"node/one\nnode/two\nnode/three\n",
        b"one two three",
        b"one,two, three",
        b"NAME STATUS ROLES\none Ready <none>\ntwo Ready a,b\nthree NotReady <none>\n",
        b"one Ready,SchedulingDisabled <none> 5d\ntwo Ready a,b 5d\nthree NotReady <none> 1h\n",
        &utf16("one\ntwo\nthree\n"),
    ] {
        listed(list).exits(3).says("incomplete  three").says("3 nodes: 1 incomplete, 2 ok");
    }
    listed(b"").exits(2).says("nodes.txt");
    listed(b"NAME STATUS\n").exits(2).says("lists no node");
    listed(b"one\n{}\n").exits(2).says("line 2");
    save(&folder, "three.json", "");
    listed(b"one two three").exits(3).says("3 nodes: 1 incomplete, 2 ok");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn narrow_scans_of_a_node_say_so_and_clear_nothing() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, other) = (&fixture.node, &crate::node::faults::images()[2].name);
    let scan = |options: &[&str]| Ran::of(&mut node.json_command("node", options));
    node.ctr(&["namespaces", "create", "spare"]).success();
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 5");
    let damage = scan(&[]).exits(1).stdout;
    for (options, mode) in [
        (&["--quick"][..], "quick"),
        (&[other], "partial"),
        (&["--namespace", "spare"], "partial"),
        (&["--snapshotter", "native"], "partial"),
    ] {
        let later = scan(options);
        assert_eq!(later.json()["mode"], mode);
        assert_ne!(later.status, 1, "{later:?}");
        summary(damage.clone() + &later.stdout).exits(1).says("1 node: 1 failed");
        let metrics = format!("imgverify node --format prometheus {}", options.join(" "));
        node.sh(&metrics).says("\nimgverify_last_run_timestamp_seconds 0\n");
    }
    node.repair(&["--apply"]).success();
    summary(damage + &scan(&["--snapshotter", "overlayfs"]).stdout).success();
}
