//! Why an image or a container does not start.

use imgverify_engine::{
    Code, Severity,
    report::{Draft, Origin},
};

use super::roots::{Root, RootCause};
use crate::{
    checks::{
        fix::{Fix, LOST_WITH_POD, add_cause, repair_uncompared},
        snapshots::findings::files::word_difference,
    },
    diff::difference::Difference,
    inventory::{Inventory, SnapshotId, SnapshotterId},
};

#[derive(Debug)]
pub enum StartProblem {
    /// The start check's own finding.
    Fails { finding: Box<Draft>, blame: Blame, origin: Option<Origin> },
    /// This damage makes the start fail as `finding` says.
    Damage { snapshot: SnapshotId, difference: Difference, finding: Box<Draft> },
    /// Only what the container has written itself makes it fail.
    OwnLayer(Box<Draft>),
    /// A rootless daemon has no id for the image's user.
    UnmappedUser(Box<Draft>),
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
pub enum Blame {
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
        matches!(self, Self::Fails { finding, .. } if finding.0.severity == Severity::Note)
    }

    pub(crate) fn word(&self, inventory: &Inventory) -> Option<Draft> {
        Some(match self {
            Self::Fails { finding, blame, origin } => {
                word_failure(inventory, finding, *blame, *origin)
            }
            Self::Damage { snapshot, difference, finding } => {
                let mut draft = word_difference(inventory, *snapshot, difference)?;
                draft.0.symptom = finding.0.symptom.clone();
                draft.0.way = finding.0.way.clone();
                draft
            }
            Self::OwnLayer(finding) => Draft::clone(finding)
                .severity(Severity::Note)
                .origin(Origin::Workload)
                .cause(
                    "the container changed this in its own layer; a new container is not affected",
                )
                .fix(Fix::CreateAgain("create the container again").word(inventory)),
            Self::UnmappedUser(finding) => Draft::clone(finding),
            Self::Unexplained { error } => Draft::new(
                Code::StartFailed,
                format!("the runtime could not start a container: {error}"),
            )
            .cause("the start check finds nothing wrong with its files")
            .fix("read the error; hooks, devices, limits and security profiles are not checked"),
            Self::Mended { error } => {
                Draft::new(Code::StartFailed, format!("an earlier start failed: {error}"))
                    .severity(Severity::Note)
                    .cause("its files have changed since, and the start check now passes")
                    .fix(Fix::StartAgain.word(inventory))
            }
            Self::LockedOut { root, symptom } => {
                let mut draft = word_lock(inventory, root);
                draft.0.symptom = symptom.clone();
                draft
            }
            Self::WouldLockOut(root) => word_lock(inventory, root).severity(Severity::Warning),
        })
    }
}

fn word_failure(
    inventory: &Inventory,
    finding: &Draft,
    blame: Blame,
    origin: Option<Origin>,
) -> Draft {
    let mut draft = finding.clone();
    draft.0.origin = origin;
    match (blame, origin) {
        (Blame::NoCopy, _) => draft,
        (Blame::Layers, Some(Origin::Workload)) => add_cause(
            draft,
            "the container does not suit its image, and this node's copy is not at fault",
        ),
        (Blame::Layers, _) => {
            add_cause(draft, "the image itself is at fault, not this node's copy")
        }
        (Blame::NodeCopy, _) => add_cause(
            draft,
            "this node's copy is at fault, as the image itself has no such problem",
        )
        .fix(Fix::Repair.word(inventory)),
        (Blame::Uncompared, _) => {
            let cause = "the snapshot was not compared with its layers, so the image or this node's copy may be at fault";
            let mut fix = repair_uncompared(inventory);
            if let Some(otherwise) = &finding.0.fix {
                fix = format!("{fix}; if nothing differs, {otherwise}");
            }
            add_cause(draft, cause).fix(fix)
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
            .fix(Fix::RemoveDefaultAcl { folder }.word(inventory)),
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
            .fix(Fix::OpenDirectory { location }.word(inventory)),
        RootCause::Past => draft
            .cause(format!(
                "the container's own root was made {mode:04o}, by a umask or a default ACL that no longer applies"
            ))
            .fix(Fix::CreateAgain(&format!("no re-import is needed: delete the pod or the container, so that it is created again; {LOST_WITH_POD}")).word(inventory)),
    }
}

/// What to call the process that makes a snapshotter's directories, and how to mend its umask.
fn process_and_fix(inventory: &Inventory, id: SnapshotterId) -> (String, String) {
    let snapshotter = &inventory.snapshotters[id];
    let fix = Fix::SetUmask { of_proxy: snapshotter.proxy }.word(inventory);
    if snapshotter.proxy {
        (format!("the {} snapshotter", snapshotter.name), fix)
    } else {
        ("containerd".into(), fix)
    }
}
