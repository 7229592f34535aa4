//! The commands that `airgap` offers, pasted into a shell.

use std::{ffi::OsString, fs, os::unix::ffi::OsStringExt, path::Path, process::Command};

use testkit::{Archive, Ran, archive::save, image::gzip};

use super::archives::{folder, image};
use crate::{airgap, imgverify};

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

#[test]
#[ignore = "needs xz and zstd: run scripts/test"]
fn fixes_work_for_any_file_name() {
    let scratch = folder();
    xz(&tar("xz"), scratch.path(), "a.tar.xz");
    let packed = fs::read(scratch.path().join("a.tar.xz")).unwrap();
    for stem in [&b"-rf"[..], b"two\nlines\n", b"caf\xe9", b"host:it's $(a)"] {
        let folder = folder();
        let name = |ending: &str| OsString::from_vec([stem, ending.as_bytes()].concat());
        let nested = Archive::oci(&[&image("nested")]).prefixed("-top\n/").tar();
        let bare = Archive::oci(&[&image("bare")]).without("oci-layout").tar();
        let files = [
            (name("1.tar"), gzip(&tar("misnamed"))),
            (name("2.tar.xz"), packed.clone()),
            (name("3.tar"), nested),
            (name("4.tar"), bare),
        ];
        for (name, bytes) in files {
            fs::write(folder.path().join(&name), bytes).unwrap();
            // The text report is what people copy from.
            let report = Ran::of(imgverify().args(["airgap", "--"]).arg(name).current_dir(&folder));
            let report = report.exits(1).stdout;
            let fix = &report[report.find("test ! -e").unwrap()..].lines().next().unwrap();
            Ran::of(Command::new("bash").args(["-c", fix]).current_dir(&folder)).success();
        }
        assert_eq!(airgap(folder.path(), &[]).finds(&[]).json()["totals"]["images"], 4);
    }
}
