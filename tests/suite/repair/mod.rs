//! What a repair promises beyond mending: nothing lost, nothing made worse, nothing out of bounds.

mod accepted;
mod batches;
pub mod boot;
mod docker;
mod links;
mod live;
mod neighbours;
mod plans;
mod reclaim;
mod records;
pub mod space;
mod store;
mod unattended;

use serde_json::{Value, json};
use std::path::PathBuf;

use testkit::{Archive, Image, Layer, Node, Setup, programs::tiny_base};

use crate::{
    node::faults::{FAULTS, Fixture},
    root_tests,
};

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_is_displaced_is_kept_and_listed() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    // The second is on another filesystem.
    for options in [&[][..], &["--quarantine", "/run/evidence"]] {
        let outside = "mkdir -p /run/outside; echo safe >/run/outside/key; rm -r $MIDDLE/opt/private; ln -s /run/outside $MIDDLE/opt/private";
        fixture.damage(&snapshots, &format!("echo evidence >$TOP/usr/bin/entry; mkdir $TOP/dir; echo planted >$TOP/dir/file; chmod 600 $MIDDLE/opt/big; {outside}"));
        let plan = node.repair(options).exits(1).json()["plan"]["steps"].clone();
        let entry =
            plan.as_array().unwrap().iter().find(|step| step["path"] == "/usr/bin/entry").unwrap();
        assert_eq!(
            (&entry["action"], &entry["images"]),
            (&json!("restore"), &json!([fixture.app.id()]))
        );
        assert!(entry["source"].as_str().unwrap().contains(&fixture.app.blob_digest(2)[..19]));

        let done =
            node.repair(&[options, &["--apply"]].concat()).finds(&[]).json()["repair"].clone();
        assert_eq!(done["steps"], plan);
        let folder = done["quarantine"].as_str().unwrap();
        let list = node
            .sh(&format!("[ $(stat -c %a {folder}) = 700 ]; cat {folder}/list.jsonl"))
            .success()
            .stdout;
        let lines: Vec<Value> =
            list.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let line = |path: &str| lines.iter().find(|line| line["path"] == path).unwrap();
        let kept = |path: &str| format!("{folder}/{}", line(path)["kept"].as_str().unwrap());
        let contents = node.sh(&format!(
            "cat {} {}/file /run/outside/key; readlink {}",
            kept("/usr/bin/entry"),
            kept("/dir"),
            kept("/opt/private")
        ));
        assert_eq!(contents.success().stdout, "evidence\nplanted\nsafe\n/run/outside\n");
        assert_eq!(line("/opt/big")["mode"], "0600");
    }
    node.sh(&format!("[ $(stat -c %Y {:?}/usr/bin/entry) = 1700000000 ]", snapshots[2])).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn with_no_good_source_nothing_is_touched() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let manifest =
        fixture.node.ctr(&["images", "ls", "name==example.test/other:v1"]).success().stdout;
    let manifest = fixture
        .node
        .blob(manifest.split_whitespace().find(|word| word.starts_with("sha256:")).unwrap());
    fixture.damage(
        &fixture.snapshots(),
        &format!(
            "flip $BLOB 99; flip $MIDDLE/opt/big 1; rm -r $MIDDLE/opt/private; rm {manifest:?}"
        ),
    );
    fixture.node.stop();
    let before = fixture.fingerprint(&fixture.node.root);
    fixture
        .node
        .repair(&["--apply"])
        .exits(1)
        .says("get the archive that example.test/app:v1 came from");
    assert_eq!(fixture.fingerprint(&fixture.node.root), before);
    fixture.node.repair(&["--apply", "--against", fixture.archive()]).finds(&[]);
}

fn a_running_container_needs_force(stopped: bool) {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let (snapshots, id) = (fixture.snapshots(), testkit::node::unique());
    fixture
        .node
        .container(
            &["run", "--detach", "--null-io"],
            &[],
            &fixture.sibling,
            &id,
            &["/bin/sleep", "600"],
        )
        .success();
    fixture.node.container(&["containers", "create"], &[], &fixture.app, "idle", &[]).success();
    if stopped {
        fixture.node.stop();
    }
    fixture.damage(&snapshots, "flip $BASE/etc/motd 0; rm $TOP/usr/bin/entry");
    fixture
        .node
        .repair(&["--apply"])
        .finds(&["file-modified /etc/motd"])
        .says(&format!("because it is under container k8s.io/{id}"));
    assert_eq!(
        fixture.node.repair(&["--apply", "--force"]).finds(&[]).json()["repair"]["recreate"][0]["id"],
        id
    );
}

root_tests!(a_running_container_needs_force { live: false; stopped: true; });

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_second_repair_or_a_full_disk_stops_it_cleanly() {
    let before = "mkdir $ROOT; mount -t tmpfs -o size=16M tmpfs $ROOT".into();
    let fixture = Fixture::new(Setup { before, ..Setup::new("native") });
    let node = &fixture.node;
    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 1; flip $TOP/opt/big 2");
    node.sh(&format!("flock $ROOT imgverify repair --apply --address {:?}", node.socket))
        .exits(2)
        .says("another repair is running");
    node.sh("cat /dev/zero >$ROOT/filler").exits(1);
    node.repair(&["--apply"]).finds(&["file-modified /opt/big"]).says("free some space");
    node.sh("rm $ROOT/filler").success();
    node.verify(&[]).finds(&["file-modified /opt/big"]);
    assert_eq!(
        node.repair(&["--apply"]).finds(&[]).json()["repair"]["steps"].as_array().unwrap().len(),
        2
    );
}

