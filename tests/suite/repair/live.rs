//! Repairs of a node that changes meanwhile, and repairs that are stopped.

use std::{fs, thread};

use imgverify::{Node, Options};
use serde_json::Value;
use testkit::{Ran, Setup, node::unique, run::wait_for};

use crate::{node::faults::Fixture, root_tests};

const TWO_LAYERS: &str = "flip $BASE/etc/motd 0; : >$TOP/usr/bin/entry";

/// Runs `repair --apply`, and holds it after its first `call` while `meanwhile` runs.
pub fn repair_paused_at(
    fixture: &mut Fixture,
    call: &str,
    meanwhile: impl FnOnce(&mut Fixture),
) -> Ran {
    let trace = fixture.node.folder().join(unique());
    let mut command = fixture.node.command(&format!(
        "strace -f -o {trace:?} -e trace={call} -e inject={call}:signal=STOP:when=1 \
         sh -c 'echo $$ >/run/repair.pid; exec imgverify repair --apply --format json --address {:?}'",
        fixture.node.socket
    ));
    let repair = thread::spawn(move || Ran::of(&mut command));
    wait_for("the repair to pause", || {
        fs::read_to_string(&trace).unwrap_or_default().contains("stopped by SIGSTOP")
    });
    meanwhile(fixture);
    // Each thread pauses at its own first call.
    fixture.node.sh("while kill -CONT $(cat /run/repair.pid); do sleep 0.05; done").success();
    repair.join().unwrap()
}

fn start_sibling(fixture: &Fixture, id: &str) {
    let verb = ["run", "--detach", "--null-io"];
    fixture.node.container(&verb, &[], &fixture.sibling, id, &["/bin/sleep", "600"]).success();
}

