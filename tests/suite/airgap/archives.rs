//! `airgap`: the rules of k3s, wrong files, lists, limits and hostile input.

use std::{fs, io::Write, process::Stdio};

use imgverify::{Cancel, Code, Error, Options};
use serde_json::json;
use testkit::{
    Archive, Image, Layer, Ran,
    archive::{named, save},
    image::{digest, gzip, zstd},
    programs::tiny_base,
};

use crate::{airgap, imgverify};

const REFUSED: &str = "archive-import-refused";

pub fn image(name: &str) -> Image {
    Image::new(name).gzip_layer(&tiny_base().file("name", name)).command(&["true"])
}

pub fn folder() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

/// A zstd frame of one raw block that asks for a window of `2^log` bytes.
fn frame(log: u8, bytes: &[u8]) -> Vec<u8> {
    [
        &[0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3],
        &((bytes.len() as u32) << 3 | 1).to_le_bytes()[..3],
        bytes,
    ]
    .concat()
}

#[test]
fn k3s_chooses_its_decoder_by_suffix() {
    let (folder, tar) = (folder(), Archive::oci(&[&image("a")]).tar());
    for (name, bytes) in [
        ("a.tar", tar.clone()),
        ("a.tgz", gzip(&tar)),
        ("a.tar.gz", gzip(&tar)),
        ("a.tzst", zstd(&tar)),
    ] {
        airgap(save(&folder, name, bytes), &[]).finds(&[]);
    }
    for (name, bytes, right) in [
        ("b.tar", gzip(&tar), "b.tar.gz"),
        ("c.zst", zstd(&tar), "c.tar.zst"),
        ("d's.TAR", tar.clone(), "d's.tar"),
        ("e.tar.zst", tar.clone(), "e.tar"),
    ] {
        let path = save(&folder, name, &bytes);
        airgap(&path, &["--importer", "any"]).finds(&[]);
        Ran::fed(imgverify().args(["airgap", "--format", "json", "-"]), &bytes).finds(&[]);
        let report = airgap(&path, &[]).finds(&[REFUSED]);
        assert_eq!(report.json()["totals"]["files"], 6, "the contents are verified even so");
        Ran::of(
            std::process::Command::new("sh")
                .args(["-c", report.finding(REFUSED)["fix"].as_str().unwrap()]),
        )
        .success();
        airgap(folder.path().join(right), &[]).finds(&[]);
    }
}

#[test]
fn k3s_allows_no_frame_a_window_over_32_mib() {
    let (folder, tar) = (folder(), Archive::oci(&[&image("a")]).tar());
    let frames = |log| {
        [&b"\x5f\x2a\x4d\x18\x02\0\0\0hi"[..], &frame(20, &tar[..999]), &frame(log, &tar[999..])]
            .concat()
    };
    airgap(save(&folder, "a.tar.zst", frames(25)), &[]).finds(&[]);
    airgap(save(&folder, "b.tar.zst", frames(26)), &[])
        .finds(&[REFUSED])
        .says("window size exceeded");
    airgap(save(&folder, "c.tar.zst", frames(30)), &[]).exits(2).says("decoder memory limit");
}

#[test]
fn names_that_cri_cannot_look_up_are_useless() {
    let folder = folder();
    for name in ["nginx:1.27", "latest", ""] {
        let path = Archive::oci(&[&image("a").named(name)]).save(&folder, "a.tar");
        airgap(path, &[]).finds(&["warning:image-name-unreachable"]);
    }
    let docker =
        airgap(Archive::docker(&[&image("a").named("nginx:1.27")]).save(&folder, "b.tar"), &[])
            .finds(&[]);
    assert_eq!(docker.json()["images"][0]["names"], json!(["docker.io/library/nginx:1.27"]));
}

