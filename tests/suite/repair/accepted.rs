//! A repair leaves alone what `--allow` accepts.

use testkit::{Archive, Image, Setup, programs::tiny_base};

use crate::{node::faults::Fixture, root_tests};

/// Changes that someone may have made on purpose, each with the code that accepts it.
const CHANGES: &[(&str, &str)] = &[
    ("file-added", "echo ca >$MIDDLE/etc/ca.crt"),
    ("file-added", "setfattr -x trusted.overlay.opaque $MIDDLE/cache"),
    ("file-modified", "echo ca >>$MIDDLE/etc/motd"),
    ("file-modified", "rm -r $MIDDLE/opt/private; ln -s /run $MIDDLE/opt/private"),
    ("file-modified", "echo more >>$MIDDLE/opt/one; rm $MIDDLE/opt/two"),
    ("file-missing", "rm -r $MIDDLE/opt/private"),
    (
        "file-missing",
        "setfattr -n trusted.overlay.opaque -v y $MIDDLE/tmp; setfattr -n trusted.overlay.opaque -v y $MIDDLE/etc",
    ),
    ("file-metadata", "chmod 600 $MIDDLE/opt/big; chmod 700 $MIDDLE/opt"),
    ("blob-corrupt", "flip $BLOB 99"),
    ("snapshot-missing", "rm -r ${BASE%/fs}"),
];

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_is_allowed_stays_and_the_rest_is_mended() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    for (code, change) in CHANGES {
        let options = ["--against", fixture.archive(), "--allow", code];
        let notes = || {
            let mut findings = node.verify(&options).summary();
            findings.retain(|line| line.starts_with(&format!("note:{code}")));
            findings
        };
        fixture.damage(&snapshots, change);
        let before = notes();
        assert!(!before.is_empty(), "{change}");

        // Other damage, in the same snapshot.
        let other = if *code == "file-missing" { "echo x >>" } else { "rm " };
        fixture.damage(&snapshots, &format!("{other}$MIDDLE/opt/tagged"));
        let done = node.repair(&[&options[..], &["--apply"]].concat()).json();
        let steps = done["repair"]["steps"].as_array().unwrap();
        assert!(steps.iter().any(|step| step["path"] == "/opt/tagged"), "{change}: {done}");
        assert_eq!(notes(), before, "{change}");
        node.repair(&["--apply", "--against", fixture.archive()]).finds(&[]);
    }
}

fn an_allowance_for_one_image_holds_for_its_layers(snapshotter: &'static str) {
    let fixture = Fixture::new(Setup::new(snapshotter));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let other = node.snapshot_with("other");
    fixture.damage(&snapshots, &format!("echo ca | tee $TOP/ca.crt $BASE/ca.crt {other:?}/ca.crt"));
    let allow = ["--apply", "--allow", "file-added=example.test/app"];
    node.repair(&[&allow[..], &[&fixture.sibling.name]].concat())
        .exits(1)
        .says("may share the layer");
    node.repair(&allow).exits(1).says("--allow file-added=example.test/app accepts it");
    fixture.damage(&snapshots, &format!("ls $TOP/ca.crt $BASE/ca.crt; [ ! -e {other:?}/ca.crt ]"));
}

root_tests!(an_allowance_for_one_image_holds_for_its_layers {
    overlayfs: "overlayfs";
    native: "native";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_error_that_is_allowed_gets_no_advice() {
    let node = Setup::new("overlayfs").start();
    let image = Image::new("typo").layer(&tiny_base()).command(&["absent"]);
    node.import(&Archive::oci(&[&image]), &[]);
    let has_advice = |allowed: &str, status: i32| {
        let address = node.socket.to_str().unwrap();
        let plan = node.imgverify(&["repair", "--address", address, "--allow", allowed]);
        plan.exits(status).stdout.contains("By hand")
    };
    assert!(has_advice("entrypoint-not-found=other", 1));
    assert!(!has_advice("entrypoint-not-found", 0));
    assert!(!has_advice(&format!("entrypoint-not-found={}", image.name), 0));
}
