//! Records that make containerd exit when its CRI plugin loads them.

use testkit::{Ran, Setup};

use super::{Has, Store};
use crate::root_tests;

root_tests!(one_name_in_two_records_is_mended {
    container_on_1_7: "1.7", "container";
    sandbox_on_1_6: "1.6", "sandbox";
    container_on_2: "2", "container";
});

fn one_name_in_two_records_is_mended(version: &'static str, kind: &str) {
    let mut store = Store::new(Setup { version, ..Setup::new("overlayfs") }, Has::Blobs);
    store.node.start();
    for (id, name) in
        [("dead", "web_default_0"), ("alive", "web_default_0"), ("next", "web_default_1")]
    {
        store.node.cri_record(kind, id, name, &store.images[1]);
    }
    store.node.stop();
    store.sh("sed '/^disabled_plugins/d' $HOME/config.toml >$HOME/with-cri.toml");
    let with_cri = |store: &Store, seconds: u32| {
        let script = format!(
            "timeout {seconds} prlimit --data=1073741824 containerd --config $HOME/with-cri.toml"
        );
        Ran::of(&mut store.node.command(&script))
    };
    if kind == "container" {
        store.verify().finds(&[]);
        store.sh("mkdir -p $ROOT/io.containerd.grpc.v1.cri/containers/{dead,alive,next}");
    }
    with_cri(&store, 50).exits(1).says(&format!("failed to reserve {kind} name"));

    store.verify().finds(&["metadata-corrupt"]).says("web_default_0");
    store.repair().success().says("container dead ");
    store.sh("ls -d $ROOT/imgverify-quarantine/*/*/fs");
    with_cri(&store, 3).exits(124).says("Start event monitor");
    store.node.start();
    let listed = store.node.ctr(&["containers", "ls", "-q"]).success().stdout;
    assert_eq!(Vec::from_iter(listed.lines()), ["alive", "job", "next"]);
}

root_tests!(a_sandbox_with_no_metadata_is_dropped {
    beside_v1: "1.7";
    in_v1: "2";
});

fn a_sandbox_with_no_metadata_is_dropped(version: &'static str) {
    let mut store = Store::new(Setup { version, ..Setup::new("overlayfs") }, Has::Blobs);
    store.node.start();
    store.node.bare_sandbox("half-made");
    store.node.ctr(&["sandboxes", "ls"]).success().says("half-made");
    store.node.stop();
    store.verify().finds(&["metadata-corrupt"]).says("half-made");
    store.repair().finds(&[]);
    store.start_and_collect();
    assert!(!store.node.ctr(&["sandboxes", "ls"]).success().stdout.contains("half-made"));
    assert!(store.has_job());
    assert_eq!(store.image_lines(), store.names);
}
