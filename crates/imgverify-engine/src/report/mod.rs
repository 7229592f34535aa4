//! The result of a run.

mod boot;
mod code;
pub mod collector;
pub mod command;
mod disk;
mod failed;
mod finding;
mod import;
mod origin;
mod reach;
pub mod render;
pub mod repair;
mod scope;
pub mod text;
pub mod verdict;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::code::Area;
use self::repair::Changes;
pub use self::{
    boot::{BootRepair, BootRepairs},
    code::{Code, Explanation},
    collector::Draft,
    disk::{DiskUse, Holder},
    failed::FailedRun,
    finding::{Container, Finding, ImagePath, Severity},
    import::{Change, Import, ImportSpace, ImportedImage, UnusedImage},
    origin::Origin,
    reach::{End, Reach},
    scope::Scope,
    verdict::Verdict,
};
use crate::Digest;

/// The result of verifying archives or a node. With serde it is the JSON report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Report {
    /// The version of this format. Fields may be added without a change to it.
    pub(crate) schema: u32,
    pub(crate) verdict: Verdict,
    pub(crate) mode: Mode,
    /// The node's name. Archives have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) node: Option<String>,
    /// A hash that tells two machines of one name apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) machine: Option<String>,
    /// What the run covered. Reports of earlier releases do not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) scope: Option<Scope>,
    /// When the run ended, in RFC 3339.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub(crate) finished: jiff::Timestamp,
    /// How long the run took.
    #[serde(default)]
    pub(crate) duration_ms: u64,
    /// What was checked, in words: each archive, or the node's runtime and store.
    #[serde(default)]
    pub(crate) sources: Vec<String>,
    pub(crate) images: Vec<Image>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) totals: Totals,
    /// What the repairs at boot have done to this store, as the cache records it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) boot_repairs: Option<BootRepairs>,
    /// On a node, the store's disk by holder. It is absent if the databases are faulty, and from a
    /// run with `--new` or of some images unless space is low.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) disk: Vec<DiskUse>,
    /// For `airgap --node`, what the import would do to the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) import: Option<Import>,
    /// What `repair` would do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) plan: Option<Changes>,
    /// What `repair --apply` did. The rest of the report is the node after that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) repair: Option<Changes>,
}

impl Report {
    /// The verdict on the whole run.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// Whether everything asked for was checked, with no error.
    pub fn is_ok(&self) -> bool {
        self.verdict == Verdict::Ok
    }

    /// Whether every byte was compared and found right. An intact image may still fail to start.
    /// A finding counts here even if it was allowed.
    pub fn is_intact(&self) -> bool {
        matches!(self.mode, Mode::Full | Mode::Partial)
            && !self.images.is_empty()
            && !self.findings.iter().any(doubts_bytes)
    }

    /// Whether layers were read.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The node's name. Archives have none.
    pub fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    /// A hash that tells two machines of one name apart. Archives have none.
    pub fn machine(&self) -> Option<&str> {
        self.machine.as_deref()
    }

    /// What the run covered. Reports of earlier releases do not say.
    pub fn scope(&self) -> Option<&Scope> {
        self.scope.as_ref()
    }

    /// When the run ended.
    pub fn finished(&self) -> std::time::SystemTime {
        system_time(self.finished)
    }

    /// How long the run took.
    pub fn duration(&self) -> Duration {
        Duration::from_millis(self.duration_ms)
    }

    /// What was checked, in words: each archive, or the node's runtime and store.
    pub fn sources(&self) -> &[String] {
        &self.sources
    }

    /// Each image once, sorted by name.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    /// The findings, errors first.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// How much was checked.
    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    /// What the repairs at boot have done to this store, if the cache records any.
    pub fn boot_repairs(&self) -> Option<&BootRepairs> {
        self.boot_repairs.as_ref()
    }

    /// On a node, the store's disk by holder. It is empty if that was not counted.
    pub fn disk(&self) -> &[DiskUse] {
        &self.disk
    }

