//! Repairs that nobody watches.

use std::fs;

use testkit::{Archive, Image, Layer, Node, Setup, programs::tiny_base};

use crate::{node::faults::Fixture, root_tests};

const UNATTENDED: [&str; 2] = ["--apply", "--unattended"];

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_file_that_goes_bad_again_halts_only_its_snapshot_and_blames_the_disk() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    for damage in ["flip $MIDDLE/opt/big 1", "flip $MIDDLE/etc/motd 1"] {
        fixture.damage(&snapshots, damage);
        assert!(node.repair(&UNATTENDED).finds(&[]).json()["repair"]["halted"].is_null());
    }

    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 2; : >$TOP/usr/bin/entry");
    let halted = node
        .repair(&UNATTENDED)
        .finds(&["file-modified /opt/big"])
        .says("/opt/big went bad again after an earlier one: the disk is probably failing");
    assert_eq!(halted.json()["repair"]["halted"], "damaged-again");
    node.repair(&["--apply"]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_quarantine_is_bounded_over_all_runs() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let bounded = [&UNATTENDED[..], &["--quarantine-limit", "1000000"]].concat();
    fixture.damage(&snapshots, "cp $MIDDLE/opt/big $TOP/first");
    node.repair(&bounded).finds(&[]);

    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 1; : >$TOP/usr/bin/entry");
    let halted = node.repair(&bounded).finds(&["file-modified /opt/big"]).says("has no room");
    assert_eq!(halted.json()["repair"]["halted"], "quarantine-full");
    node.sh("[ $(du -sB1 $ROOT/imgverify-quarantine | cut -f1) -le 1000000 ]").success();
    node.run(&fixture.app, &[]).success().says("started");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_full_quarantine_does_not_hold_up_an_empty_or_absent_file() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    fixture.damage(
        &snapshots,
        "flip $MIDDLE/opt/big 1; : >$TOP/usr/bin/entry; rm $BASE/etc/motd; : >$CONFIG",
    );
    let options = ["--quarantine-limit", "0", "--against", fixture.archive()];
    node.repair(&[&UNATTENDED[..], &options].concat()).finds(&["file-modified /opt/big"]);

    node.sh("mkdir /run/full; mount -t tmpfs -o size=64k tmpfs /run/full; ! cat /dev/zero >/run/full/filler").success();
    for (options, damage) in
        [(&UNATTENDED[..], ": >$MIDDLE/etc/motd"), (&["--apply"], ": >$MIDDLE/opt/tagged")]
    {
        fixture.damage(&snapshots, damage);
        let done = node.repair(&[options, &["--quarantine", "/run/full"]].concat());
        assert_eq!(done.finds(&["file-modified /opt/big"]).json()["repair"]["halted"], "disk-full");
    }
}

const FILE_AND_BLOB: &str = "flip $TOP/usr/bin/entry 12; flip $BLOB 99";

fn repair_from_archive(fixture: &Fixture) -> testkit::Ran {
    fixture.node.repair(&[&UNATTENDED[..], &["--against", fixture.archive()]].concat())
}

/// Imports the images again, into an empty store or after their removal. The quarantine stays.
fn import_again(fixture: &mut Fixture, resets_store: bool) {
    if resets_store {
        fixture.node.stop();
        fixture.node.sh("rm -r $ROOT/io.containerd.*").success();
        fixture.node.start();
    } else {
        let names = fixture.node.ctr(&["images", "ls", "-q"]).success().stdout;
        let names: Vec<_> = names.lines().collect();
        fixture.node.ctr(&[&["images", "rm", "--sync"], &names[..]].concat()).success();
    }
    fixture.node.import_file(&fixture.archive, &[]).success();
}

fn what_is_imported_again_starts_afresh(resets_store: bool, damage: &str) {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), damage);
    repair_from_archive(&fixture).finds(&[]);
    import_again(&mut fixture, resets_store);
    fixture.damage(&fixture.snapshots(), damage);
    assert!(repair_from_archive(&fixture).finds(&[]).json()["repair"]["halted"].is_null());

    fixture.damage(&fixture.snapshots(), &format!("{damage}; flip $BASE/etc/motd 0"));
    let halted = repair_from_archive(&fixture).exits(1).json();
    assert_eq!(halted["repair"]["halted"], "damaged-again");
    assert_eq!(halted["repair"]["steps"].as_array().unwrap().len(), 1);
    assert_eq!(halted["repair"]["steps"][0]["path"], "/etc/motd");
}

root_tests!(what_is_imported_again_starts_afresh {
    store_reset: true, FILE_AND_BLOB;
    new_import: false, "rm $TOP/usr/bin/entry $BLOB";
});

/// The `mended` file of an earlier release: the next test's first blob, and /data in snapshot 1.
const UNDATED_KEYS: &str = "95548ee7ab1a3a85\n3e1a56e399ee203b\n";

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_record_of_an_earlier_release_counts_until_the_store_is_reset() {
    let mut node = Setup::new("overlayfs").start();
    let image = Image::new("a")
        .layer(&Layer::new().file("data", "good"))
        .layer(&tiny_base())
        .command(&["true"]);
    let archive = node.import(&Archive::oci(&[&image]), &[]);
    let folder = node.root.join("imgverify-quarantine/20260101T000000.000000Z");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("mended"), UNDATED_KEYS).unwrap();
    let damage_and_repair = |node: &Node| {
        fs::write(node.snapshot_with("data").join("data"), "evil").unwrap();
        fs::write(node.blob(&image.blob_digest(0)), "evil").unwrap();
        node.repair(&[&UNATTENDED[..], &["--against", archive.to_str().unwrap()]].concat())
    };
    damage_and_repair(&node).finds(&["blob-corrupt", "file-modified /data"]).says("went bad again");

    node.stop();
    node.sh("rm -r $ROOT/io.containerd.*").success();
    node.start();
    node.import_file(&archive, &[]).success();
    damage_and_repair(&node).finds(&[]);
}
