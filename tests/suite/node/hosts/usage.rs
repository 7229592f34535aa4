//! What the usage that containerd recorded can prove, with no layer to compare with.

use testkit::{Archive, Image, Layer, Node, Setup, programs::tiny_base};

use crate::root_tests;

const MOUNT: &str = "mount -o loop $HOME/disk $ROOT";
const DATA: &str = "$ROOT/*.overlayfs/snapshots/2/fs/data";

/// A stopped node whose second layer has `files` small files and one that is meant to be empty.
fn node(mkfs: &str, files: usize, name: &str) -> Node {
    let before = format!("mkdir $ROOT; truncate -s 320M $HOME/disk; {mkfs} -q $HOME/disk; {MOUNT}");
    let mut node = Setup { before, ..Setup::new("overlayfs") }.start();
    let mut layer = Layer::new().dir("data").file("data/__init__.py", "");
    layer = layer.file("data/big", vec![1; 20_000]).hard_link("data/twin", "data/big");
    for number in 0..files {
        layer = layer.file(format!("data/{name}{number}"), "x");
    }
    let image = Image::new("app").layer(&tiny_base()).layer(&layer).command(&["/bin/true"]);
    node.import(&Archive::oci(&[&image]), &["--discard-unpacked-layers"]);
    node.stop();
    node.sh(&format!("umount $ROOT; cp --sparse=always $HOME/disk $HOME/sound; {MOUNT}")).success();
    node
}

/// Starts again from the sound disk. `unmounted` works on the disk's image.
fn change(node: &Node, unmounted: &str, mounted: &str) {
    let restore = "umount $ROOT; cp --sparse=always $HOME/sound $HOME/disk";
    node.sh(&format!("{restore}\n{unmounted}\n{MOUNT}; cd {DATA}\n{mounted}")).success();
}

fn every_change_in_the_counts_is_reported(mkfs: &str) {
    let node = node(mkfs, 400, "file-");
    node.verify(&["--quick"]).finds(&[]);
    for (damage, finding) in [
        (": >file-7; : >file-300", "snapshot-shrunk"),
        (": >file-7", "snapshot-shrunk"),
        ("rm file-7", "snapshot-shrunk"),
        ("rm __init__.py", "snapshot-shrunk"),
        ("truncate -s 5000 big", "snapshot-shrunk"),
        (": >planted", "warning:file-added"),
        ("head -c 40000 /dev/urandom >>big", "warning:file-modified"),
    ] {
        change(&node, "", damage);
        node.verify(&["--quick"]).finds(&[finding]);
        node.verify(&[]).finds(&[finding, "warning:layer-discarded"]);
    }
}

root_tests!(every_change_in_the_counts_is_reported {
    ext4: "mkfs.ext4 -b 4096";
    xfs: "mkfs.xfs";
});

fn fsck_is_no_loss_and_a_power_cut_is(mkfs: &str, files: usize, name: &str) {
    let node = node(mkfs, files, name);
    change(&node, "e2fsck -fyD $HOME/disk || [ $? = 1 ]", "");
    node.verify(&["--quick"]).finds(&[]);

    // As after a power cut, the files are empty and their times are those of the unpacking.
    let folder = "/io.containerd.snapshotter.v1.overlayfs/snapshots/2/fs/data";
    let empty = format!(
        "for file in {folder}/{name}7 {folder}/{name}300; do
            printf 'punch %s 0\\nsif %s size 0\\n' $file $file | debugfs -w $HOME/disk
        done"
    );
    change(&node, &empty, "");
    node.verify(&["--quick"]).finds(&["snapshot-shrunk"]).says("3 empty files");
}

root_tests!(fsck_is_no_loss_and_a_power_cut_is {
    short_names: "mkfs.ext4 -b 4096", 400, "f";
    long_names: "mkfs.ext4 -b 4096", 1700, "a-file-with-a-rather-long-name-";
    small_blocks: "mkfs.ext4 -b 1024", 900, "file-number-";
});
