//! What a scan makes of a node after a power cut, under its own limits, and when it is given a pod.

use serde_json::{Value, json};
use testkit::{Archive, Image, Layer, Setup, programs::tiny_base};

use crate::{node::faults::Fixture, root_tests};

fn pods(finding: &Value) -> Vec<&str> {
    let containers = finding["containers"].as_array().into_iter().flatten();
    let mut pods: Vec<_> = containers.filter_map(|container| container["pod"].as_str()).collect();
    pods.sort_unstable();
    pods
}

fn without_layers(snapshotter: &'static str) -> Fixture {
    let fixture = Fixture::imported(Setup::new(snapshotter), &["--discard-unpacked-layers"]);
    fixture.node.discard_layers();
    fixture
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_status_file_that_says_running_excuses_nothing() {
    let mut fixture = without_layers("overlayfs");
    let running = json!({"CreatedAt": 1, "StartedAt": 2, "Pid": 1});
    fixture.node.pod_container("web", 0, &fixture.app, &[], running);
    // The bytes stay, so that only the start check can tell.
    fixture.damage(&fixture.snapshots(), "head -c 23 /dev/zero >$TOP/usr/bin/entry");
    let broken = "entrypoint-format /usr/bin/entry";
    fixture.node.verify(&["--quick"]).finds(&[broken]);
    fixture.node.stop();
    let report = fixture.node.verify(&["--quick"]).finds(&[broken]);
    assert_eq!(pods(&report.finding("entrypoint-format")), ["web"]);
    fixture.node.verify(&[]).finds(&[broken, "warning:layer-discarded"]);
}

fn a_lack_of_descriptors_is_never_damage(snapshotter: &'static str) {
    let mut fixture = Fixture::new(Setup::new(snapshotter));
    let many = |layer: Layer, number| layer.file(format!("d{}/e/f{number}", number % 7), "bytes");
    let images: Vec<_> = (0..8)
        .map(|image| (0..200).fold(tiny_base().file("own", [image]), many))
        .enumerate()
        .map(|(number, layer)| {
            Image::new(&format!("many{number}")).layer(&layer).command(&["/bin/true"])
        })
        .collect();
    fixture.node.import(&Archive::oci(&Vec::from_iter(&images)), &[]);
    fixture.node.stop();

    let node = &fixture.node;
    let mut statuses = Vec::new();
    for limit in [7, 8, 9, 10, 12, 14, 17, 20, 64] {
        let options = "--root $ROOT --jobs 8 --format json";
        let ran = node.sh(&format!("ulimit -n {limit}; imgverify repair {options}"));
        if ran.status != 2 {
            assert_eq!(ran.json()["plan"]["steps"], json!([]), "{limit}: {ran:?}");
            let mut findings = ran.summary();
            findings.retain(|finding| !finding.starts_with("warning:unverified"));
            assert_eq!(findings, [""; 0], "{limit}: {ran:?}");
        }
        statuses.push(ran.status);
    }
    assert!(statuses.contains(&3) && statuses.ends_with(&[0]), "{statuses:?}");
}

root_tests!(a_lack_of_descriptors_is_never_damage { overlayfs: "overlayfs"; native: "native"; });

#[test]
#[ignore = "needs root: run scripts/test"]
fn each_locked_native_snapshot_gets_its_own_chmod() {
    let fixture = Fixture::new(Setup::new("native"));
    let node = &fixture.node;
    let second = Image::new("second").layer(&tiny_base().file("second", "2"));
    node.import(&Archive::oci(&[&second.user("1000").command(&["/bin/true"])]), &[]);
    let tops = ["usr/bin/entry", "second"].map(|path| node.snapshot_with(path));
    node.sh(&format!("chmod 750 {:?} {:?}", tops[0], tops[1])).success();
    for finding in node.verify(&[]).finds(&["rootfs-locked"; 2]).findings() {
        node.sh(finding["fix"].as_str().unwrap()).success();
    }
    node.verify(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn emptied_files_are_an_error_even_with_no_layer_to_compare() {
    let fixture = without_layers("overlayfs");
    let node = &fixture.node;
    node.pod_container("web", 0, &fixture.app, &[], json!({}));
    node.pod_container("bystander", 0, &fixture.other, &[], json!({}));
    fixture.damage(&fixture.snapshots(), "truncate -s0 $MIDDLE/opt/{ping,one}");

    node.verify(&["--allow", "layer-discarded"])
        .finds(&["snapshot-shrunk", "note:layer-discarded"]);
    let report = node.verify(&["--quick"]).finds(&["snapshot-shrunk"]);
    let finding = report.says("2 empty files: /opt/ping, /opt/one").finding("snapshot-shrunk");
    assert_eq!((pods(&finding), &finding["origin"]), (vec!["web"], &json!("node")));
    node.repair(&[]).exits(1).says("--against ARCHIVE");
    node.repair(&["--against", fixture.archive(), "--apply"]).finds(&[]);
    node.verify(&["--quick"]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_moved_store_is_quiet_until_it_loses_more_than_a_move_explains() {
    let mut node = Setup::new("overlayfs").start();
    let layer = tiny_base().file("lib/__init__.py", "").file("zeros", vec![0; 1 << 20]);
    let image = Image::new("app").layer(&layer).command(&["/bin/true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    node.stop();
    // On tmpfs a directory takes no block, and a hole stands in for compression. The pause makes
    // the copy younger than the commit.
    let copy = "sleep 1.1; mkdir /run/moved; mount -t tmpfs none /run/moved
        cp -a --sparse=always $ROOT/. /run/moved";
    node.sh(copy).success();
    let quick = || node.sh("imgverify node --quick --root /run/moved --format json");
    quick().finds(&[]);
    node.sh("truncate -s0 /run/moved/*overlayfs/snapshots/1/fs/zeros").success();
    quick().finds(&["snapshot-shrunk"]).says("/zeros");
}

fn snapshots_that_no_image_has_are_checked_and_mended(snapshotter: &'static str) {
    let mut fixture = Fixture::new(Setup::new(snapshotter));
    let snapshots = fixture.snapshots();
    let (app, sibling, other) = (&fixture.app, &fixture.sibling, &fixture.other);
    // As an import leaves them that is cut off before it writes its image records.
    let keep = "containerd.io/gc.root=kept";
    fixture
        .node
        .ctr(&["snapshots", "--snapshotter", snapshotter, "label", &app.chain_id(2), keep])
        .success();
    fixture.node.collect_garbage();
    let listed = fixture.node.ctr(&["content", "ls", "-q"]).success().stdout;
    for blob in listed.lines() {
        fixture.node.ctr(&["content", "label", blob, keep]).success();
    }
    fixture.node.ctr(&["images", "rm", "--sync", &app.name, &sibling.name, &other.name]).success();
    fixture.node.stop();

    let node = &fixture.node;
    assert_eq!(node.verify(&[]).finds(&[]).json()["totals"]["snapshots"], 4);
    fixture.damage(&snapshots, "truncate -s0 $MIDDLE/opt/big $TOP/usr/bin/entry");
    let emptied = ["file-modified /opt/big", "file-modified /usr/bin/entry"];
    node.verify(&[]).finds(&emptied);
    node.repair(&["--apply"]).finds(&[]);

    // With the blobs gone too, an archive tells which layers they are.
    fixture.damage(
        &snapshots,
        "truncate -s0 $MIDDLE/opt/big $TOP/usr/bin/entry $ROOT/*.content/blobs/sha256/*",
    );
    node.verify(&["--against", fixture.archive()]).finds(&emptied);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_emptied_snapshot_whose_layer_is_not_known_is_an_error() {
    let fixture = without_layers("overlayfs");
    let (node, snapshots, top) = (&fixture.node, fixture.snapshots(), fixture.app.chain_id(2));
    node.ctr(&["snapshots", "label", &top, "containerd.io/gc.root=kept"]).success();
    node.ctr(&["images", "rm", "--sync", &fixture.app.name]).success();
    node.verify(&["--quick"]).finds(&[]);

    fixture.damage(&snapshots, "truncate -s0 $TOP/usr/bin/entry");
    let report = node.verify(&["--quick"]).finds(&["snapshot-shrunk"]);
    report.says("empty files: /usr/bin/entry").says(&format!("rm {top}"));
    node.repair(&["--against", fixture.archive(), "--apply"]).finds(&[]);
    node.verify(&["--quick"]).finds(&[]);
}

root_tests!(snapshots_that_no_image_has_are_checked_and_mended {
    overlayfs: "overlayfs";
    native: "native";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_pod_selects_its_containers_and_images_and_findings_say_who_is_at_fault() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let Fixture { node, app, sibling, other, .. } = &fixture;
    node.pod_container("web", 0, app, &[], json!({}));
    node.pod_container("job", 0, sibling, &[], json!({}));
    node.pod_container("typo", 0, other, &["--env", "PATH=/none", "--cwd", "/other"], json!({}));
    fixture.damage(&fixture.snapshots(), "flip $BASE/etc/motd 1");

    let (damage, typo) = ("file-modified /etc/motd", "workdir-invalid /other");
    let report = node.verify(&[]).finds(&[damage, typo]);
    for (code, origin, affected) in
        [("file-modified", "node", &["job", "web"][..]), ("workdir-invalid", "workload", &["typo"])]
    {
        let finding = report.finding(code);
        assert_eq!((&finding["origin"], pods(&finding)), (&json!(origin), affected.to_vec()));
    }

    let totals = &node.verify(&["--pod", "default/web"]).finds(&[damage]).json()["totals"];
    assert_eq!((&totals["images"], &totals["containers"]), (&json!(1), &json!(1)));
    node.verify(&["--pod", "typo"]).finds(&[typo]);
    node.verify(&["--pod", "typo", "--pod", "job"]).finds(&[damage, typo]);
    node.verify(&["--pod", "kube-system/web"]).exits(2).says("default/web");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn in_a_pod_that_has_the_host_the_error_suggests_host_root() {
    let node = Setup::new("overlayfs").prepare();
    node.sh("mkdir -p /run/pod && cd /run/pod && mkdir usr proc && mount --rbind /usr usr
        mount -t proc proc proc && ln -s usr/lib usr/lib64 . && cp $(command -v imgverify) .")
        .success();
    let in_pod = || node.sh("chroot /run/pod /imgverify node 2>&1").exits(2).says("no containerd");
    assert!(!in_pod().stdout.contains("--host-root /host"));
    node.sh("mkdir -p /run/pod/host/proc").success();
    in_pod().says("give --host-root /host");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_large_directory_does_not_hide_an_emptied_library() {
    let node = Setup::new("overlayfs").start();
    let mut layer = tiny_base().file("lib/x.so", "x".repeat(9000));
    for number in 0..600 {
        layer = layer.file(format!("lib/a-file-with-a-rather-long-name-{number}"), "x");
    }
    let image = Image::new("app").layer(&layer).command(&["/bin/true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    node.verify(&["--quick"]).finds(&[]);
    node.sh(&format!(": >{:?}/lib/x.so", node.snapshot_with("lib/x.so"))).success();
    node.verify(&["--quick"]).finds(&["snapshot-shrunk"]).says("/lib/x.so");
}
