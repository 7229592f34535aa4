//! Reads the entries of a snapshot's directory in the container's terms, markers included.

use std::{fs::File, io, os::fd::AsFd};

use imgverify_engine::{
    fs::{
        disk::{self, Folder, Inode, Xattrs},
        idmap::IdMap,
        path,
    },
    layer::{
        Listing,
        listing::{Action, Builder, Entry, OPAQUE_MARKER, WHITEOUT_PREFIX},
        meta::{IMPLICIT_DIRECTORY, Kind},
    },
    rootfs::view::Stat,
};

use crate::snapshotter::{Format, format::FUSE_OPAQUE_WHITEOUT};

/// What one snapshot's directory holds under a name.
pub(crate) enum Slot {
    Empty,
    Whiteout,
    Taken(Inode),
}

/// A file that is on disk.
pub(crate) struct DiskFile {
    pub(crate) stat: Stat,
    /// Open, if it is a regular file or a directory.
    pub(crate) file: Option<File>,
    /// Whether it is a directory that hides the layers below.
    pub(crate) opaque: bool,
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub(crate) format: &'static Format,
    pub(crate) rootless: bool,
    pub(crate) idmap: &'a IdMap,
}

impl Reader<'_> {
    /// The name that an entry on disk stands for: fuse-overlayfs hides `X` with a file `.wh.X`.
    pub(crate) fn meaning<'n>(&self, name: &'n [u8]) -> &'n [u8] {
        match name.strip_prefix(WHITEOUT_PREFIX) {
            Some(hidden) if self.format.marks.marker_files => hidden,
            _ => name,
        }
    }

    /// Whether a name is part of the opaque mark of fuse-overlayfs.
    pub(crate) fn is_marker(&self, name: &[u8]) -> bool {
        self.format.marks.marker_files && (name == OPAQUE_MARKER || name == FUSE_OPAQUE_WHITEOUT)
    }

    pub(crate) fn slot(&self, directory: impl AsFd, name: &[u8]) -> io::Result<Slot> {
        if self.format.marks.marker_files
            && Inode::at(&directory, &[WHITEOUT_PREFIX, name].concat())?.is_some()
        {
            return Ok(Slot::Whiteout);
        }
        Ok(match Inode::at(directory, name)? {
            Some(inode) if inode.is_whiteout() && self.format.is_layered() => Slot::Whiteout,
            inode => inode.map_or(Slot::Empty, Slot::Taken),
        })
    }

    pub(crate) fn inspect(
        &self,
        directory: impl AsFd,
        name: &[u8],
        inode: &Inode,
    ) -> io::Result<DiskFile> {
        let opened = matches!(inode.kind, Kind::File | Kind::Directory)
            .then(|| disk::open_seen(&directory, name, inode));
        let file = opened.transpose()?;
        let xattrs = file.as_ref().map(disk::xattrs).transpose()?.unwrap_or_default();
        let link = match inode.kind {
            Kind::Symlink => disk::link_target(directory, name)?,
            _ => Vec::new(),
        };
        let opaque = match &file {
            Some(file) if inode.kind == Kind::Directory => self.is_opaque(file, &xattrs)?,
            _ => false,
        };
        Ok(DiskFile {
            stat: Stat { kind: inode.kind, meta: self.idmap.inward(inode, &xattrs), link },
            file,
            opaque,
        })
    }

    /// The top directory of a snapshot.
    pub(crate) fn top(&self, folder: &Folder) -> io::Result<Stat> {
        let top = folder.open(b"")?;
        Ok(Stat {
            kind: Kind::Directory,
            meta: self.idmap.inward(&Inode::of(&top)?, &disk::xattrs(&top)?),
            link: Vec::new(),
        })
    }

    fn is_opaque(&self, directory: &File, xattrs: &Xattrs) -> io::Result<bool> {
        let marks = self.format.marks.opaque_xattrs(self.rootless);
        match marks.iter().find_map(|mark| xattrs.iter().find(|(name, _)| name == mark)) {
            Some((_, value)) => Ok(value == b"y"),
            None => {
                Ok(self.format.marks.marker_files && Inode::at(directory, OPAQUE_MARKER)?.is_some())
            }
        }
    }

    /// A file list made from a snapshot, to stand in for a discarded layer below one that can be compared.
    pub(crate) fn stand_in(&self, folder: &Folder) -> io::Result<Listing> {
        let mut builder = Builder::default();
        let mut add = |entry: Entry<'_>| builder.add(entry).map(drop).map_err(io::Error::other);
        let mut pending = vec![(Vec::new(), !self.format.is_layered())];
        while let Some((parent, opaque)) = pending.pop() {
            let marker = Entry {
                action: Action::Opaque,
                parent: &parent,
                name: b"",
                link: b"",
                size: 0,
                meta: &IMPLICIT_DIRECTORY,
            };
            if opaque {
                add(marker)?;
            }
            let directory = folder.open(&parent)?;
            for name in disk::names(&directory)? {
                if self.is_marker(&name) {
                    continue;
                }
                let name = self.meaning(&name);
                let Slot::Taken(inode) = self.slot(&directory, name)? else {
                    add(Entry { action: Action::Whiteout, name, ..marker })?;
                    continue;
                };
                let DiskFile { stat, opaque, .. } = self.inspect(&directory, name, &inode)?;
                add(Entry {
                    action: Action::Create(stat.kind),
                    name,
                    link: &stat.link,
                    size: inode.size,
                    meta: &stat.meta,
                    ..marker
                })?;
                if stat.kind == Kind::Directory {
                    pending.push((path::join(&parent, name), opaque));
                }
            }
        }
        Ok(builder.finish())
    }
}
