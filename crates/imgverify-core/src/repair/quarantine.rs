//! Keeps whatever a repair displaces, with a list of where it came from: it may be evidence.

use std::{
    fs::{DirBuilder, File},
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::DirBuilderExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags},
    io::Errno,
};
use serde::Serialize;

use super::write;
use crate::{
    Digest, Result, error,
    layer::meta::Kind,
    node::disk::{self, Inode},
    report::ImagePath,
};

const LIST: &[u8] = b"list.jsonl";
const SCHEMA: u32 = 1;

/// Where something was.
#[derive(Clone, Serialize)]
pub(super) struct Provenance {
    pub(super) location: String,
    #[serde(flatten)]
    pub(super) path: Option<ImagePath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) layer: Option<Digest>,
}

/// One line of the list.
#[derive(Serialize)]
struct Line<'a> {
    schema: u32,
    /// Its name in this folder. Absent if only its metadata was replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept: Option<&'a str>,
    #[serde(flatten)]
    provenance: &'a Provenance,
    r#type: String,
    mode: String,
    uid: u32,
    gid: u32,
    /// Names, and values in hex.
    #[serde(skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    xattrs: std::collections::BTreeMap<String, String>,
}

pub(super) struct Quarantine {
    top: PathBuf,
    /// This run's folder, which is made when it is first needed.
    open: Option<(PathBuf, OwnedFd, File)>,
    count: u64,
}

impl Quarantine {
    pub(super) fn new(top: PathBuf) -> Self {
        Self { top, open: None, count: 0 }
    }

    pub(super) fn folder(&self) -> Option<&Path> {
        self.open.as_ref().map(|(path, ..)| &**path)
    }

    fn open(&mut self) -> io::Result<&mut (PathBuf, OwnedFd, File)> {
        let open = match self.open.take() {
            Some(open) => open,
            None => {
                let path = self
                    .top
                    .join(jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ").to_string());
                DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
                let folder = write::open_directory(fs::CWD, path.as_os_str().as_encoded_bytes())?;
                let list = write::create_file(&folder, LIST)?;
                path.ancestors()
                    .skip(1)
                    .take(2)
                    .filter_map(|parent| File::open(parent).ok())
                    .try_for_each(|parent| parent.sync_all())?;
                (path, folder, list)
            }
        };
        Ok(self.open.insert(open))
    }

    fn record(
        &mut self,
        parent: impl AsFd,
        name: &[u8],
        inode: &Inode,
        kept: Option<&str>,
        provenance: &Provenance,
    ) -> io::Result<&OwnedFd> {
        let file = matches!(inode.kind, Kind::File | Kind::Directory)
            .then(|| disk::open_seen(parent, name, inode).ok())
            .flatten();
        let xattrs = file.and_then(|file| disk::xattrs(file).ok()).unwrap_or_default();
        let xattrs = xattrs
            .iter()
            .map(|(name, value)| (String::from_utf8_lossy(name).into(), hex::encode(value)))
            .collect();
        let (r#type, mode) = (inode.kind.to_string(), format!("{:04o}", inode.mode));
        let mut line = serde_json::to_vec(&Line {
            schema: SCHEMA,
            kept,
            provenance,
            r#type,
            mode,
            uid: inode.uid,
            gid: inode.gid,
            xattrs,
        })?;
        line.push(b'\n');
        let (_, folder, list) = self.open()?;
        list.write_all(&line).and_then(|()| list.sync_data())?;
        Ok(folder)
    }

    /// Lists the metadata that `name` has, before it is changed.
    pub(super) fn note(
        &mut self,
        parent: impl AsFd,
        name: &[u8],
        inode: &Inode,
        provenance: &Provenance,
    ) -> Result<()> {
        self.record(parent, name, inode, None, provenance)
            .map(drop)
            .map_err(error::writing(&self.top))
    }

    /// Keeps `name`. A directory is taken away. Anything else stays, for a rename to replace it in one step.
    pub(super) fn keep(
        &mut self,
        parent: impl AsFd,
        name: &[u8],
        inode: &Inode,
        provenance: &Provenance,
    ) -> Result<()> {
        self.count += 1;
        let (kept, parent) = (format!("{:06}", self.count), parent.as_fd());
        let result = self.record(parent, name, inode, Some(&kept), provenance).and_then(|folder| {
            let is_directory = inode.kind == Kind::Directory;
            let moved = if is_directory {
                fs::renameat(parent, name, folder, &kept)
            } else {
                fs::linkat(parent, name, folder, &kept, AtFlags::empty())
            };
            match moved {
                Ok(()) => return Ok(fs::fsync(folder)?),
                Err(Errno::XDEV | Errno::PERM | Errno::ACCESS | Errno::MLINK) => {
                    write::copy_tree(parent, name, folder, kept.as_bytes())?
                }
                Err(errno) => return Err(errno.into()),
            }
            fs::fsync(folder)?;
            if is_directory { write::remove_tree(parent, name) } else { Ok(()) }
        });
        result.map_err(error::writing(&self.top))
    }
}
