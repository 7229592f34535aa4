//! Healthy nodes are clean; each fault gives its exact finding; and each is repaired.

use serde_json::{Value, json};
use testkit::Setup;

use crate::{
    node::faults::{FAULTS, Fixture},
    root_tests,
};

fn rootless(snapshotter: &'static str) -> Setup {
    Setup { rootless: true, version: "1.7", ..Setup::new(snapshotter) }
}

fn sorted(ids: impl IntoIterator<Item = String>) -> Value {
    json!(ids.into_iter().collect::<std::collections::BTreeSet<_>>())
}

fn a_healthy_node_is_clean(setup: Setup) {
    let mut fixture = Fixture::new(setup);
    fixture.node.run(&fixture.app, &[]).success().says("started");
    let live = fixture.node.verify(&[]).finds(&[]).json();
    assert_eq!(live["totals"]["snapshots"], 4);
    assert_eq!(live["totals"]["not_unpacked"], 0);
    fixture.node.verify(&["--quick"]).finds(&[]);
    fixture.node.stop();
    let dead = fixture.node.verify(&[]).finds(&[]).json();
    assert_eq!((&dead["images"], &dead["totals"]), (&live["images"], &live["totals"]));
}

root_tests!(a_healthy_node_is_clean {
    overlayfs_1_6: Setup { version: "1.6", ..Setup::new("overlayfs") };
    overlayfs_1_7: Setup { version: "1.7", ..Setup::new("overlayfs") };
    overlayfs_2: Setup::new("overlayfs");
    fuse_1_6: Setup { version: "1.6", ..Setup::new("fuse-overlayfs") };
    fuse_1_7: Setup { version: "1.7", ..Setup::new("fuse-overlayfs") };
    fuse_2: Setup::new("fuse-overlayfs");
    native_1_6: Setup { version: "1.6", ..Setup::new("native") };
    native_1_7: Setup { version: "1.7", ..Setup::new("native") };
    native_2: Setup::new("native");
    rootless_overlayfs: rootless("overlayfs");
    rootless_fuse: rootless("fuse-overlayfs");
    rootless_native: rootless("native");
    rootless_with_own_pids: Setup { pid_namespace: true, ..rootless("fuse-overlayfs") };
});

fn each_fault_is_found_and_repaired(setup: Setup, stopped: bool) {
    let mut fixture = Fixture::new(setup);
    let snapshots = fixture.snapshots();
    if stopped {
        fixture.node.stop();
    }
    let Fixture { node, app, sibling, .. } = &fixture;
    for fault in FAULTS.iter().filter(|fault| !fault.layered || node.setup.snapshotter != "native")
    {
        println!("{}", fault.script);
        fixture.damage(&snapshots, fault.script);
        let report = node.verify(&[]).finds(fault.findings);
        let affected =
            sorted([app.id()].into_iter().chain((fault.layer == Some(0)).then(|| sibling.id())));
        for finding in report.findings() {
            assert_eq!(
                (&finding["images"], &finding["layer"]),
                (&affected, &json!(fault.layer.map(|layer| app.diff_id(layer))))
            );
            assert_eq!(
                finding["symptom"].is_string() || finding["path"].is_null(),
                finding["path"] == "/usr/bin/entry" || finding["path"].is_null()
            );
        }
        let images = report.json()["images"].as_array().unwrap().clone();
        let failed = images
            .iter()
            .filter(|image| image["status"] != "ok")
            .map(|image| image["id"].as_str().unwrap().into());
        assert_eq!(sorted(failed), affected);

        let against =
            if fault.layer.is_none() { vec!["--against", fixture.archive()] } else { Vec::new() };
        node.repair(&[&["--apply"], &against[..]].concat()).finds(&[]);
    }
    node.sh("cd $ROOT; ! find .. -name imgverify-staging | grep .").success();
    node.sh(&format!("cd {:?}; [ opt/one -ef opt/two ]", snapshots[1])).success();
    if stopped {
        fixture.node.start();
    }
    fixture.node.verify(&[]).finds(&[]);
    fixture.node.run(&fixture.app, &[]).success().says("started");
}

root_tests!(each_fault_is_found_and_repaired {
    overlayfs: Setup::new("overlayfs"), false;
    fuse: Setup::new("fuse-overlayfs"), false;
    native: Setup::new("native"), false;
    overlayfs_stopped: Setup::new("overlayfs"), true;
    fuse_stopped: Setup::new("fuse-overlayfs"), true;
    native_stopped: Setup::new("native"), true;
    rootless_overlayfs: rootless("overlayfs"), false;
    rootless_fuse: rootless("fuse-overlayfs"), false;
    rootless_native: rootless("native"), false;
    rootless_fuse_stopped: rootless("fuse-overlayfs"), true;
});
