//! The machine around containerd: its files, its processes and its settings.

pub(crate) mod checks;
pub(crate) mod process;

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use self::process::Process;
use crate::{
    layer::meta::{IMPLICIT_DIRECTORY, Kind},
    rootfs::view::{self, Stat, Stop, Unreadable, Walker},
};

/// A view of a root directory: this machine's, a mounted host's, or a process's.
#[derive(Clone, Debug)]
pub(crate) struct Host(pub(crate) PathBuf);

impl Walker for &Host {
    fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        // The dot makes the top count as a directory, even where it is /proc/PID/root.
        let own = self.naive(if path.is_empty() { b"/." } else { path });
        let (kind, link) = match own.symlink_metadata() {
            Ok(found) if found.is_symlink() => (Kind::Symlink, own.read_link().unwrap_or_default()),
            Ok(found) => {
                (if found.is_dir() { Kind::Directory } else { Kind::File }, PathBuf::new())
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(Unreadable::new(error.to_string()));
            }
            Err(_) => return Ok(None),
        };
        Ok(Some(Stat {
            kind,
            meta: IMPLICIT_DIRECTORY.clone(),
            link: link.into_os_string().into_vec(),
        }))
    }
}

impl Host {
    pub(crate) fn new(root: Option<&Path>) -> Self {
        Self(root.unwrap_or(Path::new("/")).into())
    }

    fn naive(&self, path: &[u8]) -> PathBuf {
        self.0.join(OsStr::from_bytes(path.strip_prefix(b"/").unwrap_or(path)))
    }

    /// Where this process finds the host's `path`, whose absolute links start at the host's root.
    /// `None` if it does not exist; a path that may not be looked at is given as it is.
    pub(crate) fn find(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let path = path.as_ref().as_os_str().as_bytes();
        match view::resolve(&mut { self }, b"", path) {
            Ok((real, _)) => Some(self.naive(&real)),
            Err(Stop::Unreadable(_)) => Some(self.naive(path)),
            Err(_) => None,
        }
    }

    pub(crate) fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.find(path).filter(|path| path.is_file())?).ok()
    }

    /// The entries of a folder, as paths of the host, sorted.
    pub(crate) fn list(&self, folder: impl AsRef<Path>) -> Vec<PathBuf> {
        let entries = self
            .find(&folder)
            .and_then(|path| path.read_dir().ok())
            .into_iter()
            .flatten()
            .flatten();
        let mut paths: Vec<_> =
            entries.map(|entry| folder.as_ref().join(entry.file_name())).collect();
        paths.sort();
        paths
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = Process> {
        let pids = self
            .list("/proc")
            .into_iter()
            .filter_map(|path| path.file_name()?.to_str()?.parse().ok());
        pids.map(|pid| Process::new(&self.0, pid))
    }
}
