//! `imgverify export`, judged by another node's `ctr images import`.

use std::path::Path;

use testkit::{Archive, Image, Layer, Node, Ran, Setup, archive::named, programs::tiny_base};

use super::{Has, Store, sh};
use crate::{node::faults, root_tests};

/// `imgverify export` on the daemon, or on its root once it is stopped.
fn export(node: &Node, options: &str) -> Ran {
    let socket = format!("--address {:?}", node.socket);
    let place = if node.is_running() { &socket } else { "--root $ROOT" };
    node.sh(&format!("cd $HOME; imgverify export {place} {options}"))
}

/// Imports `archive` on a new node, and gives the names that it then has.
#[track_caller]
fn import(version: &'static str, archive: &Path, runs: &[&Image]) -> Vec<String> {
    let node = Setup { version, ..Setup::new("overlayfs") }.start();
    node.import_file(archive, &[]).success();
    for image in runs {
        node.run(image, &[]).success();
    }
    let names = node.ctr(&["images", "ls", "-q"]).success().stdout;
    names.lines().map(String::from).collect()
}

root_tests!(a_live_dead_or_damaged_store_gives_one_archive {
    on_1_6: "1.6";
    on_2: "2";
});

fn a_live_dead_or_damaged_store_gives_one_archive(version: &'static str) {
    let mut store = Store::new(Setup { version, ..Setup::new("overlayfs") }, Has::BlobsAndCache);
    store.node.start();
    export(&store.node, ">live.tar").success().says("exported ");
    store.node.stop();
    export(&store.node, "--output dead.tar").success();
    store.sh("rm $META; zero $BACKEND 0 2");
    export(&store.node, "--cache cache-root -o damaged.tar").success();
    store.sh("cd $HOME; cmp live.tar dead.tar; cmp live.tar damaged.tar; [ ! -e $META ]");
    store.sh("[ $(stat -c %a $HOME/dead.tar) = 600 ]; imgverify airgap $HOME/dead.tar");

    let [app, sibling, other] = &store.images;
    let names = import(version, &store.node.home().join("damaged.tar"), &[app, sibling, other]);
    let mut expected = [&app.name, "example.test/app:second", &sibling.name, &other.name];
    expected.sort_unstable();
    assert_eq!(names, expected);

    // With no record anywhere, an image has its id.
    export(&store.node, "-o ids.tar").success();
    let by_id = other.clone().named(&other.id());
    assert_eq!(import(version, &store.node.home().join("ids.tar"), &[&by_id]).len(), 3);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_image_that_is_not_whole_is_left_out() {
    let store = Store::new(Setup::new("overlayfs"), Has::Blobs);
    let (node, [app, sibling, other]) = (&store.node, &store.images);
    export(node, "-o all.tar; cp all.tar copy.tar").success();
    let blob = node.blob(&other.blob_digest(0));
    for (damage, says) in [
        ("echo x | dd of=$BLOB bs=1 seek=99 conv=notrunc", "is damaged"),
        ("truncate -s 99 $BLOB", "is damaged"),
        ("rm $BLOB", "discarded or lost"),
    ] {
        store.sh(&format!("rm -f $HOME/*.partial; BLOB={blob:?}; {damage}"));
        export(node, "-o all.tar").exits(1).says(&format!("left out {}", other.name)).says(says);
        store.sh("cmp $HOME/all.tar $HOME/copy.tar");
        let names = import("2", &node.home().join("all.tar.partial"), &[app, sibling]);
        assert!(!names.contains(&other.name), "{names:?}");
        store.sh(&format!("! tar tf $HOME/all.tar.partial | grep {}", &other.blob_digest(0)[7..]));
    }
    export(node, &format!("-o none.tar {}", other.name)).exits(1);
    export(node, &format!("-o one.tar {}", sibling.name)).success();
    assert_eq!(import("2", &node.home().join("one.tar"), &[sibling]), [sibling.name.as_str()]);
    store.sh("cd $HOME; [ ! -e none.tar ]; ! ls -d .imgverify-*");

    // With no record, only its config shows that an image has lost its manifest.
    store.restore();
    store.sh(&format!("rm $META $(grep -l {} $ROOT/*content/blobs/*/*)", other.id()));
    export(node, "-o lost.tar").exits(1).says(&format!("left out {}", other.id()));
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_index_keeps_its_digest_with_the_platforms_that_the_node_has() {
    let node = Setup::new("overlayfs").start();
    let own = Image::new("both").layer(&tiny_base()).command(&["true"]);
    let mut archive = Archive::default();
    let foreign = own.clone().on("riscv64");
    let attestation = archive.add_edited(&own.clone().on("unknown"), |manifest| {
        manifest["layers"][0]["mediaType"] = "application/vnd.in-toto+json".into();
    });
    let children = vec![archive.add_image(&own), archive.add_image(&foreign), attestation];
    let index = archive.add_index(children);
    let digest = index["digest"].as_str().unwrap().to_owned();
    let all = ["--all-platforms", "--no-unpack"];
    node.import(&archive.with_index(vec![named(index, &own.name)]), &all);

    export(&node, "-o both.tar").success();
    Setup::new("overlayfs").start().import_file(&node.home().join("both.tar"), &all).success();
    node.sh(&format!("echo x >>{:?}", node.blob(&foreign.id()))).success();
    export(&node, "-o bad.tar").exits(1).says("for linux/riscv64 only");
    node.remove_blobs([foreign.id()]);
    export(&node, "-o own.tar").success();
    let other = Setup::new("overlayfs").start();
    other.import_file(&node.home().join("own.tar"), &[]).success();
    other.run(&own, &[]).success();
    other.ctr(&["images", "ls"]).success().says(&digest);
}

root_tests!(discarded_layers_come_back_from_their_snapshots {
    overlayfs: Setup::new("overlayfs");
    native: Setup::new("native");
    rootless_fuse: Setup { rootless: true, version: "1.7", ..Setup::new("fuse-overlayfs") };
});

fn discarded_layers_come_back_from_their_snapshots(setup: Setup) {
    let mut node = setup.start();
    let [app, ..] = faults::images();
    // Its file lands at another path than its entry names.
    let linked = Layer::new().dir("real").symlink("link", "real").file("link/file", "behind");
    let app = app.gzip_layer(&linked);
    let mut archive = Archive::default();
    let children = vec![archive.add_image(&app)];
    let index = archive.add_index(children);
    let pinned = format!("example.test/app@{}", index["digest"].as_str().unwrap());
    node.import(&archive.with_index(vec![named(index, &app.name)]), &[]);
    node.ctr(&["images", "tag", &app.name, &pinned]).success();
    let socket = format!("--address={}", node.socket.display());
    let cache = format!("--cache={}/cache", node.home().display());
    node.imgverify(&["node", &socket, &cache]).success();
    node.remove_blobs((0..4).map(|layer| app.blob_digest(layer)));

    let file = node.home().join("app.tar");
    let export = |node: &Node, cache: &str| {
        node.imgverify(&["export", &socket, cache, "--output", file.to_str().unwrap()])
    };
    export(&node, "--no-cache").exits(1).says("no cache has its tar headers");
    export(&node, &cache).success().says("its manifest's digest changes");
    let report = crate::airgap(&file, &["--importer=ctr"]).finds(&[]).json();
    assert_eq!(report["images"][0]["id"], app.id());
    assert_eq!(import("2", &file, &[&app]), [app.name.as_str()]);
    if node.setup.snapshotter != "overlayfs" {
        return;
    }

    node.stop();
    let dead = format!("imgverify export --root $ROOT {cache}");
    sh(&node, &format!("rm $META $BACKEND; {dead} | cmp - {file:?}"));

    // One wrong byte keeps the layer out, and the others still go.
    let big = node.snapshot_with("opt/big").join("opt/big");
    sh(&node, &format!("printf wrong | dd of={big:?} bs=1 seek=600000 conv=notrunc"));
    node.sh(&format!("{dead} >$HOME/bad.tar")).exits(1).says("a sound copy of /opt/big");
    let members = sh(&node, "tar tf $HOME/bad.tar; tar xOf $HOME/bad.tar index.json").stdout;
    let has_layer = |layer| members.contains(&app.diff_id(layer)[7..]);
    assert_eq!([0, 1, 2, 3].map(has_layer), [true, false, true, true]);
    assert!(!members.contains(&app.name), "{members}");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_cannot_be_exported_is_refused() {
    let node = Setup::new("overlayfs").start();
    export(&node, "-o empty.tar").exits(3);
    let image = Image::new("app").layer(&tiny_base()).command(&["true"]);
    node.import(&Archive::docker(&[&image]), &[]);
    export(&node, "-o typo.tar ap").exits(2).says("there is no image");
    export(&node, &format!("-o some.tar ap {}", image.name))
        .exits(1)
        .says("left out ap:")
        .says(&format!("exported {}", image.name));
    export(&node, ">/dev/full").exits(2).says("cannot write the archive");
    let on_terminal =
        format!("script -qec 'imgverify export --address {:?}' /dev/null", node.socket);
    node.sh(&on_terminal).exits(2).says("not written to a terminal");

    let twin = Archive::docker(&[&image.env(&["A=b"])]).save(node.folder(), "twin.tar");
    node.ctr(&["-n", "second", "images", "import", "--no-unpack", twin.to_str().unwrap()])
        .success();
    export(&node, "-o two.tar").exits(2).says("choose one with --namespace");
    export(&node, "-o two.tar -n second").success();
    assert_eq!(node.sh("cd $HOME; ls -A | grep 'tar$\\|tmp$'").stdout, "some.tar\ntwo.tar\n");
}
