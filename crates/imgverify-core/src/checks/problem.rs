//! What the checks find, typed until the report is made.

use std::sync::Arc;

use imgverify_engine::{
    Code,
    report::{Draft, repair::Advice},
};

use super::{
    blobs::findings::{BlobProblem, ImageProblem},
    containers::findings::ContainerProblem,
    coverage::findings::Gap,
    databases::findings::StoreProblem,
    host::findings::HostProblem,
    names::findings::NameProblem,
    snapshots::findings::{SnapshotProblem, word_unopened},
    starts::findings::StartProblem,
};
use crate::{
    diff::difference::Difference,
    evidence::files::Unopened,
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
    Image(Box<ImageProblem>),
    Blob(BlobProblem),
    Snapshot(SnapshotId, SnapshotProblem),
    /// All the differences of one snapshot. Each becomes a finding.
    Differences(SnapshotId, Arc<Vec<Difference>>),
    Unopened(SnapshotId, Unopened),
    Start(StartProblem),
    Container(ContainerId, ContainerProblem),
    Name(NameProblem),
    Store(StoreProblem),
    Host(HostProblem),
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
    /// Whether it is only something to know, and says nothing against its subject.
    pub(crate) fn is_note(&self) -> bool {
        matches!(self, Self::Start(problem) if problem.is_note())
    }

    /// Whether it holds whatever the databases say, and so also where the records are inferred.
    pub(crate) fn is_of_files(&self) -> bool {
        match self {
            Self::Differences(..) | Self::Host(_) | Self::Store(_) => true,
            Self::Blob(problem) => problem.fault.is_file_damage(),
            Self::Snapshot(_, problem) => !matches!(problem, SnapshotProblem::Lost(_)),
            _ => false,
        }
    }

    /// Its finding, without the images and containers. [`Kind::Differences`] has one for each.
    pub(crate) fn word(&self, inventory: &Inventory) -> Option<Draft> {
        let draft = match self {
            Self::Image(problem) => problem.word(),
            Self::Blob(problem) => problem.word(inventory),
            Self::Snapshot(id, problem) => problem.word(inventory, *id),
            Self::Differences(..) => return None,
            Self::Unopened(id, why) => word_unopened(inventory, *id, why),
            Self::Start(problem) => problem.word(inventory)?,
            Self::Container(id, problem) => problem.word(inventory, *id),
            Self::Name(problem) => problem.word(inventory),
            Self::Store(problem) => problem.word(inventory),
            Self::Host(problem) => problem.word(inventory),
            Self::Gap(gap) => gap.word(inventory),
        };
        Some(draft)
    }

    /// An error's code, and the form in which a repair lists what it leaves to the user.
    pub fn advice(&self, inventory: &Inventory) -> Option<(Code, Advice)> {
        self.word(inventory)?.into_advice()
    }
}
