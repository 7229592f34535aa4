//! A program written against the first release. It names every public item with its exact type, so
//! a change that would break such a program fails to compile here. Add to it, and never edit it.

use std::{
    error::Error as StdError,
    fmt::{Debug, Display},
    fs::{self, File},
    future::Future,
    hash::Hash,
    io,
    panic::{RefUnwindSafe, UnwindSafe},
    path::{Path, PathBuf},
    str::FromStr,
    time::{Duration, SystemTime},
};

use imgverify::{
    Action, Advice, Archive, Cancel, Checksums, Code, Container, Digest, Error, Explanation,
    Finding, Image, ImageList, ImagePath, Importer, Limit, Manifests, Mode, Node, Options,
    ParseDigestError, Plan, Platform, Progress, Repair, Report, Result, Severity, Step, Totals,
    Verdict,
};
use serde::{Serialize, de::DeserializeOwned};
use testkit::Ran;

use crate::imgverify;

const BUNDLE: &str = "fixtures/bundle.tar.zst";

macro_rules! implements {
    ($($type:ty),+: $($bounds:tt)+) => {{
        fn check<T: $($bounds)+>() {}
        $(check::<$type>();)+
    }};
}

/// Compiles only if each field has that type.
macro_rules! fields {
    ($type:ty { $($field:ident: $field_type:ty),+ $(,)? }) => {
        $(let _: fn(&$type) -> &$field_type = |value| &value.$field;)+
    };
}

const _: () = {
    let _: fn() = traits;
    let _: fn() = struct_fields;
    let _: fn() = signatures;
    let _: fn(Error) = error_variants;
    let _: fn(Node, Archive, &Options) = builders;
    let _: fn(Severity, Verdict) = exhaustive_enums;
    let _: (&str, Explanation, u64) =
        (Code::Leftover.as_str(), Code::Leftover.explain(), Limit::Layers.value());
};

