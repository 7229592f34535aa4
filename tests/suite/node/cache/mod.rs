//! The cache, `--new`, and how the disk is read.

mod disk;
mod folder;
mod pruning;
mod stopped;
mod stored;

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::json;
use testkit::{
    Archive, Image, Layer, Ran, Setup,
    programs::{tiny, tiny_base},
};

use crate::{
    airgap,
    node::faults::{FAULTS, Fixture},
    root_tests,
};

/// A folder in the node's namespaces that its daemon's user can write to.
const CACHE: [&str; 2] = ["--cache", "/run/user/61000/cache"];
const NEW: [&str; 3] = [CACHE[0], CACHE[1], "--new"];

/// Asserts how many snapshots a run compared, and how many it skipped.
#[track_caller]
fn assert_counts(ran: &Ran, compared: u64, skipped: u64) {
    let totals = &ran.json()["totals"];
    assert_eq!([&totals["snapshots"], &totals["skipped"]], [compared, skipped], "{}", ran.stdout);
}

/// Each file of a cache, by name.
fn files(cache: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = cache.join("v1").read_dir().unwrap().map(Result::unwrap);
    entries
        .map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()))
        .collect()
}

#[test]
fn an_archive_fills_the_cache_with_no_byte_of_any_file() {
    let folder = tempfile::tempdir().unwrap();
    let layer = Layer::new().program("app", tiny()).file("secret.conf", "password=hunter2");
    let image = Image::new("app").gzip_layer(&layer).command(&["/app"]);
    let archive = Archive::oci(&[&image]).save(&folder, "app.tar");
    let cache = folder.path().join("cache");
    airgap(&archive, &["--cache", cache.to_str().unwrap()]).finds(&[]);

    let mut expected = [
        format!("{}.layer", &image.diff_id(0)[7..]),
        format!("{}.headers", &image.diff_id(0)[7..]),
        format!("{}.blob", &image.blob_digest(0)[7..]),
    ];
    expected.sort();
    let files = files(&cache);
    assert!(files.keys().eq(&expected), "{:?}", files.keys());
    let text =
        String::from_utf8_lossy(&files.into_values().flatten().collect::<Vec<_>>()).into_owned();
    assert!(text.contains("secret.conf") && !text.contains("hunter2"));

    // A file is in the folder's place.
    airgap(&archive, &["--cache", archive.to_str().unwrap()])
        .finds(&["note:unverified"])
        .says("cannot write");
}

fn faults_are_found_with_the_cache_until_they_are_mended(setup: Setup, faults: usize) {
    let fixture = Fixture::new(setup);
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let filling = node.verify(&CACHE).finds(&[]).json();
    assert_eq!(node.verify(&CACHE).finds(&[]).json()["totals"], filling["totals"]);

    for fault in FAULTS.iter().take(faults) {
        println!("{}", fault.script);
        fixture.damage(&snapshots, fault.script);
        let full = node.verify(&CACHE).finds(fault.findings);
        assert_eq!(node.verify(&NEW).findings(), full.findings());
        let against: &[&str] =
            if fault.layer.is_none() { &["--against", fixture.archive()] } else { &[] };
        node.repair(&[&NEW[..], &["--apply"], against].concat()).finds(&[]);
    }
    assert_counts(&node.verify(&NEW).finds(&[]), 0, 4);
    node.verify(&[]).finds(&[]);
}

