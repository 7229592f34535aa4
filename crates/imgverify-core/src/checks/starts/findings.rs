//! Why an image or a container does not start.

use imgverify_engine::{
    Code, Severity,
    fs::idmap::Unmapped,
    report::{Draft, Origin, command::Command},
};
use imgverify_start::Problem;

use super::roots::{Root, RootCause};
use crate::{
    checks::{
        fix::{Fix, LOST_WITH_POD, repair_uncompared},
        snapshots::findings::files::word_differences,
    },
    containerd::commands,
    diff::difference::Difference,
    host::service::Service,
    inventory::{Inventory, SnapshotId, SnapshotterId},
};

#[derive(Debug)]
pub enum StartProblem {
    /// The start check's own problem.
    Fails(Box<Problem>, Compared),
    /// This damage makes the start fail as `problem` says.
    Damage { snapshot: SnapshotId, difference: Difference, problem: Box<Problem> },
    /// Only what the container has written itself makes it fail.
    OwnLayer(Box<Problem>),
    /// A rootless daemon has no id for the image's user.
    UnmappedUser(Unmapped),
    /// The runtime recorded an error, and the check finds none.
    Unexplained { error: String },
    /// The runtime recorded an error whose cause is gone.
    Mended { error: String },
    /// A user may not enter the container's `/`. With what the runtime would print.
    LockedOut { root: Root, symptom: Option<String> },
    /// Any user but root would be locked out.
    WouldLockOut(Root),
}

/// What came of holding a failure on disk against the image's layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compared {
    /// No snapshot is involved.
    NoCopy,
    /// The layers fail in this way.
    Layers,
    /// The layers do not fail in this way.
    NodeCopy,
    /// The layers could not be had.
    Uncompared,
}

impl StartProblem {
    pub(crate) fn is_note(&self) -> bool {
        matches!(self, Self::Fails(problem, _) if problem.severity == Severity::Note)
    }

    pub(crate) fn word(&self, inventory: &Inventory) -> Option<Draft> {
        Some(match self {
            Self::Fails(problem, compared) => word_failure(inventory, problem, *compared),
            Self::Damage { snapshot, difference, problem } => {
                word_differences(inventory, *snapshot, std::slice::from_ref(difference))
                    .next()?
                    .with(problem.symptom(), Draft::symptom)
                    .way(problem.way())
            }
            Self::OwnLayer(problem) => problem
                .word()
                .severity(Severity::Note)
                .origin(Origin::Workload)
                .cause(
                    "the container changed this in its own layer; a new container is not affected",
                )
                .fix(create_again(inventory, "create the container again")),
            Self::UnmappedUser(user) => user.word(),
            Self::Unexplained { error } => Draft::new(
                Code::StartFailed,
                format!("the runtime could not start a container: {error}"),
            )
            .cause("the start check finds nothing wrong with its files")
            .fix("read the error; hooks, devices, limits and security profiles are not checked"),
            Self::Mended { error } => {
                let fix = if commands::checks_only_docker(inventory) {
                    "start it again with docker start"
                } else {
                    "wait for the next attempt"
                };
                Draft::new(Code::StartFailed, format!("an earlier start failed: {error}"))
                    .severity(Severity::Note)
                    .cause("its files have changed since, and the start check now passes")
                    .fix(fix)
            }
            Self::LockedOut { root, symptom } => {
                word_lock(inventory, root).with(symptom.as_ref(), Draft::symptom)
            }
            Self::WouldLockOut(root) => word_lock(inventory, root).severity(Severity::Warning),
        })
    }
}

fn word_failure(inventory: &Inventory, problem: &Problem, compared: Compared) -> Draft {
    let because = |more: &str| match problem.cause() {
        Some(cause) => problem.word().cause(format!("{cause}; {more}")),
        None => problem.word().cause(more),
    };
    match compared {
        Compared::NoCopy => problem.word(),
        Compared::Layers if problem.origin == Some(Origin::Workload) => {
            because("the container does not suit its image, and this node's copy is not at fault")
        }
        Compared::Layers => because("the image itself is at fault, not this node's copy"),
        Compared::NodeCopy => {
            because("this node's copy is at fault, as the image itself has no such problem")
                .fix(Fix::Repair.word(inventory))
        }
        Compared::Uncompared => {
            let cause = "the snapshot was not compared with its layers, so the image or this node's copy may be at fault";
            let mut fix = repair_uncompared(inventory);
            if let Some(otherwise) = problem.fix() {
                fix = format!("{fix}; if nothing differs, {otherwise}");
            }
            because(cause).fix(fix)
        }
    }
}

fn word_lock(inventory: &Inventory, root: &Root) -> Draft {
    let mode = root.stat.meta.mode;
    let draft = Draft::new(
        Code::RootfsLocked,
        "containers that do not run as root cannot enter their own /",
    );
    match &root.cause {
        RootCause::DefaultAcl(folder) => draft
            .cause(format!(
                "{} has a default ACL, so each container's root is made {mode:04o} and inherits it",
                folder.display()
            ))
            .fix(format!(
                "{}, and remove the ACL that it came from; no re-import is needed",
                Command::new("setfacl -k").path(folder)
            )),
        RootCause::NoAcls(folder) => draft
            .cause(format!(
                "{} is on a filesystem without POSIX ACLs, where fuse-overlayfs lets only a file's owner in",
                folder.display()
            ))
            .fix("mount that filesystem with ACLs (on ZFS, zfs set acltype=posixacl), or move the snapshotter's root"),
        RootCause::Umask { snapshotter, pid, umask } => {
            let (process, fix) = process_and_fix(inventory, *snapshotter);
            draft
                .cause(format!(
                    "{process} (pid {pid}) has umask {umask:04o}, so each container's root is made {mode:04o}"
                ))
                .fix(fix)
        }
        RootCause::LikeNewest(snapshotter) => {
            let (process, fix) = process_and_fix(inventory, *snapshotter);
            let umask = !mode & 0o777 | 0o022;
            draft
                .cause(format!(
                    "the newest container's root was made {mode:04o}, as happens when {process} has umask {umask:04o}"
                ))
                .fix(fix)
        }
        RootCause::Copied(location) => draft
            .cause(format!("{location} has mode {mode:04o}, which each container's root copies"))
            .fix(Command::new("chmod 755").path(location)),
        RootCause::Past => draft
            .cause(format!(
                "the container's own root was made {mode:04o}, by a umask or a default ACL that no longer applies"
            ))
            .fix(create_again(inventory, &format!("no re-import is needed: delete the pod or the container, so that it is created again; {LOST_WITH_POD}"))),
    }
}

/// `words` are for a container that is not Docker's.
fn create_again<'a>(inventory: &Inventory, words: &'a str) -> &'a str {
    if commands::checks_only_docker(inventory) { commands::CREATE_AGAIN_WITH_DOCKER } else { words }
}

/// What to call the process that makes a snapshotter's directories, and how to mend its umask.
fn process_and_fix(inventory: &Inventory, id: SnapshotterId) -> (String, String) {
    let (snapshotter, service) = (&inventory.snapshotters[id], &inventory.runtime.service);
    let (process, place) = if snapshotter.proxy {
        (
            format!("the {} snapshotter", snapshotter.name),
            "snapshotter's unit and restart it".into(),
        )
    } else if *service == Service::Unknown {
        ("containerd".into(), "containerd unit and restart it".into())
    } else {
        ("containerd".into(), format!("{} unit and run {}", service.unit(), service.restart()))
    };
    (process, format!("set UMask=0022 in the {place}; no re-import is needed"))
}
