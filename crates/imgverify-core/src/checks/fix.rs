//! The fixes that several checks share.
//!
//! A fix that is one command has no other words, so that it can be pasted whole.

use std::path::Path;

use imgverify_engine::report::command::Command;

use crate::{containerd::commands, host::service::Service, inventory::Inventory};

/// What goes with a pod or a container. A fix that deletes one says this.
pub(crate) const LOST_WITH_POD: &str = "first copy what you need from its emptyDir volumes and from what it wrote outside volumes, as that deletes them";

pub(crate) enum Fix<'a> {
    Repair,
    /// With the words for a container that is not Docker's.
    CreateAgain(&'a str),
    StartAgain,
    /// For bytes that the node lacks, and that a layer source of this run may have.
    RepairFromSource,
    /// For bytes that neither the node nor a layer source has.
    RepairFromNewSource,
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
            Self::CreateAgain(_) if commands::checks_only_docker(inventory) => {
                commands::CREATE_AGAIN_WITH_DOCKER.into()
            }
            Self::CreateAgain(words) => words.into(),
            Self::StartAgain if commands::checks_only_docker(inventory) => {
                "start it again with docker start".into()
            }
            Self::StartAgain => "wait for the next attempt".into(),
            Self::RepairFromSource if !inventory.scope.sources.is_empty() => repair().to_string(),
            Self::RepairFromSource | Self::RepairFromNewSource => {
                runtime.invocation.with_source(&repair())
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
