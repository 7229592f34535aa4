//! Each kind of damage is one error, and one command cures it.

use testkit::Setup;

use super::{Has, Store, assert_clean, backend_db, drop_record, meta_db};
use crate::root_tests;

struct Damage {
    apply: fn(&Store),
    message: &'static str,
    /// Whether meta.db still has the container and every name.
    keeps_meta: bool,
}

fn damages() -> Vec<Damage> {
    let of_meta = |apply, message| Damage { apply, message, keeps_meta: false };
    let of_other = |apply, message| Damage { apply, message, keeps_meta: true };
    vec![
        of_meta(|store| drop(store.sh("rm $META")), "meta.db is gone"),
        of_meta(|store| drop(store.sh(": >$META")), "meta.db is empty"),
        of_meta(
            |store| drop(store.sh("zero $META 0 $(($(stat -c %s $META) / 4096))")),
            "meta.db has no valid header",
        ),
        of_other(|store| drop(store.sh("zero $META 0 2")), "meta.db has no valid header"),
        of_meta(|store| drop(store.sh("truncate -s 40K $META")), "meta.db is cut short"),
        of_meta(|store| drop(store.sh("cp $HOME/older/meta.db $META")), "meta.db is older than"),
        of_other(
            |store| drop_record(&meta_db(&store.node), &store.images[0].chain_id(0)),
            "meta.db has lost the record",
        ),
        of_other(
            |store| drop_record(&meta_db(&store.node), &store.images[0].chain_id(2)),
            "meta.db has lost the record",
        ),
        of_other(
            |store| drop_record(&meta_db(&store.node), &store.images[0].id()),
            "meta.db has lost the record",
        ),
        of_other(|store| drop(store.sh("rm $BACKEND")), "metadata.db is gone"),
        of_other(
            |store| drop(store.sh("zero $BACKEND 0 $(($(stat -c %s $BACKEND) / 4096))")),
            "metadata.db has no valid header",
        ),
        of_other(|store| drop(store.sh("truncate -s 12K $BACKEND")), "metadata.db is cut short"),
        of_other(
            |store| drop(store.sh("cp $HOME/older/metadata.db $BACKEND")),
            "metadata.db is older than",
        ),
        of_other(
            |store| drop_record(&backend_db(&store.node), &store.images[0].chain_id(0)),
            "metadata.db has lost the record",
        ),
        of_meta(|store| drop(store.sh("rm $META $BACKEND")), "meta.db is gone"),
        of_meta(
            |store| {
                drop(store.sh("cp $HOME/older/meta.db $META; cp $HOME/older/metadata.db $BACKEND"))
            },
            "is older than",
        ),
    ]
}

root_tests!(every_damage_is_one_error_and_is_cured {
    overlayfs_2: Setup::new("overlayfs"), Has::BlobsAndCache;
    overlayfs_1_6_with_no_cache: Setup { version: "1.6", ..Setup::new("overlayfs") }, Has::Blobs;
    overlayfs_1_7_with_no_blobs: Setup { version: "1.7", ..Setup::new("overlayfs") }, Has::Cache;
    native_with_no_blobs: Setup::new("native"), Has::Cache;
    rootless_fuse_overlayfs: Setup { rootless: true, ..Setup::new("fuse-overlayfs") }, Has::Blobs;
});

fn every_damage_is_one_error_and_is_cured(setup: Setup, has: Has) {
    let mut store = Store::new(setup, has);
    let owners = "stat -c '%a %u %g' $META $BACKEND";
    let owners_before = store.sh(owners).stdout;
    for Damage { apply, message, keeps_meta } in damages() {
        store.restore();
        // A scan of the restored store replaces the record that the case before has left.
        store.verify().finds(&[]);
        apply(&store);
        let found = store.verify().exits(1);
        let errors: Vec<_> =
            found.findings().into_iter().filter(|own| own["severity"] == "error").collect();
        assert!(
            matches!(&errors[..], [only] if only["code"] == "metadata-corrupt" && only["origin"] == "node"),
            "{message}: {found:?}"
        );
        found.says(message);

        let repaired = store.repair().says("rebuild-records");
        assert_clean(&repaired, message);
        assert_eq!(store.sh(owners).stdout, owners_before, "{message}");
        store.start_and_collect();
        store.assert_images_run(message);
        store.assert_nothing_is_deleted();
        if keeps_meta || has != Has::Blobs {
            assert_eq!(store.image_lines(), store.names, "{message}");
        } else if store.image_lines() != store.names {
            repaired.says("named by");
        }
        assert!(!keeps_meta || store.has_job(), "{message}");
        store.node.stop();
    }
}

root_tests!(a_lost_folder_is_unpacked_again {
    from_blobs: Has::Blobs;
    from_an_archive: Has::Cache;
});

fn a_lost_folder_is_unpacked_again(has: Has) {
    let mut store = Store::new(Setup::new("overlayfs"), has);
    store.sh("rm -r $FOLDER");
    let found = store.verify().finds(&["metadata-corrupt"]).says("folder is gone");
    assert!(!found.stdout.contains("--snapshotter-root"), "{found:?}");
    let archive = store.archive.to_str().unwrap();
    let against: &[&str] = if has == Has::Cache { &["--against", archive] } else { &[] };
    store.run("repair", &[&["--apply"], against].concat()).finds(&[]).says("job");
    store.start_and_collect();
    store.assert_images_run("");
    assert_eq!(store.image_lines(), store.names);
}

root_tests!(files_that_the_same_cut_emptied_are_mended {
    overlayfs: "overlayfs";
    native: "native";
});

fn files_that_the_same_cut_emptied_are_mended(snapshotter: &'static str) {
    let mut store = Store::new(Setup::new(snapshotter), Has::Blobs);
    store.sh(
        "find $FOLDER/snapshots -type f ! -name own -exec truncate -s 0 {} +; rm $META $BACKEND",
    );
    let repaired = store.repair().says("restore");
    assert_clean(&repaired, "");
    assert!(!repaired.stdout.contains("rebuild-snapshot"), "{repaired:?}");
    store.start_and_collect();
    store.assert_images_run("");
    store.assert_nothing_is_deleted();
}
