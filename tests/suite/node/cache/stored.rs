//! A cache that an earlier release wrote. ee03d4c made `fixtures/cache-v1` with
//! `imgverify airgap --platform linux/amd64 --platform linux/arm64 --cache fixtures/cache-v1 fixtures/bundle.tar.zst`.

use std::path::Path;

use testkit::Setup;

use super::files;

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_stored_cache_opens_whole_and_gains_the_tar_headers() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let (stored, bundle) = (fixtures.join("cache-v1"), fixtures.join("bundle.tar.zst"));
    let node = Setup::new("overlayfs").start();
    let (cache, archive) = (node.home().join("cache"), node.home().join("bundle.tar"));
    let with_cache = ["--cache", cache.to_str().unwrap()];
    let restore = format!("rm -rf {cache:?}; cp -r {stored:?} {cache:?}; chmod -R go= {cache:?}");
    let layers_with_headers = || {
        let now = files(&cache);
        assert!(files(&stored).iter().all(|(name, bytes)| now[name] == *bytes));
        now.keys().filter(|name| name.ends_with(".headers")).count()
    };
    node.sh(&format!("{restore}; zstd -d {bundle:?} -o {archive:?}")).success();
    node.import_file(&archive, &["--discard-unpacked-layers"]).success();
    node.discard_layers();
    node.verify(&[]).finds(&["warning:layer-discarded"]);

    // The stored file lists are all that there is of the layers.
    assert_eq!(node.verify(&with_cache).finds(&[]).json()["totals"]["snapshots"], 3);
    assert_eq!(layers_with_headers(), 0);
    node.verify(&[&with_cache[..], &["--against", bundle.to_str().unwrap()]].concat()).finds(&[]);
    assert_eq!(layers_with_headers(), 3);

    node.import_file(&archive, &[]).success();
    node.sh(&restore).success();
    node.verify(&with_cache).finds(&[]);
    assert_eq!(layers_with_headers(), 3);
    node.sh(&format!("truncate -s 40 {cache:?}/v1/*.headers")).success();
    node.verify(&with_cache).finds(&[]);
    assert!(files(&cache).values().all(|bytes| bytes.len() > 40));

    let entry = node.snapshot_with("usr/bin/entry").join("usr/bin/entry");
    node.sh(&format!("{restore}; printf X | dd of={entry:?} bs=1 seek=9 conv=notrunc")).success();
    node.verify(&with_cache).finds(&["file-modified /usr/bin/entry"]);
}
