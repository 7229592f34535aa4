//! The library renders and judges reports as the program does, and reads their JSON back.

use std::fs;

use imgverify::{
    Archive, Detail, FailedRun, Format, Node, Options, Origin, Repair, Report, Reports, Summary,
    Text, Verdict,
};
use serde_json::{Value, json};
use testkit::{Ran, Setup};

use super::BUNDLE;
use crate::{imgverify, node::faults::Fixture};

fn stored() -> Value {
    serde_json::from_str(&fs::read_to_string("fixtures/report-v1.json").unwrap()).unwrap()
}

#[test]
fn a_report_is_rendered_as_the_program_prints_it() {
    let report = Archive::open(BUNDLE).unwrap().verify(&Options::default()).unwrap();
    let verbose = Format::Text(Text { detail: Detail::Verbose, color: false });
    // Times and durations differ between two runs.
    let untimed = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
    for (name, format) in [
        ("text", verbose),
        ("json", Format::Json),
        ("prometheus", Format::Prometheus),
        ("junit", Format::Junit),
        ("sarif", Format::Sarif),
    ] {
        let printed = Ran::of(imgverify().args(["airgap", "-v", BUNDLE, "--format", name]));
        let [printed, rendered] = [printed.success().stdout, report.render(format)]
            .map(|text| untimed(&text).replace(".\n", "\n"));
        assert_eq!(rendered, printed, "{name}");
    }
}

#[test]
fn a_run_that_failed_is_rendered_as_the_program_prints_it() {
    let error = Archive::open("absent.tar").unwrap_err();
    let run = |format| Ran::of(imgverify().args(["airgap", "absent.tar", "--format", format]));
    let failed = FailedRun::from(&error);
    assert_eq!(failed.render(Format::Sarif), run("sarif").exits(2).stdout);
    assert_eq!(failed.render(Format::Junit), run("junit").exits(2).stdout);
    assert_eq!(failed.render(Format::Prometheus), run("prometheus").exits(2).stdout);
    assert_eq!(failed.render(Format::Text(Text::default())), run("text").exits(2).stderr);
    let read: FailedRun = serde_json::from_str(&run("json").stdout).unwrap();
    assert_eq!(read.error, error.to_string());
}

#[test]
fn a_report_and_a_summary_give_one_verdict_by_origin() {
    use Verdict::*;
    for (code, severity, origin, on_node, on_image) in [
        ("file-modified", "error", Some("node"), Failed, Ok),
        ("blob-missing", "error", Some("image"), Ok, Failed),
        ("library-missing", "error", Some("workload"), Ok, Ok),
        ("disk-low", "warning", Some("node"), Ok, Ok),
        ("start-failed", "error", None, Ok, Ok),
        ("file-modified", "error", None, Failed, Ok),
        ("layer-discarded", "warning", None, Incomplete, Incomplete),
        ("layer-discarded", "error", None, Incomplete, Incomplete),
        ("layer-discarded", "note", None, Ok, Ok),
    ] {
        let mut line = stored();
        line["findings"] =
            json!([{"code": code, "severity": severity, "origin": origin, "message": ""}]);
        let report: Report = serde_json::from_value(line.clone()).unwrap();
        let mut reports = Reports::default();
        reports.add("a log", line.to_string().as_bytes());
        assert_eq!(reports.warnings(), [""; 0]);
        for (origin, expected) in [(Origin::Node, on_node), (Origin::Image, on_image)] {
            let summary = Summary::of(&reports, std::time::Duration::MAX, &[origin]);
            let verdicts = [report.verdict_for(&[origin]), summary.verdict()];
            assert_eq!(verdicts, [expected; 2], "{code}, {severity}, for {origin}");
        }
    }
    assert_eq!(Summary::of(&Reports::default(), Summary::MAX_AGE, &[]).verdict(), Incomplete);
}

#[test]
fn a_stored_plan_and_repair_lose_no_field() {
    let text = fs::read_to_string("fixtures/repair-v1.jsonl").unwrap();
    let [plan, repair] = text.lines().collect::<Vec<_>>()[..] else { panic!("{text}") };
    for line in [plan, repair] {
        let report: Report = serde_json::from_str(line).unwrap();
        assert_eq!(report.render(Format::Json).trim_end(), line);
    }
    assert!(serde_json::from_str::<Repair>(plan).is_err());
    assert_eq!(serde_json::from_str::<Repair>(repair).unwrap().steps.len(), 2);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_plan_and_a_repair_are_rendered_and_read_back() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 5; flip $MIDDLE/opt/caf* 0");
    let text = Format::Text(Text::default());
    let node = Node::connect(&fixture.node.socket).unwrap();

    let plan = node.plan_repair(&Options::default()).unwrap();
    let shown = plan.report().render(text);
    let command = format!("imgverify repair --address {} --apply", fixture.node.socket.display());
    assert!(shown.contains("Plan: 2 steps") && shown.contains(&command), "{shown}");
    let read: Report = serde_json::from_str(&serde_json::to_string(&plan).unwrap()).unwrap();
    assert_eq!(read.plan().unwrap().steps, plan.steps());
    assert_eq!(read.findings(), plan.report().findings());

    let repair = plan.apply().unwrap();
    assert!(repair.report.render(text).contains("Carried out 2 steps"));
    let json = repair.report.render(Format::Json);
    assert_eq!(serde_json::from_str::<Repair>(&json).unwrap(), repair);
    assert_eq!((repair.report.plan(), repair.report.verdict()), (None, Verdict::Ok));
}
