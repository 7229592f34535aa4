//! Stores that are not rebuilt. They stay as they are, and nothing in them can be lost.

use testkit::{Ran, Setup};

use super::{Has, Store, assert_clean};

const FILES: &str = "cd $ROOT; sha256sum $META; find io.* | sort";

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_later_schema_is_refused() {
    let store = Store::new(Setup::new("overlayfs"), Has::Blobs);
    store.node.claim_later_schema();
    store.verify().finds(&[]);
    store.sh("rm $BACKEND");
    let before = store.sh(FILES).stdout;
    store.repair().finds(&["metadata-corrupt"]).says("version 5").says("imgverify export");
    assert_eq!(store.sh(FILES).stdout, before);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn another_snapshotter_is_refused_only_if_its_records_are_at_stake() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::Blobs);
    store.node.start();
    store.node.import_file(&store.archive, &["--snapshotter", "erofs"]).success();
    store.node.stop();
    store.sh("rm $BACKEND");
    store
        .run("repair", &["--apply", "--snapshotter", "overlayfs"])
        .finds(&[])
        .says("rebuild-records");
    store.start_and_collect();
    store.node.run(&store.images[1], &["--snapshotter", "erofs"]).success();
    store.node.stop();

    store.sh("zero $META 0 2");
    let before = store.sh(FILES).stdout;
    store.repair().exits(1).says("the erofs snapshotter");
    assert_eq!(store.sh(FILES).stdout, before);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn with_no_file_list_the_directories_are_kept_and_an_archive_places_them() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::Cache);
    store.sh("rm -r $BACKEND $HOME/cache-root");
    let before = store.sh(FILES).stdout;
    store.repair().exits(1).says("--against");
    assert_eq!(store.sh(FILES).stdout, before);

    let repaired = store.run("repair", &["--apply", "--against", store.archive.to_str().unwrap()]);
    assert_clean(&repaired, "");
    assert!(!repaired.stdout.contains("rebuild-snapshot"), "{repaired:?}");
    store.start_and_collect();
    store.assert_images_run("");
    assert!(store.has_job());
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_unattended_repair_keeps_what_it_cannot_rebuild_from_the_collector() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::Cache);
    store.sh("rm -r $META $BACKEND; mv $HOME/cache-root $HOME/cache-aside");
    for _ in 0..2 {
        store
            .run("repair", &["--apply", "--unattended", "--quarantine-limit", "1"])
            .exits(1)
            .says("store-");
    }
    store.node.start();
    for _ in 0..2 {
        store.node.import_file(&store.archive, &[]);
    }
    store.node.ctr(&["images", "rm", "--sync", &store.images[0].name]).success();
    store.node.stop();
    store.sh("! find $FOLDER/snapshots -name own | grep own");

    // The copy is a root of its own.
    let copy = "$ROOT/imgverify-quarantine/store-*";
    store.sh(&format!("grep mine {copy}/*/snapshots/*/fs/own"));
    let repair =
        format!("imgverify repair --apply --format json --cache $HOME/cache-aside --root {copy}");
    let repaired = Ran::of(&mut store.node.command(&repair));
    assert_clean(&repaired, "");
    assert_eq!(repaired.json()["images"].as_array().unwrap().len(), 3);
}
