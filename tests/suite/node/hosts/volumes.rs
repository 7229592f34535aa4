//! Volumes, as a pod sees them that has only the chart's capabilities.

use testkit::{Archive, Image, Node, Ran, Setup, programs::busybox_base};

/// A container whose command is in a volume, and cannot run.
fn node() -> Node {
    let before =
        r"mkdir -p '/run/real volumes/app' /run/host; ln -s '/run/real volumes' /run/volumes";
    let node = Setup { before: before.into(), ..Setup::new("overlayfs") }.start();
    let image = Image::new("app").layer(&busybox_base()).command(&["/bin/true"]);
    node.import(&Archive::docker(&[&image]), &[]);
    let mount = "--mount=type=bind,src=/run/volumes/app,dst=/app,options=rbind:ro";
    node.container(&["containers", "create"], &[mount], &image, "web", &["/app/run"]).success();
    node
}

const FILL: &str =
    r"mount -t tmpfs tmpfs /run/volumes/app; printf '#!/bin/sh\n' >/run/volumes/app/run";

/// `hide` runs in the pod's mount namespace, and `wrapper` around the program.
fn from_a_pod(node: &Node, hide: &str, wrapper: &str) -> Ran {
    let rights = "setpriv --bounding-set=-all,+dac_read_search,+sys_admin --inh-caps=-all";
    node.sh(&format!(
        "unshare -m sh -ec 'mount --rbind / /run/host; mount -t tmpfs tmpfs /run/volumes/; {hide}
        {wrapper} {rights} imgverify node --no-cache --format json --host-root /run/host --address /run/host{}'",
        node.socket.display()
    ))
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn volumes_are_read_through_the_host_root() {
    let node = node();
    node.sh(FILL).success();
    let old_kernel = "strace -f -o /dev/null -e trace=openat2 -e inject=openat2:error=ENOSYS";
    for wrapper in ["", old_kernel] {
        from_a_pod(&node, "", wrapper).finds(&["entrypoint-denied /app/run"]);
    }
    node.sh("chmod +x /run/volumes/app/run").success();
    from_a_pod(&node, "", "").finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_volume_that_is_not_seen_is_said_and_not_judged() {
    let mut node = node();
    node.sh(&format!("{FILL}; chmod +x /run/volumes/app/run")).success();
    // As when kubelet mounts it after the pod has started, with no propagation.
    from_a_pod(&node, r#"umount "/run/host/run/real volumes/app""#, "")
        .finds(&["warning:unverified"])
        .says("without some of their volumes");
    node.stop();
    node.verify(&[]).finds(&["note:unverified"]).says("only a running daemon shows them");
}
