//! `airgap --node`. The real `ctr images import` judges the estimate.

use std::path::Path;

use serde_json::json;
use testkit::{Archive, Image, Layer, Node, Ran, Setup, archive::save, programs::tiny_base};

use crate::{
    node::faults::Fixture,
    repair::space::{EXT4, TMPFS, XFS},
    root_tests,
};

fn airgap(node: &Node, archive: &Path, options: &[&str]) -> Ran {
    let own = ["--node", archive.to_str().unwrap()];
    Ran::of(&mut node.json_command("airgap", &[&own, options].concat()))
}

/// `count` files of `size` bytes, ten to a directory.
fn files(name: &str, count: usize, size: usize) -> Layer {
    let file = |layer: Layer, number| {
        layer.file(format!("{name}/{}/{number}", number / 10), vec![b'x'; size])
    };
    (0..count).fold(Layer::new(), file)
}

fn image(name: &str, layer: &Layer) -> Image {
    let image =
        Image::new("").named(&format!("example.test/{name}")).set("Labels", json!({name: ""}));
    image.layer(&tiny_base()).layer(layer).command(&["/bin/true"])
}

/// The free bytes and inodes of the store's filesystem, once all is written and collected.
fn free(node: &Node) -> [f64; 2] {
    node.collect_garbage();
    let numbers =
        node.sh("sync -f $ROOT; echo $(($(stat -f -c '%a * %S' $ROOT))) $(stat -f -c %d $ROOT)");
    let numbers: Vec<_> =
        numbers.stdout.split_whitespace().map(|own| own.parse().unwrap()).collect();
    [numbers[0], numbers[1]]
}

fn the_estimate_is_near_a_real_import(snapshotter: &'static str, before: &str) {
    let node = Setup { before: before.into(), ..Setup::new(snapshotter) }.start();
    let base = files("base", 300, 700).file("big", vec![b'y'; 1 << 20]).hard_link("twin", "big");
    let on_base = |name: &str| image(name, &base).gzip_layer(&files(name, 200, 5000));
    let [one, two, three, four] = ["one:1", "two:1", "three:1", "four:1"].map(on_base);
    let plain = image("plain:1", &base).layer(&files("plain", 20, 100_000));
    for (archive, options) in [
        // Onto an empty node, and then onto one that has the base.
        (Archive::oci(&[&one, &two]), &[][..]),
        (Archive::docker(&[&one, &three]), &[]),
        (Archive::oci(&[&four, &plain]), &["--discard-unpacked-layers"]),
    ] {
        let path = archive.save(node.folder(), "images.tar");
        let before = free(&node);
        let report = airgap(&node, &path, &[options, &["--snapshotter", snapshotter]].concat());
        let import = &report.finds(&[]).json()["import"];
        assert_eq!(import["bytes_free"].as_f64(), Some(before[0]));
        node.import_file(&path, options).success();
        let after = free(&node);
        let estimates = [&import["bytes_needed"], &import["filesystems"][0]["inodes_needed"]];
        for (position, estimate) in estimates.into_iter().enumerate() {
            let ratio = estimate.as_f64().unwrap() / (before[position] - after[position]);
            assert!((0.9..=1.25).contains(&ratio), "{ratio} of number {position}: {import}");
        }
    }
}

