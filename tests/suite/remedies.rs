//! The commands that `airgap` offers, pasted into a shell.

use std::{fs, path::Path, process::Command};

use testkit::{Archive, Ran, archive::save, image::gzip};

use crate::{
    airgap,
    archives::{folder, image},
};

fn tar(name: &str) -> Vec<u8> {
    Archive::oci(&[&image(name)]).tar()
}

fn xz(bytes: &[u8], folder: &Path, name: &str) {
    let plain = save(folder, name.trim_end_matches(".xz"), bytes);
    Ran::of(Command::new("xz").arg(plain)).success();
}

/// Runs the fix of each finding in `folder`, after `prelude`. Says which ones succeeded.
fn paste_fixes(folder: &Path, prelude: &str) -> Vec<bool> {
    let report = airgap(folder, &[]).exits(1).json();
    let paste = |finding: &serde_json::Value| {
        let script = format!("{prelude}\n{}", finding["fix"].as_str().unwrap());
        Command::new("sh")
            .args(["-c", &script])
            .current_dir(folder)
            .output()
            .unwrap()
            .status
            .success()
    };
    report["findings"].as_array().unwrap().iter().map(paste).collect()
}

#[test]
#[ignore = "needs xz and zstd: run scripts/test"]
fn fixes_mend_a_folder_and_lose_no_image() {
    let folder = folder();
    xz(&tar("xz"), folder.path(), "a.tar.xz");
    save(&folder, "a.tar.zst", testkit::image::zstd(&tar("zstd")));
    save(&folder, "a.tar", gzip(&tar("misnamed")));
    save(&folder, "a.tar.gz", gzip(&tar("gzip")));
    Archive::oci(&[&image("nested")]).with("--help", "").prefixed("a top/").save(&folder, "b.tar");
    Archive::oci(&[&image("bare")]).without("oci-layout").save(&folder, "c.tar");
    assert_eq!(paste_fixes(folder.path(), ""), [true; 4]);
    assert_eq!(airgap(folder.path(), &[]).finds(&[]).json()["totals"]["images"], 6);
}

#[test]
#[ignore = "needs xz and zstd: run scripts/test"]
fn a_fix_that_fails_keeps_the_original() {
    let folder = folder();
    xz(&tar("a"), folder.path(), "a.tar.xz");
    assert_eq!(paste_fixes(folder.path(), "xz() { return 127; }"), [false]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    assert!(folder.path().join("a.tar.xz").exists());
}

#[test]
fn of_two_fixes_with_one_target_the_second_waits() {
    let folder = folder();
    save(&folder, "a.tar", gzip(&tar("one")));
    save(&folder, "a.gz", gzip(&tar("two")));
    assert_eq!(paste_fixes(folder.path(), ""), [true, false]);
    assert_eq!(paste_fixes(folder.path(), ""), [true]);
    assert_eq!(airgap(folder.path(), &[]).finds(&[]).json()["totals"]["images"], 2);
}
