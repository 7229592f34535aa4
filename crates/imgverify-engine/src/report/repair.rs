//! What a repair tells its caller.

use std::{fmt, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Digest, Error, Report,
    report::{Container, ImagePath, text},
    run::error,
};

/// One change to the node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Step {
    /// What is done.
    pub action: Action,
    /// The file or folder on the node. For an expired lease it is `lease NAMESPACE/ID`.
    pub location: String,
    /// The path in the image.
    #[serde(flatten)]
    pub path: Option<ImagePath>,
    /// How many paths it stands for, if a very large plan has folded them. It then has no `path`,
    /// and `location` is the snapshot's directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paths: Option<u64>,
    /// The size of the files or the blob that it puts back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// The diff ID of the snapshot's layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<Digest>,
    /// Where the bytes come from: a blob of the node, or the archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The space that it frees.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_freed: Option<u64>,
    /// The ids of the images that it touches.
    pub images: Vec<Digest>,
    /// The containers that have it below them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<Arc<Container>>,
}

impl Step {
    /// A step that names no path, layer or source yet.
    pub fn new(action: Action, location: String, images: Vec<Digest>) -> Self {
        Self {
            action,
            location,
            path: None,
            paths: None,
            bytes: None,
            layer: None,
            source: None,
            bytes_freed: None,
            images,
            containers: Vec::new(),
        }
    }

    /// The number of `steps`, with each folded one counted for all its paths.
    pub fn count(steps: &[Self]) -> u64 {
        steps.iter().fold(0, |sum, step| sum.saturating_add(step.paths.unwrap_or(1)))
    }

    /// The size of all that `steps` put back.
    pub fn total_bytes(steps: &[Self]) -> u64 {
        steps.iter().fold(0, |sum, step| sum.saturating_add(step.bytes.unwrap_or(0)))
    }
}

/// The kind of a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Action {
    /// Writes a database anew, or has a running containerd remove a stale record from it.
    RebuildRecords,
    /// Puts a good copy of a blob in the content store.
    ReplaceBlob,
    /// Unpacks a layer into a new directory for its snapshot.
    RebuildSnapshot,
    /// Puts back a file, directory, link or device as the layer has it.
    Restore,
    /// Moves something that does not belong there to the quarantine.
    Remove,
    /// Sets the mode, owner and xattrs.
    SetMetadata,
    /// Puts back a whiteout, or sets or clears the mark of an opaque directory.
    SetWhiteout,
    /// Frees space that nothing can use again.
    Reclaim,
    /// One of a later release, in a report that was loaded.
    #[serde(other)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    Unknown,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RebuildRecords => "rebuild-records",
            Self::ReplaceBlob => "replace-blob",
            Self::RebuildSnapshot => "rebuild-snapshot",
            Self::Restore => "restore",
            Self::Remove => "remove",
            Self::SetMetadata => "set-metadata",
            Self::SetWhiteout => "set-whiteout",
            Self::Reclaim => "reclaim",
            Self::Unknown => "unknown",
        })
    }
}

/// Something that a repair does not mend, and what to do about it by hand.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Advice {
    /// What is left, and why.
    pub problem: String,
    /// What to do, in order.
    pub steps: Vec<String>,
}

impl Advice {
    /// The `steps` that cure `problem`.
    pub fn new(problem: String, steps: Vec<String>) -> Self {
        Self { problem, steps }
    }
}

/// What a repair needs of one filesystem.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Space {
    /// A folder on it that the repair writes to.
    pub location: String,
    /// About what all the steps take, also those that are left out for lack of room.
    pub bytes_needed: u64,
    /// What this user may still write there. Absent if the filesystem has no bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_free: Option<u64>,
}

impl Space {
    /// What mending needs and finds on the filesystem of `location`.
    pub fn new(location: String, bytes_needed: u64, bytes_free: Option<u64>) -> Self {
        Self { location, bytes_needed, bytes_free }
    }
}

