//! Looks at files below a folder that is not trusted. No link is ever followed, and nothing but a
//! regular file or a directory is ever opened.
//!
//! `openat2` does that in one call. It needs Linux 5.6, which many nodes do not have, so where it
//! fails each name is opened from its parent's descriptor.

pub mod links;

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    sync::Arc,
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use self::links::UserLink;
use crate::{
    fs::path,
    layer::{listing, meta::Kind},
};

/// Names and values, sorted by name.
pub type Xattrs = Vec<(Vec<u8>, Vec<u8>)>;

/// What `lstat` says, with owners as this process sees them.
#[derive(Clone, Copy, Debug)]
pub struct Inode {
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// A file's size, or a device's major and minor numbers.
    pub size: u64,
    pub number: u64,
}

impl From<fs::Stat> for Inode {
    // The types of these fields differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    fn from(stat: fs::Stat) -> Self {
        let device = listing::device(fs::major(stat.st_rdev as _), fs::minor(stat.st_rdev as _));
        let (kind, size) = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => (Kind::File, stat.st_size as u64),
            FileType::Directory => (Kind::Directory, 0),
            FileType::Symlink => (Kind::Symlink, 0),
            FileType::CharacterDevice => (Kind::CharDevice, device),
            FileType::BlockDevice => (Kind::BlockDevice, device),
            FileType::Fifo => (Kind::Fifo, 0),
            FileType::Socket | FileType::Unknown => (Kind::Socket, 0),
        };
        Self {
            kind,
            mode: stat.st_mode & 0o7777,
            uid: stat.st_uid,
            gid: stat.st_gid,
            size,
            number: stat.st_ino as u64,
        }
    }
}

impl Inode {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(fs::fstat(file)?.into())
    }

    /// The inode of `name` in `directory`, if there is one.
    pub fn at(directory: impl AsFd, name: &[u8]) -> io::Result<Option<Self>> {
        match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Ok(Some(stat.into())),
            Err(Errno::NOENT | Errno::NAMETOOLONG) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn is_whiteout(&self) -> bool {
        self.kind == Kind::CharDevice && self.size == 0
    }
}

/// The top of a tree that is not trusted.
#[derive(Clone, Debug)]
pub enum Folder {
    /// A folder of the store, and a rooted path below it in which no link is followed.
    Below(Arc<Path>, Vec<u8>),
    /// A mount that has no path any more.
    Detached(Arc<OwnedFd>),
}

impl Folder {
    /// Opens the directory at the rooted `path` for reading.
    pub fn open(&self, path: &[u8]) -> io::Result<OwnedFd> {
        let (top, prefix) = match self {
            Self::Below(base, prefix) => (links::enter(base)?, &prefix[..]),
            Self::Detached(top) => (top.try_clone()?, &[][..]),
        };
        let mut names: Vec<_> = path::names(prefix).chain(path::names(path)).collect();
        let last = names.pop().unwrap_or(b".");
        open(descend(top, &names)?.as_fd(), last, OFlags::DIRECTORY)
    }

    /// Whether there is no directory at its top. One that only cannot be opened is not absent.
    pub fn is_absent(&self) -> bool {
        self.open(b"").is_err_and(|error| is_absence(&error))
    }

    /// Where the rooted `path` is on this machine, for a message.
    pub fn locate(&self, path: &[u8]) -> Option<String> {
        let Self::Below(base, prefix) = self else { return None };
        Some(format!("{}{}", base.display(), path::show(&[prefix, path].concat())))
    }
}

/// Opens the directories of a [`Folder`], and keeps the last one: the next path is often in it too.
#[derive(Default)]
pub struct LastDirectory(Option<(Vec<u8>, Arc<OwnedFd>)>);

impl LastDirectory {
    /// Like [`Folder::open`]. Every call must be for the same `folder`.
    pub fn open(&mut self, folder: &Folder, path: &[u8]) -> io::Result<Arc<OwnedFd>> {
        let (path, directory) = match self.0.take() {
            Some(last) if last.0 == path => last,
            _ => (path.to_vec(), Arc::new(folder.open(path)?)),
        };
        self.0 = Some((path, directory.clone()));
        Ok(directory)
    }
}

/// Opens the directory that `names` lead to from `top`, as the start of other paths.
fn descend(top: OwnedFd, names: &[&[u8]]) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    if names.len() > 1
        && let Ok(directory) = fs::openat2(&top, names.join(&b'/'), flags, Mode::empty(), resolve)
    {
        return Ok(directory);
    }
    let mut directory = top;
    for name in names {
        directory = fs::openat(directory, *name, flags, Mode::empty())?;
    }
    Ok(directory)
}

fn open(
    directory: BorrowedFd<'_>,
    name: impl rustix::path::Arg + Copy,
    more: OFlags,
) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY
        | OFlags::NOFOLLOW
        | OFlags::NONBLOCK
        | OFlags::NOCTTY
        | OFlags::CLOEXEC
        | more;
    // Only the owner may leave the access time alone.
    match fs::openat(directory, name, flags | OFlags::NOATIME, Mode::empty()) {
        Err(Errno::PERM) => fs::openat(directory, name, flags, Mode::empty()),
        opened => opened,
    }
    .map_err(Into::into)
}

/// Opens `name`, which was just seen to be the regular file or directory `seen`.
pub fn open_seen(directory: impl AsFd, name: &[u8], seen: &Inode) -> io::Result<File> {
    let file = open(directory.as_fd(), name, OFlags::empty())?;
    if Inode::of(&file)?.kind == seen.kind {
        Ok(file.into())
    } else {
        Err(io::ErrorKind::InvalidInput.into())
    }
}

