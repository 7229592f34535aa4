//! States of a node that look like faults, and in which runc still starts the image.

use std::{io::Write, process::Stdio};

use testkit::{
    Archive, Image, Layer, Node, Setup, image::architecture, programs::tiny_base, run::wait_for,
};

use crate::root_tests;

fn image() -> Image {
    let loose = Layer::new().file("anyone", "").mode(0o666).file("nobody", "").owner(54321, 54321);
    Image::new("a").layer(&tiny_base()).layer(&loose).command(&["true"])
}

fn starts_and_is_clean(node: &Node, image: &Image) {
    node.import(&Archive::oci(&[image]), &[]);
    node.run(image, &[]).success();
    assert_eq!(node.verify(&[]).finds(&[]).json()["totals"]["snapshots"], 2);
}

fn a_store_may_be_mounted_noexec(snapshotter: &'static str) {
    let before = "mkdir $ROOT $HOME/fuse; for store in $ROOT $HOME/fuse; do mount --bind -o noexec $store $store; done";
    let node = Setup { before: before.into(), ..Setup::new(snapshotter) }.start();
    node.sh(&format!("findmnt -T {:?}", node.snapshotter_root())).says("noexec");
    starts_and_is_clean(&node, &image());
}

root_tests!(a_store_may_be_mounted_noexec { overlayfs: "overlayfs"; fuse: "fuse-overlayfs"; });

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_image_may_be_for_a_compatible_architecture() {
    let compatible = if architecture() == "amd64" { "386" } else { "arm" };
    starts_and_is_clean(&Setup::new("overlayfs").start(), &image().on(compatible));
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_pull_may_be_under_way() {
    let (node, image) = (Setup::new("overlayfs").start(), image());
    let mut download = node.beside_daemon("exec ctr -n k8s.io content ingest half");
    download.env("CONTAINERD_ADDRESS", &node.socket).stdin(Stdio::piped());
    let mut download = download.spawn().unwrap();
    download.stdin.as_mut().unwrap().write_all(&vec![1; 3 << 20]).unwrap();
    wait_for("the download", || {
        node.sh("test -s $ROOT/io.containerd.content.v1.content/ingest/*/data").status == 0
    });
    node.import(&Archive::oci(&[&image]), &[]);
    node.ctr(&["snapshots", "prepare", "extract-1-a sha256:b", &image.chain_id(0)]).success();
    starts_and_is_clean(&node, &image);
    assert!(download.wait().unwrap().success());
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_snapshot_may_belong_to_no_image() {
    let node = Setup::new("overlayfs").start();
    node.ctr(&["snapshots", "prepare", "building"]).success();
    node.ctr(&["snapshots", "commit", "built", "building"]).success();
    starts_and_is_clean(&node, &image());
    node.ctr(&["snapshots", "info", "built"]).success();
}
