//! Replaces the database files of a stopped store, in an order that no crash can make harmful.
//!
//! | Beside each database | Is |
//! |---|---|
//! | `.imgverify-old` | The file that the rebuild began with. It counts while the fence stands |
//! | `.imgverify-new` | A file that is being written |

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use imgverify_core::{
    containerd::{
        Containerd,
        rebuild::{FENCE, beside, is_fence, old_file},
    },
    host::process::same_file,
};
use imgverify_engine::{
    Result,
    fs::disk::{self, Inode, links},
    layer::meta::Meta,
    run::error,
};
use rustix::{
    fs::{self, AtFlags, FlockOperation},
    io::Errno,
};

use crate::{
    apply::{folders, write},
    quarantine::{Provenance, Quarantine},
};

pub(super) const NEW: &str = ".imgverify-new";
/// containerd takes a file that is shorter than two pages for a new one, or maps past its end.
const FENCE_SIZE: u64 = 128 << 10;

/// The databases of a store whose fence stands.
pub(super) struct Databases {
    /// meta.db is the first.
    paths: Vec<PathBuf>,
    /// The locks that a daemon takes on the old files, which keep a snapshotter that starts now waiting.
    _locks: Vec<File>,
}

fn name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}

fn folder(path: &Path) -> io::Result<OwnedFd> {
    links::open_directory(path.parent().ok_or(Errno::INVAL)?)
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Renames a file within its folder, and makes that outlast a power cut.
fn rename(from: &Path, to: &Path) -> Result<()> {
    let rename = || {
        let folder = folder(to)?;
        fs::renameat(&folder, name(from), &folder, name(to))?;
        io::Result::Ok(fs::fsync(folder)?)
    };
    rename().map_err(error::writing(to))
}

/// Removes a name, if it exists.
fn unlink(path: &Path) -> Result<()> {
    let unlink = || {
        let folder = folder(path)?;
        fs::unlinkat(&folder, name(path), AtFlags::empty())?;
        io::Result::Ok(fs::fsync(folder)?)
    };
    match unlink() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        unlinked => unlinked.map_err(error::writing(path)),
    }
}

impl Databases {
    /// Puts the fence in the place of meta.db, the first of `paths`. Gives nothing, and changes
    /// nothing, if a daemon uses the store.
    pub(super) fn fence(
        containerd: &Containerd,
        paths: &[PathBuf],
        quarantine: &mut Quarantine,
    ) -> Result<Option<Self>> {
        if containerd.is_in_use(paths) {
            return Ok(None);
        }
        let mut locks = Vec::new();
        for path in paths.iter().filter(|path| !is_fence(path)) {
            let Ok(file) = disk::open_regular(path) else { continue };
            match fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => locks.push(file),
                Err(Errno::WOULDBLOCK) => return Ok(None),
                Err(errno) => return Err(error::writing(path)(errno)),
            }
        }

        let meta = &paths[0];
        let was_fenced = is_fence(meta);
        if !was_fenced && exists(meta) {
            put_leftovers_away(paths, quarantine)?;
        }
        for path in paths {
            let old = old_file(path);
            if exists(path) && !exists(&old) && !is_fence(path) {
                let link = || {
                    let folder = folder(path)?;
                    fs::linkat(&folder, name(path), &folder, name(&old), AtFlags::empty())?;
                    io::Result::Ok(fs::fsync(folder)?)
                };
                link().map_err(error::writing(&old))?;
            }
        }
        let databases = Self { paths: paths.into(), _locks: locks };
        if was_fenced {
            return Ok(Some(databases));
        }
        let fence = write_new(meta, |file| file.write_all(FENCE), quarantine)?;
        fence.set_len(FENCE_SIZE).and_then(|()| fence.sync_all()).map_err(error::writing(meta))?;
        rename(&beside(meta, NEW), meta)?;

        // A daemon that has just opened the old meta.db waits for its lock. It would then use
        // that file beside the new metadata.db, and delete every snapshot.
        if containerd.is_in_use(paths) {
            databases.put_back()?;
            return Ok(None);
        }
        Ok(Some(databases))
    }

    /// Leaves the store with the files that the rebuild began with.
    pub(super) fn put_back(self) -> Result<()> {
        for path in self.paths.iter().rev() {
            let old = old_file(path);
            if exists(&old) {
                rename(&old, path)?;
                // A rename leaves both names if they are of one file.
                unlink(&old)?;
            } else if is_fence(path) {
                unlink(path)?;
            }
        }
        Ok(())
    }

    /// Puts the new files of `written` in place, in that order, and the old ones in the quarantine.
    pub(super) fn replace(self, written: &[PathBuf], quarantine: &mut Quarantine) -> Result<()> {
        for path in written {
            rename(&beside(path, NEW), path)?;
        }
        // The database of a snapshotter that is only carried over stays in use.
        for path in self.paths.iter().filter(|path| !written.contains(path)) {
            unlink(&old_file(path))?;
        }
        put_leftovers_away(&self.paths, quarantine)
    }
}

/// Whether a rebuild has left files beside these databases.
pub(super) fn has_leftovers(paths: &[PathBuf]) -> bool {
    paths.iter().any(|path| exists(&old_file(path)) || exists(&beside(path, NEW)))
}

/// Clears away what a rebuild has left beside databases that are not fenced.
pub(super) fn put_leftovers_away(paths: &[PathBuf], quarantine: &mut Quarantine) -> Result<()> {
    for path in paths.iter().rev() {
        unlink(&beside(path, NEW))?;
        let old = old_file(path);
        if same_file(path, &old) {
            unlink(&old)?;
        } else if exists(&old) {
            let folder = folder(path).map_err(error::reading(path))?;
            quarantine.take(folder.as_fd(), name(&old), &Provenance::at(path))?;
        }
    }
    Ok(())
}

/// Writes and syncs the next version of the database `path`, with the owner, mode and SELinux
/// label of the one before. If that is gone, they are what containerd would give it.
pub(super) fn write_new(
    path: &Path,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
    quarantine: &mut Quarantine,
) -> Result<File> {
    let new = beside(path, NEW);
    let is_meta = name(path) == b"meta.db";
    let home = path.parent().unwrap_or(path);
    let folder = folders::open_or_restore(home, if is_meta { 0o711 } else { 0o700 }, quarantine)?;
    unlink(&new)?;
    let write = || {
        let old = [old_file(path), path.into()].iter().find_map(|own| disk::open_regular(own).ok());
        let model = old.as_ref().map_or(folder.as_fd(), File::as_fd);
        let Inode { uid, gid, mode, .. } = Inode::of(model)?;
        let mode = match old {
            Some(_) => mode,
            None if is_meta => 0o644,
            None => 0o600,
        };
        let mut file = write::create_file(&folder, name(&new))?;
        fill(&mut file)?;
        write::set_metadata(&file, &Meta { mode, uid, gid, xattrs: Vec::new() })?;
        write::copy_label(model, &file)?;
        file.sync_all()?;
        // So that reading it back reads the disk.
        fs::fadvise(&file, 0, None, fs::Advice::DontNeed)?;
        io::Result::Ok(file)
    };
    write().map_err(error::writing(new))
}
