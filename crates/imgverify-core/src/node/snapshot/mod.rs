//! Snapshots on disk: their forms, and how they compare with their layers.

pub(crate) mod bodies;
pub(crate) mod compare;
pub(crate) mod difference;
pub(crate) mod owners;
pub(crate) mod reader;
pub(crate) mod stack;
pub(crate) mod usage;
pub(crate) mod views;

use std::path::PathBuf;

use super::{disk::Folder, host::process::Process, store::records::BackendRecord};
use crate::rootfs::Rules;

/// Snapshotters that fetch a layer's files when they are first read.
const LAZY: [&str; 6] = ["stargz", "nydus", "soci", "overlaybd", "cvmfs", "gcfs"];

/// How a snapshotter stores a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// `snapshots/N/fs` holds one layer's changes.
    Overlay,
    /// The same, with the markers of fuse-overlayfs.
    Fuse,
    /// `snapshots/N` holds the whole tree.
    Native,
    /// The same, as a read-only subvolume.
    Btrfs,
    /// `snapshots/N/layer.erofs`, which only a mount can read.
    Erofs,
    /// Something else that only a mount can read.
    Other,
    Lazy,
}

impl Form {
    pub(crate) fn of(name: &str) -> Self {
        match name {
            _ if LAZY.iter().any(|lazy| name.contains(lazy)) => Self::Lazy,
            _ if name.starts_with("fuse") => Self::Fuse,
            "overlayfs" | "overlay" => Self::Overlay,
            "native" => Self::Native,
            "btrfs" => Self::Btrfs,
            "erofs" => Self::Erofs,
            _ => Self::Other,
        }
    }

    /// Whether a snapshot's directory holds only what its layer changed.
    pub(crate) fn is_layered(self) -> bool {
        matches!(self, Self::Overlay | Self::Fuse)
    }

    /// Whether a snapshot's files can be read without a mount.
    pub(crate) fn is_readable(self) -> bool {
        self.is_layered() || matches!(self, Self::Native | Self::Btrfs)
    }

    /// Whether a directory with no record outlasts every garbage collection.
    pub(crate) fn keeps_unrecorded(self) -> bool {
        matches!(self, Self::Native | Self::Btrfs)
    }

    pub(crate) fn rules(self, rootless: bool) -> Rules {
        match self {
            _ if rootless => Rules::Rootless,
            Self::Overlay | Self::Erofs => Rules::Direct,
            _ => Rules::Mounted,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Snapshotter {
    pub(crate) name: String,
    pub(crate) form: Form,
    /// The folder with its `metadata.db`, if that was found.
    pub(crate) root: Option<PathBuf>,
    /// The process that makes its directories, and so decides their modes.
    pub(crate) maker: Option<Process>,
    pub(crate) proxy: bool,
}

impl Snapshotter {
    /// The folder that holds its snapshots, for the forms that have one.
    pub(crate) fn snapshots(&self) -> Option<PathBuf> {
        self.root.as_ref().filter(|_| self.form != Form::Other).map(|root| root.join("snapshots"))
    }

    /// The directory of one snapshot. For erofs it holds the image file, and not the files.
    pub(crate) fn folder(&self, record: &BackendRecord) -> Option<Folder> {
        let (snapshots, id) = (self.snapshots()?, record.id);
        Some(match self.form {
            Form::Overlay | Form::Fuse => Folder::Below(snapshots, format!("/{id}/fs").into()),
            Form::Erofs if !record.committed => {
                Folder::Below(snapshots, format!("/{id}/fs").into())
            }
            Form::Btrfs if !record.committed => {
                let kind = ["active", "view"]
                    .map(|kind| snapshots.with_file_name(kind))
                    .into_iter()
                    .find(|kind| kind.join(id.to_string()).exists());
                Folder::Below(kind.unwrap_or(snapshots), format!("/{id}").into())
            }
            _ => Folder::Below(snapshots, format!("/{id}").into()),
        })
    }
}