/// What a repair would do, or did: the `plan` or the `repair` of a [`Report`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Changes {
    /// The changes to the node.
    pub steps: Vec<Step>,
    /// What is left to do by hand.
    pub advice: Vec<Advice>,
    /// In a plan, what the steps need of each filesystem.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub space: Vec<Space>,
    /// In a plan, the ids of a few images that together hold all the bytes that have no source.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub needed_images: Vec<Digest>,
    /// The folder that holds what was displaced.
    #[serde(default, skip_serializing_if = "Option::is_none", serialize_with = "lossy")]
    pub quarantine: Option<PathBuf>,
    /// Running containers that keep the old bytes until they are created again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recreate: Vec<Container>,
    /// Why the repair left damage that it could have mended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halted: Option<Halt>,
    /// In a plan, the command line that carries it out. JSON does not keep it.
    #[serde(skip)]
    pub command: Option<String>,
}

/// serde refuses a path that is not UTF-8.
fn lossy<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_ref().map(|path| path.to_string_lossy()).serialize(serializer)
}

/// `report`, with the `plan` that was made from it.
pub fn planned(report: Report, plan: Changes) -> Report {
    Report { plan: Some(plan), ..report }
}

/// The repair that has `done` this, and left the node as `report` says.
pub fn finished(report: Report, done: Changes) -> Repair {
    let report = Report { plan: None, repair: Some(done.clone()), ..report };
    let Changes { steps, advice, quarantine, recreate, halted, .. } = done;
    Repair { steps, advice, quarantine, recreate, halted, report }
}

/// What a repair did. With serde it is its report, which carries the same as [`Report::repair`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "Report", try_from = "Report")]
#[non_exhaustive]
pub struct Repair {
    /// The steps that were carried out.
    pub steps: Vec<Step>,
    /// What is left to do by hand.
    pub advice: Vec<Advice>,
    /// The folder that holds what was displaced, if anything was.
    pub quarantine: Option<PathBuf>,
    /// Running containers that keep the old bytes until they are created again.
    pub recreate: Vec<Container>,
    /// Why it left damage that it could have mended. If there are several reasons, the first.
    pub halted: Option<Halt>,
    /// The node, verified again, with the changes. In an [`Unfinished`] repair, it is the last
    /// scan, which may have covered only a part of the node.
    pub report: Report,
}

impl From<Repair> for Report {
    fn from(repair: Repair) -> Self {
        repair.report
    }
}

impl TryFrom<Report> for Repair {
    type Error = Error;

    fn try_from(mut report: Report) -> Result<Self, Error> {
        match report.repair.take() {
            Some(done) => Ok(finished(report, done)),
            None => Err(error::input("the report", "it is not that of a repair")),
        }
    }
}

/// Why a repair left damage that it could have mended. The other steps were carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Halt {
    /// What an unattended repair mended is damaged again, so that snapshot or blob is left alone.
    DamagedAgain,
    /// What some steps would displace does not fit within the quarantine's limit.
    QuarantineFull,
    /// A filesystem has no room for some steps.
    DiskFull,
    /// One of a later release, in a report that was loaded.
    #[serde(other)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    Unknown,
}

/// A repair that failed, or was cancelled, after it had begun to change the node.
#[derive(Debug)]
#[non_exhaustive]
pub struct Unfinished {
    /// What stopped it.
    pub cause: Error,
    /// What it had done by then.
    pub done: Repair,
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = text::count(Step::count(&self.done.steps), "step");
        write!(f, "{}; the repair had carried out {steps}", self.cause)?;
        if let Some(folder) = &self.done.quarantine {
            write!(f, ", and what it displaced is in {}", folder.display())?;
        }
        if !self.done.recreate.is_empty() {
            write!(f, "; create these again: {}", text::some_of(&self.done.recreate, usize::MAX))?;
        }
        Ok(())
    }
}

impl std::error::Error for Unfinished {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.cause)
    }
}

impl Error {
    /// What a repair had done before this error, if it had changed anything.
    pub fn unfinished(&self) -> Option<&Unfinished> {
        match self {
            Self::Unfinished(unfinished) => unfinished.downcast_ref(),
            _ => None,
        }
    }
}
