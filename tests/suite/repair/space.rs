//! Repairs on a disk that is nearly full.

use testkit::{Archive, Image, Layer, Node, Setup, programs::tiny_base};

use crate::{node::faults::Fixture, root_tests};

pub const TMPFS: &str = "mkdir $ROOT; mount -t tmpfs -o size=32M tmpfs $ROOT";
pub const EXT4: &str = "mkdir $ROOT; truncate -s 48M $HOME/disk; mkfs.ext4 -q -b 4096 $HOME/disk; mount -o loop $HOME/disk $ROOT";

pub const XFS: &str = "mkdir $ROOT; truncate -s 300M $HOME/disk; mkfs.xfs -q $HOME/disk; mount -o loop $HOME/disk $ROOT";

fn leave_free(node: &Node, size: &str) {
    let fill = format!(
        "head -c {size} /dev/zero >$ROOT/spare; sync -f $ROOT
        fallocate -l $(($(stat -f -c '%a * %S' $ROOT) * 9 / 10)) $ROOT/filler; ! cat /dev/zero >>$ROOT/filler
        sync -f $ROOT; rm $ROOT/spare; sync -f $ROOT"
    );
    node.sh(&fill).success();
}

fn what_fits_is_mended_and_the_plan_says_what_does_not(before: &str) {
    let fixture = Fixture::new(Setup { before: before.into(), ..Setup::new("overlayfs") });
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    fixture.damage(
        &snapshots,
        "flip $MIDDLE/opt/big 1; flip $MIDDLE/etc/motd 1; : >$TOP/usr/bin/entry; flip $BLOB 99",
    );
    leave_free(&fixture.node, "300K");
    let (address, against) = (node.socket.to_str().unwrap(), fixture.archive());
    node.imgverify(&["repair", "--address", address, "--against", against])
        .exits(1)
        .says("Plan: 2 steps")
        .says(" KiB is free")
        .says("has no room to mend");
    let space = &node.repair(&["--against", against]).json()["plan"]["space"][0];
    assert!((1_400_000..1_600_000).contains(&space["bytes_needed"].as_u64().unwrap()), "{space}");
    assert!(space["bytes_free"].as_u64().unwrap() < 700_000, "{space}");
    let left = ["blob-corrupt", "file-modified /opt/big"];
    let done = node.repair(&["--apply", "--against", against]).finds(&left).says("free some space");
    assert_eq!(done.json()["repair"]["halted"], "disk-full");
    node.sh("head -c 200K /dev/zero >$ROOT/still-free; rm $ROOT/filler").success();
    node.run(&fixture.app, &[]).success().says("started");

    // A file that a container reads comes before a blob.
    leave_free(&fixture.node, "1000K");
    node.repair(&["--apply", "--against", against]).finds(&left[..1]);
    node.sh("rm $ROOT/filler").success();
    node.repair(&["--apply", "--against", against]).finds(&[]);
}

root_tests!(what_fits_is_mended_and_the_plan_says_what_does_not {
    tmpfs: TMPFS;
    ext4: EXT4;
    xfs: XFS;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_blocks_that_ext4_keeps_for_itself_are_not_free() {
    let node = Setup { before: EXT4.into(), ..Setup::new("overlayfs") }.start();
    let layer = Layer::new().file("small", "good").file("large", "x".repeat(300_000));
    let image = Image::new("tight").layer(&tiny_base()).layer(&layer).command(&["true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    let snapshot = node.snapshot_with("small");
    node.sh(&format!("cd {snapshot:?}; printf e 1<>small; : >large")).success();

    leave_free(&node, "260K");
    let done = node.repair(&["--apply"]).finds(&["file-modified /large"]).json();
    assert_eq!(done["repair"]["halted"], "disk-full");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_rebuild_that_does_not_fit_leaves_room_for_the_rest() {
    let fixture = Fixture::new(Setup { before: TMPFS.into(), ..Setup::new("overlayfs") });
    fixture.damage(&fixture.snapshots(), "rm -r ${MIDDLE%/fs}; : >$TOP/usr/bin/entry");
    leave_free(&fixture.node, "300K");
    fixture.node.repair(&["--apply"]).finds(&["snapshot-missing"]).says("has no room to mend");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_quarantine_on_a_small_filesystem_takes_what_fits() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let node = &fixture.node;
    node.sh("mkdir /run/small; mount -t tmpfs -o size=256k tmpfs /run/small").success();
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 1; flip $TOP/usr/bin/entry 12");
    node.repair(&["--apply", "--quarantine", "/run/small"])
        .finds(&["file-modified /opt/big"])
        .says("the filesystem of /run/small has no room to mend");
}

fn many_small_files_are_mended_as_far_as_they_fit(before: &str, limit: Option<&str>) {
    const FILES: usize = 1500;
    let node = Setup { before: before.into(), ..Setup::new("overlayfs") }.start();
    let snapshot = super::import_many_files(&node, FILES, "good");
    node.sh(&format!("for file in {snapshot:?}/data/*; do printf e 1<>$file; done")).success();
    match limit {
        Some(script) => drop(node.sh(script).success()),
        None => leave_free(&node, "3M"),
    }
    let done =
        node.repair(&["--apply", "--unattended", "--quarantine-limit=99000000"]).exits(1).json();
    assert_eq!(done["repair"]["halted"], "disk-full");
    let mended = done["repair"]["steps"].as_array().unwrap().len();
    assert!((300..FILES).contains(&mended), "{mended}");
}

root_tests!(many_small_files_are_mended_as_far_as_they_fit {
    tmpfs: TMPFS, None;
    ext4: EXT4, None;
    xfs: XFS, None;
    few_inodes: TMPFS, Some("mount -o remount,nr_inodes=2600 $ROOT");
});
