//! `--cache`, `--new`, `--direct` and `--limit-rate`.

use std::{collections::BTreeMap, fs, path::Path};

use testkit::{Archive, Image, Layer, programs::tiny};

use crate::airgap;

/// Each file of a cache, by name.
fn files(cache: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = cache.join("v1").read_dir().unwrap().map(Result::unwrap);
    entries
        .map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()))
        .collect()
}

#[test]
fn an_archive_fills_the_cache_with_no_byte_of_any_file() {
    let folder = tempfile::tempdir().unwrap();
    let layer = Layer::new().program("app", tiny()).file("secret.conf", "password=hunter2");
    let image = Image::new("app").gzip_layer(&layer).command(&["/app"]);
    let archive = Archive::oci(&[&image]).save(&folder, "app.tar");
    let cache = folder.path().join("cache");
    airgap(&archive, &["--cache", cache.to_str().unwrap()]).finds(&[]);

    let mut expected = [
        format!("{}.layer", &image.diff_id(0)[7..]),
        format!("{}.blob", &image.blob_digest(0)[7..]),
    ];
    expected.sort();
    let files = files(&cache);
    assert!(files.keys().eq(&expected), "{:?}", files.keys());
    let text =
        String::from_utf8_lossy(&files.into_values().flatten().collect::<Vec<_>>()).into_owned();
    assert!(text.contains("secret.conf") && !text.contains("hunter2"));

    // A file is in the folder's place.
    airgap(&archive, &["--cache", archive.to_str().unwrap()]).exits(2).says("cannot write");
}
