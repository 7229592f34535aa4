//! Runs one check on a table of small nodes.

use imgverify_engine::{
    Options, Run,
    fs::{disk::Folder, idmap::IdMap},
    report::{Finding, Report, collector::Collector},
};

use super::Check;
use crate::{
    evidence::{Evidence, contents::Contents, files::Files, trees::Trees},
    inventory::{Inventory, fixture::Fixture},
    scan::{confirm::RecordChanges, report},
};

/// What is done to the usual node, and the findings that it must give. Each is written as
/// `SEVERITY CODE ORIGIN IMAGES PODS: part of its text`, with `-` for none.
pub(crate) type Case = (fn(&mut Inventory, &mut Evidence), &'static [&'static str]);

pub(crate) fn assert_cases(check: Check, cases: &[Case]) {
    assert_cases_on(Fixture::usual, check, cases);
}

pub(crate) fn assert_cases_on(fixture: fn() -> Fixture, check: Check, cases: &[Case]) {
    for (number, (change, expected)) in cases.iter().enumerate() {
        let mut inventory = fixture().link();
        let mut evidence = sound_evidence(&inventory);
        change(&mut inventory, &mut evidence);

        let mut collector = Collector::default();
        collector.node = Some("test".into());
        report::add_images(&mut collector, &inventory, &RecordChanges::default());
        for problem in check(&inventory, &evidence) {
            report::add_problem(&mut collector, &inventory, &RecordChanges::default(), &problem);
        }
        let report = collector.finish(&Run::new(&Options::default()));

        assert_eq!(
            report.findings().len(),
            expected.len(),
            "case {number}: {:#?}",
            report.findings()
        );
        for (finding, line) in report.findings().iter().zip(*expected) {
            let (head, words) = line.split_once(": ").unwrap();
            assert_eq!(head_of(&report, finding), head, "case {number}: {finding:#?}");
            let text = serde_json::to_string(finding).unwrap();
            assert!(text.contains(words), "case {number}: no {words:?} in {text}");
        }
    }
}

fn head_of(report: &Report, finding: &Finding) -> String {
    let list = |items: Vec<&str>| if items.is_empty() { "-".into() } else { items.join(",") };
    let mut images = Vec::new();
    for image in report.images().iter().filter(|image| finding.images.contains(&image.id)) {
        images.extend(image.names[0].split(['/', ':']).nth(1));
    }
    let pods = finding.containers.iter().filter_map(|own| own.pod.as_deref()).collect();
    let origin = finding.origin.map_or("-", |origin| origin.as_str());
    format!("{} {} {origin} {} {}", finding.severity, finding.code, list(images), list(pods))
}

/// Every snapshot was compared, and nothing is wrong.
fn sound_evidence(inventory: &Inventory) -> Evidence {
    let folder = Folder::Below(std::path::Path::new("/snapshots").into(), b"/1/fs".into());
    Evidence {
        files: inventory.snapshots.map(|_, _| Files::Open(folder.clone())),
        history: Default::default(),
        synced: Default::default(),
        ended_early: false,
        layers: Default::default(),
        idmap: IdMap::identity(),
        trees: Trees { snapshots: inventory.snapshots.map(|_, _| None), ..Trees::default() },
        contents: inventory.snapshots.map(|_, _| Contents::Compared(Default::default())),
        marks_hidden: false,
        containers: inventory.containers.map(|_, _| None),
        next_roots: inventory.snapshotters.map(|_, _| None),
        starts: Default::default(),
        host: Default::default(),
        inconsistencies: Default::default(),
        bad_state: Vec::new(),
    }
}
