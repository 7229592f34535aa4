//! The files below a root directory that may not be this process's own.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags};

use crate::{
    Digest,
    layer::meta::{IMPLICIT_DIRECTORY, Kind},
    report::text,
    rootfs::view::{self, Stat, Stop, Unreadable, Walker},
};

/// No file of settings comes near this size.
const MOST_TEXT: u64 = 16 << 20;

/// A view of a root directory: this machine's, a mounted host's, or a process's.
#[derive(Clone, Debug)]
pub struct Host(pub PathBuf);

impl Walker for &Host {
    fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        // The dot makes the top count as a directory, even where it is /proc/PID/root.
        let own = self.join(if path.is_empty() { b"/." } else { path });
        let (kind, link) = match own.symlink_metadata() {
            Ok(found) if found.is_symlink() => (Kind::Symlink, own.read_link().unwrap_or_default()),
            Ok(found) if found.is_dir() => (Kind::Directory, PathBuf::new()),
            Ok(_) => (Kind::File, PathBuf::new()),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(Unreadable::new(error.to_string()));
            }
            Err(_) => return Ok(None),
        };
        let link = link.into_os_string().into_vec();
        Ok(Some(Stat { kind, meta: IMPLICIT_DIRECTORY.clone(), link }))
    }
}

impl Host {
    pub fn new(root: Option<&Path>) -> Self {
        Self(root.unwrap_or(Path::new("/")).into())
    }

    fn join(&self, path: &[u8]) -> PathBuf {
        self.0.join(OsStr::from_bytes(path.strip_prefix(b"/").unwrap_or(path)))
    }

    /// Where this process finds the host's `path`, whose absolute links start at the host's root.
    /// `None` if it does not exist; a path that may not be looked at is given as it is.
    pub fn find(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let path = path.as_ref().as_os_str().as_bytes();
        let mut walker = self;
        match view::resolve(&mut walker, b"", path) {
            Ok((real, _)) => Some(self.join(&real)),
            Err(Stop::Unreadable(_)) => Some(self.join(path)),
            Err(_) => None,
        }
    }

    /// The text of a regular file, without a byte order mark.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let bytes = read_bytes(&self.find(path)?).ok()?;
        // These files are only searched for one setting. A Latin-1 name in passwd must not hide it.
        Some(text::decode(&bytes).unwrap_or_else(|invalid| invalid.lossy))
    }

    /// The name of this machine, or of the one whose `/` is at `root`.
    pub fn name(root: Option<&Path>) -> String {
        match root.and_then(|root| Self::new(Some(root)).read("/etc/hostname")) {
            Some(name) => name.trim().into(),
            None => rustix::system::uname().nodename().to_string_lossy().into(),
        }
    }

    /// A hash of the ids of this machine, which are confidential themselves. Machines that were
    /// cloned from one disk share the first, so the hardware counts too.
    pub fn machine(&self) -> Option<String> {
        let files = [
            "/etc/machine-id",
            "/sys/class/dmi/id/product_uuid",
            "/sys/firmware/devicetree/base/serial-number",
        ];
        let ids: String = files.iter().filter_map(|file| self.read(file)).collect();
        if ids.is_empty() {
            return None;
        }
        let hash = Digest::of(format!("imgverify\n{ids}").as_bytes()).to_string();
        Some(hash[hash.len() - 16..].into())
    }

    /// The entries of a folder, as paths of the host, sorted.
    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<PathBuf> {
        let folder = folder.as_ref();
        let Some(Ok(entries)) = self.find(folder).map(|path| path.read_dir()) else {
            return Vec::new();
        };
        let mut paths: Vec<_> =
            entries.flatten().map(|entry| folder.join(entry.file_name())).collect();
        paths.sort();
        paths
    }
}

/// A file of settings that cannot be read or decoded.
#[derive(Clone, Debug)]
pub struct Unread {
    pub path: PathBuf,
    pub why: String,
}

/// The bytes of a regular file of settings.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // A FIFO may have taken its place since.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let mut bytes = Vec::new();
    file.take(MOST_TEXT).read_to_end(&mut bytes)?;
    Ok(bytes)
}