fn traits() {
    implements!(Archive, Node, Options, Plan, Repair, Report, Error, Manifests: Debug + Send + Sync);
    implements!(Node, Options, Repair, Report, Manifests, Checksums, ImageList, Cancel: Clone + Debug);
    implements!(Report, Finding, Repair, Cancel, Archive, Manifests: UnwindSafe + RefUnwindSafe);
    implements!(Archive, Options, Cancel, Importer, Container, Totals: Default);
    implements!(Code, Digest, Severity, Verdict: Copy + Debug + Display + Ord + Hash);
    implements!(Action, Importer, Limit, Mode: Copy + Debug + Eq);
    implements!(Explanation, Progress: Copy + Debug);
    implements!(Platform, ImagePath: Clone + Debug + Display + Ord + Hash);
    implements!(Container: Clone + Debug + Display + Ord);
    implements!(Advice, Finding, Image, Totals: Clone + Debug + Eq);
    implements!(Step: Clone + Debug);
    implements!(Report: PartialEq);
    implements!(Action: Display);
    implements!(Error, Limit, ParseDigestError: StdError + Send + Sync + 'static);
    implements!(Code, Importer, Platform: FromStr<Err = Error>);
    implements!(Digest: FromStr<Err = ParseDigestError> + TryFrom<String> + Into<String>);
    implements!(Action, Advice, Plan, Repair, Step: Serialize);
    implements!(Code, Container, Digest, Finding, Image, ImagePath: Serialize + DeserializeOwned);
    implements!(Mode, Report, Severity, Totals, Verdict: Serialize + DeserializeOwned);
}

fn struct_fields() {
    fields!(Finding {
        code: Code, severity: Severity, message: String, cause: Option<String>,
        images: Vec<Digest>, containers: Vec<Container>, layer: Option<Digest>,
        blob: Option<Digest>, path: Option<ImagePath>, location: Option<String>, way: Vec<String>,
        expected: Option<String>, found: Option<String>, symptom: Option<String>,
        fix: Option<String>, omitted: Option<u64>,
    });
    fields!(Container {
        id: Option<String>, name: Option<String>, pod: Option<String>, namespace: Option<String>,
        error: Option<String>,
    });
    fields!(Image {
        id: Digest, names: Vec<String>, namespaces: Vec<String>, platform: Option<String>,
        user: Option<String>, unpacked: Option<bool>, status: Verdict,
    });
    fields!(Totals {
        images: u64, layers: u64, files: u64, bytes: u64, not_unpacked: Option<u64>,
        snapshots: Option<u64>, containers: Option<u64>,
    });
    fields!(Explanation {
        area: &'static str, severity: Severity, meaning: &'static str, causes: &'static str,
        cure: &'static str,
    });
    fields!(Progress { done: u64, total: Option<u64> });
    fields!(Step {
        action: Action, location: String, path: Option<ImagePath>, layer: Option<Digest>,
        source: Option<String>, images: Vec<Digest>, containers: Vec<Container>,
    });
    fields!(Advice { problem: String, steps: Vec<String> });
    fields!(Repair {
        steps: Vec<Step>, advice: Vec<Advice>, quarantine: Option<PathBuf>,
        recreate: Vec<Container>, report: Report,
    });
}

fn signatures() {
    let _: fn(&Report) -> Verdict = Report::verdict;
    let _: fn(&Report) -> bool = Report::is_ok;
    let _: fn(&Report) -> Mode = Report::mode;
    let _: fn(&Report) -> Option<&str> = Report::node;
    let _: fn(&Report) -> SystemTime = Report::finished;
    let _: fn(&Report) -> Duration = Report::duration;
    let _: fn(&Report) -> &[String] = Report::sources;
    let _: fn(&Report) -> &[Image] = Report::images;
    let _: fn(&Report) -> &[Finding] = Report::findings;
    let _: fn(&Report) -> &Totals = Report::totals;
    let _: fn(&Image) -> String = Image::label;
    let _: fn(&ImagePath) -> &Path = ImagePath::as_path;
    let _: fn(&Plan) -> &Report = Plan::report;
    let _: fn(&Plan) -> &[Step] = Plan::steps;
    let _: fn(&Plan) -> &[Advice] = Plan::advice;
    let _: fn(Plan) -> Result<Repair> = Plan::apply;
    let _: fn(&[u8]) -> Digest = Digest::of;
    let _: fn(&'static str) -> Option<Digest> = Digest::from_hex;
    let _: [fn(&Digest) -> String; 2] = [Digest::hex, Digest::short];
    let _: fn() -> Platform = Platform::host;
    let _: fn(&Platform) -> bool = Platform::is_linux;
    let _: fn(PathBuf) -> Result<ImageList> = ImageList::read;
    let _: fn(Vec<String>) -> Result<ImageList> = ImageList::from_names;
    let _: fn(&ImageList) -> &[String] = ImageList::names;
    let _: fn(PathBuf) -> Result<Checksums> = Checksums::read;
    let _: fn(&Checksums) -> &Path = Checksums::path;
    let _: fn(&Checksums) -> Vec<(&str, Digest)> = |list| list.entries().collect();
    let _: fn(PathBuf) -> Result<Manifests> = Manifests::read;
    let _: fn(&Cancel) = Cancel::cancel;
    let _: fn() -> Result<Node> = Node::discover;
    let _: [fn(PathBuf) -> Result<Node>; 3] =
        [Node::discover_under, Node::connect, Node::open_root];
    let _: fn(&Node) -> Result<bool> = Node::enter_namespace;
    let _: fn(&Node, &Options) -> Result<Report> = Node::verify;
    let _: fn(&Node, &Options) -> Result<Plan> = Node::plan_repair;
    let _: fn(PathBuf) -> Result<Archive> = Archive::open;
    let _: fn(File) -> Archive = Archive::from_reader;
    let _: fn(&Archive, &Options) -> Result<Report> = Archive::verify;
    let _: fn(Archive, Checksums) -> Archive = Archive::checksums;
    let _: fn(Archive, Manifests) -> Archive = Archive::manifests;
}

fn builders(node: Node, archive: Archive, options: &Options) {
    fn awaited(_: impl Future<Output = Result<Report>> + Send) {}
    let node: Node = node
        .snapshotter("overlayfs")
        .snapshotter_root("/data")
        .namespace("k8s.io")
        .image("nginx")
        .host_root("/host")
        .against(Archive::default())
        .mount_views(true)
        .quick(true)
        .name("edge-1")
        .force(true)
        .quarantine("/kept");
    awaited(node.verify_async(options));
    awaited(archive.and(Archive::default()).subids(65_536).verify_async(options));
}

fn exhaustive_enums(severity: Severity, verdict: Verdict) {
    let (Severity::Note | Severity::Warning | Severity::Error) = severity;
    let (Verdict::Ok | Verdict::Incomplete | Verdict::Failed) = verdict;
}

fn error_variants(error: Error) {
    fn typed<T>(_: T) {}
    match error {
        Error::Read { path, source, .. }
        | Error::Write { path, source, .. }
        | Error::Connect { address: path, source, .. } => {
            typed::<(PathBuf, io::Error)>((path, source))
        }
        Error::Timeout { address, seconds, .. } => typed::<(PathBuf, u64)>((address, seconds)),
        Error::Daemon { address, call, message, .. } => {
            typed::<(PathBuf, &'static str, String)>((address, call, message))
        }
        Error::SeveralNodes { choices, .. } => typed::<Vec<String>>(choices),
        Error::NotARoot { path, .. } | Error::RepairRunning { root: path, .. } => {
            typed::<PathBuf>(path)
        }
        Error::Unknown { kind, name, known, .. } => {
            typed::<(&'static str, String, Vec<String>)>((kind, name, known))
        }
        Error::Limit { limit, subject, .. } => typed::<(Limit, String)>((limit, subject)),
        Error::Input { place, problem, .. } => typed::<[String; 2]>([place, problem]),
        Error::Namespace { pid, source, .. } => typed::<(u32, io::Error)>((pid, source)),
        Error::SourceChanged { origin, .. } => typed::<String>(origin),
        Error::Internal { source, .. } => typed::<io::Error>(source),
        Error::NoNode | Error::Cancelled => {}
        _ => {}
    }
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
    #[rustfmt::skip]
    let limits = [
        Limit::DocumentSize, Limit::DocumentsTotal, Limit::IndexDepth, Limit::Manifests,
        Limit::Layers, Limit::Members, Limit::Entries, Limit::PathLength, Limit::HeaderSize,
        Limit::ListingSize, Limit::DecoderMemory, Limit::Expansion, Limit::TrailingBytes,
    ];
    assert!(limits.iter().all(|limit| limit.value() > 0));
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
