//! Mends a node's blobs and snapshots. This is the only code that writes.
//!
//! It never edits a database, a container's own layer or a host setting: containerd keeps no
//! record of a snapshot's files, so writing the right bytes is all that a repair takes.

mod advice;
mod apply;
mod mend;
mod plan;
mod quarantine;
mod running;
mod stage;
mod write;

use std::{fmt, path::PathBuf};

use serde::Serialize;

use self::plan::Work;
use crate::{
    Digest, Options, Report, Result,
    node::{Node, scan},
    report::{Container, ImagePath},
};

/// What a repair would do. Making it has changed nothing.
#[derive(Serialize)]
pub struct Plan {
    #[serde(skip)]
    node: Node,
    #[serde(skip)]
    options: Options,
    #[serde(skip)]
    work: Work,
    #[serde(skip)]
    report: Report,
    steps: Vec<Step>,
    advice: Vec<Advice>,
}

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
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Advice {
    /// What is left, and why.
    pub problem: String,
    /// What to do, in order.
    pub steps: Vec<String>,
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
    /// The node, verified again.
    #[serde(skip)]
    pub report: Report,
}

impl Node {
    /// Verifies the node in full, and works out how to mend it. It changes nothing.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub fn plan_repair(&self, options: &Options) -> Result<Plan> {
        let node = self.clone().quick(false);
        node.with_containerd(options, |containerd, run| {
            scan::settled(containerd, &node.settings, run, |scan| Plan::new(scan, options))
        })
    }
}

impl Plan {
    /// The node as it was when the plan was made.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The changes that [`apply`](Self::apply) would make.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// What it would leave to be done by hand.
    pub fn advice(&self) -> &[Advice] {
        &self.advice
    }

    /// Carries the plan out, and verifies the node again.
    ///
    /// All bytes are checked against their digest before anything is replaced, and each
    /// replacement is atomic. If it fails or is killed, the node is no worse, and a new plan finishes the job.
    ///
    /// # Errors
    /// If another repair is running, a source has changed, or something cannot be written.
    pub fn apply(self) -> Result<Repair> {
        let Self { node, options, work, steps, advice, .. } = self;
        let done = node.with_containerd(&options, |containerd, run| {
            apply::apply(containerd, &node.settings, run, &work)
        })?;
        let steps = steps
            .into_iter()
            .enumerate()
            .filter(|(index, _)| !done.skipped.iter().any(|range| range.contains(index)));
        Ok(Repair {
            steps: steps.map(|(_, step)| step).collect(),
            advice: advice.into_iter().chain(done.advice).collect(),
            quarantine: done.quarantine,
            recreate: done.recreate,
            report: node.verify(&options)?,
        })
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("steps", &self.steps)
            .field("advice", &self.advice)
            .finish_non_exhaustive()
    }
}
