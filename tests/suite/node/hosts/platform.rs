//! A 32-bit containerd on a 64-bit kernel.
#![cfg(target_arch = "x86_64")]

use testkit::{
    Archive, Image, Setup,
    archive::named,
    programs::{tiny, tiny_base},
};

#[test]
#[ignore = "needs root: run scripts/test"]
fn images_are_checked_for_the_platform_that_containerd_was_built_for() {
    let mut node = Setup { version: "1.6-i386", ..Setup::new("overlayfs") }.start();
    // The kernel runs a 64-bit program, whichever containerd starts it.
    let [wide, narrow] = ["amd64", "386"].map(|architecture| {
        let layer = tiny_base().program(architecture, tiny());
        Image::new("app").layer(&layer).command(&["true"]).on(architecture)
    });
    let mut archive = Archive::default();
    let manifests = vec![archive.add_image(&wide), archive.add_image(&narrow)];
    let index = named(archive.add_index(manifests), &wide.name);
    let archive = archive.with_index(vec![index]);

    // As k3s does, which unpacks at first use. containerd drops the other platform's blobs.
    node.import(&archive, &["--no-unpack"]);
    node.collect_garbage();
    assert!(!node.blob(&wide.id()).exists());
    let checks_the_32_bit_image = |node: &testkit::Node| {
        assert_eq!(node.verify(&[]).finds(&[]).json()["images"][0]["id"], narrow.id());
    };
    checks_the_32_bit_image(&node);
    node.stop();
    checks_the_32_bit_image(&node);

    // With the blobs of both, what is unpacked tells.
    node.start();
    node.import(&archive, &["--all-platforms", "--no-unpack"]);
    node.run(&narrow, &[]).success();
    node.sh(&format!("rm {:?}/386", node.snapshot_with("386"))).success();
    node.verify(&[]).finds(&["file-missing /386"]);
    node.stop();
    node.verify(&[]).finds(&["file-missing /386"]);
}