#[test]
fn an_images_folder_is_one_bundle() {
    let (folder, one) = (folder(), image("one"));
    Archive::docker(&[&one]).save(&folder, "a.tar");
    save(&folder, "deeper/b.tar.zst", zstd(&Archive::oci(&[&one, &image("two")]).tar()));
    save(&folder, ".cache.json", "{}");
    save(&folder, "manifest.json", r#"{"name": "of some other program"}"#);
    assert_eq!(
        airgap(folder.path(), &[]).finds(&["note:archive-not-image"]).json()["totals"]["images"],
        2
    );
    fs::remove_file(folder.path().join("manifest.json")).unwrap();
    Archive::oci(&[&image("newer").named(&one.name)]).save(&folder, "c.tar");
    save(&folder, "pull.txt", format!("{}\nredis:7\n", one.name));
    save(&folder, "README", "hello");
    airgap(folder.path(), &[])
        .finds(&["image-name-conflict", "warning:pull-forced", "note:archive-not-image"])
        .says("redis:7");
    airgap(self::folder().path(), &[]).finds(&["warning:unverified"]);
}

#[test]
fn a_wrong_file_is_named_for_what_it_is() {
    let (folder, archive) = (folder(), Archive::docker(&[&image("a")]));
    for (bytes, what) in [
        (b"\n<html><body>403".to_vec(), "a web page"),
        (Vec::new(), "an empty file"),
        (vec![0; 4096], "a run of zeros"),
        (gzip(&gzip(&archive.tar())), "a second compression"),
        (archive.clone().prefixed("top/").tar(), "extra top folder, top/"),
        (archive.clone().without("manifest.json").tar(), "the first part of one"),
        (tiny_base().tar(), "docker export"),
        (Layer::new().file("images.tar.zst", "").tar(), "a tar of other archives"),
    ] {
        airgap(save(&folder, "a.tar", bytes), &[]).finds(&["archive-not-image"]).says(what);
    }
    let foreign =
        Archive::oci(&[&image("a").on("s390x").command(&["absent"])]).save(&folder, "a.tar");
    airgap(&foreign, &[])
        .finds(&["platform-missing", "entrypoint-not-found"])
        .says("only for linux/s390x");
    airgap(&foreign, &["--platform", "linux/s390x"]).finds(&["entrypoint-not-found"]);
    airgap(folder.path().join("absent.tar"), &[])
        .exits(2)
        .says(r#""verdict":"error""#)
        .says("check the path");
}

#[test]
fn a_cut_download_names_its_byte_and_its_losses() {
    let (folder, first, second) = (folder(), image("first"), image("second"));
    let tar = Archive::docker(&[&first, &second]).reversed().tar();
    let cut = tar.len() - 1024 - 400;
    let report = airgap(save(&folder, "a.tar", &tar[..cut]), &[])
        .finds(&["archive-truncated"])
        .says(&format!("at byte {},{:03}", cut / 1000, cut % 1000));
    assert_eq!(report.finding("archive-truncated")["images"], json!([first.id()]));
    let packed = zstd(&Archive::oci(&[&first]).tar());
    airgap(save(&folder, "a.tar.zst", &packed[..packed.len() / 2]), &[])
        .finds(&["archive-truncated"])
        .says("all its images are lost");
    // An importer stops at the end marker, and so never meets what follows the last frame.
    for (name, packed) in [("a.tgz", gzip(&tar)), ("a.tar.zst", zstd(&tar))] {
        for junk in [&b"\n"[..], &[0; 4], &[0; 512]] {
            airgap(save(&folder, name, [&packed, junk].concat()), &[])
                .finds(&["warning:archive-corrupt"]);
        }
    }
}

#[test]
fn joined_archives_do_not_pass_as_one() {
    let folder = folder();
    let [first, second] = ["a", "b"].map(|name| Archive::docker(&[&image(name)]).tar());
    let padded = [&first[..], &[0; 9216], &second].concat();
    for (name, bytes) in [("a.tar", padded), ("a.tgz", [gzip(&first), gzip(&second)].concat())] {
        airgap(save(&folder, name, bytes), &[]).exits(3).says("another archive follows");
    }
    let appended = [&first[..first.len() - 1024], &second].concat();
    airgap(save(&folder, "a.tar", appended), &[])
        .finds(&["warning:archive-import-refused"])
        .says("more than one manifest.json");
}

#[test]
fn a_report_never_replaces_an_input() {
    let folder = folder();
    let path = Archive::oci(&[&image("a")]).save(&folder, "a.tar");
    airgap(&path, &["--output", path.to_str().unwrap()]).exits(2).says("which is an input");
    airgap(&path, &[]).finds(&[]);
}

#[test]
fn lists_work_as_people_save_them() {
    let (folder, tar) = (folder(), Archive::docker(&[&image("a").named("rancher/app:1")]).tar());
    let (path, hex) = (save(&folder, "a.tar", &tar), digest(&tar)[7..].to_uppercase());
    let check = |option: &str, list: &[u8]| {
        airgap(&path, &[option, save(&folder, "list", list).to_str().unwrap()])
    };
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for sums in [
        format!("\u{feff}# sums\r\n\r\n  {hex} *dist\\a.tar  \r\n{} k3s", "0".repeat(64)),
        format!("SHA256 (./a.tar) = {hex}"),
        format!("{hex}  renamed.tar"),
    ] {
        check("--checksums", sums.as_bytes()).finds(&[]);
    }
    check("--checksums", format!("{}  a.tar", "0".repeat(64)).as_bytes())
        .finds(&["checksum-mismatch"]);
    let here = folder.path().file_name().unwrap().display();
    check(
        "--checksums",
        format!("{hex}  other/a.tar\n{}  {here}/a.tar", "0".repeat(64)).as_bytes(),
    )
    .finds(&["checksum-mismatch"])
    .says("it has the checksum of other/a.tar");
    check("--checksums", format!("{}  b.tar", "0".repeat(64)).as_bytes())
        .finds(&["warning:unverified"]);
    check("--checksums", format!("{hex}  a.tar\nabc a.tar").as_bytes()).exits(2).says("line 2");

    check("--expect", b"\xef\xbb\xbf rancher/app:1 # ours\r\n\r\nindex.docker.io/rancher/app:1")
        .finds(&[]);
    check("--expect", &utf16("\u{feff}docker.io/rancher/app:1\r\n")).finds(&[]);
    check("--expect", b"rancher/app:2")
        .finds(&["image-missing"])
        .says("docker.io/rancher/app:1 (the same repository");
    check("--expect", b"rancher/app:1\n\nnot a name").exits(2).says("line 3");
    check("--expect", b"# nothing\n").exits(2);
}

#[test]
fn allow_turns_a_finding_into_a_note() {
    let folder = folder();
    let path = Archive::oci(&[&image("a").command(&["x"]), &image("b").command(&["x"])])
        .save(&folder, "a.tar");
    airgap(&path, &["--allow", "entrypoint-not-found"]).finds(&["note:entrypoint-not-found"]);
    let report = airgap(&path, &["--allow", "entrypoint-not-found=example.test/a"])
        .finds(&["note:entrypoint-not-found", "entrypoint-not-found"]);
    assert_eq!(
        [0, 1].map(|index| report.json()["images"][index]["status"].clone()),
        ["ok", "failed"]
    );
    airgap(&path, &["--allow", "no-such-code"]).exits(2).says(r#""verdict":"error""#);
}

#[test]
fn owners_must_fit_the_subordinate_ids() {
    let folder = folder();
    let path = Archive::oci(&[&image("a").layer(&Layer::new().file("far", "").owner(100_000, 0))])
        .save(&folder, "a.tar");
    airgap(&path, &["--subids", "65536"]).finds(&["idmap-too-small /far"]);
    airgap(&path, &["--subids", "100000"]).finds(&[]);
}

#[test]
fn inline_data_stands_in_for_a_blob() {
    let (mut archive, image) = (Archive::default(), Image::new("a").command(&[]));
    let config = json!({"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest("{ }"), "size": 3, "data": "eyB9"});
    let target =
        named(archive.add_edited(&image, |manifest| manifest["config"] = config), &image.name);
    let folder = folder();
    let report = airgap(archive.with_index(vec![target]).save(&folder, "a.tar"), &[])
        .finds(&["note:command-unset"]);
    assert_eq!(report.json()["images"][0]["id"], digest("{ }"));
}

/// Writes the checksum of an edited tar header.
fn seal(header: &mut [u8]) {
    header[148..156].fill(b' ');
    let sum = format!("{:06o}\0", header[..512].iter().map(|byte| u32::from(*byte)).sum::<u32>());
    header[148..155].copy_from_slice(sum.as_bytes());
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let folder = folder();
    let mut nested = Archive::default();
    let target =
        (0..20).fold(nested.add_image(&image("a")), |child, _| nested.add_index(vec![child]));
    let mut huge = Layer::new().file("huge", "").tar();
    huge[124..136].copy_from_slice(b"\x80\0\0\0\0\0\x01\0\0\0\0\0");
    seal(&mut huge);
    let zeros = zstd(&vec![0; 1 << 20]).repeat(4096);
    for (archive, limit) in [
        (nested.with_index(vec![target]), "index depth"),
        (Archive::oci(&[&image("a")]).with("index.json", vec![b' '; 21 << 20]), "document size"),
        (
            Archive::oci(&[&image("a").layer(&Layer::new().file("a/".repeat(3000), ""))]),
            "path length",
        ),
        (
            Archive::oci(&[
                &image("a").layer(&Layer::new().file("a", "").xattr("user.a", vec![1; 2 << 20]))
            ]),
            "tar header size",
        ),
        (Archive::oci(&[&image("a").blob("tar+gzip", gzip(&huge), b"")]), "expansion"),
        (Archive::oci(&[&image("a").blob("tar+zstd", zeros, b"")]), "trailing bytes"),
    ] {
        airgap(archive.save(&folder, "a.tar"), &[]).exits(2).says(&format!("{limit} limit"));
    }
}

#[test]
fn a_stream_cannot_hide_its_size_in_holes() {
    let records =
        "22 GNU.sparse.major=1\n22 GNU.sparse.minor=0\n40 GNU.sparse.realsize=1000000000000000\n";
    let mut tar = Layer::new().file("records", records).tar()[..1024].to_vec();
    tar[156] = b'x';
    seal(&mut tar);
    tar.extend(Layer::new().file("holes", format!("{:\0<512}", "1\n1000000000000000\n0\n")).tar());
    Ran::fed(imgverify().args(["airgap", "-"]), &tar).exits(2).says("expansion limit");
}

#[test]
fn text_from_an_image_stays_text() {
    let (folder, hostile) = (folder(), "\u{1b}[2J\u{9b}\n\"\u{202e}");
    let layer = Layer::new()
        .hard_link("a", "absent")
        .file([b"\xff", hostile.as_bytes(), b"/x"].concat(), "");
    let broken = Layer::new()
        .file([b"\xff", hostile.as_bytes()].concat(), "")
        .file([b"\xff", hostile.as_bytes(), b"/x"].concat(), "");
    let images = [
        image("a").named(hostile).command(&[hostile]),
        image("b").layer(&layer),
        image("c").layer(&broken),
    ];
    let path = Archive::oci(&images.each_ref()).save(&folder, "a.tar");
    for format in ["text", "json", "prometheus"] {
        let ran = Ran::of(imgverify().args(["airgap", "--verbose", "--format", format]).arg(&path))
            .exits(1);
        assert!(
            !ran.stdout.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'),
            "{ran:?}"
        );
    }
    let report: imgverify::Report =
        serde_json::from_str(&airgap(&path, &[]).says(r#""path_hex":"2fff1b"#).stdout).unwrap();
    let paths = report.findings().iter().filter_map(|finding| finding.path.as_ref());
    assert!(
        paths.into_iter().any(|path| path
            .as_path()
            .as_os_str()
            .as_encoded_bytes()
            .starts_with(b"/\xff\x1b"))
    );
}

#[test]
fn a_closed_pipe_does_not_hide_a_failure() {
    let mut child = imgverify()
        .args(["airgap", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    child.stdin.take().unwrap().write_all(b"not an archive").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(1), &b""[..]));
}

#[test]
fn no_cut_or_change_of_covered_bytes_passes() {
    let (mut random, options) = (fastrand::Rng::with_seed(4), Options::default().jobs(1));
    let image = image("a").layer(&Layer::new().file("n".repeat(120), "body").xattr("user.a", "b"));
    for archive in [Archive::oci(&[&image]), Archive::docker(&[&image]).reversed()] {
        let tar = archive.tar();
        let position = |part: &[u8]| {
            tar.windows(part.len())
                .position(|window| window == part)
                .map(|at| at..at + part.len())
                .unwrap()
        };
        let covered = [position(image.config.to_string().as_bytes()), position(&image.layers[1].1)];
        let passes = |bytes: Vec<u8>| {
            imgverify::Archive::from_reader(std::io::Cursor::new(bytes))
                .verify(&options)
                .is_ok_and(|report| report.is_ok())
        };
        assert!(passes(tar.clone()));
        for _ in 0..400 {
            let (at, mut changed) = (random.usize(..tar.len()), tar.clone());
            changed[at] ^= random.u8(1..);
            assert!(
                !passes(changed) || !covered.iter().any(|range| range.contains(&at)),
                "a change at {at} passed"
            );
            assert!(
                !passes(tar[..at].into()) || covered.iter().all(|range| range.end <= at),
                "a cut at {at} passed"
            );
        }
        for mut packed in [gzip(&tar), zstd(&tar)].into_iter().cycle().take(200) {
            let at = random.usize(..packed.len());
            assert!(!passes(packed[..at].into()), "a compressed stream cut at {at} passed");
            packed[at] ^= random.u8(1..);
            passes(packed);
        }
    }
}

#[test]
fn the_library_reports_progress_and_can_be_cancelled() {
    let noise: Vec<u8> =
        (0..3_000_000u32).map(|number| (number.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let folder = folder();
    let path = save(
        &folder,
        "a.tar.gz",
        gzip(
            &Archive::oci(&[&image("a").layer(&Layer::new().file("noise", noise)).command(&["x"])])
                .tar(),
        ),
    );
    let (archive, size) =
        (imgverify::Archive::open(&path).unwrap(), fs::metadata(&path).unwrap().len());
    let (sender, receiver) = std::sync::mpsc::channel();
    let one = archive
        .verify(
            &Options::default()
                .jobs(1)
                .on_progress(move |progress| sender.send((progress.done, progress.total)).unwrap()),
        )
        .unwrap();
    assert_eq!(receiver.iter().last(), Some((size, Some(size))));
    assert_eq!(one.findings()[0].code, Code::EntrypointNotFound);

    let options = Options::default().jobs(4);
    let mut future =
        std::pin::pin!(imgverify::Archive::open(&path).unwrap().verify_async(&options));
    let mut many = None;
    testkit::run::wait_for("the report", || {
        if let std::task::Poll::Ready(report) =
            future.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
        {
            many = Some(report.unwrap());
        }
        many.is_some()
    });
    assert_eq!(
        many.as_ref().map(|many| (many.findings(), many.totals())),
        Some((one.findings(), one.totals()))
    );

    let cancel = Cancel::default();
    let options =
        Options::default().cancel_with(cancel.clone()).on_progress(move |_| cancel.cancel());
    assert!(matches!(archive.verify(&options), Err(Error::Cancelled)));
}