fn paths(changes: &Value) -> Vec<&str> {
    changes["steps"].as_array().unwrap().iter().map(|step| step["path"].as_str().unwrap()).collect()
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_container_that_starts_after_the_scan_is_respected() {
    let (mut fixture, id) = (Fixture::new(Setup::new("overlayfs")), unique());
    fixture.damage(&fixture.snapshots(), TWO_LAYERS);
    // The first folder that a repair makes is for staging.
    let repair = repair_paused_at(&mut fixture, "mkdirat", |fixture| start_sibling(fixture, &id))
        .finds(&["file-modified /etc/motd"])
        .says(&format!("because it is under container k8s.io/{id}"));
    assert_eq!(paths(&repair.json()["repair"]), ["/usr/bin/entry"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_container_that_starts_during_the_writing_is_listed() {
    let (mut fixture, id) = (Fixture::new(Setup::new("overlayfs")), unique());
    fixture.damage(&fixture.snapshots(), "flip $BASE/etc/motd 0");
    let repair = repair_paused_at(&mut fixture, "linkat", |fixture| start_sibling(fixture, &id));
    assert_eq!(repair.finds(&[]).json()["repair"]["recreate"][0]["id"], id);
}

fn what_was_done_is_reported(signal: Option<&str>, cause: &str) {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), TWO_LAYERS);
    let stopped = repair_paused_at(&mut fixture, "linkat", |fixture| match signal {
        Some(signal) => {
            fixture.node.sh(&format!("kill -{signal} $(cat /run/repair.pid)")).success();
        }
        None => fixture.node.stop(),
    });
    let stopped = stopped.exits(2).says(cause).says("the repair had carried out").json();
    let done = paths(&stopped["repair"]);
    assert!(!done.is_empty());
    let folder = stopped["repair"]["quarantine"].as_str().unwrap();
    let list = fs::read_to_string(format!("{folder}/list.jsonl")).unwrap();
    assert_eq!(list.lines().count(), done.len());

    let rest = fixture.node.repair(&["--apply"]).finds(&[]).json();
    let mut all = [done, paths(&rest["repair"])].concat();
    all.sort_unstable();
    assert_eq!(all, ["/etc/motd", "/usr/bin/entry"]);
}

root_tests!(what_was_done_is_reported {
    sigint: Some("INT"), "cancelled";
    sigterm: Some("TERM"), "cancelled";
    daemon_stops: None, "containerd";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_full_quarantine_lists_only_whole_files() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let small =
        "mkdir $ROOT/imgverify-quarantine /run/small; mount -t tmpfs -o size=2M tmpfs /run/small
        mount --bind /run/small $ROOT/imgverify-quarantine";
    fixture.node.sh(small).success();
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/etc/motd 0; flip $MIDDLE/opt/big 1");
    // The room is lost after the plan.
    let shrink = |fixture: &mut Fixture| {
        fixture.node.sh("mount -o remount,size=256k /run/small").success();
    };
    repair_paused_at(&mut fixture, "mkdirat", shrink)
        .exits(2)
        .says("free some space")
        .says("had carried out 1 step, and what it displaced is in ")
        .says("/fs/etc/motd");
    let node = &fixture.node;
    let kept = node.sh("cd /run/small/*; ls; grep -c . list.jsonl; cat 000001").success();
    assert_eq!(kept.stdout, "000001\nlist.jsonl\n1\niowdy");
    node.verify(&[]).finds(&["file-modified /opt/big"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_lock_is_held_during_the_scan() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), TWO_LAYERS);
    // The comparison of a snapshot is the first to list xattrs.
    let first = repair_paused_at(&mut fixture, "flistxattr", |fixture| {
        fixture.node.repair(&["--apply"]).exits(2).says("another repair is running");
    });
    assert_eq!(paths(&first.finds(&[]).json()["repair"]).len(), 2);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_plan_that_another_repair_has_overtaken_is_made_again() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), TWO_LAYERS);
    let node = Node::connect(&fixture.node.socket).unwrap();
    let plan = || node.plan_repair(&Options::default()).unwrap();
    let (first, second) = (plan(), plan());
    assert_eq!(second.steps().len(), 2);
    assert_eq!(first.apply().unwrap().steps.len(), 2);
    let second = second.apply().unwrap();
    assert_eq!((second.steps.len(), second.quarantine), (0, None));
    assert!(second.report.is_ok());
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_container_that_has_the_image_as_a_volume_is_respected() {
    let (fixture, id) = (Fixture::new(Setup::new("overlayfs")), unique());
    let node = &fixture.node;
    fixture.damage(&fixture.snapshots(), "flip $TOP/usr/bin/entry 0");
    node.sh("mkdir /run/volume").success();
    node.ctr(&["images", "mount", &fixture.app.name, "/run/volume"]).success();
    let mount = "--mount=type=bind,src=/run/volume/usr,dst=/volume,options=rbind:ro";
    node.container(&["run", "-d", "--null-io"], &[mount], &fixture.sibling, &id, &["sleep", "600"])
        .success();

    for options in [&[][..], &["--apply"]] {
        let left = node.repair(options).finds(&["file-modified /usr/bin/entry"]);
        left.says(&format!("because it is under container k8s.io/{id}"));
    }
    let forced = node.repair(&["--apply", "--force"]).finds(&[]).json();
    assert_eq!(forced["repair"]["recreate"][0]["id"], id);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_container_that_the_daemon_does_not_list_is_respected() {
    let (mut fixture, id) = (Fixture::new(Setup::new("overlayfs")), unique());
    start_sibling(&fixture, &id);
    fixture.damage(&fixture.snapshots(), "flip $BASE/etc/motd 0");
    // containerd 2.3 leaves out a task whose shim is slow. Every release leaves out one whose
    // bundle it has not seen at its start.
    let bundles = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
    let node = &mut fixture.node;
    node.stop();
    node.sh(&format!("mv {bundles} /run/aside")).success();
    node.start();
    node.sh(&format!("mv -T /run/aside {bundles}")).success();
    assert_eq!(node.ctr(&["tasks", "ls", "-q"]).success().stdout, "");
    node.repair(&["--apply"])
        .finds(&["file-modified /etc/motd"])
        .says(&format!("because it is under container k8s.io/{id}"));
}
