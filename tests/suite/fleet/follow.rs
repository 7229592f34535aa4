//! `watch` follows the events of a real containerd.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use imgverify::{Cancel, Options, Update};
use serde_json::json;
use testkit::{
    Archive, Image, Layer, Node, Ran, Setup,
    programs::tiny_base,
    registry::{Request, Server, Storage},
    run::wait_for,
};

use super::watch::{DONE, ERRORS, OK, Watch};
use crate::{node::faults::Fixture, root_tests};

const REGISTRY: &str = "127.0.0.1:5000";
const DISCARDS: &str = r#"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "127.0.0.1:5000/first:v1"
cni.conf_dir = "/run/cni"
containerd.discard_unpacked_layers = true
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
"#;

/// Its top layer is its own, and takes 100 kB.
fn image(name: &str) -> Image {
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = (0..100_000).map(|_| random.u8(..)).collect();
    let image = Image::new(name).named(&format!("{REGISTRY}/{name}:v1")).command(&["/bin/true"]);
    image.gzip_layer(&tiny_base()).gzip_layer(&Layer::new().file(name, noise))
}

/// A node that discards its layers, and its registry.
fn discarding(setup: Setup) -> (Node, Server) {
    let before = "mount -t tmpfs -o mode=755 tmpfs /var/lib".into();
    let node = Setup { cri: true, config: DISCARDS.into(), before, ..setup }.start();
    let mut storage = Storage::default();
    for name in ["first", "second", "unseen"] {
        storage = storage.with(&format!("{name}:v1"), &image(name));
    }
    let answer = move |request: &Request| storage.answer(request);
    let registry = Server::start(&node, REGISTRY, None, answer);
    (node, registry)
}

fn pull(node: &Node, name: &str) {
    let image = image(name);
    let mut pulled = Ok(());
    wait_for("CRI", || {
        pulled = node.cri_pull(&image.name, None);
        !pulled.as_ref().is_err_and(|error| error.contains("not initialized"))
    });
    pulled.unwrap();
    node.collect_garbage();
    assert!(!node.blob(&image.blob_digest(1)).exists(), "the node keeps its layers");
}

/// These run the program with the arguments that follow.
const AS_ROOT: &str = "";
const AS_USER: &str = "setpriv --reuid 61000 --regid 61000 --clear-groups";
/// The chart's pod: its own processes and network, a read-only host, and two capabilities.
const IN_POD: &str = r#"unshare -mpnf --kill-child sh -ec '
    mkdir -p /run/host; mount --rbind -o ro / /run/host; mount -t proc proc /proc; mount -t tmpfs tmpfs /tmp
    exec setpriv --bounding-set=-all,+dac_read_search,+sys_admin "$@" --host-root /run/host --read-only-host' -"#;

/// `imgverify node` as the daemon's user, with the default cache, which is in the node's own mounts.
fn verify(node: &Node, options: &str) -> Ran {
    let user = if node.setup.rootless { AS_USER } else { AS_ROOT };
    node.sh(&format!("unset IMGVERIFY_CACHE; {user} imgverify node {options}"))
}

root_tests!(a_node_that_discards_is_verified_with_only_watch {
    containerd_1_6: "1.6", AS_ROOT;
    containerd_1_7_from_a_pod: "1.7", IN_POD;
    containerd_2: "2", AS_ROOT;
    containerd_2_rootless: "2", AS_USER;
});

