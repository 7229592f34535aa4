//! What a repair tells its caller.

use std::{fmt, path::PathBuf};

use serde::Serialize;

use crate::{
    Digest, Error, Report,
    report::{Container, ImagePath, text},
};

/// One change to the node.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Step {
    /// What is done.
    pub action: Action,
    /// The file or folder on the node.
    pub location: String,
    /// The path in the image.
    #[serde(flatten)]
    pub path: Option<ImagePath>,
    /// How many paths it stands for, if a very large plan has folded them. It then has no `path`,
    /// and `location` is the snapshot's directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<u64>,
    /// The diff ID of the snapshot's layer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<Digest>,
    /// Where the bytes come from: a blob of the node, or the archive.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The ids of the images that it touches.
    pub images: Vec<Digest>,
    /// The containers that have it below them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<Container>,
}

impl Step {
    /// A step that names no path, layer or source yet.
    pub fn new(action: Action, location: String, images: Vec<Digest>) -> Self {
        Self {
            action,
            location,
            path: None,
            paths: None,
            layer: None,
            source: None,
            images,
            containers: Vec::new(),
        }
    }
}

/// The kind of a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Action {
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
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ReplaceBlob => "replace-blob",
            Self::RebuildSnapshot => "rebuild-snapshot",
            Self::Restore => "restore",
            Self::Remove => "remove",
            Self::SetMetadata => "set-metadata",
            Self::SetWhiteout => "set-whiteout",
        })
    }
}

/// Something that a repair does not mend, and what to do about it by hand.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Space {
    /// A folder on it that the repair writes to.
    pub location: String,
    /// About what all the steps take, also those that are left out for lack of room.
    pub bytes_needed: u64,
    /// What this user may still write there. Absent if the filesystem has no bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_free: Option<u64>,
}

impl Space {
    /// What mending needs and finds on the filesystem of `location`.
    pub fn new(location: String, bytes_needed: u64, bytes_free: Option<u64>) -> Self {
        Self { location, bytes_needed, bytes_free }
    }
}

/// What a repair did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// The steps that were carried out.
    pub steps: Vec<Step>,
    /// What is left to do by hand.
    pub advice: Vec<Advice>,
    /// The folder that holds what was displaced, if anything was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantine: Option<PathBuf>,
    /// Running containers that keep the old bytes until they are created again.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub recreate: Vec<Container>,
    /// Why it left damage that it could have mended. If there are several reasons, the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub halted: Option<Halt>,
    /// The node, verified again. In an [`Unfinished`] repair, it is the last scan, which
    /// may have covered only a part of the node.
    #[serde(skip)]
    pub report: Report,
}

impl Repair {
    /// A repair that has done nothing to the node that `report` describes.
    pub fn new(report: Report) -> Self {
        Self {
            steps: Vec::new(),
            advice: Vec::new(),
            quarantine: None,
            recreate: Vec::new(),
            halted: None,
            report,
        }
    }

    /// The number of steps, with each folded one counted for all its paths.
    fn change_count(&self) -> u64 {
        self.steps.iter().map(|step| step.paths.unwrap_or(1)).sum()
    }
}

/// Why a repair left damage that it could have mended. The other steps were carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
        let steps = text::count(self.done.change_count(), "step");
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
