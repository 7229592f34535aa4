//! Databases that are whole and do not match the disk, and stores that only seem so.

use testkit::Setup;

use super::{Has, Store, assert_clean, drop_record, meta_db};
use crate::root_tests;

#[track_caller]
fn assert_cured(store: &mut Store) {
    assert_clean(&store.repair().says("rebuild-records"), "");
    store.start_and_collect();
    store.assert_images_run("");
}

root_tests!(a_daemon_that_has_made_new_files_is_not_believed {
    with_no_cache: Has::Blobs;
    with_no_blobs: Has::Cache;
});

fn a_daemon_that_has_made_new_files_is_not_believed(has: Has) {
    let mut store = Store::new(Setup::new("overlayfs"), has);
    store.sh("rm $META $BACKEND");
    store.node.start();
    store.node.ctr(&["leases", "create", "--id", "later"]).success();
    store.node.kill();
    store.verify().exits(1).says("containerd has made a new one");
    assert_cured(&mut store);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_image_that_only_the_disk_knows_comes_back_with_no_blobs() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::Cache);
    store.sh("cp $HOME/older/meta.db $META; cp $HOME/older/metadata.db $BACKEND; rm $HOME/cache-root/v1/*.store");
    assert_cured(&mut store);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_database_from_before_a_removal_is_older() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    let other = store.images[2].clone();
    for files in ["$META", "$META $BACKEND"] {
        store.restore();
        store.sh(&format!("cp --parents {files} $HOME/older"));
        store.node.start();
        store.node.ctr(&["images", "rm", "--sync", &other.name]).success();
        store.node.stop();
        store.sh(&format!("for file in {files}; do cp $HOME/older$file $file; done"));
        store.verify().finds(&["metadata-corrupt"]).says("meta.db is older");
        assert_clean(&store.repair(), files);
        store.start_and_collect();
        assert!(!store.image_lines().iter().any(|line| line.contains("other")), "{files}");
        store.node.import_file(&store.archive, &[]).success();
        store.assert_images_run(files);
        store.node.stop();
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_image_stays_removed_from_one_of_two_namespaces() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    store.node.start();
    let in_tools = |store: &Store, words: &[&str]| {
        store.node.ctr(&[&["-n", "tools", "images"], words].concat()).success().stdout
    };
    in_tools(&store, &["import", "--local", store.archive.to_str().unwrap()]);
    store.verify().finds(&[]);
    in_tools(&store, &["rm", "--sync", &store.images[2].name]);
    let left = in_tools(&store, &["ls", "-q"]);
    store.node.stop();
    store.sh("rm $META");
    assert_cured(&mut store);
    assert_eq!(in_tools(&store, &["ls", "-q"]), left);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_store_that_was_restored_whole_or_has_discarded_a_layer_is_sound() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    store.node.start();
    store.node.ctr(&["images", "tag", &store.images[2].name, "example.test/later:1"]).success();
    store.verify().finds(&[]);
    store.node.stop();
    store.restore();
    store.verify().finds(&[]);

    // As after `ctr content rm`, with no collection yet.
    drop_record(&meta_db(&store.node), &store.images[0].blob_digest(2));
    assert_clean(&store.verify(), "");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_copy_of_a_store_gets_its_names_from_the_cache() {
    let store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    let options = "--root $HOME/sound/root --cache $HOME/cache-root";
    store.sh(&format!("rm $HOME/sound/root/*/meta*.db; imgverify repair --apply {options}"));
    store.sh(&format!("imgverify node --verbose {options}")).says("example.test/app:second");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn blobs_that_the_same_cut_emptied_are_replaced() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    store.sh("truncate -s 0 $ROOT/io.containerd.content.v1.content/blobs/sha256/*; rm $META");
    let repaired = store.run("repair", &["--apply", "--against", store.archive.to_str().unwrap()]);
    assert_clean(&repaired.says("replace-blob"), "");
    store.start_and_collect();
    store.assert_images_run("");
    assert_eq!(store.image_lines(), store.names);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_index_that_an_import_left_is_no_further_image() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    let words: Vec<_> = store.names.first().unwrap().split(' ').collect();
    let index = serde_json::json!({"schemaVersion": 2, "manifests": [{
        "mediaType": words[1],
        "digest": words[2],
        "size": std::fs::metadata(store.node.blob(words[2])).unwrap().len(),
        "platform": {"os": "linux", "architecture": "amd64"},
    }]});
    // A power cut can undo containerd's removal of this file.
    store.sh(&format!(
        "cd $ROOT/*.content/blobs/sha256; echo '{index}' >new; mv new $(sha256sum <new | cut -c-64); rm $META"
    ));
    assert_cured(&mut store);
    assert_eq!(store.image_lines(), store.names);
}
