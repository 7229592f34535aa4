//! What users hand over and get back: files as they save them, platforms, and reports.

mod platforms;
mod saved;

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use testkit::{Ran, archive::save};

use super::archives::folder;
use crate::imgverify;

const BUNDLE: &str = "fixtures/bundle.tar.zst";

/// As Windows PowerShell saves `text`.
pub fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn a_report_obeys_the_umask_and_keeps_the_mode_of_its_file() {
    let folder = folder();
    let mode_after = |name: &str, umask: &str| {
        let path = folder.path().join(name);
        let script = format!("umask {umask}; exec \"$0\" airgap {BUNDLE} --output \"$1\"");
        let mut shell = Command::new("sh");
        testkit::run::isolate(&mut shell).args(["-c", &script]);
        Ran::of(shell.arg(testkit::node::program()).arg(&path)).success();
        assert!(fs::read_to_string(&path).unwrap().contains("No errors"));
        path.metadata().unwrap().permissions().mode() & 0o7777
    };
    assert_eq!(mode_after("private", "077"), 0o600);
    assert_eq!(mode_after("private", "022"), 0o600);
    assert_eq!(mode_after("shared", "002"), 0o664);
    assert_eq!(mode_after("shared", "077"), 0o664);
}

#[test]
fn every_number_of_bytes_takes_a_suffix() {
    let folder = folder();
    let list = save(&folder, "list", "not a name");
    for words in [
        &["repair", "--apply", "--unattended", "--quarantine-limit", "1.5Gi"][..],
        &["watch", "--repair", "--quarantine-limit", "500 MB"],
        &["node", "--limit-rate", "1T"],
    ] {
        // The list is read after the arguments are parsed, and before the store is opened.
        let mut command = imgverify();
        command.args(words).arg("--root").arg(folder.path()).arg("--expect").arg(&list);
        Ran::of(&mut command).exits(2).says("is not an image name");
    }
}
