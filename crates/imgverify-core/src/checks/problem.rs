//! What the checks find, typed until the report is made. Each file holds one kind of problem and
//! its wording.

use std::sync::Arc;

use imgverify_engine::{Severity, report::Draft};

use super::{
    blobs::findings::BlobProblem, containers::findings::ContainerProblem, coverage::findings::Gap,
    databases::findings::StoreProblem, docker, fix, snapshots::findings::SnapshotProblem,
    starts::findings::StartProblem,
};
use crate::{
    diff::difference::Difference,
    inventory::{ContainerId, ImageId, Inventory, SnapshotId},
};

#[derive(Debug)]
pub struct Problem {
    pub kind: Kind,
    pub(crate) subject: Subject,
}

/// What a problem is about. It is withdrawn if all of that is gone by the end of the scan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Node,
    Images(Vec<ImageId>),
    Snapshot(SnapshotId),
    Containers(Vec<ContainerId>),
}

#[derive(Debug)]
pub enum Kind {
    /// From a check that brings its own wording: one that archives get too, or one of the host's.
    Worded(Box<Draft>),
    Blob(BlobProblem),
    Snapshot(SnapshotId, SnapshotProblem),
    /// All the differences of one snapshot. Each becomes a finding.
    Differences(SnapshotId, Arc<Vec<Difference>>),
    Start(StartProblem),
    Container(ContainerId, ContainerProblem),
    Store(StoreProblem),
    Gap(Gap),
}

impl Problem {
    pub(crate) fn of_node(kind: Kind) -> Self {
        Self { kind, subject: Subject::Node }
    }

    pub(crate) fn of_image(image: ImageId, kind: Kind) -> Self {
        Self { kind, subject: Subject::Images(vec![image]) }
    }

    /// With no image, it is the node's.
    pub(crate) fn of_images(images: Vec<ImageId>, kind: Kind) -> Self {
        let subject = if images.is_empty() { Subject::Node } else { Subject::Images(images) };
        Self { kind, subject }
    }

    pub(crate) fn of_snapshot(snapshot: SnapshotId, kind: Kind) -> Self {
        Self { kind, subject: Subject::Snapshot(snapshot) }
    }

    pub(crate) fn of_container(container: ContainerId, kind: Kind) -> Self {
        Self { kind, subject: Subject::Containers(vec![container]) }
    }

    pub fn images(&self, inventory: &Inventory) -> Vec<ImageId> {
        match &self.subject {
            Subject::Node => Vec::new(),
            Subject::Images(images) => images.clone(),
            Subject::Snapshot(id) => inventory.snapshots[*id].images.clone(),
            Subject::Containers(ids) => {
                ids.iter().filter_map(|id| inventory.containers[*id].image).collect()
            }
        }
    }

    /// The containers that it affects. A gap affects none, and neither does a layer's blob, which
    /// no container reads.
    pub(crate) fn containers(&self, inventory: &Inventory) -> Vec<ContainerId> {
        match (&self.subject, &self.kind) {
            (Subject::Containers(ids), _) => ids.clone(),
            (_, Kind::Differences(id, differences)) => {
                if differences.iter().any(Difference::is_damage) {
                    inventory.snapshots[*id].containers.clone()
                } else {
                    Vec::new()
                }
            }
            (_, Kind::Snapshot(id, problem)) if problem.is_damage() => {
                inventory.snapshots[*id].containers.clone()
            }
            // containerd reads an image's documents whenever it creates a container.
            (Subject::Images(images), Kind::Blob(problem)) if problem.is_document => {
                images.iter().flat_map(|id| inventory.images[*id].containers.clone()).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Kind {
    pub(crate) fn worded(draft: Draft) -> Self {
        Self::Worded(Box::new(draft))
    }

    /// Whether it is only something to know, and says nothing against its subject.
    pub(crate) fn is_note(&self) -> bool {
        match self {
            Self::Worded(draft) => draft.0.severity == Severity::Note,
            Self::Start(problem) => problem.is_note(),
            _ => false,
        }
    }

    /// Whether its own fix would remove a record, while the store has lost others. containerd would
    /// then delete all that has no record, which may be the last copy of an image.
    pub fn follows_from_lost_records(&self, inventory: &Inventory) -> bool {
        let removes_record = matches!(
            self,
            Self::Container(_, ContainerProblem::OwnSnapshot(_))
                | Self::Store(
                    StoreProblem::UnusedSnapshotLost { .. }
                        | StoreProblem::UnusedSnapshotEmptied { .. }
                        | StoreProblem::UnusedBlobGone { .. }
                        | StoreProblem::TakenIds { .. }
                )
        );
        removes_record && inventory.has_lost_records()
    }

    /// Its finding, without the images and containers. [`Kind::Differences`] has many: see
    /// [`word_difference`].
    pub fn word(&self, inventory: &Inventory) -> Option<Draft> {
        let draft = self.word_for_containerd(inventory)?;
        if self.follows_from_lost_records(inventory) {
            return Some(draft.fix(fix::Fix::Repair.word(inventory)));
        }
        let for_docker = match self {
            Self::Container(id, problem) => docker::for_container(inventory, *id, problem),
            Self::Store(problem) => docker::for_store(inventory, problem),
            _ => None,
        };
        Some(match for_docker {
            Some(fix) => draft.fix(fix),
            None => draft,
        })
    }

    fn word_for_containerd(&self, inventory: &Inventory) -> Option<Draft> {
        match self {
            Self::Worded(draft) => Some(Draft::clone(draft)),
            Self::Blob(problem) => Some(problem.word(inventory)),
            Self::Snapshot(id, problem) => Some(problem.word(inventory, *id)),
            Self::Differences(..) => None,
            Self::Start(problem) => problem.word(inventory),
            Self::Container(id, problem) => Some(problem.word(inventory, *id)),
            Self::Store(problem) => Some(problem.word(inventory)),
            Self::Gap(gap) => Some(gap.word(inventory)),
        }
    }
}
