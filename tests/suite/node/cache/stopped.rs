//! A run that is stopped keeps what it has done, and takes the newest snapshots first.

use std::path::PathBuf;

use testkit::{Archive, Image, Node, Setup, programs::tiny_base};

use super::{CACHE, NEW};
use crate::root_tests;

const IMAGES: usize = 6;
/// Each image takes about a second at this rate.
const SLOWLY: &str = "--limit-rate 600K";

/// A stopped node, and one file of each image, the oldest first. The first image is much larger.
fn slow_node() -> (Node, Vec<PathBuf>) {
    let mut node = Setup::new("overlayfs").start();
    let mut files = Vec::new();
    for number in 0..IMAGES {
        let mut noise = vec![0; if number == 0 { 8 << 20 } else { 300_000 }];
        fastrand::Rng::with_seed(number as u64).fill(&mut noise);
        let name = format!("file{number}");
        let layer = tiny_base().file("data", noise).file(&name, "text");
        let image = Image::new(&name).layer(&layer).command(&["/bin/true"]);
        node.import(&Archive::oci(&[&image]), &[]);
        files.push(node.snapshot_with(&name).join(name));
    }
    node.stop();
    (node, files)
}

/// Runs `imgverify COMMAND` slowly, and sends it `signal` as soon as `condition` holds.
fn stop_when(node: &Node, command: &str, condition: &str, signal: &str) -> String {
    let script = format!(
        "imgverify {command} --format json --root $ROOT {} {SLOWLY} &
        until {condition}; do kill -0 $!; sleep 0.02; done
        kill -{signal} $!; ! wait $!",
        CACHE.join(" ")
    );
    node.sh(&script).success().stdout
}

fn a_scan_has_recorded_the_newest_snapshots(signal: &str) {
    let (node, files) = slow_node();
    stop_when(&node, "node", &format!("test -f {}/v1/intact", CACHE[1]), signal);

    // A look passes over what is recorded, so this shows which snapshots are.
    let [oldest, .., newest] = &files[..] else { unreachable!() };
    node.sh(&format!("printf TEXT | tee {oldest:?} {newest:?}")).success();
    node.verify(&NEW).finds(&["file-modified /file0"]);
}

root_tests!(a_scan_has_recorded_the_newest_snapshots {
    terminated: "TERM";
    killed: "KILL";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_scan_that_is_killed_has_recorded_the_damage_that_it_saw() {
    let (node, files) = slow_node();
    node.verify(&CACHE).finds(&[]);
    let record = format!("{}/v1/intact", CACHE[1]);
    node.sh(&format!("printf TEXT >{:?}; cp {record} /run/before", files[IMAGES - 1])).success();
    stop_when(&node, "node", &format!("! cmp -s {record} /run/before"), "KILL");
    node.verify(&NEW).finds(&[&format!("file-modified /file{}", IMAGES - 1)]);
}

fn short_repairs_heal_a_slow_node(signal: &str) {
    let (node, files) = slow_node();
    let is_whole = |file: &PathBuf| node.sh(&format!("test -s {file:?}")).status == 0;
    node.sh(&format!("truncate -s0 {:?} {:?} {:?}", files[0], files[3], files[5])).success();
    for file in [&files[5], &files[3]] {
        let command = "repair --apply --unattended --new";
        let output = stop_when(&node, command, &format!("test -s {file:?}"), signal);
        assert!(signal == "KILL" || output.contains(file.to_str().unwrap()), "{output}");
        assert!(!is_whole(&files[0]));
    }
    let look = node.verify(&NEW);
    let mut found = look.summary();
    // A kill can come before the staging folder is removed.
    found.retain(|finding| signal != "KILL" || finding != "note:leftover");
    assert_eq!(found, ["file-modified /file0"]);
    let skipped = look.json()["totals"]["skipped"].as_u64();
    assert!(skipped >= Some(2), "{skipped:?}");
    node.repair(&[&NEW[..], &["--apply", "--unattended"]].concat()).finds(&[]);
    node.verify(&[]).finds(&[]);
}

root_tests!(short_repairs_heal_a_slow_node {
    terminated: "TERM";
    killed: "KILL";
});

fn a_repair_in_parts_gives_one_result(options: &[&str]) {
    let (node, files) = slow_node();
    for file in &files {
        node.sh(&format!("printf TEXT >{file:?}")).success();
    }
    let repair = node.repair(&[options, &["--apply", "--unattended"]].concat()).finds(&[]).json();
    assert_eq!(repair["repair"]["steps"].as_array().unwrap().len(), IMAGES, "{repair}");
    let list = format!("{}/list.jsonl", repair["repair"]["quarantine"].as_str().unwrap());
    assert_eq!(node.sh(&format!("cat {list}")).success().stdout.lines().count(), IMAGES);
    node.verify(&[]).finds(&[]);
}

root_tests!(a_repair_in_parts_gives_one_result {
    no_cache: &[];
    full: &CACHE;
    new: &NEW;
});
