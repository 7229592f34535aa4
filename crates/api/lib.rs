//! Verifies container images for containerd, in an archive or on a node: are the bytes right,
//! will the image start, and what is to be done.
//!
//! ```
//! use imgverify::{Archive, Options};
//!
//! let report = Archive::open("fixtures/bundle.tar.zst")?.verify(&Options::default())?;
//! for finding in report.findings() {
//!     println!("{}[{}]: {}", finding.severity, finding.code, finding.message);
//! }
//! assert!(report.is_ok());
//! # Ok::<(), imgverify::Error>(())
//! ```
//!
//! A [`Node`] is verified in the same way, and can be mended:
//!
//! ```no_run
//! use imgverify::{Archive, Node, Options};
//!
//! let node = Node::discover()?.snapshotter("fuse-overlayfs");
//! node.enter_namespace()?; // for a rootless daemon, before any thread starts
//! if !node.verify(&Options::default())?.is_ok() {
//!     let plan = node.against(Archive::open("images.tar.zst")?).plan_repair(&Options::default())?;
//!     println!("{} steps", plan.steps().len());
//!     println!("now {}", plan.apply()?.report.verdict());
//! }
//! # Ok::<(), imgverify::Error>(())
//! ```
//!
//! A [`Preflight`] holds an archive against the node that is to import it.
//! [`Report::render`] gives a report in any [`Format`]. A [`Watch`] verifies a node again and again,
//! and a [`Summary`] judges the [`Reports`] of many nodes. [`Options::cache`] makes later scans cheap.
//!
//! Damage is data: it comes back as a [`Finding`] in a [`Report`]. An [`Error`] means that the run
//! could not take place. The library never prints or exits, and runs nothing from an image.
//!
//! # Features
//!
//! - `grpc` (default): talk to a running containerd. It needs `protoc` at build time. Without it,
//!   archives and [`Node::open_root`] still work.
//! - `registry` (default): verify a `Registry`, and get a node's discarded layers through a
//!   `RegistrySource`.
//! - `junit`, `sarif`: those formats.
//! - `schema`: `json_schema`.
//! - `server`: `Watch::listen`, which serves metrics.
//! - `events`: `Watch::events`. Without this and `registry`, the library has no HTTP client.
//! - `cli` (default): the `imgverify` program, and the five above. A library user turns it off.

mod preflight;
#[cfg(feature = "registry")]
mod registry_source;

pub use imgverify_airgap::{Archive, Importer};
pub use imgverify_bundle::Manifests;
#[cfg(feature = "schema")]
pub use imgverify_engine::report::render::json_schema;
pub use imgverify_engine::{
    Cancel, Digest, Error, ImageList, Limit, Options, Platform, Progress, Result,
    oci::{digest::ParseDigestError, list::Checksums},
    report::{
        BootRepair, BootRepairs, Change, Code, Container, DiskUse, End, Explanation, FailedRun,
        Finding, Holder, Image, ImagePath, Import, ImportSpace, ImportedImage, Mode, Origin, Reach,
        Report, Scope, Severity, Totals, UnusedImage, Verdict,
        render::{Detail, Format, Text, codes_markdown, explain},
        repair::{Action, Advice, Changes, Halt, Repair, Space, Step, Unfinished},
    },
    source::{BlobKind, Damage, DamageKind, LayerSource, Reply, Request, Wanted},
};
#[cfg(feature = "events")]
pub use imgverify_fleet::{ApiError, Events};
pub use imgverify_fleet::{Follower, HostMount, Reports, Summary, Task, Trigger, Update, Watch};
pub use imgverify_repair::{Export, LeftOut, NewDigest, Node, Plan, Unattended};

/// For programs that write reports to files which others may be reading.
pub mod file {
    pub use imgverify_engine::fs::output::{check_writable, is_special, replace};
}

/// For programs that print reports. Text in a finding can come from an image, so pass it through
/// [`printable`](text::printable) on its way to a terminal or a log.
///
/// ```
/// assert_eq!(imgverify::text::printable("a\nb"), r"a\nb");
/// assert_eq!(imgverify::text::count(9412, "file"), "9,412 files");
/// ```
pub mod text {
    pub use imgverify_engine::report::text::{
        NotText, count, decode, grouped, parse_rate, parse_size, printable, size, some_of,
    };
}
#[cfg(feature = "registry")]
pub use imgverify_registry::{Registry, RegistryConfig};

pub use self::preflight::Preflight;
#[cfg(feature = "registry")]
pub use self::registry_source::RegistrySource;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