root_tests!(the_estimate_is_near_a_real_import {
    overlayfs_on_ext4: "overlayfs", EXT4;
    overlayfs_on_tmpfs: "overlayfs", TMPFS;
    native_on_ext4: "native", EXT4;
    native_on_xfs: "native", XFS;
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_names_the_room_and_the_kubelet_of_k3s() {
    let agent = "/run/k3s/agent";
    let layout = [format!("{agent}/containerd"), "/run/k3s/sock".into(), "/run/k3s/toml".into()];
    let before = format!(
        "mkdir -p {agent}; mount -t tmpfs -o size=20M,nr_inodes=1000 tmpfs {agent}
        mkdir -p {agent}/images {agent}/etc/kubelet.conf.d"
    );
    let node = Setup { before, layout: Some(layout), ..Setup::new("overlayfs") }.start();
    let small = |name: &str, text: &str| image(name, &Layer::new().file(text, name));
    let old = ["app:1", "used:1", "same:1", "moved:1", "pinned:1", "archived:1"]
        .map(|name| small(name, "old"));
    node.import(&Archive::oci(&old.each_ref()), &[]);
    node.container(&["containers", "create"], &[], &old[1], "user", &[]).success();
    node.ctr(&["images", "label", &old[4].name, "io.cri-containerd.pinned=pinned"]).success();
    let archived = Archive::oci(&[&old[5]]).save(node.folder(), "old.tar");
    node.sh(&format!("cp {archived:?} {agent}/images")).success();

    let app = image("app:2", &files("app", 3, 1 << 20));
    let new = [&app, &small("used:2", "new"), &old[2], &small("moved:1", "new")];
    let path = Archive::oci(&new).save(node.folder(), "new.tar");
    let report = airgap(&node, &path, &[]).success();
    let import = &report.json()["import"];
    let images = import["images"].as_array().unwrap();
    let changes: Vec<_> = images.iter().map(|own| own["change"].as_str().unwrap()).collect();
    assert_eq!(changes, ["new", "replaces", "same", "new"]);
    assert_eq!((images[0]["bytes"].as_u64().unwrap() >> 20, &images[2]["bytes"]), (6, &json!(0)));
    assert_eq!(import["unused"], json!([{"name": old[0].name, "id": old[0].id()}]));
    // The blob, the snapshot and the copy in the images folder.
    assert_eq!(import["bytes_needed"].as_u64().unwrap() >> 20, 9);
    assert_eq!(report.json()["findings"], json!([]));
    let address = node.socket.to_str().unwrap();
    node.imgverify(&["airgap", "--node", "--address", address, path.to_str().unwrap()])
        .says("replaces  example.test/moved:1")
        .says("for the archive's copy");

    node.sh(&format!("echo 'imageGCHighThresholdPercent: 40' >{agent}/etc/kubelet.conf.d/1.conf"))
        .success();
    let warning = airgap(&node, &path, &[]).success().says("from 40%").finding("disk-low");
    let at_risk = ": example.test/app:1, example.test/moved:1";
    assert!(warning["cause"].as_str().unwrap().ends_with(at_risk), "{warning}");

    let store = || node.sh(&format!("find {agent} -printf '%p %s %T@\n' | sort")).stdout;
    for (fill, lack) in [("head -c 12M /dev/zero >", "MiB free"), ("touch ", "inodes free")] {
        let names = if lack == "MiB free" { "" } else { "{1..905}" };
        node.sh(&format!("rm -f {agent}/filler*; {fill}{agent}/filler{names}")).success();
        node.collect_garbage();
        let before = store();
        let error = airgap(&node, &path, &[]).exits(1).says(lack).finding("disk-low");
        assert_eq!((&error["severity"], &error["origin"]), (&json!("error"), &json!("node")));
        assert_eq!(store(), before);
    }

    // An archive that lies in the folder already needs no more room.
    node.sh(&format!("rm {agent}/filler*; cp {path:?} {agent}/images")).success();
    let report = airgap(&node, &Path::new(agent).join("images/new.tar"), &[]).success();
    assert_eq!(report.json()["import"]["bytes_needed"].as_u64().unwrap() >> 20, 6);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_the_import_would_reuse_is_verified_and_mended_from_the_archive() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let next = fixture.app.clone().named("example.test/app:v2").layer(&files("next", 1, 1));
    let path = Archive::oci(&[&next]).save(node.folder(), "next.tar");
    // The import does not touch the other image, and it writes a blob that has no file.
    let (other, base) = (node.snapshot_with("other"), node.blob(&next.blob_digest(0)));
    fixture.damage(&snapshots, &format!("flip {other:?}/other 0; mv {base:?} /run/base"));
    assert_eq!(airgap(node, &path, &[]).finds(&[]).json()["totals"]["snapshots"], 3);

    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 1; flip $BLOB 99");
    let report = airgap(node, &path, &[]).finds(&["blob-corrupt", "file-modified /opt/big"]);
    let finding = report.finding("file-modified");
    assert_eq!((&finding["origin"], &finding["images"]), (&json!("node"), &json!([next.id()])));
    node.sh(&format!("{} --apply", finding["fix"].as_str().unwrap())).success();
    airgap(node, &path, &[]).finds(&[]);
    node.import_file(&path, &[]).success();
    node.run(&next, &[]).success().says("started");

    // ctr 2 takes gzip, and a stream cannot be read again.
    let mut piped = node.json_command("airgap", &["--node", "-"]);
    Ran::fed(&mut piped, &testkit::image::gzip(&Archive::oci(&[&next]).tar())).finds(&[]);
    // Damage to the archive is not the node's.
    let cut = save(node.folder(), "cut.tar", &Archive::oci(&[&next]).tar()[..900_000]);
    assert_eq!(airgap(node, &cut, &[]).exits(1).findings()[0]["origin"], "image");
    fixture.node.stop();
    let stopped = airgap(&fixture.node, &path, &[]).finds(&[]);
    assert_eq!(stopped.json()["import"]["images"][0]["change"], "same");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_ids_and_the_umask_are_the_nodes() {
    let node = Setup { rootless: true, umask: "027", ..Setup::new("overlayfs") }.start();
    let owned = image("owned:1", &Layer::new().file("file", "").owner(100_000, 0));
    let user = image("user:1", &Layer::new().file("file", "")).user("1000");
    let path = Archive::oci(&[&owned, &user]).save(node.folder(), "images.tar");
    crate::airgap(&path, &[]).finds(&[]);
    let report = airgap(&node, &path, &[]).finds(&["idmap-too-small /file", "rootfs-locked"]);
    assert_eq!(report.finding("rootfs-locked")["images"], json!([user.id()]));
}
