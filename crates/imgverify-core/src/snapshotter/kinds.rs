//! One snapshotter of a node, and the kinds that it can be of.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use imgverify_engine::{
    Result,
    fs::disk::{self, Folder, links},
    run::error,
};

use super::{
    btrfs, erofs,
    format::{Format, Storage},
    fuse_overlayfs, native, other, overlayfs, remote,
};
use crate::{host::process::Process, inventory::records::BackendRecord};

/// The first that knows a name serves it.
static KINDS: [&Format; 6] = [
    &remote::FORMAT,
    &fuse_overlayfs::FORMAT,
    &overlayfs::FORMAT,
    &native::FORMAT,
    &btrfs::FORMAT,
    &erofs::FORMAT,
];

#[derive(Clone, Debug)]
pub struct Snapshotter {
    pub name: String,
    pub format: &'static Format,
    /// The folder with its `metadata.db`, if that was found.
    pub root: Option<PathBuf>,
    /// The process that makes its directories, and so decides their modes.
    pub(crate) process: Option<Process>,
    /// Whether it is a proxy plugin, with a process of its own.
    pub(crate) proxy: bool,
}

impl Snapshotter {
    /// A snapshotter of which only the name is known.
    pub(crate) fn named(name: &str) -> Self {
        let format = KINDS.into_iter().find(|format| (format.is_named)(name));
        let format = format.unwrap_or(&other::FORMAT);
        Self { name: name.into(), format, root: None, process: None, proxy: false }
    }

    /// The folder that holds its snapshots, where its layout is known.
    pub(crate) fn snapshots(&self) -> Option<PathBuf> {
        if self.format.storage == Storage::Unknown {
            return None;
        }
        Some(self.root.as_ref()?.join("snapshots"))
    }

    /// The numbers in its `snapshots` folder.
    pub(crate) fn directories(&self) -> Result<BTreeSet<u64>> {
        let Some(folder) = self.snapshots() else { return Ok(BTreeSet::new()) };
        let names = match links::open_directory(&folder).and_then(disk::names) {
            Ok(names) => names,
            Err(error) if disk::is_absence(&error) => Vec::new(),
            Err(error) => return Err(error::reading(folder)(error)),
        };
        let mut ids = BTreeSet::new();
        for name in names {
            if let Ok(text) = str::from_utf8(&name)
                && let Ok(id) = text.parse::<u64>()
                && id.to_string() == text
            {
                ids.insert(id);
            }
        }
        Ok(ids)
    }

    /// The directory of the committed snapshot with this id.
    pub(crate) fn folder_of(&self, id: u64) -> Option<Folder> {
        self.folder(&BackendRecord { id, committed: true, ..BackendRecord::default() })
    }

    /// The directory of one snapshot.
    pub fn folder(&self, record: &BackendRecord) -> Option<Folder> {
        self.folders()(record)
    }

    /// Like [`folder`](Self::folder), for many snapshots, whose directories then share one path.
    pub(crate) fn folders(&self) -> impl Fn(&BackendRecord) -> Option<Folder> + use<> {
        let (snapshots, directory) = (self.snapshots().map(Arc::from), self.format.directory);
        move |record| Some(directory(snapshots.clone()?, record))
    }
}
