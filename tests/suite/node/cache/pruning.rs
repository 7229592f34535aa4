//! What the cache drops when it is large, and what it never drops.

use testkit::{Archive, Image, Node, Ran, Setup, programs::tiny_base};

use super::{CACHE, NEW, assert_counts};

fn image(name: &str) -> Image {
    Image::new(name).gzip_layer(&tiny_base().file(name, "1")).command(&["/bin/true"])
}

fn entry(image: &Image) -> String {
    format!("{}/v1/{}.layer", CACHE[1], &image.diff_id(0)[7..])
}

fn has_entry(node: &Node, image: &Image) -> bool {
    node.sh(&format!("test -f {}", entry(image))).status == 0
}

fn airgap(node: &Node, image: &Image) -> Ran {
    let archive = Archive::oci(&[image]).save(node.folder(), "filling.tar");
    node.imgverify(&["airgap", "--format", "json", CACHE[0], CACHE[1], archive.to_str().unwrap()])
}

fn import_and_discard(node: &Node, image: &Image) {
    node.import(&Archive::oci(&[image]), &["--discard-unpacked-layers"]);
    node.discard_layers();
}

/// Makes the entry of `image` count as this large.
fn enlarge(node: &Node, image: &Image, size: &str) {
    node.sh(&format!("truncate -s {size} {}", entry(image))).success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_entry_outlasts_any_time() {
    let before = format!(
        "truncate -s 16M $HOME/disk; mkfs.ext4 -q $HOME/disk; mkdir {0}; mount -o loop $HOME/disk {0}",
        CACHE[1]
    );
    let node = Setup { before, ..Setup::new("overlayfs") }.start();
    let [awaited, other] = ["awaited", "other"].map(image);
    airgap(&node, &awaited).finds(&[]);
    node.sh(&format!(
        "names=$(ls {0}/v1); umount {0}
        for name in $names; do for time in atime mtime ctime; do
            debugfs -w -R \"set_inode_field /v1/$name $time 20010101\" $HOME/disk
        done; done
        mount -o loop $HOME/disk {0}; [[ $(stat -c %z {1}) == 200[01]-* ]]",
        CACHE[1],
        entry(&awaited)
    ))
    .success();

    airgap(&node, &other).finds(&[]);
    import_and_discard(&node, &other);
    node.verify(&CACHE).finds(&[]);
    import_and_discard(&node, &awaited);
    assert_eq!(node.verify(&CACHE).finds(&[]).json()["totals"]["snapshots"], 2);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_large_cache_drops_only_what_no_store_has_any_more() {
    let node = Setup::new("overlayfs").start();
    let images = ["awaited", "kept", "removed", "returning", "late"].map(image);
    let [awaited, kept, removed, returning, late] = &images;
    for image in [awaited, kept, removed, returning] {
        airgap(&node, image).finds(&[]);
    }
    for image in [kept, removed, returning] {
        import_and_discard(&node, image);
    }
    node.verify(&CACHE).finds(&[]);
    node.ctr(&["images", "rm", "--sync", &removed.name, &returning.name]).success();
    node.verify(&CACHE).finds(&[]);
    airgap(&node, returning).finds(&[]);
    assert!(has_entry(&node, removed), "a small cache drops nothing");

    // Scans of another namespace and of another store know nothing of `kept`.
    let unknown = format!("{}/v1/unknown", CACHE[1]);
    node.sh(&format!("touch {unknown}; mkdir -p /run/other/io.containerd.content.v1.content"))
        .success();
    node.ctr(&["namespaces", "create", "other"]).success();
    enlarge(&node, awaited, "800M");
    node.verify(&[&CACHE[..], &["--namespace", "other"]].concat());
    node.imgverify(&["node", "--root", "/run/other", CACHE[0], CACHE[1]]);
    let left = images.each_ref().map(|image| has_entry(&node, image));
    assert_eq!(left, [true, true, false, true, false]);
    node.sh(&format!("test -f {unknown}")).success();

    // At its bound it takes no more.
    enlarge(&node, awaited, "1G");
    airgap(&node, late).finds(&["note:unverified"]).says("1 GiB");
    assert!(!has_entry(&node, late));
    assert_eq!(node.verify(&CACHE).finds(&[]).json()["totals"]["snapshots"], 1);
    assert_counts(&node.verify(&NEW).finds(&[]), 0, 1);
}