fn a_killed_repair_of_many_faults_is_finished_by_the_next(snapshotter: &'static str) {
    let fixture = Fixture::new(Setup::new(snapshotter));
    let (node, snapshots, mut random) =
        (&fixture.node, fixture.snapshots(), fastrand::Rng::with_seed(6));
    let faults: Vec<_> =
        FAULTS.iter().filter(|fault| !fault.layered || snapshotter != "native").collect();
    let mut kills = 0;
    for _ in 0..12 {
        // One fault may take away what the next would change.
        let script: Vec<_> = (0..5)
            .map(|_| format!("({}) || true", faults[random.usize(..faults.len())].script))
            .collect();
        fixture.damage(&snapshots, &script.join("\n"));
        let verify = || node.verify(&["--against", fixture.archive()]).summary();
        let before = verify();

        // The kill comes at a random one of the calls that change something, whatever the machine's speed.
        let call = ["fsync", "renameat", "linkat", "fchmod", "fdatasync"][random.usize(..5)];
        let strace = format!(
            "strace -f -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={}",
            random.usize(1..6)
        );
        println!("{script:#?}\n{strace}");
        let ended = node.sh(&format!(
            "{strace} imgverify repair --apply --address {:?} --against {} >&2 || echo $?",
            node.socket,
            fixture.archive()
        ));
        // A repair of few faults may end before it has made that many calls.
        match ended.stdout.as_str() {
            "137\n" => kills += 1,
            "" => {}
            _ => panic!("{ended:?}"),
        }
        let paths = |findings: &[String]| {
            findings
                .iter()
                .map(|line| line.rsplit(' ').next().unwrap().to_owned())
                .collect::<Vec<_>>()
        };
        let mut after = verify();
        // The staging folder that the kill may have left.
        after.retain(|line| line != "note:leftover");
        assert!(
            paths(&after).iter().all(|path| paths(&before).contains(path)),
            "{before:?} became {after:?}"
        );
        node.repair(&["--apply", "--against", fixture.archive()]).finds(&[]);
        node.run(&fixture.app, &[]).success().says("started");
    }
    assert!(kills >= 8, "only {kills} of 12 repairs were killed");
}

root_tests!(a_killed_repair_of_many_faults_is_finished_by_the_next {
    overlayfs: "overlayfs";
    fuse: "fuse-overlayfs";
    native: "native";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_immutable_file_does_not_stop_the_rest() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let redirect = "setfattr -n trusted.overlay.redirect -v /cache $MIDDLE/etc";
    fixture
        .damage(&snapshots, &format!("{redirect}; flip $BASE/etc/motd 0; : >$TOP/usr/bin/entry"));
    let damage = ["file-modified /etc/motd", "file-metadata /etc", "file-modified /usr/bin/entry"];
    node.repair(&["--apply", "--output", "/absent/report"]).exits(2);
    node.verify(&[]).finds(&damage);

    fixture.damage(&snapshots, "chattr +i $BASE/etc/motd");
    let repair = node.repair(&["--apply"]);
    fixture.damage(&snapshots, "chattr -i $BASE/etc/motd");
    let repair = repair.finds(&damage[..1]).says("chattr").json();
    assert_eq!(repair["repair"]["steps"].as_array().unwrap().len(), 2);
    node.repair(&["--apply"]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_rebuilt_snapshot_inherits_as_the_first_did() {
    let node = Setup::new("overlayfs").start();
    // A default ACL that gives user 1000 all rights.
    let entries = [(1, 7, !0), (2, 7, 1000), (4, 5, !0), (16, 7, !0), (32, 5, !0)];
    let entry = |(tag, rights, id): (u32, u32, u32)| [tag | rights << 16, id];
    let acl = [2].into_iter().chain(entries.into_iter().flat_map(entry)).flat_map(u32::to_le_bytes);
    let layer = Layer::new()
        .dir("shared")
        .xattr("system.posix_acl_default", Vec::from_iter(acl))
        .dir("shared/below")
        .file("shared/below/file", "a")
        .dir("group")
        .mode(0o2775)
        .owner(0, 50)
        .file("group/implicit/file", "b");
    node.import(
        &Archive::oci(&[&Image::new("a").layer(&tiny_base()).layer(&layer).command(&["true"])]),
        &[],
    );
    let snapshot = node.snapshot_with("shared/below/file");
    let rights =
        || node.sh(&format!("cd {snapshot:?}; find * | sort | xargs getfacl -n")).success().stdout;
    let before = rights();
    std::fs::remove_dir_all(&snapshot).unwrap();
    node.repair(&["--apply"]).finds(&[]);
    assert_eq!(rights(), before);
}

/// Imports an image with `count` files, from `data/0` on, that hold `text`. Gives their snapshot.
fn import_many_files(node: &Node, count: usize, text: &str) -> PathBuf {
    let mut layer = Layer::new().dir("data");
    for number in 0..count {
        layer = layer.file(format!("data/{number}"), text);
    }
    let image = Image::new("many").layer(&tiny_base()).layer(&layer).command(&["true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    node.snapshot_with("data/0")
}
