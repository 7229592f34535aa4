//! Says what a file is, when it is not an image archive.

use imgverify_engine::{
    Code, Digest,
    fs::path,
    layer::Compression,
    report::{Draft, text},
};

use crate::{
    contents::Contents,
    input::Input,
    remedy::{self, Change},
    suffix,
};

const DOWNLOAD_AGAIN: &str =
    "download it again with curl -fL, and check the address and any proxy or login";
const SAVE_AGAIN: &str = "make the archive with docker save, ctr images export or skopeo copy";

/// The finding for an archive that lists no image.
pub fn word(input: &Input, contents: &Contents) -> Draft {
    let (what, fix) = what_it_is(input, contents);
    Draft::new(Code::ArchiveNotImage, message(input, contents))
        .found(what)
        .symptom(if contents.is_tar() {
            "unrecognized image format"
        } else {
            "archive/tar: invalid tar header"
        })
        .fix(fix)
}

pub fn message(input: &Input, contents: &Contents) -> String {
    format!("{} is not an image archive: it is {}", input.name(), what_it_is(input, contents).0)
}

/// What a file that lists no image is, and what to do about it.
fn what_it_is(input: &Input, contents: &Contents) -> (String, String) {
    if contents.is_tar() {
        return wrong_tar(input, contents);
    }
    let (what, fix) = not_tar(&contents.envelope.head);
    match contents.envelope.compression {
        Compression::None => (what, fix.into()),
        compression => (format!("{compression} around {what}"), fix.into()),
    }
}

fn not_tar(head: &[u8]) -> (String, &'static str) {
    let lower =
        String::from_utf8_lossy(head).trim_start_matches('\u{feff}').trim_start().to_lowercase();
    let inner = Compression::sniff(head);
    let (what, fix) = match head {
        [] => ("an empty file", DOWNLOAD_AGAIN),
        _ if inner != Compression::None => {
            return (format!("a second compression, {inner}"), "decompress it once");
        }
        _ if head.iter().all(|byte| *byte == 0) => (
            "a run of zeros, as a download or copy that never wrote its data leaves",
            DOWNLOAD_AGAIN,
        ),
        [b'P', b'K', 3, 4, ..] => ("a zip file", "unzip it, and use the archive inside"),
        [0x7f, b'E', b'L', b'F', ..] => {
            ("a program", "download the images archive, not the binary beside it")
        }
        [0xff, 0xfe, ..] => (
            "UTF-16 text, as PowerShell makes of `docker save >`",
            "save it again with docker save -o",
        ),
        _ if lower.starts_with("<!doctype html") || lower.contains("<html") => {
            ("a web page (HTML)", DOWNLOAD_AGAIN)
        }
        _ if lower.starts_with('<') => ("a web server's XML or HTML answer", DOWNLOAD_AGAIN),
        _ if lower.starts_with("version https://git-lfs") => {
            ("a Git LFS pointer", "run git lfs pull")
        }
        _ if lower.starts_with(r#"{"sha256sum""#) => (
            "the header of a Zarf package that was split into parts",
            "join the other parts in their order with cat, and pipe them to imgverify airgap -",
        ),
        _ if lower.starts_with(['{', '[']) => ("JSON, such as a server's error", DOWNLOAD_AGAIN),
        _ if !head.contains(&0) && !lower.contains('\u{fffd}') => ("text", DOWNLOAD_AGAIN),
        _ => ("data in no known format", DOWNLOAD_AGAIN),
    };
    (what.into(), fix)
}

/// Whether a part of `file` is named after a digest, as layers and configs are.
fn is_blob(file: &[u8]) -> bool {
    file.split(|byte| b"/.:".contains(byte)).any(|part| Digest::from_hex(part).is_some())
}

/// What a tar that lists no image is, and what to do about it.
fn wrong_tar(input: &Input, contents: &Contents) -> (String, String) {
    const SYSTEM_PATHS: [&str; 7] =
        [".dockerenv", "etc/passwd", "etc/os-release", "usr/bin", "bin", "proc", "etc/hostname"];
    let files = contents.members.iter().filter(|member| member.file().is_some());
    let files: Vec<Vec<u8>> = files.map(|member| path::clean(&member.name)).collect();
    let has = |name: &str| contents.member(name.as_bytes()).is_some();

    let has_programs =
        files.iter().any(|file| file.starts_with(b"bin/") || file.starts_with(b"usr/"));
    if has_programs || SYSTEM_PATHS.into_iter().any(has) {
        let what = "a root filesystem, as docker export writes, or a single layer";
        return (what.into(), "use docker save, which keeps the image's config and name".into());
    }
    let nested = files.iter().filter_map(|file| {
        file.strip_suffix(b"/oci-layout").or(file.strip_suffix(b"/manifest.json"))
    });
    if let Some(folder) = nested.min_by_key(|folder| folder.len()) {
        // The folders' names are the images' only names, so a new tar of one would lose them.
        if files.contains(&path::join(folder, b"version")) {
            let what = "a tar of the folders that skopeo sync writes";
            return (what.into(), "unpack it, and give the folder".into());
        }
        let all = files.iter().all(|file| path::within(file, folder));
        let what = format!("one inside an extra top folder, {}/", String::from_utf8_lossy(folder));
        return (what, remedy::repack(input, Change::Enter { folder, all }));
    }
    let archives: Vec<_> = files
        .iter()
        .filter(|file| suffix::compression(file).is_some() && !file.ends_with(b"layer.tar"))
        .map(|file| String::from_utf8_lossy(file))
        .collect();
    let (what, fix) = if has("manifest.json") || has("index.json") {
        ("a tar whose index lists no image", SAVE_AGAIN)
    } else if has("oci-layout") {
        ("an OCI layout with no index.json", SAVE_AGAIN)
    } else if has("repositories") {
        let what = "in the format of Docker before 1.10, with no manifest.json";
        (what, "load it into Docker, and save it again")
    } else if files.iter().any(|file| is_blob(file)) {
        let what =
            "the first part of one, as a download leaves that stops in a file of its full size";
        (what, DOWNLOAD_AGAIN)
    } else if !archives.is_empty() {
        let what = format!("a tar of other archives: {}", text::some_of(archives, 3));
        return (what, "unpack it, and use the archives inside".into());
    } else {
        ("a tar with neither manifest.json nor oci-layout", SAVE_AGAIN)
    };
    (what.into(), fix.into())
}
