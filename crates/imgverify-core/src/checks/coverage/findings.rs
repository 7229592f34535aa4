//! What a scan could not look at.

use std::path::PathBuf;

use imgverify_engine::{
    Code, Digest, Severity,
    report::{Draft, text},
};

use crate::{
    checks::starts::volumes::Unseen,
    evidence::files::Obstacle,
    inventory::{Inventory, SnapshotterId},
};

#[derive(Debug, PartialEq, Eq)]
pub enum Gap {
    OutOfReach(SnapshotterId, Obstacle),
    LayerDiscarded,
    /// With the reason that a layer source gave.
    LayerUnfetched(String),
    /// The layers of the snapshot with this chain ID cannot be applied.
    NoTree(Digest),
    /// This file of the cache is damaged, and its layer cannot be had.
    CacheEntryDamaged(PathBuf),
    /// With the error.
    Unsynced(String),
    OpaqueMarksHidden,
    UmaskHidden(SnapshotterId),
    /// The user chose a snapshotter that holds nothing, while these others do.
    EmptySnapshotter {
        chosen: String,
        others: Vec<String>,
    },
    ContainerWithoutSnapshot,
    VolumesUnseen(Unseen),
    /// The pod with this name has a sandbox, and no other container.
    PodWithoutContainers(String),
    ImagesKeptChanging,
}

impl Gap {
    pub(crate) fn word(&self, inventory: &Inventory) -> Draft {
        let unverified = |message: &str| Draft::new(Code::Unverified, message);
        match self {
            Self::OutOfReach(id, obstacle) => {
                let (why, fix) = word_obstacle(*obstacle);
                let name = &inventory.snapshotters[*id].name;
                unverified(&format!("the {name} snapshots were not checked: {why}")).fix(fix)
            }
            Self::LayerDiscarded => {
                let mut message =
                    "snapshots were not compared with their layers, which this node has discarded"
                        .to_owned();
                if !inventory.scope.sources.is_empty() {
                    let sources = inventory.scope.sources.join(" or ");
                    message += &format!(", and {sources} does not hold them");
                }
                Draft::new(Code::LayerDiscarded, message).fix(
                    "supply the layers with --fetch or --against ARCHIVE, or accept this with --allow layer-discarded",
                )
            }
            Self::LayerUnfetched(reason) => unverified(&format!(
                "snapshots were not compared with their layers, which could not be fetched: {reason}"
            ))
            .fix("make the layers reachable from this node, or supply them with --against ARCHIVE"),
            Self::NoTree(chain_id) => unverified(&format!(
                "the snapshot {chain_id} was not compared: its layers do not give a tree"
            )),
            Self::CacheEntryDamaged(file) => unverified(
                "snapshots were not compared: the cache's entry of their layer is damaged",
            )
            .location(file.display())
            .fix("supply the layer with --fetch or --against ARCHIVE, or copy the cache here again"),
            Self::Unsynced(error) => {
                unverified("the store could not be synced, so a power cut may still take its files")
                    .cause(error)
                    .fix("read the kernel log, and check the disk and its free space")
            }
            Self::OpaqueMarksHidden => unverified(
                "opaque directories were not checked: trusted.* xattrs are hidden without CAP_SYS_ADMIN",
            )
            .fix("run as root, or with CAP_SYS_ADMIN"),
            Self::UmaskHidden(id) => unverified(&format!(
                "the umask of the {} snapshotter was not checked: its process cannot be seen",
                inventory.snapshotters[*id].name
            ))
            .fix("run in the host's pid namespace, or give --host-root"),
            Self::EmptySnapshotter { chosen, others } => unverified(&format!(
                "no snapshot was compared: {chosen} holds none, while {} does",
                text::some_of(others, 8)
            ))
            .fix("leave out --snapshotter, or name the one in use"),
            Self::ContainerWithoutSnapshot => unverified(
                "containers with no snapshot were not checked: something else, such as Docker, supplies their root",
            )
            .severity(Severity::Note),
            Self::VolumesUnseen(why) => word_unseen(*why),
            Self::PodWithoutContainers(pod) => unverified(&format!(
                "only the sandbox of the pod {pod} was checked: containerd has none of its containers"
            ))
            .fix("name its images, or leave out --pod; kubectl describe pod says why they are not created"),
            Self::ImagesKeptChanging => unverified("images kept changing while they were checked")
                .fix("run it again when the import or the pull has ended"),
        }
    }
}

/// A note where there is nothing to be seen.
fn word_unseen(why: Unseen) -> Draft {
    let unseen = |reason: &str| {
        let message = format!("starts were checked without some of their volumes: {reason}");
        Draft::new(Code::Unverified, message)
    };
    match why {
        Unseen::NoDaemon => unseen("only a running daemon shows them").severity(Severity::Note),
        Unseen::Absent => unseen("they are not on the host now").severity(Severity::Note),
        Unseen::DaemonHidden => unseen("containerd's process cannot be seen")
            .fix("run in the host's pid namespace, or give --host-root"),
        Unseen::OtherMount => unseen("containerd has mounts that this process does not see").fix(
            "give --host-root, mounted with mountPropagation: HostToContainer, or run with CAP_SYS_PTRACE",
        ),
        Unseen::Unreadable(error) => unseen(&format!("they cannot be opened: {error}"))
            .fix("run as root, or with CAP_DAC_READ_SEARCH"),
    }
}

/// The reason, and the fix.
fn word_obstacle(obstacle: Obstacle) -> (&'static str, &'static str) {
    match obstacle {
        Obstacle::NeedsView => {
            ("only a mount can read them", "give --mount-views, with containerd running")
        }
        Obstacle::Remote => {
            ("reading them could start a download", "accept that with --allow unverified")
        }
        Obstacle::FolderNotFound => {
            ("their folder was not found", "give it with --snapshotter-root")
        }
    }
}
