//! What the manual and the examples show of the library and the program, and what users have stored.

mod boundaries;
mod manual;
mod render;
mod shape;
mod watch;

use std::{fs, io, path::Path};

use imgverify::{
    Action, Archive, Cancel, Code, Error, ImageList, Importer, Mode, Node, Options, Progress,
    Registry, RegistryConfig, RegistrySource, Report, Result, Severity, Unattended, Verdict,
};
use testkit::Ran;

use crate::imgverify;

const BUNDLE: &str = "fixtures/bundle.tar.zst";

/// The calls in docs/library.md. They must compile with no trait imported.
#[expect(dead_code, reason = "it is only compiled")]
fn documented_calls(path: &Path, options: &Options) -> Result<()> {
    fn awaited(_: impl Future<Output = Result<Report>> + Send) {}
    let archive = Archive::from_reader(io::empty());
    let registry = Registry::new(RegistryConfig::default()).image("nginx");
    let [node, ..] = [Node::discover()?, Node::connect(path)?, Node::open_root(path)?];
    node.enter_namespace()?;
    let _: [Report; 3] =
        [archive.verify(options)?, registry.verify(options)?, node.verify(options)?];
    awaited(archive.verify_async(options));
    awaited(registry.verify_async(options));
    awaited(node.verify_async(options));

    let mirrors = RegistrySource::new(&node, RegistryConfig::default());
    let node = node.against(Archive::open(path)?).against(mirrors);
    node.plan_repair(options)?.apply()?;
    node.repair_unattended(options, &Unattended::default())?;
    if let Err(error) = node.repair(options)
        && let Some(unfinished) = error.unfinished()
    {
        println!("{} steps were done", unfinished.done.steps.len());
    }
    Ok(())
}

#[test]
fn every_option_still_applies() {
    let options = Options::default()
        .jobs(1)
        .platform("linux/amd64".parse().unwrap())
        .expect(ImageList::from_names(["absent:1"]).unwrap())
        .allow(Code::ImageMissing)
        .allow_for(Code::PlatformMissing, "absent")
        .on_progress(|progress: Progress| assert!(progress.total >= Some(progress.done)));
    let archive = Archive::open(BUNDLE).unwrap().importer(Importer::K3s);
    let report = archive.verify(&options).unwrap();
    let missing = report.findings().iter().find(|finding| finding.code == Code::ImageMissing);
    assert_eq!((report.verdict(), missing.unwrap().severity), (Verdict::Ok, Severity::Note));

    let cancel = Cancel::default();
    cancel.cancel();
    assert!(matches!(archive.verify(&options.cancel_with(cancel)), Err(Error::Cancelled)));
}

#[test]
fn every_variant_keeps_its_name() {
    use Code::*;
    #[rustfmt::skip]
    let codes = [
        (ArchiveTruncated, "archive-truncated"), (ArchiveCorrupt, "archive-corrupt"),
        (ArchiveNotImage, "archive-not-image"), (ArchiveImportRefused, "archive-import-refused"),
        (ChecksumMismatch, "checksum-mismatch"), (ImageMissing, "image-missing"),
        (ImageNameConflict, "image-name-conflict"),
        (ImageNameUnreachable, "image-name-unreachable"), (PullForced, "pull-forced"),
        (BlobMissing, "blob-missing"), (BlobCorrupt, "blob-corrupt"),
        (ManifestInvalid, "manifest-invalid"), (ConfigInvalid, "config-invalid"),
        (LayerInvalid, "layer-invalid"), (DiffIdMismatch, "diff-id-mismatch"),
        (PlatformMissing, "platform-missing"), (SnapshotMissing, "snapshot-missing"),
        (FileMissing, "file-missing"), (FileAdded, "file-added"), (FileModified, "file-modified"),
        (FileMetadata, "file-metadata"), (ReadError, "read-error"),
        (MetadataCorrupt, "metadata-corrupt"), (SnapshotShrunk, "snapshot-shrunk"),
        (Leftover, "leftover"), (EntrypointNotFound, "entrypoint-not-found"),
        (EntrypointDenied, "entrypoint-denied"), (EntrypointFormat, "entrypoint-format"),
        (InterpreterMissing, "interpreter-missing"), (LibraryMissing, "library-missing"),
        (UserUnknown, "user-unknown"), (WorkdirInvalid, "workdir-invalid"),
        (RunAsRoot, "run-as-root"), (CommandUnset, "command-unset"),
        (ContainerImageStale, "container-image-stale"),
        (ContainerClockSkew, "container-clock-skew"), (RootfsLocked, "rootfs-locked"),
        (IdmapTooSmall, "idmap-too-small"), (SandboxImageMissing, "sandbox-image-missing"),
        (SelinuxLabel, "selinux-label"), (CgroupControllers, "cgroup-controllers"),
        (BackingFilesystem, "backing-filesystem"), (DiskLow, "disk-low"),
        (LayerDiscarded, "layer-discarded"), (Unverified, "unverified"),
    ];
    for (code, name) in codes {
        assert_eq!((code.as_str(), name.parse().ok()), (name, Some(code)));
        assert!(Code::ALL.contains(&code));
    }
    let actions = [
        Action::ReplaceBlob,
        Action::RebuildSnapshot,
        Action::Restore,
        Action::Remove,
        Action::SetMetadata,
        Action::SetWhiteout,
    ];
    assert_eq!(
        serde_json::to_string(&(actions, [Mode::Full, Mode::Quick])).unwrap(),
        r#"[["replace-blob","rebuild-snapshot","restore","remove","set-metadata","set-whiteout"],["full","quick"]]"#
    );
    for (importer, name) in [(Importer::K3s, "k3s"), (Importer::Ctr, "ctr"), (Importer::Any, "any")]
    {
        assert_eq!(name.parse().ok(), Some(importer));
    }
}

#[test]
fn every_flag_is_still_offered() {
    const COMMON: &str = "platform expect allow format output jobs quiet verbose";
    const NODE: &str = "address root snapshotter snapshotter-root namespace host-root against mount-views quick node-name";
    for (command, flags) in [
        ("airgap", [COMMON, "importer checksums manifests subids", ""]),
        ("node", [COMMON, NODE, ""]),
        ("repair", [COMMON, NODE, "apply force quarantine"]),
        ("watch", [COMMON, NODE, "every listen"]),
        ("summary", ["max-age quiet verbose", "", ""]),
    ] {
        let help = Ran::of(imgverify().args([command, "--help"])).stdout;
        let offered: Vec<_> = help.split_whitespace().collect();
        for flag in flags.iter().flat_map(|flags| flags.split_whitespace()) {
            assert!(offered.contains(&&*format!("--{flag}")), "{command} has lost --{flag}");
        }
    }
}

#[test]
fn a_stored_report_loses_no_field() {
    let text = fs::read_to_string("fixtures/report-v1.json").unwrap();
    let report: Report = serde_json::from_str(&text).unwrap();
    let stored: serde_json::Value = serde_json::from_str(&text).unwrap();
    assert_eq!(serde_json::to_value(report).unwrap(), stored);
}
