//! Rebuilds that are killed, and stores whose daemon runs.

use testkit::{Ran, Setup};

use super::{Has, Store, assert_clean, backend_db, drop_record};

/// The calls that change a name in a folder.
const CALLS: &str = "renameat,renameat2,linkat,unlinkat,mkdirat";

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_kill_at_any_step_loses_nothing_and_the_next_run_finishes() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::Blobs);
    let mut kills = 0;
    for call in CALLS.split(',') {
        for nth in 1.. {
            let case = format!("{call} number {nth}");
            store.restore();
            store.sh("cp $HOME/older/meta.db $META; rm $BACKEND");
            let strace = format!(
                "strace -f -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={nth} imgverify repair --apply --root $ROOT"
            );
            if Ran::of(&mut store.node.command(&strace)).status == 0 {
                break;
            }
            kills += 1;
            // Before the fence stands the store is as it was, and containerd must not see it yet.
            let is_untouched =
                store.sh("cmp -s $META $HOME/older/meta.db && echo yes || true").stdout;
            if is_untouched.is_empty() {
                store.node.start();
                store.node.ctr(&["leases", "create", "--id", "sweep"]);
                store.node.ctr(&["leases", "rm", "--sync", "sweep"]);
                store.node.kill();
            }
            assert_clean(&store.repair(), &case);
            assert_eq!(store.sh("find $ROOT -name '*.db.imgverify-*'").stdout, "", "{case}");
            store.sh("find $ROOT/imgverify-quarantine -type f -exec cmp -s $HOME/older/meta.db {} ';' -print | grep .");
            store.start_and_collect();
            store.assert_images_run(&case);
            store.assert_nothing_is_deleted();
            store.node.stop();
        }
    }
    assert!(kills >= 8, "{kills}");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn nothing_is_written_under_a_running_daemon() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::BlobsAndCache);
    for damage in ["rm $META", "zero $META 0 2", "cp $HOME/older/meta.db $META"] {
        store.restore();
        store.sh(damage);
        store.node.start();
        // The daemon writes to its files, and a rebuild replaces them.
        let files = "ls -i $META $BACKEND $ROOT $FOLDER/snapshots $(dirname $META)";
        let before = store.sh(files).stdout;
        store.verify().finds(&["metadata-corrupt"]);
        let plan = store.repair().exits(1).json();
        let steps = plan["repair"]["advice"][0]["steps"].as_array().unwrap();
        let [stop, repair, start] = &steps[..] else { panic!("{damage}: {plan}") };
        assert!(stop.to_string().contains("stop") && start.to_string().contains("start"), "{plan}");
        // Naming the root does not hide the daemon.
        Ran::of(&mut store.node.command("imgverify repair --apply --root $ROOT")).exits(1);
        assert_eq!(store.sh(files).stdout, before, "{damage}");

        store.node.kill();
        store.sh(&format!("IMGVERIFY_CACHE=$HOME/cache-root {}", repair.as_str().unwrap()));
        store.start_and_collect();
        store.assert_images_run(damage);
        assert_eq!(store.image_lines(), store.names, "{damage}");
        store.node.stop();
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_running_daemon_unpacks_again_what_its_snapshotter_has_lost() {
    let mut store = Store::new(Setup::new("overlayfs"), Has::Blobs);
    // The directory of `job` would be collected with the layers.
    store.sh("rm $BACKEND");
    store.node.start();
    store.repair().finds(&["metadata-corrupt"]);
    store.assert_nothing_is_deleted();
    store.node.kill();

    store.restore();
    store.node.start();
    store.node.ctr(&["containers", "rm", "job"]).success();
    store.node.stop();
    store.sh("rm -r $HOME/sound/root; cp -a $ROOT $HOME/sound/root");
    let damages: [fn(&Store); 3] = [
        |store| drop(store.sh("rm $BACKEND")),
        |store| drop(store.sh("cp $HOME/older/metadata.db $BACKEND")),
        |store| drop_record(&backend_db(&store.node), &store.images[0].chain_id(2)),
    ];
    for (number, damage) in damages.into_iter().enumerate() {
        store.restore();
        damage(&store);
        store.node.start();
        assert_clean(&store.repair().says("rebuild-records"), &number.to_string());
        store.assert_images_run(&number.to_string());
        store.node.stop();
    }
}
