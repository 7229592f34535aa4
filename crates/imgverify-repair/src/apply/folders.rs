//! containerd's own folders, such as `snapshots`, which a repair makes again if they are gone.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use imgverify_core::containerd::Containerd;
use imgverify_engine::{
    Result,
    fs::disk::{self, Inode, links},
    layer::meta::{IMPLICIT_DIRECTORY, Kind, Meta},
    run::error,
};
use rustix::{
    fs::{self, AtFlags},
    io::Errno,
};

use super::write;
use crate::quarantine::{Provenance, Quarantine};

/// A rootless daemon says where its folders are, and its user chooses what it says. So root
/// writes only in those that belong to that user.
pub(crate) fn require_daemon_owns(containerd: &Containerd, path: &Path) -> Result<()> {
    let Some(idmap) = &containerd.idmap else { return Ok(()) };
    if !links::is_host_root() {
        return Ok(());
    }
    let folder = match links::enter(path) {
        // It would be made in the root.
        Err(error) if disk::is_absence(&error) => links::enter(&containerd.root),
        opened => opened,
    };
    let owner = folder.and_then(Inode::of).map_err(error::reading(path))?.uid;
    let daemon = idmap.outward(&IMPLICIT_DIRECTORY).map(|meta| meta.uid);
    if daemon == Some(owner) {
        return Ok(());
    }
    let problem = "this folder does not belong to the user of the rootless containerd that names it, so root does not write there";
    Err(error::input(path.display(), problem))
}

/// Opens the folder at `path`. If it is absent it is made, with `mode` and its parent's owner.
/// A file or a FIFO in its place goes to the quarantine first.
pub(crate) fn open_or_restore(
    path: &Path,
    mode: u32,
    quarantine: &mut Quarantine,
) -> Result<OwnedFd> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(error::writing(path)(Errno::INVAL));
    };
    let name = name.as_bytes();
    let parent = links::open_directory(parent).map_err(error::writing(parent))?;
    match Inode::at(&parent, name).map_err(error::writing(path))? {
        // A link that leads nowhere may only be waiting for its disk, so it stays.
        Some(Inode { kind: Kind::Directory | Kind::Symlink, .. }) => {
            return links::open_directory(path).map_err(error::writing(path));
        }
        Some(_) => {
            quarantine.keep(parent.as_fd(), name, &Provenance::at(path))?;
            quarantine.sync()?;
            fs::unlinkat(&parent, name, AtFlags::empty()).map_err(error::writing(path))?;
        }
        None => {}
    }
    let create = || {
        let Inode { uid, gid, .. } = Inode::of(&parent)?;
        let folder = write::create_own_directory(&parent, name)?;
        write::set_metadata(&folder, &Meta { mode, uid, gid, xattrs: Vec::new() })?;
        fs::fsync(&parent)?;
        io::Result::Ok(folder)
    };
    create().map_err(error::writing(path))
}
