//! Files beside the databases that stop every pull, or CRI.

use testkit::{Ran, Setup, registry::Response};

use super::{NAME, Network, app, top};
use crate::root_tests;

root_tests!(an_ingest_with_wrong_bytes_is_put_away {
    on_1_6: "1.6";
    on_1_7: "1.7";
    on_2: "2";
});

fn an_ingest_with_wrong_bytes_is_put_away(version: &'static str) {
    let mut network = Network::with(Setup { version, ..Setup::new("overlayfs") });
    network.node.start();
    let (node, blob) = (&network.node, app().layers[1].1.clone());
    // containerd resumes with a range that has no end, which the test's storage refuses.
    let whole = blob.clone();
    let _server = network.serve("registry.test", move |request, answer| {
        if request.header("range").is_some() { Response::ok(whole.clone()) } else { answer }
    });
    let pull = || {
        let local = if version == "2" { "--local" } else { "--snapshotter=overlayfs" };
        node.ctr(&["images", "pull", local, "--skip-verify", NAME])
    };
    node.import(&testkit::Archive::docker(&[&crate::node::faults::images()[2]]), &[]);
    node.unfinished_download(&top(), blob.len(), &blob[..100_000]);
    node.verify(&[]).finds(&[]);

    // A power cut leaves the file's size, and zeros in the place of its bytes.
    let data = "$ROOT/io.containerd.content.v1.content/ingest/*/data";
    node.sh(&format!("dd if=/dev/zero of=$(echo {data}) bs=4096 count=2 conv=notrunc")).success();
    node.verify(&[]).finds(&["blob-corrupt"]);
    for _ in 0..2 {
        pull().exits(1).says("unexpected commit digest");
    }
    node.verify(&[]).finds(&["blob-corrupt"]);
    node.sh("truncate -s 0 $ROOT/io.containerd.content.v1.content/ingest/*/total").success();
    let found = node.verify(&[]).finds(&["blob-corrupt"]);
    assert_eq!(found.finding("blob-corrupt")["blob"], top());
    node.repair(&["--apply", "--allow", "blob-corrupt"]).finds(&["note:blob-corrupt"]);
    node.repair(&["--apply"]).finds(&[]);
    node.sh("test -s $ROOT/imgverify-quarantine/*/*/data").success();
    pull().success();
    node.run(&app(), &[]).success();
}

root_tests!(a_zeroed_uuid_is_put_away {
    on_1_7: "1.7";
    on_2: "2";
});

fn a_zeroed_uuid_is_put_away(version: &'static str) {
    let mut node = Setup { version, ..Setup::new("overlayfs") }.start();
    node.import(&testkit::Archive::docker(&[&app()]), &[]);
    let ask = |node: &testkit::Node| -> Ran { node.ctr(&["deprecations", "list"]) };
    ask(&node).success();
    node.verify(&[]).finds(&[]);

    let zero = "head -c 36 /dev/zero >$ROOT/io.containerd.grpc.v1.introspection/uuid";
    node.sh(zero).success();
    ask(&node).exits(1).says("invalid UUID");
    node.verify(&[]).finds(&["metadata-corrupt"]).says("uuid");
    node.repair(&["--apply"]).finds(&[]);
    ask(&node).success();

    node.stop();
    node.sh(zero).success();
    node.repair(&["--apply", "--unattended"]).finds(&[]);
    node.start();
    ask(&node).success();
}