    /// If archives were held against a node, what importing them would do.
    pub fn import(&self) -> Option<&Import> {
        self.import.as_ref()
    }

    /// In the report of a plan, what the repair would do.
    pub fn plan(&self) -> Option<&Changes> {
        self.plan.as_ref()
    }

    /// In the report of a repair, what it did. The rest of the report is the node after that.
    pub fn repair(&self) -> Option<&Changes> {
        self.repair.as_ref()
    }

    /// The state of the node alone, with no plan or repair.
    #[must_use]
    pub fn without_changes(self) -> Self {
        Self { plan: None, repair: None, ..self }
    }
}

/// A time before 1970 counts as 1970.
pub fn system_time(time: jiff::Timestamp) -> std::time::SystemTime {
    std::time::UNIX_EPOCH + Duration::try_from(time.as_duration()).unwrap_or_default()
}

/// Whether a finding means that some bytes of an image are wrong or were not compared.
fn doubts_bytes(finding: &Finding) -> bool {
    let is_note = finding.severity == Severity::Note;
    match finding.code {
        Code::Leftover | Code::ArchiveImportRefused | Code::PlatformMissing => false,
        // A stray file beside the archives.
        Code::ArchiveNotImage if is_note => false,
        // What is unknown is how a container starts, or what a manifest asks for.
        Code::Unverified if finding.origin == Some(Origin::Workload) => false,
        Code::Unverified if is_note && !finding.containers.is_empty() => false,
        code => match code.area() {
            Area::Archive | Area::Content | Area::Snapshot | Area::Coverage => true,
            Area::Names | Area::Start | Area::Container | Area::Host => false,
        },
    }
}

/// How deep a run looked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// Every layer was read.
    Full,
    /// No layer was read or hashed.
    Quick,
    /// Only what no earlier scan had found intact was read.
    New,
    /// Every layer was read of the part of a node that `scope` names.
    Partial,
}

/// One image, with all its names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Image {
    /// The config's digest; where the manifest cannot be read, the target's.
    pub id: Digest,
    /// Its names as containerd stores them, tags first.
    pub names: Vec<String>,
    /// The containerd namespaces that hold it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// The platform that was verified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<String>,
    /// The user in its config.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// On a node, whether it has snapshots. k3s unpacks an image at its first use. Absent if its
    /// config cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unpacked: Option<bool>,
    /// How far the start of its own command was followed. Absent if that was not checked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Reach>,
    /// The verdict on this image.
    pub status: Verdict,
}

impl Image {
    /// Its first name, or its id.
    pub fn label(&self) -> String {
        self.names.first().cloned().unwrap_or_else(|| self.id.short())
    }
}

/// How much was checked. What several images share counts once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Totals {
    /// Images.
    pub images: u64,
    /// Layers.
    pub layers: u64,
    /// Entries in the layers that were read.
    pub files: u64,
    /// Uncompressed bytes in the layers that were read.
    pub bytes: u64,
    /// On a node, the images that are not unpacked, so that only their blobs were checked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_unpacked: Option<u64>,
    /// On a node, the snapshots that were compared with their layers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<u64>,
    /// With `--new`, the snapshots that were not compared, because an earlier scan found them intact.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub skipped: Option<u64>,
    /// The containers whose start was checked: a node's, or those of Kubernetes manifests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub containers: Option<u64>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_with_a_later_code_loads() {
        let report: Report = serde_json::from_str(
            r#"{"schema": 1, "verdict": "failed", "mode": "full", "finished": "2027-01-01T00:00:00Z",
                "images": [], "totals": {"images": 0, "layers": 0, "files": 0, "bytes": 0},
                "findings": [{"code": "not-yet-known", "severity": "error", "message": "it broke", "new": 1}]}"#,
        )
        .unwrap();
        let [finding] = report.findings() else { panic!("{report:?}") };
        assert_eq!((finding.code, &*finding.message), (Code::Unknown, "it broke"));
        assert_eq!(report.verdict(), Verdict::Failed);
        assert!("unknown".parse::<Code>().is_err());
    }
}
