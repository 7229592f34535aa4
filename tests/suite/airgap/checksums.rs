//! `--checksums` and `--expect`, as programs write them and from memory.

use std::process::Command;

use imgverify::{Checksums, Code, ImageList, Options};
use testkit::{Archive, Ran, archive::save, image::digest};

use super::archives::{folder, image};
use crate::airgap;

#[test]
#[ignore = "needs openssl: run scripts/test"]
fn what_hashing_programs_write_is_understood() {
    let (folder, tar) = (folder(), |name| Archive::oci(&[&image(name)]).tar());
    for command in [
        "openssl sha256 'a (1).tar'",
        "openssl sha256 -r 'a (1).tar'",
        "openssl sha256 <'a (1).tar'",
        "openssl sha256 'a (1).tar' | sed s/SHA2-256/SHA256/",
        "openssl sha256 <'a (1).tar' | sed s/SHA2-256//",
        "sha256sum <'a (1).tar'",
        "sha256sum 'a (1).tar' | head -c 64",
        "printf sha256:; sha256sum 'a (1).tar' | cut -d ' ' -f 1",
    ] {
        let path = save(&folder, "a (1).tar", tar("a"));
        let written = Ran::of(Command::new("sh").args(["-c", command]).current_dir(&folder));
        let list = save(&folder, "list", written.success().stdout);
        airgap(&path, &["--checksums", list.to_str().unwrap()]).finds(&[]);
        save(&folder, "a (1).tar", tar("b"));
        airgap(&path, &["--checksums", list.to_str().unwrap()]).finds(&["checksum-mismatch"]);
    }
}

#[test]
fn a_bare_hash_vouches_for_one_file() {
    let (folder, tar) = (folder(), Archive::oci(&[&image("a")]).tar());
    let (path, hash) = (save(&folder, "a.tar", &tar), digest(&tar));
    airgap(&path, &["--checksums", &hash[7..]]).finds(&[]);
    airgap(&path, &["--checksums", &digest("other")]).finds(&["checksum-mismatch"]);
    airgap(&path, &["--checksums", "absent.txt"]).exits(2).says("absent.txt");
    Archive::oci(&[&image("b")]).save(&folder, "b.tar");
    airgap(folder.path(), &["--checksums", &hash]).finds(&["warning:unverified"]).says("b.tar");
}

#[test]
fn lists_can_come_from_memory() {
    let tar = Archive::oci(&[&image("a")]).tar();
    let expected =
        ImageList::parse("images", "\u{feff}# ours\r\nexample.test/a:v1\r\nredis:7").unwrap();
    let checksums = Checksums::parse("sums", &format!("{}  a.tar", &digest("other")[7..])).unwrap();
    let archive = imgverify::Archive::from_reader(std::io::Cursor::new(tar)).checksums(checksums);
    let report = archive.verify(&Options::default().expect(expected)).unwrap();
    let codes: Vec<Code> = report.findings().iter().map(|finding| finding.code).collect();
    assert_eq!(codes, [Code::ImageMissing, Code::ChecksumMismatch]);
    assert!(
        report.findings().iter().all(|finding| finding.origin == Some(imgverify::Origin::Image))
    );
    let error = ImageList::parse("images", "redis\nnot a name").unwrap_err();
    assert!(error.to_string().contains("images, line 2"), "{error}");
}
