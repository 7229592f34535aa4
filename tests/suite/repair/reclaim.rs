//! `repair --reclaim`, and the store's disk by holder. Each leak is made with the real containerd.

use std::{
    process::{Child, Stdio},
    sync::atomic::{AtomicBool, Ordering},
};

use serde_json::Value;
use testkit::{
    Archive, Image, Layer, Node, Ran, Setup, image::digest, programs::tiny_base, run::wait_for,
};

use super::space::{EXT4, TMPFS, XFS};
use crate::{node::faults::Fixture, root_tests};

const MIB: u64 = 1 << 20;
const CONTENT: &str = "$ROOT/io.containerd.content.v1.content";

/// An image with a layer of its own of 1 MiB.
fn image(name: &str) -> Image {
    let layer = Layer::new().file(name, vec![b'x'; MIB as usize]);
    Image::new(name).layer(&tiny_base()).layer(&layer).command(&["/bin/true"])
}

/// What an import leaves if it is killed before it names its image: a lease on blobs and snapshots.
fn lease_an_image(node: &Node, lease: &str, expiry: &str) {
    let image = image(lease);
    node.import(&Archive::oci(&[&image]), &[]);
    let (blob, snapshot) = (image.blob_digest(1), image.chain_id(1));
    let label = |label| {
        node.ctr(&["content", "label", &blob, label]).success();
        node.ctr(&["snapshots", "label", &snapshot, label]).success();
    };
    // The lease comes after the last removal, so that no collection sees it expire.
    label("containerd.io/gc.root=test");
    node.ctr(&["images", "rm", "--sync", &image.name]).success();
    node.ctr(&["leases", "create", "--id", lease, "--expires", expiry]).success();
    node.add_to_lease(lease, "content", &blob);
    node.add_to_lease(lease, &format!("snapshots/{}", node.setup.snapshotter), &snapshot);
    label("containerd.io/gc.root=");
}

/// A directory and a blob of 1 MiB each, as a crash leaves them.
fn leak_files(node: &Node) {
    let snapshots = node.snapshotter_root().join("snapshots");
    Ran::of(&mut node.beside_daemon(&format!(
        "mkdir -p {snapshots:?}/new-123/fs; head -c 1M /dev/urandom >{snapshots:?}/new-123/fs/file
        head -c 1M /dev/urandom >$ROOT/blob; mv $ROOT/blob {CONTENT}/blobs/sha256/$(sha256sum <$ROOT/blob | cut -c-64)"
    )))
    .success();
}

/// Whole mebibytes, as bytes and as reclaimable bytes.
fn held(report: &Ran, holder: &str) -> (u64, u64) {
    let disk = report.json()["disk"].as_array().cloned().unwrap();
    let used = disk.iter().find(|used| used["holder"] == holder).unwrap();
    (used["bytes"].as_u64().unwrap() / MIB, used["reclaimable"].as_u64().unwrap() / MIB)
}

fn reclaimed(changes: &Value) -> u64 {
    let steps = changes["steps"].as_array().unwrap().iter();
    let steps = steps.filter(|step| step["action"] == "reclaim");
    steps.map(|step| step["bytes_freed"].as_u64().unwrap()).sum::<u64>() / MIB
}

fn size_of_store(node: &Node) -> u64 {
    let script = format!("du -scB1 $ROOT {:?} | tail -1 | cut -f1", node.snapshotter_root());
    node.sh(&script).success().stdout.trim().parse().unwrap()
}

/// Runs the command at the end of the advice whose problem has `words`.
fn follow(node: &Node, report: &Ran, words: &str) {
    let advice = report.json()["repair"]["advice"].as_array().cloned().unwrap();
    let found = advice.iter().find(|own| own["problem"].as_str().unwrap().contains(words));
    let step = found.unwrap_or_else(|| panic!("no {words} in {advice:#?}"))["steps"][0].clone();
    Ran::of(&mut node.beside_daemon(step.as_str().unwrap().rsplit_once(": ").unwrap().1)).success();
}

