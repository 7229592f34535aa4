//! The cache's private folder. Every file is reached from its descriptor, so that whoever can
//! write to the folders above it cannot redirect a write.

use std::{
    fs::{DirBuilder, File},
    hash::{BuildHasher, RandomState},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{DirBuilderExt, MetadataExt},
    },
    path::Path,
    time::UNIX_EPOCH,
};

use rustix::{
    fs::{self, Access, AtFlags, FlockOperation, Mode, OFlags},
    io::Errno,
};

use crate::{Result, run::error};

/// The folder of this format's files. A later format gets another, so that releases can share a cache.
pub(super) const VERSION: &str = "v1";
/// How the name of a file starts while it is written.
pub(super) const PARTIAL: &str = "partial-";

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A file of the folder.
pub(super) struct Listed {
    pub(super) name: String,
    /// The room that it takes.
    pub(super) size: u64,
    /// In seconds since 1970.
    written: u64,
}

impl Listed {
    /// Whether a run that was killed has left it. A clock that jumps, either way, can at worst make
    /// one write fail.
    pub(super) fn is_left_over(&self) -> bool {
        const DAY: u64 = 24 * 60 * 60;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.name.starts_with(PARTIAL) && now.abs_diff(self.written) > DAY
    }
}

/// The room that a file of `size` bytes takes on most filesystems.
pub(super) fn room_for(size: u64) -> u64 {
    size.next_multiple_of(4096)
}

#[derive(Debug)]
pub(super) struct Folder(File);

impl Folder {
    /// Opens the folder of this format in the cache `path`, and makes both if they are absent.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let path = path.join(VERSION);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        made.map_err(error::writing(&path))?;
        let folder = fs::open(&path, DIRECTORY, Mode::empty()).map_err(error::reading(&path))?;
        let folder = File::from(folder);
        let metadata = folder.metadata().map_err(error::reading(&path))?;

        // Whoever can write an entry decides what counts as intact.
        let user = rustix::process::geteuid().as_raw();
        if metadata.uid() != user && metadata.uid() != 0 {
            let problem = format!(
                "this cache belongs to uid {}; if you trust it, take it over with chown -R",
                metadata.uid()
            );
            return Err(error::input(path.display(), problem));
        }
        if metadata.mode() & 0o022 != 0 {
            let problem =
                "other users can write to this cache; if you trust it, run chmod -R go= on it";
            return Err(error::input(path.display(), problem));
        }
        if metadata.mode() & 0o055 != 0 {
            // It was copied without its modes. On a read-only mount it stays as it is.
            let _ = fs::fchmod(&folder, Mode::RWXU);
        }
        Ok(Self(folder))
    }

    /// Fails if the file `name` could be neither replaced nor removed. It writes nothing.
    pub(super) fn check_writable(&self, name: &str) -> io::Result<()> {
        fs::accessat(&self.0, ".", Access::WRITE_OK, AtFlags::empty())?;
        match fs::accessat(&self.0, name, Access::WRITE_OK, AtFlags::empty()) {
            // It is immutable, or a read-only mount of its own. Its mode does not matter.
            Err(errno @ (Errno::PERM | Errno::ROFS)) => Err(errno.into()),
            _ => Ok(()),
        }
    }

    /// Opens the regular file `name`.
    pub(super) fn open_file(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(fs::openat(&self.0, name, flags, Mode::empty())?);
        if !file.metadata()?.is_file() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(file)
    }

    /// Opens the file `name`, and makes it if it is absent.
    pub(super) fn touch(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(fs::openat(&self.0, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Lets `write` fill a new file, and then gives that the name `name`.
    pub(super) fn replace(
        &self,
        name: &str,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let partial = format!("{PARTIAL}{:016x}", RandomState::new().hash_one(name));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(fs::openat(&self.0, &partial, flags, Mode::RUSR | Mode::WUSR)?);
        let replaced = write(&file).and_then(|()| Ok(self.rename(&partial, name)?));
        if replaced.is_err() {
            self.remove(&partial);
        }
        replaced
    }

    fn rename(&self, from: &str, to: &str) -> Result<(), Errno> {
        match fs::renameat(&self.0, from, &self.0, to) {
            Err(Errno::ISDIR) => {
                fs::unlinkat(&self.0, to, AtFlags::REMOVEDIR)?;
                fs::renameat(&self.0, from, &self.0, to)
            }
            renamed => renamed,
        }
    }

    pub(super) fn list(&self, mut visit: impl FnMut(Listed)) -> io::Result<()> {
        for entry in fs::Dir::read_from(&self.0)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            // Another run may have removed it.
            let Ok(stat) = fs::statat(&self.0, &name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            let size = room_for(u64::try_from(stat.st_size).unwrap_or(0));
            visit(Listed { name, size, written: u64::try_from(stat.st_mtime).unwrap_or(0) });
        }
        Ok(())
    }

    /// Removes `name`, unless another run was faster or the cache is read-only.
    pub(super) fn remove(&self, name: &str) {
        let _ = fs::unlinkat(&self.0, name, AtFlags::empty());
    }

    /// One call for all the new files: an fsync for each takes minutes on a slow disk.
    pub(super) fn sync(&self) -> io::Result<()> {
        Ok(fs::syncfs(&self.0)?)
    }

    pub(super) fn sync_names(&self) -> io::Result<()> {
        self.0.sync_all()
    }

    /// Keeps other runs from taking this lock until the result is dropped.
    pub(super) fn lock(&self) -> io::Result<OwnedFd> {
        let lock = fs::openat(&self.0, ".", DIRECTORY, Mode::empty())?;
        rustix::io::retry_on_intr(|| fs::flock(&lock, FlockOperation::LockExclusive))?;
        Ok(lock)
    }
}
