//! What the daemon's config and build, and the host's policies, decide.

use serde_json::json;
use testkit::{Archive, Image, Node, Setup, archive::save, programs::tiny_base};

use crate::{node::faults::Fixture, root_tests};

const CRI: &str = "[plugins.\"io.containerd.grpc.v1.cri\"]\n";

fn image(name: &str) -> Image {
    Image::new("a").named(name).layer(&tiny_base()).command(&["true"])
}

/// The config names a sandbox image that is present, and `drop_in` makes the daemon ignore that.
fn an_ignored_sandbox_image_does_not_count(version: &'static str, drop_in: &str, default: &str) {
    let config =
        format!("{CRI}sandbox_image = \"example.test/pause:1\"\ncni.conf_dir = \"/run/cni\"");
    let mut node = Setup { cri: true, config, version, ..Setup::new("overlayfs") }.start();
    node.import(&Archive::docker(&[&image("example.test/pause:1")]), &[]);
    node.verify(&[]).finds(&[]);

    let file = save(node.folder(), "drop-in.toml", drop_in);
    node.sh(&format!("sed -i '1a imports = [{file:?}]' $HOME/config.toml")).success();
    node.sh("containerd -c $HOME/config.toml config dump").success().says(default);
    let report = node.verify(&[]).finds(&["warning:sandbox-image-missing"]);
    assert_eq!(report.finding("sandbox-image-missing")["expected"], default);
    report.says("example.test/pause:1, which this containerd ignores");
    node.import(&Archive::docker(&[&image(default)]), &[]);
    node.verify(&[]).finds(&[]);
    node.stop();
}

root_tests!(an_ignored_sandbox_image_does_not_count {
    section_replaced: "1.7", &format!("version = 2\n{CRI}stream_server_port = \"0\""), "registry.k8s.io/pause:3.8";
    old_key: "2", "version = 3", "registry.k8s.io/pause:3.10";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_expected_image_in_another_namespace_is_found_there() {
    let node = Setup::new("overlayfs").start();
    node.import(&Archive::oci(&[&image("example.test/a:1")]), &[]);
    let file = Archive::oci(&[&image("example.test/b:1")]).save(node.folder(), "b.tar");
    node.sh(&format!("ctr -a {:?} -n builds images import --local {file:?}", node.socket))
        .success();
    let list = save(node.folder(), "list", "example.test/b:1");
    let expect = ["--expect", list.to_str().unwrap()];
    let mut fix = json!(null);
    for options in [&expect[..], &[&expect[..], &["--namespace", "k8s.io"]].concat()] {
        let finding = node.verify(options).finds(&["image-missing"]).finding("image-missing");
        assert_eq!(finding["cause"], "it is in the containerd namespace builds, not in k8s.io");
        fix = finding["fix"].clone();
    }
    node.sh(fix.as_str().unwrap()).success();
    node.verify(&expect).finds(&[]);
}

/// `imgverify node` with a host whose files the test writes to `host` in the node's folder.
fn verify_on_host(node: &Node) -> testkit::Ran {
    node.verify(&["--host-root", node.folder().join("host").to_str().unwrap()])
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn controllers_that_a_unit_delegates_are_not_missed_before_it_starts() {
    let Fixture { mut node, .. } = Fixture::new(Setup::new("overlayfs"));
    let cgroup = node.folder().join("host/sys/fs/cgroup");
    save(&cgroup, "cgroup.controllers", "cpuset cpu io memory pids\n");
    save(&cgroup, "cgroup.subtree_control", "memory pids\n");
    verify_on_host(&node).finds(&["warning:cgroup-controllers"]);
    node.stop();
    verify_on_host(&node).finds(&[]);
    save(&cgroup, "cgroup.controllers", "cpuset cpu io pids\n");
    verify_on_host(&node).finds(&["warning:cgroup-controllers"]).says("cgroup_enable=memory");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn every_label_is_judged_by_the_types_of_the_hosts_policy() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, host) = (&fixture.node, fixture.node.folder().join("host"));
    let label = |kind: &str, files: &str| {
        let label = format!("setfattr -h -n security.selinux -v system_u:object_r:{kind}:s0");
        fixture.damage(&fixture.snapshots(), &format!("find {files} -exec {label} {{}} +"));
    };
    save(&host, "sys/fs/selinux/enforce", "1");
    verify_on_host(node).finds(&["note:unverified"]).says("SELinux");
    save(&host, "etc/selinux/config", "SELINUX=enforcing\nSELINUXTYPE=fortified\n");
    let contexts =
        "file = \"system_u:object_r:data_t:s0\"\nro_file = \"system_u:object_r:cache_t:s0\"\n";
    save(&host, "etc/selinux/fortified/contexts/lxc_contexts", contexts);
    label("cache_t", "$ROOT");
    label("var_lib_t", "$MIDDLE/etc/deleted");
    verify_on_host(node).finds(&[]);

    for (file, path) in [("$TOP", "/usr/bin/entry"), ("$MIDDLE", "/opt/link")] {
        label("user_home_t", &format!("{file}{path}"));
        let report = verify_on_host(node).finds(&[&format!("warning:selinux-label {path}")]);
        assert_eq!(report.finding("selinux-label")["found"], "user_home_t");
        label("cache_t", &format!("{file}{path}"));
    }

    // A runtime can use its own store, which containers that CRI confines cannot.
    label("var_lib_t", "$ROOT");
    verify_on_host(node).finds(&[]);
    node.sh(&format!("cat >>$HOME/config.toml <<END\n{CRI}enable_selinux = true\nEND")).success();
    verify_on_host(node).finds(&["warning:selinux-label"]).says("var_lib_t");
}