fn a_node_that_discards_is_verified_with_only_watch(version: &'static str, launcher: &str) {
    let setup = Setup { version, rootless: launcher == AS_USER, ..Setup::new("overlayfs") };
    let (mut node, _registry) = discarding(setup);
    let log = node.folder().join("watch.log");
    // At this rate the blob is gone before its layer is recorded, and `node` has to wait for that.
    let script =
        format!("unset IMGVERIFY_CACHE; exec {launcher} imgverify watch --limit-rate 100K 2>&1");
    let mut watch = node.command(&script).stdout(fs::File::create(&log).unwrap()).spawn().unwrap();
    let logs = |text: &str| wait_for(text, || fs::read_to_string(&log).unwrap().contains(text));
    logs(r#""verdict""#);

    pull(&node, "first");
    verify(&node, "").success();
    logs(&image("first").id());

    node.stop();
    logs("not following containerd's events");
    node.start();
    logs(": following containerd's events");
    pull(&node, "second");
    let report = verify(&node, "--format=json").finds(&[]).json();
    assert_eq!(report["totals"]["snapshots"], 3);

    // In these namespaces the oldest process of that name is the one started above.
    node.sh("kill -TERM $(pgrep -o -x imgverify)").success();
    assert!(watch.wait().unwrap().success());
    pull(&node, "unseen");
    fs::write(node.snapshot_with("second").join("second"), "").unwrap();
    let expected = ["file-modified /second", "warning:layer-discarded"];
    verify(&node, "--format=json").finds(&expected);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_library_follows_by_default() {
    let (node, _registry) = discarding(Setup::new("overlayfs"));
    let (cancel, cache) = (Cancel::default(), node.folder().join("cache"));
    let options = Options::default().cache(&cache).cancel_with(cancel.clone());
    let watched = imgverify::Node::connect(&node.socket).unwrap();
    let (sender, reports) = std::sync::mpsc::channel();
    let watch = thread::spawn(move || {
        imgverify::Watch::new(&options).run(&watched, |update| {
            if let Update::Report { report, .. } = update {
                sender.send(report.clone()).unwrap();
            }
        });
    });
    let next_report = || reports.recv_timeout(Duration::from_secs(40)).unwrap();
    next_report();
    pull(&node, "first");
    while next_report().images().is_empty() {}
    cancel.cancel();
    watch.join().unwrap();
    node.verify(&["--cache", cache.to_str().unwrap()]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_new_snapshot_is_synced_before_the_kernel_would() {
    // On a filesystem of its own, no other test syncs it.
    let before = "truncate -s 64M $HOME/disk; mkfs.ext4 -q $HOME/disk; mkdir $ROOT; mount -o loop $HOME/disk $ROOT";
    let node = Setup { before: before.into(), ..Setup::new("overlayfs") }.start();
    // With no cache there is no look, which would sync too.
    for (name, option) in [("followed", "--recap"), ("unfollowed", "--no-follow")] {
        let watch = Watch::on(&node, &["--no-cache", option]);
        watch.shows("imgverify_run_success", 1);
        node.import(&Archive::docker(&[&image(name)]), &[]);
        let (imported, file) = (Instant::now(), node.snapshot_with(name).join(name));
        let is_unwritten =
            || node.sh(&format!("filefrag -v {file:?}")).success().stdout.contains("delalloc");
        if name == "followed" {
            wait_for("the sync", || !is_unwritten());
            assert!(imported.elapsed() < Duration::from_secs(20), "that was the kernel");
        } else {
            thread::sleep(Duration::from_millis(500));
            assert!(is_unwritten());
        }
        node.sh(
            "kill -TERM $(pgrep -o -x imgverify); while pgrep -x imgverify; do sleep 0.05; done",
        );
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_failed_start_is_mended_at_once_even_after_a_flood() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let watch = Watch::start(&fixture, &["--repair", "--look-every=1h"]);
    watch.shows(OK, 3);
    node.publish_commits(2000);
    watch.has_looked();

    // The process starts, and ends at once.
    fixture.damage(&snapshots, "truncate -s0 $TOP/usr/bin/entry");
    assert_ne!(node.run(&fixture.app, &[]).status, 0);
    watch.shows(DONE, 1);
    watch.shows(ERRORS, 0);
    node.run(&fixture.app, &[]).success().says("started");

    // runc refuses it, for which containerd has no event.
    fixture.damage(&snapshots, "rm $MIDDLE/opt/ping");
    let status = json!({"Reason": "StartError", "ExitCode": 128, "FinishedAt": 1});
    node.pod_container("web", 0, &fixture.app, &[], status);
    watch.shows(DONE, 2);

    let own = |file: &str, field: &str| -> u64 {
        let script =
            format!("awk '/^{field}:/ {{ print $2 }}' /proc/$(pgrep -o -x imgverify)/{file}");
        node.sh(&script).success().stdout.trim().parse().unwrap()
    };
    // The count takes in the children that have ended.
    wait_for("the watch to read nothing", || {
        let before = own("io", "rchar");
        thread::sleep(Duration::from_secs(2));
        own("io", "rchar") == before
    });
    // The rest is the program's code, of which a debug build has much more.
    assert!(own("status", "RssAnon") < 6 << 10);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_daemon_that_is_scanned_is_the_one_that_is_followed() {
    let node = Setup::new("overlayfs").start();
    let log = node.folder().join("watch.log");
    let script = format!(
        "sed \"s|/run/containerd|/run/second/state|; s|$HOME|/run/second|\" $HOME/config.toml >/run/second.toml
        containerd --config /run/second.toml >/run/second.log 2>&1 &
        until grep -qs 'successfully booted' /run/second.log; do kill -0 $!; sleep 0.05; done
        ln -s {:?} /run/chosen.sock
        exec imgverify watch --every 1s --address /run/chosen.sock 2>&1",
        node.socket
    );
    let mut watch = node.command(&script).stdout(fs::File::create(&log).unwrap()).spawn().unwrap();
    let has = |text: &str| fs::read_to_string(&log).unwrap().contains(text);
    wait_for("a scan", || has(r#""verdict""#));
    assert!(!has("containerd's events"));

    node.sh("ln -sf /run/second/containerd.sock /run/chosen.sock").success();
    wait_for("the other daemon's events", || has(": following containerd's events"));
    assert!(has(r#""root":"/run/second/containerd""#));
    node.sh("kill -TERM $(pgrep -o -x imgverify)").success();
    assert!(watch.wait().unwrap().success());
}
