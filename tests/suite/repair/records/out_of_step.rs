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
