//! What is wrong with a container's record or its own snapshot.

use imgverify_engine::{
    Code, Digest,
    report::{Draft, text},
};

use super::read::OwnSnapshot;
use crate::{
    checks::fix::LOST_WITH_POD,
    containerd::{commands, docker},
    inventory::{Container, ContainerId, Inventory, records::Time},
};

#[derive(Debug)]
pub enum ContainerProblem {
    OwnSnapshot(OwnSnapshot),
    /// Its image's repository is expected only with these other names.
    UnexpectedTag {
        expected: Vec<String>,
    },
    /// Its tag now names the image with this id.
    TagMoved {
        now: Digest,
    },
    CreatedInFuture,
    /// It was created, by the clock, before this earlier attempt.
    OlderThan(ContainerId),
}

impl ContainerProblem {
    pub fn is_of_own_snapshot(&self) -> bool {
        matches!(self, Self::OwnSnapshot(_))
    }

    pub(crate) fn word(&self, inventory: &Inventory, id: ContainerId) -> Draft {
        let container = &inventory.containers[id];
        let (image, details) = (&container.image_name, &container.details);
        let stale = |message| word_stale(container, message);
        let skewed = |message| word_skewed(container, message);
        match self {
            Self::OwnSnapshot(fault) => word_own_snapshot(container, fault),
            Self::UnexpectedTag { expected } => {
                stale(format!("containers still use {image}, which is not the expected tag"))
                    .expected(text::some_of(expected, 3))
                    .found(image)
            }
            Self::TagMoved { now } => {
                stale(format!("the tag {image} has moved since containers were made from it"))
                    .expected(now)
            }
            Self::CreatedInFuture => {
                skewed("a container was created in the future".into()).found(time(details.created))
            }
            Self::OlderThan(earlier) => {
                let attempts = [&inventory.containers[*earlier].details, details]
                    .map(|own| format!("attempt {} at {}", own.attempt, time(own.created)));
                let label = &details.label;
                skewed(format!("a later attempt of {label} looks older than an earlier one"))
                    .found(attempts.join(", "))
            }
        }
    }
}

fn word_own_snapshot(container: &Container, fault: &OwnSnapshot) -> Draft {
    let lost = |state: &str| {
        let message = format!("the snapshot of {} {state}", container.details.label);
        let fix = if docker::owns(&container.namespace) {
            let name = container.details.label.name.as_deref();
            commands::remove_with_docker([name.unwrap_or(&container.id)])
        } else {
            format!("delete the pod or the container, so that it is created again; {LOST_WITH_POD}")
        };
        Draft::new(Code::SnapshotMissing, message).fix(fix)
    };
    match fault {
        OwnSnapshot::Gone => lost("is gone"),
        OwnSnapshot::RecordLost => lost("has lost its record"),
        OwnSnapshot::DirectoryLost => lost("has lost its directory"),
        OwnSnapshot::NoMounts(error) => lost("has no mounts").found(error),
        OwnSnapshot::WrongLayers { expected, found } => {
            lost("does not hold the layers of its chain")
                .expected(snapshots(expected))
                .found(snapshots(found))
        }
    }
}

fn snapshots(ids: &[String]) -> String {
    if ids.is_empty() {
        return "snapshots none".into();
    }
    format!("snapshots {}", text::some_of(ids, 20))
}

fn word_stale(container: &Container, message: String) -> Draft {
    let fix = if docker::owns(&container.namespace) {
        commands::CREATE_AGAIN_WITH_DOCKER.into()
    } else {
        format!(
            "delete the pod, or the Job that owns it, so that it is created again; {LOST_WITH_POD}"
        )
    };
    Draft::new(Code::ContainerImageStale, message).fix(fix)
}

fn word_skewed(container: &Container, message: String) -> Draft {
    let fix = if docker::owns(&container.namespace) {
        "start Docker only after the clock is set"
    } else {
        "remove the pod's exited containers with crictl rm, and start kubelet only after the clock is set"
    };
    Draft::new(Code::ContainerClockSkew, message)
        .cause("the node's clock has stepped back")
        .symptom("failed to reserve container name")
        .fix(fix)
}

fn time(nanoseconds: Time) -> String {
    let seconds = (nanoseconds / 1_000_000_000).try_into().unwrap_or(i64::MAX);
    match jiff::Timestamp::from_second(seconds) {
        Ok(time) => time.to_string(),
        Err(_) => "an impossible time".into(),
    }
}