fn each_leak_is_named_and_freed(setup: Setup) {
    let Fixture { node, app, other, .. } = &Fixture::new(setup);
    node.container(&["containers", "create"], &[], other, "kept", &[]).success();
    lease_an_image(node, "forever", "0");
    lease_an_image(node, "killed", "24h");
    node.unfinished_download(&digest("a"), 9 * MIB as usize, &testkit::image::gzip(b"")[..4]);
    lease_an_image(node, "expired", "1ms");
    leak_files(node);
    let home = node.snapshotter_root();
    let folders = format!(
        "{home:?}/imgverify-staging {home:?}/unrecorded.AbC123 $ROOT/imgverify-quarantine/1"
    );
    Ran::of(&mut node.beside_daemon(&format!(
        "for folder in {folders}; do mkdir -p $folder; head -c 1M /dev/urandom >$folder/file; done"
    )))
    .success();

    let report = node.verify(&[]).success().says("lease k8s.io/killed");
    assert_eq!(held(&report, "leases"), (6, 2));
    assert_eq!(held(&report, "no-record"), (3, 3));
    assert_eq!(held(&report, "quarantine"), (2, 0));
    let before = size_of_store(node);
    let disk = report.json()["disk"].as_array().cloned().unwrap();
    let counted: u64 = disk.iter().map(|used| used["bytes"].as_u64().unwrap()).sum();
    assert!(counted.abs_diff(before) < MIB, "{counted} of {before}");
    let address = node.socket.to_str().unwrap();
    node.imgverify(&["node", "--address", address, "--verbose"]).says("HELD BY");
    node.imgverify(&["node", "--address", address, "--format", "prometheus"])
        .says(r#"imgverify_disk_bytes{holder="leases"} 6"#);
    node.imgverify(&["repair", "--address", address, "--reclaim"])
        .says("MiB in lease k8s.io/expired")
        .says("--reclaim --apply");
    assert_eq!(size_of_store(node), before);

    let done = node.repair(&["--reclaim", "--apply"]).finds(&[]);
    assert_eq!(reclaimed(&done.json()["repair"]), 5);
    assert!((before - size_of_store(node)).abs_diff(5 * MIB) < MIB / 2);
    assert_eq!([held(&done, "leases"), held(&done, "quarantine")], [(4, 0), (2, 0)]);
    // A download that may be in progress is spared, until nothing has written to it for an hour.
    node.sh(&format!("touch -c -d '-2 hours' {CONTENT}/ingest/*/data; ls {CONTENT}/ingest/*/data"))
        .success();
    let done = node.repair(&["--reclaim", "--apply"]).finds(&[]);
    node.sh(&format!("test -z \"$(ls {CONTENT}/ingest)\"")).success();

    for words in ["k8s.io/forever keeps 2.", "k8s.io/killed keeps 2.", "the quarantine"] {
        follow(node, &done, words);
    }
    let after = node.repair(&["--reclaim"]).finds(&[]);
    assert_eq!(after.json()["plan"]["steps"], serde_json::json!([]));
    for holder in ["leases", "ingests", "no-record", "quarantine"] {
        assert_eq!(held(&after, holder), (0, 0), "{holder}");
    }
    node.ctr(&["containers", "info", "kept"]).success();
    node.run(app, &[]).success().says("started");
    node.run(other, &[]).success();
}

root_tests!(each_leak_is_named_and_freed {
    overlayfs: Setup::new("overlayfs");
    rootless_1_6: Setup { version: "1.6", rootless: true, ..Setup::new("overlayfs") };
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_the_daemon_never_removes_is_freed_once_it_is_stopped() {
    let Fixture { mut node, other, .. } = Fixture::new(Setup::new("native"));
    node.collect_garbage();
    leak_files(&node);
    let root = node.root.to_str().unwrap();
    node.imgverify(&["repair", "--root", root, "--reclaim", "--apply"])
        .says("a containerd is using this store");
    let done = node.repair(&["--reclaim", "--apply"]).says("containerd must be stopped");
    assert_eq!(reclaimed(&done.json()["repair"]), 1);
    node.stop();
    let done = node.repair(&["--reclaim", "--apply"]).finds(&[]);
    assert_eq!(reclaimed(&done.json()["repair"]), 1);
    node.start();
    node.run(&other, &[]).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn nothing_is_freed_that_may_be_the_last_copy() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let top = fixture.snapshots()[2].parent().unwrap().to_owned();
    let node = &mut fixture.node;
    node.collect_garbage();
    let files = |node: &Node| node.sh("find $ROOT/*/{blobs,snapshots} -type f | sort").stdout;
    let refuses = |node: &Node, options: &[&str], why: &str| {
        let before = files(node);
        let done = node.repair(&[&["--reclaim", "--apply"], options].concat()).says(why);
        assert_eq!(reclaimed(&done.json()["repair"]), 0);
        assert_eq!(files(node), before);
    };
    leak_files(node);
    node.ctr(&["namespaces", "create", "other"]).success();
    refuses(node, &["--namespace", "other"], "only a part of it was checked");

    // A directory with no record may be the one that a snapshot has lost.
    node.sh(&format!("mv {top:?} {top:?}.moved")).success();
    refuses(node, &["--allow", "snapshot-missing"], "may be the good copy");
    node.sh(&format!("mv {top:?}.moved {top:?}")).success();

    node.kill();
    node.sh("rm $ROOT/io.containerd.metadata.v1.bolt/meta.db").success();
    node.start();
    refuses(node, &[], "the databases are not sound");
    refuses(node, &["--allow", "metadata-corrupt"], "the databases are not sound");
}

/// A node with one image, whose top layer's blob nothing refers to any more.
fn with_unreferenced_layer(options: &[&str]) -> (Node, Image) {
    let (node, image) = (Setup::new("overlayfs").start(), image("app"));
    node.import(&Archive::oci(&[&image]), options);
    node.collect_garbage();
    let manifest = node.ctr(&["images", "ls"]).stdout;
    let manifest = manifest.split(' ').find(|word| word.starts_with("sha256:")).unwrap();
    node.ctr(&["content", "label", manifest, "containerd.io/gc.ref.content.l.1="]).success();
    (node, image)
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_layer_is_compared_before_its_blob_is_freed() {
    let (node, image) = with_unreferenced_layer(&[]);
    let cache = ["--cache", "/run/cache"];
    node.verify(&cache).finds(&[]);
    node.sh(&format!("printf y 1<>{:?}/app", node.snapshot_with("app"))).success();
    node.repair(&[&cache[..], &["--new", "--reclaim", "--apply"]].concat()).success();
    assert!(!node.blob(&image.blob_digest(1)).exists());
    node.verify(&cache).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn no_collection_is_started_that_would_cost_an_image() {
    let (node, image) = with_unreferenced_layer(&["--no-unpack"]);
    node.repair(&["--reclaim", "--apply"]).says(&format!("which {} needs", image.name));
    node.verify(&[]).finds(&[]);

    node.import(&Archive::oci(&[&image]), &[]);
    node.collect_garbage();
    let expired = "containerd.io/gc.expire=2020-01-01T00:00:00Z";
    node.ctr(&["images", "label", &image.name, expired]).success();
    leak_files(&node);
    node.repair(&["--reclaim", "--apply"]).says("which has expired");
    node.ctr(&["images", "ls", "-q"]).says(&image.name);
    node.collect_garbage();
    assert_eq!(node.ctr(&["images", "ls", "-q"]).stdout, "");
}

fn it_works_with_no_byte_free(before: &str) {
    let node = Setup { before: before.into(), ..Setup::new("overlayfs") }.start();
    let image = image("app");
    node.import(&Archive::oci(&[&image]), &[]);
    let fill = "fallocate -l $(($(stat -f -c '%a * %S' $ROOT) * 9 / 10)) $ROOT/filler$RANDOM
        for _ in 1 2; do ! cat /dev/zero >>$ROOT/rest; sync -f $ROOT; done
        while echo >$ROOT/small$((++count)); do :; done";

    lease_an_image(&node, "expired", "1ms");
    node.sh(fill).success();
    let report = node.verify(&[]).exits(1).says("--reclaim");
    assert_eq!(report.finding("disk-low")["severity"], "error");
    let done = node.repair(&["--reclaim", "--apply"]).success();
    assert_eq!(reclaimed(&done.json()["repair"]), 2);

    node.sh("rm -f $ROOT/rest $ROOT/filler* $ROOT/small*; sync -f $ROOT").success();
    leak_files(&node);
    node.sh(fill).success();
    node.repair(&["--reclaim"]).says("2.0 MiB is in 1 image").says("/OTHER-DISK/k8s.io.tar");
    let done = node.repair(&["--reclaim", "--apply"]).success();
    assert_eq!(reclaimed(&done.json()["repair"]), 2);
    assert_eq!(node.sh(&format!("ls {CONTENT}/ingest")).success().stdout, "");
    node.run(&image, &[]).success();
}

root_tests!(it_works_with_no_byte_free {
    tmpfs: TMPFS;
    ext4: &EXT4.replace("-q", "-q -m 0");
    xfs: XFS;
});

/// Begins to import an image, and stands in the middle of a layer until there is a file /run/go.
/// The layer's download looks two hours old.
fn stall_an_import(node: &Node) -> (Image, Child) {
    let image = image("stalled").layer(&Layer::new().file("big", vec![b'y'; 3 << 20]));
    let archive = Archive::docker(&[&image]).save(node.folder(), "stalled.tar");
    let script = format!(
        "{{ head -c 3M {archive:?}; until [ -e /run/go ]; do sleep 0.1; done; tail -c +3145729 {archive:?}; }} |
        ctr -a {:?} -n k8s.io images import --local - & echo $! >/run/import.pid; wait $!",
        node.socket
    );
    let import = node.command(&script).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let find = format!("cd {CONTENT}/ingest/*; test $(cat total) -gt 3000000; test -s data");
    wait_for("the download", || node.sh(&find).status == 0);
    node.sh(&format!("touch -c -d '-2 hours' {CONTENT}/ingest/*/data")).success();
    (image, import)
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_a_killed_import_leaves_is_freed() {
    let node = Setup::new("overlayfs").start();
    let first = image("first");
    node.import(&Archive::oci(&[&first]), &[]);
    let before = size_of_store(&node);
    let (_, mut import) = stall_an_import(&node);
    node.sh("kill -KILL $(cat /run/import.pid); touch /run/go").success();
    assert!(!import.wait().unwrap().success());
    wait_for("its writer to be closed", || {
        node.sh(&format!("touch -c -d '-2 hours' {CONTENT}/ingest/*/data")).success();
        held(&node.verify(&["--quick"]), "ingests").1 > 0
    });
    let done = node.repair(&["--reclaim", "--apply"]).finds(&[]);
    assert!(reclaimed(&done.json()["repair"]) > 0);
    follow(&node, &done, "for a pull or an import");
    assert!(size_of_store(&node) < before + MIB / 2);
    node.run(&first, &[]).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn reclaiming_during_imports_harms_none() {
    let node = Setup::new("overlayfs").start();
    node.import(&Archive::oci(&[&image("first")]), &[]);
    let (stalled, mut import) = stall_an_import(&node);
    let plan = node.repair(&["--reclaim"]).says("for a pull or an import");
    assert_eq!(held(&plan, "ingests").1, 0);

    let images: Vec<_> = (0..6).map(|number| image(&format!("app{number}"))).collect();
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let reclaiming = scope.spawn(|| {
            loop {
                leak_files(&node);
                node.repair(&["--reclaim", "--apply", "--no-direct"]).says(r#""reclaim""#);
                if has_ended.load(Ordering::Relaxed) {
                    break;
                }
            }
        });
        let save = |image| Archive::oci(&[image]).save(node.folder(), "next.tar");
        let imports: Vec<_> = images.iter().map(|own| node.import_file(&save(own), &[])).collect();
        has_ended.store(true, Ordering::Relaxed);
        reclaiming.join().unwrap();
        assert!(imports.iter().all(|ran| ran.status == 0), "{imports:?}");
    });
    node.sh("touch /run/go").success();
    assert!(import.wait().unwrap().success());
    node.collect_garbage();
    assert_eq!(node.verify(&[]).finds(&[]).json()["totals"]["images"], 8);
    node.run(&stalled, &[]).success();
    node.run(&images[5], &[]).success();
}
