//! The fixes that hold a command, or that several problems share.
//!
//! A fix that is one command has no other words, so that it can be pasted whole. No fix removes a
//! blob that has a file: containerd would collect all that only this blob refers to.

use std::{collections::BTreeSet, path::Path};

use imgverify_engine::{
    Digest,
    report::{Draft, command::Command},
};

use crate::{containerd::ctr::docker, host::service::Service, inventory::Inventory};

pub(crate) enum Fix<'a> {
    Repair,
    /// With the words for a container that is not Docker's.
    CreateAgain(&'a str),
    StartAgain,
    /// For bytes that the node lacks, and that a layer source of this run may have.
    RepairFromSource,
    /// For bytes that neither the node nor a layer source has.
    RepairFromNewSource,
    /// For a blob that has a record and no file.
    RemoveBlob {
        namespace: &'a str,
        digest: Digest,
    },
    RemoveSnapshot {
        namespace: &'a str,
        snapshotter: &'a str,
        key: &'a str,
    },
    /// Moves the directories with these ids out of a `snapshots` folder.
    MoveAside {
        folder: &'a Path,
        ids: &'a BTreeSet<u64>,
    },
    RemoveDefaultAcl {
        folder: &'a Path,
    },
    OpenDirectory {
        location: &'a str,
    },
    SetUmask {
        of_proxy: bool,
    },
}

impl Fix<'_> {
    pub(crate) fn word(&self, inventory: &Inventory) -> String {
        let runtime = &inventory.runtime;
        let repair = || runtime.invocation.plan();
        match *self {
            Self::Repair => repair().to_string(),
            Self::CreateAgain(_) if inventory.is_of_docker() => docker::CREATE_AGAIN.into(),
            Self::CreateAgain(words) => words.into(),
            Self::StartAgain if inventory.is_of_docker() => {
                "start it again with docker start".into()
            }
            Self::StartAgain => "wait for the next attempt, or delete the pod".into(),
            Self::RepairFromSource if !inventory.scope.sources.is_empty() => repair().to_string(),
            Self::RepairFromSource | Self::RepairFromNewSource => {
                runtime.invocation.with_source(&repair())
            }
            Self::RemoveBlob { namespace, digest } => {
                let remove = runtime.ctr.namespace(namespace).literal("content rm");
                with_daemon(inventory, &remove.arg(digest.to_string()))
            }
            Self::RemoveSnapshot { namespace, snapshotter, key } => {
                if namespace == docker::NAMESPACE
                    && let Some(container) = docker::container_of(key)
                {
                    return docker::removal([container]);
                }
                let snapshots = runtime.ctr.namespace(namespace).literal("snapshots --snapshotter");
                let remove =
                    with_daemon(inventory, &snapshots.arg(snapshotter).literal("rm").arg(key));
                // Any other key than a chain ID is a container's or a build's own.
                if key.parse::<Digest>().is_ok() {
                    return remove;
                }
                format!(
                    "first copy any directory with no record that you need, as this deletes them: {remove}"
                )
            }
            Self::MoveAside { folder, ids } => {
                let moving = Command::new("mv")
                    .args(ids.iter().map(u64::to_string))
                    .literal(r#""$(mktemp -d ../unrecorded.XXXXXX)""#);
                Command::new("(cd").path(folder).and(moving).suffix(")").to_string()
            }
            Self::RemoveDefaultAcl { folder } => {
                let remove = Command::new("setfacl -k").path(folder);
                format!("{remove}, and remove the ACL that it came from; no re-import is needed")
            }
            Self::OpenDirectory { location } => {
                Command::new("chmod 755").path(location).to_string()
            }
            Self::SetUmask { of_proxy: true } => {
                "set UMask=0022 in the snapshotter's unit and restart it; no re-import is needed"
                    .into()
            }
            Self::SetUmask { of_proxy: false } if runtime.service == Service::Unknown => {
                "set UMask=0022 in the containerd unit and restart it; no re-import is needed"
                    .into()
            }
            Self::SetUmask { of_proxy: false } => format!(
                "set UMask=0022 in the {} unit and run {}; no re-import is needed",
                runtime.service.unit(),
                runtime.service.restart()
            ),
        }
    }
}

/// For a snapshot that was not compared. A quick scan has not looked for its layer.
pub(crate) fn repair_uncompared(inventory: &Inventory) -> String {
    let has_source = inventory.scope.quick && !inventory.scope.sources.is_empty();
    if has_source { Fix::Repair } else { Fix::RepairFromNewSource }.word(inventory)
}

/// A `ctr` command, which needs a daemon.
pub(crate) fn with_daemon(inventory: &Inventory, command: &Command) -> String {
    if inventory.runtime.is_running {
        return command.to_string();
    }
    format!("once this store's containerd runs: {command}")
}

pub(crate) fn add_cause(mut draft: Draft, more: &str) -> Draft {
    match draft.0.cause.take() {
        Some(cause) => draft.cause(format!("{cause}; {more}")),
        None => draft.cause(more),
    }
}
