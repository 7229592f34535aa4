//! What a plan holds: its sources, its size and its advice.

use serde_json::json;
use testkit::Setup;

use super::boot::{K3S, k3s};
use crate::node::faults::Fixture;

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_good_copy_under_ingest_is_used_and_a_bad_one_is_not() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let ingest = "cd $ROOT/io.containerd.content.v1.content; mkdir -p ingest; cd ingest";
    fixture.damage(
        &snapshots,
        &format!("{ingest}; mkdir a; cp $BLOB $HOME/good; flip $BLOB 99; cp $BLOB a/data; : >$MIDDLE/opt/big"),
    );
    node.repair(&["--apply"]).exits(1).says("there is no good copy");

    node.sh(&format!("{ingest}; mkdir b; mv $HOME/good b/data")).success();
    let done = node.repair(&["--apply"]).success().json();
    let steps = done["repair"]["steps"].as_array().unwrap();
    assert_eq!(steps.len(), 2);
    assert!(steps.iter().all(|step| step["source"] == "this node's unfinished downloads"));
    node.sh(&format!("{ingest}; rm -r a b")).success();
    node.verify(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_directory_that_the_disk_cannot_read_is_rebuilt() {
    let mount = "mount -o loop,errors=continue $HOME/disk $ROOT";
    let before =
        format!("mkdir $ROOT; truncate -s 64M $HOME/disk; mkfs.ext4 -q $HOME/disk; {mount}");
    let mut fixture = Fixture::new(Setup { before, ..Setup::new("overlayfs") });
    let private = fixture.snapshots()[1].join("opt/private");
    fixture.node.stop();
    let on_disk = private.strip_prefix(&fixture.node.root).unwrap().display();
    let zap = format!("debugfs -w -R 'zap_block -f /{on_disk} -p 85 0' $HOME/disk");
    fixture.node.sh(&format!("umount $ROOT; {zap}; {mount}")).success();
    fixture.node.verify(&[]).exits(1).finding("read-error");

    let done = fixture.node.repair(&["--apply"]).finds(&[]).json();
    assert_eq!(done["repair"]["steps"][0]["action"], "rebuild-snapshot");
    fixture.node.start();
    fixture.node.run(&fixture.app, &[]).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_very_large_plan_is_folded() {
    const FILES: usize = 10_500;
    let before = "mkdir $ROOT; mount -t tmpfs tmpfs $ROOT".into();
    let node = Setup { before, ..Setup::new("overlayfs") }.start();
    let snapshot = super::import_many_files(&node, FILES, "x");
    node.sh(&format!("cd {snapshot:?}; ls -d data/* | xargs truncate -s0; : >planted")).success();

    let plan = node.imgverify(&["repair", "--address", node.socket.to_str().unwrap()]).exits(1);
    let plan = plan.says("Plan: 10,501 steps").says("10,500 paths in");
    assert!(plan.stdout.lines().count() < 60, "{}", plan.stdout);

    let done = node.repair(&["--apply"]).finds(&[]).json();
    let steps = done["repair"]["steps"].as_array().unwrap();
    let steps: Vec<_> =
        steps.iter().map(|step| json!([step["action"], step["path"], step["paths"]])).collect();
    assert_eq!(steps, [json!(["restore", null, FILES]), json!(["remove", "/planted", null])]);
    let listed = node.sh("cat $ROOT/imgverify-quarantine/*/list.jsonl | wc -l").success();
    assert_eq!(listed.stdout.trim(), (FILES + 1).to_string());
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn advice_says_how_k3s_imports_again() {
    let mut fixture = Fixture::new(k3s());
    let node = &mut fixture.node;
    node.container(&["containers", "create"], &[], &fixture.app, "idle", &[]).success();
    node.sh(&format!("rm {:?}/metadata.db", node.snapshotter_root())).success();
    node.repair(&[]).exits(1).says("systemctl stop k3s");

    // Only a store that cannot be rebuilt is imported again.
    node.stop();
    node.claim_later_schema();
    let plan = node.repair(&[]).exits(1).says("systemctl start k3s");
    assert!(!plan.stdout.contains(".cache.json"));

    node.sh(&format!("mkdir {K3S}/images; echo {{}} >{K3S}/images/.cache.json")).success();
    node.repair(&[]).exits(1).says(&format!("truncate -s 0 {K3S}/images/.cache.json"));
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn no_advice_is_given_for_a_container_that_is_deleted_meanwhile() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    fixture
        .node
        .container(&["containers", "create"], &[], &fixture.app, "typo", &["entyr"])
        .success();
    let advice = &fixture.node.repair(&[]).exits(1).json()["plan"]["advice"];
    assert!(advice.to_string().contains("entyr"), "{advice}");

    let done = super::live::repair_paused_at(&mut fixture, "flistxattr", |fixture| {
        fixture.node.ctr(&["containers", "rm", "typo"]).success();
    });
    assert_eq!(done.success().json()["repair"]["advice"], json!([]));
}
