//! Repairs that nobody watches.

use testkit::Setup;

use crate::faults::Fixture;

const UNATTENDED: [&str; 2] = ["--apply", "--unattended"];

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_file_that_goes_bad_again_stops_it_and_blames_the_disk() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    for damage in ["flip $MIDDLE/opt/big 1", "flip $MIDDLE/etc/motd 1"] {
        fixture.damage(&snapshots, damage);
        assert!(node.repair(&UNATTENDED).finds(&[]).json()["repair"]["halted"].is_null());
    }

    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 2; : >$TOP/usr/bin/entry");
    let halted = node
        .repair(&UNATTENDED)
        .finds(&["file-modified /opt/big", "file-modified /usr/bin/entry"])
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
