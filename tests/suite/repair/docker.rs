//! Repairs of the store that a real dockerd uses.

use testkit::{
    Node, Setup,
    docker::{Containerd, Docker, Store},
};

use crate::node::faults::images;

/// Loads two images that share a base, and starts the container `web` from one of them.
fn with_container(node: &Node) -> Docker<'_> {
    let docker = Docker::start(node, Store::Containerd, Containerd::OfTheNode);
    let [app, sibling, _] = images();
    docker.load(&[&app, &sibling]);
    let options = ["--name", "web", "--network", "none", "--entrypoint", "/bin/sleep"];
    docker.docker(&[&["run", "-d"], &options[..], &[&sibling.name, "600"]].concat()).success();
    docker.docker(&["ps"]).success().says("web");
    docker
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_running_container_needs_force() {
    let node = Setup::new("overlayfs").start();
    let docker = with_container(&node);
    let base = node.snapshot_with("bin/busybox");
    node.sh(&format!("echo other >{base:?}/etc/motd")).success();

    let refused =
        node.repair(&["--apply"]).finds(&["file-modified /etc/motd"]).says("docker stop ");
    assert_eq!(refused.json()["repair"]["steps"], serde_json::json!([]));
    let forced = node.repair(&["--apply", "--force"]).finds(&[]).json();
    let id = docker.docker(&["ps", "-q", "--no-trunc"]).success().stdout;
    assert_eq!(forced["repair"]["recreate"][0]["id"], id.trim());
    docker.docker(&["restart", "-t", "0", "web"]).success();
    docker.docker(&["exec", "web", "/bin/busybox", "cat", "/etc/motd"]).success().says("hello");
    docker.docker(&["rm", "-f", "web"]).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn advice_is_in_docker_commands_and_removes_nothing() {
    let node = Setup::new("overlayfs").start();
    let docker = with_container(&node);
    // A stopped container has no record in containerd: only a snapshot and a lease.
    docker.docker(&["stop", "-t", "0", "web"]).success();
    node.sh(&format!("rm {:?}/metadata.db", node.snapshotter_root())).success();

    let plan = node.repair(&[]).exits(1).json();
    let advice = plan["plan"]["advice"].as_array().unwrap();
    let steps: Vec<_> = advice
        .iter()
        .flat_map(|advice| advice["steps"].as_array().unwrap())
        .map(|step| step.as_str().unwrap())
        .collect();
    assert!(steps.iter().all(|step| !step.contains("ctr ")), "{steps:#?}");
    assert!(steps.iter().all(|step| !step.contains(" rm ")), "{steps:#?}");
    let [stop, repair, start] = steps[..] else { panic!("{steps:#?}") };
    assert!(stop.contains("stop") && start.contains("start"), "{steps:#?}");
    assert!(repair.starts_with("imgverify repair") && repair.ends_with("--apply"), "{repair}");
}