// The first faults are those of a file's bytes, which are all that a cache compares in another way.
root_tests!(faults_are_found_with_the_cache_until_they_are_mended {
    overlayfs: Setup::new("overlayfs"), FAULTS.len();
    native: Setup::new("native"), 3;
    rootless_fuse: Setup { rootless: true, version: "1.7", ..Setup::new("fuse-overlayfs") }, 1;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_cache_from_an_archive_stands_in_for_discarded_layers() {
    let fixture = Fixture::imported(Setup::new("overlayfs"), &["--discard-unpacked-layers"]);
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let against = [CACHE[0], CACHE[1], "--against", fixture.archive()];
    node.discard_layers();
    for _ in 0..2 {
        assert_counts(&node.verify(&NEW).finds(&["warning:layer-discarded"]), 0, 0);
    }

    node.imgverify(&["airgap", "--cache", "/run/made", fixture.archive()]).success();
    node.sh(&format!("tar -C /run/made -c . | tar -C {} -x", CACHE[1])).success();
    assert_eq!(node.verify(&CACHE).finds(&[]).json()["totals"]["snapshots"], 4);

    // A hash finds the damage, and only the layer mends it.
    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 9; truncate -s0 $TOP/usr/bin/entry");
    let damage = ["file-modified /opt/big", "file-modified /usr/bin/entry"];
    node.verify(&CACHE).finds(&damage).says("exec format error");
    node.repair(&[&CACHE[..], &["--apply"]].concat()).finds(&damage).says("--against");
    node.repair(&[&against[..], &["--apply"]].concat()).finds(&[]);

    // The last byte before the checksum is part of a file's hash.
    let entry = format!("{}/v1/{}.layer", CACHE[1], &fixture.app.diff_id(2)[7..]);
    fixture.damage(&snapshots, &format!("flip {entry} $(($(stat -c %s {entry}) - 33))"));
    node.verify(&CACHE).finds(&["warning:unverified"]).says(&entry);
    node.verify(&against).finds(&[]);
    node.verify(&CACHE).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn faults_of_an_image_are_the_same_with_the_cache() {
    let node = Setup::new("overlayfs").start();
    let base = tiny_base().program("crlf", "#!/bin/true\r\n");
    let unpacked = Image::new("unpacked").gzip_layer(&base).command(&["/crlf"]);
    let packed = Image::new("packed")
        .gzip_layer(&base.clone().program("orphan", "#!/bin/absent\n"))
        .command(&["/orphan"]);
    node.import(&Archive::oci(&[&unpacked]), &[]);
    node.import(&Archive::oci(&[&packed]), &["--no-unpack"]);

    let expected = node.verify(&[]).exits(1).findings();
    assert_eq!(expected.len(), 2, "{expected:?}");
    for options in [&CACHE[..], &CACHE, &NEW, &NEW] {
        assert_eq!(node.verify(options).exits(1).findings(), expected, "{options:?}");
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn new_checks_what_has_been_unpacked_since_and_what_lies_below_a_stopped_container() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    node.verify(&["--new"]).exits(2).says("--cache");

    // The record is written only after the snapshots' data.
    let traced = node.sh(&format!(
        "strace -f -y -e trace=syncfs,renameat,renameat2 imgverify node --address {:?} {} 2>&1",
        node.socket,
        NEW.join(" ")
    ));
    let calls = traced.success().stdout;
    let synced =
        calls.lines().position(|line| line.contains("syncfs") && line.contains("snapshots"));
    let recorded = calls.lines().position(|line| line.contains("\"intact\""));
    assert!(synced.is_some() && synced < recorded, "{calls}");

    let report = node.verify(&NEW).finds(&[]);
    assert_counts(&report, 0, 4);
    assert_eq!(report.json()["mode"], "new");
    // A run on one image leaves the record of the others.
    node.verify(&[&CACHE[..], &[&fixture.other.name]].concat()).finds(&[]);
    assert_counts(&node.verify(&NEW).finds(&[]), 0, 4);

    // The same layer, unpacked again, is another snapshot.
    node.ctr(&["images", "rm", "--sync", &fixture.other.name]).success();
    node.import(&Archive::docker(&[&fixture.other]), &[]);
    let other = node.snapshot_with("other");
    fixture.damage(&snapshots, &format!("flip {other:?}/other 0"));
    for _ in 0..2 {
        assert_counts(&node.verify(&NEW).finds(&["file-modified /other"]), 1, 3);
    }
    fixture.damage(&snapshots, &format!("flip {other:?}/other 0"));
    assert_counts(&node.verify(&NEW).finds(&[]), 1, 3);

    let ended = json!({"CreatedAt": 1, "StartedAt": 2, "FinishedAt": 3, "ExitCode": 0});
    node.pod_container("web", 0, &fixture.app, &[], ended.clone());
    assert_counts(&node.verify(&NEW).finds(&[]), 3, 1);
    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 9");
    assert_counts(&node.verify(&NEW).finds(&[]), 0, 4);
    node.pod_container("web", 1, &fixture.app, &[], ended);
    node.verify(&NEW).finds(&["file-modified /opt/big"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_full_disk_under_the_cache_does_not_stop_a_scan() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    node.sh(&format!("mkdir {0}; mount -t tmpfs -o size=1M full {0}", CACHE[1])).success();
    node.verify(&CACHE).finds(&[]);
    node.sh(&format!("! cat /dev/zero >{}/filler", CACHE[1])).success();

    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 9");
    let expected = ["file-modified /opt/big", "note:unverified"];
    node.verify(&CACHE).finds(&expected).says("No space left");
    assert!(node.verify(&NEW).summary().contains(&expected[0].into()));
}
