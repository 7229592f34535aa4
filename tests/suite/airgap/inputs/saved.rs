//! Files as people save them give what a clean one gives, or a message that names the cause.

use testkit::{Archive, Ran, archive::save, image::digest};

use super::{BUNDLE, utf16};
use crate::airgap::archives::{folder, image};
use crate::{airgap, imgverify};

fn pod(name: &str) -> String {
    format!(
        "kind: Pod\nmetadata:\n  name: {name}\nspec:\n  containers:\n  - name: c\n    image: {name}:1\n"
    )
}

fn given(flag: &str, bytes: impl AsRef<[u8]>) -> Ran {
    let folder = folder();
    let path = save(&folder, "file", bytes);
    if ["--registries", "--auth-file"].contains(&flag) {
        // The files are read first, and this name ends the run before any connection.
        return Ran::of(imgverify().args(["registry", "not a name", flag]).arg(path));
    }
    airgap(BUNDLE, &[flag, path.to_str().unwrap()])
}

#[test]
fn manifests_with_marks_can_be_joined() {
    let (a, b) = (pod("a"), pod("b"));
    let json = |name: &str| {
        format!(r#"{{"kind": "Pod", "spec": {{"containers": [{{"image": "{name}:1"}}]}}}}"#)
    };
    for joined in [
        format!("\u{feff}---\n{a}\u{feff}---\n{b}").into_bytes(),
        format!("\u{feff}{a}---\n\u{feff}{b}").into(),
        format!("\u{feff}{}\u{feff}{}", json("a"), json("b")).into(),
        [utf16(&a), utf16(&format!("---\n{b}"))].concat(),
    ] {
        given("--manifests", joined).finds(&["image-missing"; 2]).says("/a:1").says("/b:1");
    }
}

#[test]
fn checksums_from_windows_are_understood() {
    let (folder, tar) = (folder(), |name| Archive::oci(&[&image(name)]).tar());
    let hex = digest(tar("a"))[7..].to_owned();
    let (upper, other) = (hex.to_uppercase(), digest("other")[7..].to_uppercase());
    let spaced: Vec<_> = (0..32).map(|byte| &hex[2 * byte..][..2]).collect();
    let table =
        "\nAlgorithm       Hash      Path\n---------       ----      ----\nSHA256          ";
    let done = "CertUtil: -hashfile command completed successfully.\n";
    for list in [
        format!(
            "{table}{other}       C:\\b.tar\nSHA256          {upper}       C:\\My files\\a.tar\n\n"
        ),
        format!("{table}{upper}       C:\\Users\\some...\n"),
        format!(
            "Algorithm : SHA256\nHash      : {upper}\nPath      : C:\\long\\a\n            .tar\n\nAlgorithm : SHA256\nHash      : {other}\nPath      : C:\\b.tar\n"
        ),
        format!(
            "#TYPE FileHash\n\"Algorithm\",\"Hash\",\"Path\"\n\"SHA256\",\"{upper}\",\"C:\\a.tar\"\n"
        ),
        format!("SHA256 hash of b.tar:\n{other}\n{done}SHA256 hash of .\\a.tar:\n{hex}\n{done}"),
        format!("SHA256 hash of file a.tar:\n{}\n{done}", spaced.join(" ")),
        format!(
            "SHA256-Hash von a.tar:\n{hex}\nCertUtil: -hashfile-Befehl wurde erfolgreich ausgeführt.\n"
        ),
    ] {
        let list = save(&folder, "list", utf16(&list.replace('\n', "\r\n")));
        let check = |name| {
            airgap(save(&folder, "a.tar", tar(name)), &["--checksums", list.to_str().unwrap()])
        };
        check("a").finds(&[]);
        check("b").finds(&["checksum-mismatch"]);
    }
    given("--checksums", done).exits(2).says("no line holds a SHA-256 checksum");
    given("--checksums", format!("SHA1 hash of a.tar:\n{}\n", &hex[..40])).exits(2).says("SHA-256");
}

#[test]
fn text_that_is_not_valid_is_named() {
    for flag in ["--expect", "--checksums", "--manifests", "--registries", "--auth-file"] {
        given(flag, b"\n# f\xfcr\n").exits(2).says("line 2 is not valid UTF-8");
        given(flag, &utf16("a: b\n")[2..]).exits(2).says("UTF-16 with no byte-order mark");
        given(flag, &utf16("a: b\n")[..5]).exits(2).says("not valid UTF-16LE");
    }
}

#[test]
fn a_false_space_is_named() {
    let secret = "kind: Secret\nstringData:\n  .dockerconfigjson: '{}'\n";
    let mirrors = "mirrors:\n  a.test:\n    endpoint:\n    - b.test\n";
    for (flag, text) in
        [("--manifests", &*pod("a")), ("--auth-file", secret), ("--registries", mirrors)]
    {
        // Each space in turn.
        for (at, _) in text.match_indices(' ') {
            let pasted = format!("{}\u{a0}{}", &text[..at], &text[at + 1..]);
            assert_ne!(given(flag, pasted).says("no-break space").status, 0);
        }
        given(flag, text.replacen("\n  ", "\n\t", 1)).exits(2).says("has a tab");
    }
    given("--auth-file", "{\u{a0}\"auths\": {}}").exits(2).says("no-break space");
    given("--expect", "a:1\u{a0}b:1").exits(2).says("no-break space");
    given("--expect", "a\t1").exits(2).says("a tab");
    let prose = "---\nkind: ConfigMap\ndata:\n  a: 1\u{a0}km\n  b: |\n    \u{a0}Note:\u{a0}x\n";
    given("--manifests", pod("a") + prose).finds(&["image-missing"]);
}
