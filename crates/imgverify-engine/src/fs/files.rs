//! The files that a node's registry settings name, read as their daemon would read them.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    thread,
};

use rustix::{
    fs::{Mode, OFlags},
    process::{Gid, Uid},
};

use crate::{Limit, fs::host::Host, report::text};

/// A group that owns nothing.
const NO_GROUP: u32 = 65534;

/// A view of files. The default is this process's own.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// The root at which paths and absolute links start, unless it is this process's.
    root: Option<Host>,
    /// The user to read as, if root reads what an unprivileged user has named.
    user: Option<u32>,
}

impl Files {
    pub fn new(root: Host, user: Option<u32>) -> Self {
        let is_own = root.0 == Path::new("/");
        Self { root: if is_own { None } else { Some(root) }, user }
    }

    /// Where the root of this view is mounted, unless it is this process's own root.
    pub fn mounted_at(&self) -> Option<&Path> {
        self.root.as_ref().map(|root| root.0.as_path())
    }

    /// Where this process finds `path`, with its links resolved, if it exists.
    pub fn locate(&self, path: &Path) -> Option<PathBuf> {
        match &self.root {
            Some(root) => root.find(path),
            None => path.canonicalize().ok(),
        }
    }

    /// Whether `path` exists. One that may not be looked at counts, so that reading it says why.
    pub fn exists(&self, path: &Path) -> bool {
        match self.as_user(|| self.own_path(path)?.metadata()) {
            Ok(_) => true,
            Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
        }
    }

    /// The entries of `folder`, sorted. Empty if it cannot be read.
    pub fn list(&self, folder: &Path) -> Vec<PathBuf> {
        let list = || {
            let entries = fs::read_dir(self.own_path(folder)?)?.flatten();
            Ok(entries.map(|entry| folder.join(entry.file_name())).collect())
        };
        let mut paths: Vec<_> = self.as_user(list).unwrap_or_default();
        paths.sort();
        paths
    }

    /// The text of a regular file. A byte-order mark selects its encoding.
    pub fn read_text(&self, path: &Path) -> io::Result<String> {
        text::decode(&self.read(path)?)
            .map_err(|problem| io::Error::new(io::ErrorKind::InvalidData, problem))
    }

    /// The bytes of a regular file.
    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        // A FIFO must not hold the run up.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let open = || Ok(rustix::fs::open(self.own_path(path)?, flags, Mode::empty())?);
        let file = File::from(self.as_user(open)?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if metadata.len() > Limit::DocumentSize.value() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut bytes = Vec::new();
        file.take(metadata.len()).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn own_path(&self, path: &Path) -> io::Result<PathBuf> {
        match &self.root {
            Some(root) => root.find(path).ok_or_else(|| rustix::io::Errno::NOENT.into()),
            None => Ok(path.into()),
        }
    }

    /// Runs `work` with the user's permissions and no more, so that the kernel does the checking.
    /// On Linux these calls change one thread, which then ends.
    fn as_user<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let Some(user) = self.user else { return work() };
        let (user, group) = (Uid::from_raw(user), Gid::from_raw(NO_GROUP));
        let unprivileged = || {
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_res_gid(group, group, group)?;
            // The real and saved ids stay root's, so that the user cannot signal or trace the thread.
            rustix::thread::set_thread_res_uid(Uid::ROOT, user, Uid::ROOT)?;
            work()
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, unprivileged)?;
            thread.join().unwrap_or_else(|_| Err(io::Error::other("a thread panicked")))
        })
    }
}
