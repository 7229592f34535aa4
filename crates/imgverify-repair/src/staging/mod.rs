//! The private folders in which a repair prepares files.
//!
//! A staging folder is on the filesystem of what it serves, so that a rename is atomic, and
//! outside `snapshots`, where containerd deletes what it does not know.

mod extract;
pub(crate) mod fill;

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Mutex,
};

use imgverify_core::checks::databases::read::STAGING_FOLDER;
use imgverify_engine::{
    Result,
    fs::{
        disk::{self, Inode, links},
        path,
    },
    layer::meta::DEFAULT_ACL,
    run::{error, parallel::lock},
};
use rustix::{
    fs::{self, AtFlags, Mode, RenameFlags},
    io::Errno,
};

use crate::{
    apply::write,
    quarantine::{Provenance, Quarantine},
};

/// A private folder of files that are on their way in. It holds nothing that was displaced.
pub(crate) struct Staging {
    pub(crate) path: PathBuf,
    pub(crate) folder: OwnedFd,
    /// The folder of the snapshotter or the content store, which holds it.
    pub(crate) home: OwnedFd,
    /// Linux reports a failed write to only one sync, and no later one may pass for it.
    synced: Mutex<Result<(), Errno>>,
}

impl Staging {
    /// Makes an empty one in `home`.
    pub(crate) fn new(home: &Path) -> Result<Self> {
        let path = home.join(STAGING_FOLDER);
        let create = || {
            let home = links::open_directory(home)?;
            let folder = write::create_own_directory(&home, STAGING_FOLDER.as_bytes())?;
            // A default ACL would be handed on to every file that is staged.
            write::remove_xattr(&folder, DEFAULT_ACL)?;
            io::Result::Ok((home, folder))
        };
        let (home, folder) = create().map_err(error::writing(&path))?;
        Ok(Self { path, folder, home, synced: Mutex::new(Ok(())) })
    }

    /// Removes the one that a killed repair left in `home`. Says whether there was one.
    pub(crate) fn remove_leftover(home: &Path) -> Result<bool> {
        let remove = || {
            let home = match links::open_directory(home) {
                Err(error) if disk::is_absence(&error) => return Ok(false),
                opened => opened?,
            };
            let found = Inode::at(&home, STAGING_FOLDER.as_bytes())?.is_some();
            write::remove_tree(home.as_fd(), STAGING_FOLDER.as_bytes())?;
            io::Result::Ok(found)
        };
        remove().map_err(error::writing(home.join(STAGING_FOLDER)))
    }

    /// Creates the file `name`, and the folder in that name if it has one.
    pub(crate) fn create_file(&self, name: &[u8]) -> io::Result<File> {
        let (folder, _) = path::split(name);
        match write::create_file(&self.folder, name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !folder.is_empty() => {}
            created => return created,
        }
        match fs::mkdirat(&self.folder, folder, Mode::RWXU) {
            // Another thread may have been faster.
            Ok(()) | Err(Errno::EXIST) => write::create_file(&self.folder, name),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(crate) fn sync_filesystem(&self) -> Result<()> {
        let mut synced = lock(&self.synced);
        *synced = synced.and_then(|()| fs::syncfs(&self.folder));
        synced.map_err(error::writing(&self.path))
    }

    /// Puts `staged` in place of `name`, which goes to the quarantine, and syncs both.
    pub(crate) fn replace(
        &self,
        staged: &[u8],
        parent: BorrowedFd<'_>,
        name: &[u8],
        quarantine: &mut Quarantine,
        provenance: &Provenance,
    ) -> Result<()> {
        quarantine.keep(parent, name, provenance)?;
        quarantine.sync()?;
        let replace = || {
            self.rename(staged, parent, name)?;
            io::Result::Ok(fs::fsync(parent)?)
        };
        replace().map_err(error::writing(&provenance.location))
    }

    /// Puts `staged` in place of `name`, which must not be a directory, in one step.
    pub(crate) fn rename(
        &self,
        staged: &[u8],
        parent: BorrowedFd<'_>,
        name: &[u8],
    ) -> io::Result<()> {
        match fs::renameat(&self.folder, staged, parent, name) {
            // A directory cannot be renamed over anything else.
            Err(Errno::NOTDIR) => {
                self.exchange(staged, parent, name)?;
                write::remove_tree(self.folder.as_fd(), staged)
            }
            renamed => Ok(renamed?),
        }
    }

    fn exchange(&self, staged: &[u8], parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
        match fs::renameat_with(&self.folder, staged, parent, name, RenameFlags::EXCHANGE) {
            // Some filesystems cannot exchange.
            Err(Errno::INVAL) => {
                fs::unlinkat(parent, name, AtFlags::empty())?;
                Ok(fs::renameat(&self.folder, staged, parent, name)?)
            }
            exchanged => Ok(exchanged?),
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be removed now, the next repair clears away.
        let _ = write::remove_tree(self.home.as_fd(), STAGING_FOLDER.as_bytes());
    }
}