/// Opens `name` if it is a regular file. Anything else is an error of kind `InvalidInput`.
pub fn open_file(directory: impl AsFd, name: &[u8]) -> io::Result<(File, Inode)> {
    match Inode::at(&directory, name)?.ok_or(io::Error::from(Errno::NOENT))? {
        inode @ Inode { kind: Kind::File, .. } => Ok((open_seen(directory, name, &inode)?, inode)),
        inode => {
            Err(io::Error::new(io::ErrorKind::InvalidInput, format!("it is a {}", inode.kind)))
        }
    }
}

/// Opens one of containerd's own files.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(Errno::ISDIR.into());
    };
    let (file, _) = open_file(links::enter(folder)?, name.as_encoded_bytes())?;
    Ok(file)
}

/// The names in an open directory, sorted.
pub fn names(directory: impl AsFd) -> io::Result<Vec<Box<[u8]>>> {
    let mut buffer = Vec::with_capacity(32 << 10);
    let mut entries = fs::RawDir::new(directory, buffer.spare_capacity_mut());
    let mut names = Vec::new();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." {
            names.push(Box::from(name));
        }
    }
    names.sort_unstable();
    Ok(names)
}

pub fn link_target(directory: impl AsFd, name: &[u8]) -> io::Result<Vec<u8>> {
    Ok(fs::readlinkat(directory, name, Vec::new())?.into_bytes())
}

/// Calls `read` with a small buffer, and then, if need be, with the largest that Linux fills.
fn sized(read: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> rustix::io::Result<Vec<u8>> {
    let mut small = [0; 256];
    match read(&mut small) {
        Err(Errno::RANGE) => {
            let mut large = vec![0; 1 << 16];
            read(&mut large).map(|size| large[..size].to_vec())
        }
        read => read.map(|size| small[..size].to_vec()),
    }
}

/// The value of one xattr, if the file has it.
pub fn xattr(file: impl AsFd, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
    match sized(|buffer| fs::fgetxattr(&file, name, buffer)) {
        // The last is a file capability for another user namespace.
        Err(Errno::NODATA | Errno::NOTSUP | Errno::OVERFLOW) => Ok(None),
        value => Ok(Some(value?)),
    }
}

/// All the xattrs that this process can see.
pub fn xattrs(file: impl AsFd) -> io::Result<Xattrs> {
    let names = match sized(|buffer| fs::flistxattr(&file, buffer)) {
        Err(Errno::NOTSUP) => Vec::new(),
        names => names?,
    };
    let mut all = Xattrs::new();
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        all.extend(xattr(&file, name)?.map(|value| (name.to_vec(), value)));
    }
    all.sort();
    Ok(all)
}

/// Whether the file's filesystem has no room for xattrs like `name`, so that containerd dropped it.
pub fn cannot_hold(file: impl AsFd, name: &[u8]) -> bool {
    fs::fgetxattr(file, name, &mut [0u8; 0][..]) == Err(Errno::NOTSUP)
}

/// When the inode last changed, in nanoseconds since 1970.
pub fn change_time(stat: &fs::Stat) -> i128 {
    i128::from(stat.st_ctime) * 1_000_000_000 + i128::from(stat.st_ctime_nsec)
}

/// Whether `error` says that there is no directory at a path.
pub fn is_absence(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

/// Why something could not be read. Only a failure of the disk says anything against the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadFailure {
    /// The device or the filesystem is damaged.
    Disk(Errno),
    /// This process may not read it.
    Permission(Errno),
    /// This process lacks descriptors, memory or space.
    Resources(Errno),
    /// The way to it has a link that this unprivileged user controls.
    UserLink {
        user: u32,
    },
    /// It is no longer what it was a moment before.
    Changed,
    Other(Option<Errno>),
}

impl ReadFailure {
    pub fn of(error: &io::Error) -> Self {
        if let Some(user) = UserLink::user_behind(error) {
            return Self::UserLink { user };
        }
        let Some(errno) = Errno::from_io_error(error) else {
            return match error.kind() {
                io::ErrorKind::NotFound
                | io::ErrorKind::InvalidInput
                | io::ErrorKind::UnexpectedEof => Self::Changed,
                io::ErrorKind::OutOfMemory => Self::Resources(Errno::NOMEM),
                _ => Self::Other(None),
            };
        };
        match errno {
            // ext4 and XFS give the last three for a bad checksum, structure or inode number.
            Errno::IO
            | Errno::NXIO
            | Errno::NODATA
            | Errno::NOMEDIUM
            | Errno::REMOTEIO
            | Errno::BADMSG
            | Errno::UCLEAN
            | Errno::STALE => Self::Disk(errno),
            Errno::ACCESS | Errno::PERM => Self::Permission(errno),
            Errno::MFILE
            | Errno::NFILE
            | Errno::NOMEM
            | Errno::NOBUFS
            | Errno::AGAIN
            | Errno::NOSPC
            | Errno::DQUOT => Self::Resources(errno),
            Errno::NOENT | Errno::NOTDIR | Errno::LOOP => Self::Changed,
            _ => Self::Other(Some(errno)),
        }
    }

    pub fn is_damage(self) -> bool {
        matches!(self, Self::Disk(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failing_disk_is_damage() {
        let is_damage = |errno: Errno| ReadFailure::of(&errno.into()).is_damage();
        assert!([Errno::IO, Errno::UCLEAN, Errno::BADMSG].into_iter().all(is_damage));
        let ours = [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOSPC, Errno::ACCESS];
        assert!(!ours.into_iter().any(is_damage));
        assert!(!is_damage(Errno::NOENT));
        assert!(!ReadFailure::of(&io::Error::other("no errno")).is_damage());
    }
}
