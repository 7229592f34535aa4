//! Opens the folders of a store, following only the symbolic links that may be trusted.
//!
//! An administrator may move any part of a store and leave a link. But the user who owns a rootless
//! store can plant links in it too, and root must not read or write wherever those point.

use std::{
    ffi::OsStr,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
};

/// As many as Linux follows in one path.
const MOST_LINKS: u32 = 40;
/// Opens a directory only to find names in it, which needs no right to read it.
const PASSAGE: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// A link that root refused to follow.
#[derive(Debug, thiserror::Error)]
#[error("root does not follow {}, a symbolic link that user {user} controls", name.display())]
pub struct UserLink {
    name: PathBuf,
    user: u32,
}

impl UserLink {
    pub const ADVICE: &str = "run as that user, or put the folder itself in the link's place";

    /// The user whose link `error` refuses, if it does.
    pub(crate) fn user_behind(error: &io::Error) -> Option<u32> {
        Some(error.get_ref()?.downcast_ref::<Self>()?.user)
    }
}

/// Whether this process is the host's root, as opposed to a user or the root of a user namespace.
pub fn is_host_root() -> bool {
    if !rustix::process::geteuid().is_root() {
        return false;
    }
    match std::fs::read_to_string("/proc/self/uid_map") {
        Ok(map) => map.split_whitespace().eq(["0", "0", "4294967295"]),
        Err(_) => true,
    }
}

/// Opens the directory at `path`, for use as the start of other paths.
pub fn enter(path: &Path) -> io::Result<OwnedFd> {
    // Most paths have no link, and since Linux 5.6 one call can tell.
    if let Ok(directory) =
        fs::openat2(fs::CWD, path, PASSAGE, Mode::empty(), ResolveFlags::NO_SYMLINKS)
    {
        return Ok(directory);
    }
    walk(fs::CWD, path, &mut 0)
}

/// Opens the directory at `path` for reading, locking and syncing.
pub fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(fs::openat(enter(path)?, ".", flags, Mode::empty())?)
}

fn walk(start: BorrowedFd<'_>, path: &Path, links: &mut u32) -> io::Result<OwnedFd> {
    let first = if path.has_root() { "/" } else { "." };
    let mut directory = fs::openat(start, first, PASSAGE, Mode::empty())?;
    for name in path.strip_prefix("/").unwrap_or(path) {
        directory = match fs::openat(&directory, name, PASSAGE | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => follow(directory.as_fd(), name, links)?,
            opened => opened?,
        };
    }
    Ok(directory)
}

/// Opens the directory that `name` leads to, if it is a link that may be followed.
fn follow(directory: BorrowedFd<'_>, name: &OsStr, links: &mut u32) -> io::Result<OwnedFd> {
    let link = fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
    if FileType::from_raw_mode(link.st_mode) != FileType::Symlink {
        return Err(Errno::NOTDIR.into());
    }
    // Only the kernel can follow /proc/PID/root.
    if fs::fstatfs(directory)?.f_type == fs::PROC_SUPER_MAGIC {
        return Ok(fs::openat(directory, name, PASSAGE, Mode::empty())?);
    }
    // The owner of a directory can replace any link in it.
    let owners = [fs::fstat(directory)?.st_uid, link.st_uid];
    if let Some(user) = owners.into_iter().find(|owner| *owner != 0)
        && is_host_root()
    {
        let refusal = UserLink { name: name.into(), user };
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal));
    }
    *links += 1;
    if *links > MOST_LINKS {
        return Err(Errno::LOOP.into());
    }
    let target = fs::readlinkat(directory, name, Vec::new())?;
    walk(directory, Path::new(OsStr::from_bytes(target.as_bytes())), links)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn own_links_are_followed_and_nothing_else_is_opened() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().join(name);
        std::fs::create_dir_all(at("real/inner")).unwrap();
        symlink("real", at("relative")).unwrap();
        symlink(at("relative/inner/.."), at("absolute")).unwrap();
        symlink("loop", at("loop")).unwrap();
        fs::mknodat(fs::CWD, at("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();

        let inner = at("real/inner").metadata().unwrap().ino();
        for path in ["real/inner", "relative/inner", "absolute/inner/"] {
            let opened = std::fs::File::from(open_directory(&at(path)).unwrap());
            assert_eq!(opened.metadata().unwrap().ino(), inner, "{path}");
        }
        for (path, errno) in [("loop", Errno::LOOP), ("fifo", Errno::NOTDIR), ("no", Errno::NOENT)]
        {
            let error = open_directory(&at(path)).unwrap_err();
            assert_eq!(Errno::from_io_error(&error), Some(errno), "{path}");
        }
    }
}
