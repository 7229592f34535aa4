//! Each page of both databases, zeroed in turn.

use std::collections::HashSet;

use testkit::Setup;

use super::{Has, Store, assert_clean, backend_db, meta_db};
use crate::root_tests;

root_tests!(no_page_is_the_end_of_a_store {
    with_no_cache: Has::Blobs;
    with_no_blobs: Has::Cache;
});

fn no_page_is_the_end_of_a_store(has: Has) {
    let mut store = Store::new(Setup::new("overlayfs"), has);
    let mut outcomes = HashSet::new();
    let mut live_pages = 0;
    for database in [meta_db(&store.node), backend_db(&store.node)] {
        store.restore();
        let sound = std::fs::read(&database).unwrap();
        for (page, bytes) in sound.chunks(4096).enumerate().skip(2) {
            if bytes.iter().all(|byte| *byte == 0) {
                continue;
            }
            let case = format!("page {page} of {database:?}");
            store.restore();
            store.sh(&format!("zero {database:?} {page} 1"));
            let repaired = store.repair();
            assert_clean(&repaired, &case);
            if !repaired.stdout.contains("rebuild-records") {
                continue;
            }
            live_pages += 1;
            store.assert_nothing_is_deleted();
            // Most pages give the same records, and containerd need judge those only once.
            let hash = "tail -q -c +8193 $META $BACKEND | sha256sum";
            if !outcomes.insert(store.sh(hash).stdout) {
                continue;
            }
            store.start_and_collect();
            store.assert_images_run(&case);
            let lines = store.image_lines();
            let is_right =
                |line: &String| line.starts_with("sha256:") || store.names.contains(line);
            assert!(lines.iter().all(is_right), "{case}: {lines:#?}");
            assert!(has == Has::Blobs || lines == store.names, "{case}: {lines:#?}");
            store.node.stop();
        }
    }
    assert!(live_pages > 20, "{live_pages}");
}
