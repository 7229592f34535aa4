//! What is mounted over an image, and what is known of its contents.

use std::{collections::BTreeMap, sync::Arc};

use imgverify_engine::{
    fs::path,
    layer::{
        meta::{IMPLICIT_DIRECTORY, Kind, Meta},
        program::Program,
    },
    rootfs::view::{Stat, Unreadable, View},
};

/// Something mounted over the image.
#[derive(Clone)]
pub struct Mount {
    /// The path in the container.
    pub destination: String,
    pub source: Source,
    pub read_only: bool,
    pub no_exec: bool,
    pub purpose: Purpose,
}

impl Mount {
    /// A mount of the runtime's own, which may hold anything.
    pub fn unknown(destination: &str) -> Self {
        Self::new(destination, Source::Unknown, Purpose::Runtime)
    }

    /// A mount that allows writing and executing.
    pub fn new(destination: &str, source: Source, purpose: Purpose) -> Self {
        Self { destination: destination.into(), source, read_only: false, no_exec: false, purpose }
    }
}

/// Who asked for a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The container's spec.
    Volume,
    /// The runtime or kubelet, as for `/proc` and `/etc/hosts`.
    Runtime,
    /// The service account's token.
    Token,
    /// The token of a service account that is not in the input, and may have it turned off.
    LikelyToken,
}

/// What a mount holds.
#[derive(Clone)]
pub enum Source {
    /// A file or a directory.
    Unknown,
    /// A file, socket or device.
    File,
    /// A directory that may hold anything.
    Directory,
    /// A file or a directory that can be looked into.
    Known(Volume),
}

/// The files of a volume.
#[derive(Clone)]
pub struct Volume {
    files: Arc<dyn View + Send + Sync>,
    /// Whether something outside the container may write to it.
    pub(crate) shared: bool,
}

/// A file in a ConfigMap or a Secret.
#[derive(Clone)]
pub struct VolumeFile {
    /// The permission bits.
    pub mode: u32,
    /// The group. The owner is root.
    pub gid: u32,
    /// The bytes, if they are known.
    pub contents: Option<Arc<[u8]>>,
    /// Whether only its `#!` line may be used. A finding could show any word of a script.
    pub is_secret: bool,
}

impl Volume {
    /// A directory that starts out empty, like a tmpfs.
    pub fn empty() -> Self {
        Self::listed(Listed::default())
    }

    /// A directory with these `files`, and these empty `directories`, by their paths inside it.
    pub fn of_files(
        files: impl IntoIterator<Item = (String, VolumeFile)>,
        directories: &[String],
    ) -> Self {
        let mut listed = Listed::default();
        for (name, file) in files {
            listed.entries.insert(path::rooted(name.as_bytes()), Some(file));
        }
        for name in directories {
            listed.entries.insert(path::rooted(name.as_bytes()), None);
        }
        Self::listed(listed)
    }

    /// One file, mounted by itself.
    pub fn of_file(file: VolumeFile) -> Self {
        Self::of_files([(String::new(), file)], &[])
    }

    /// A ConfigMap or Secret whose keys are not known: it holds files, and only these `directories`.
    pub fn of_unknown_files(directories: &[String]) -> Self {
        let entries = directories.iter().map(|name| (path::rooted(name.as_bytes()), None));
        Self::listed(Listed { entries: entries.collect(), more_files: true })
    }

    /// A volume on a node, as it is now.
    pub fn on_node(files: impl View + Send + Sync + 'static) -> Self {
        Self { files: Arc::new(files), shared: true }
    }

    pub(crate) fn view(&self) -> &dyn View {
        &*self.files
    }

    fn listed(listed: Listed) -> Self {
        Self { files: Arc::new(listed), shared: false }
    }
}

#[derive(Default)]
struct Listed {
    /// Files and empty directories by rooted path. The directories above them are implied.
    entries: BTreeMap<Vec<u8>, Option<VolumeFile>>,
    /// Whether there may be other files at the top.
    more_files: bool,
}

impl Listed {
    fn below<'a>(&'a self, directory: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let start = [directory, b"/"].concat();
        let later = self.entries.range(start..).map(|(path, _)| path.as_slice());
        later.take_while(move |path| path::within(path, directory))
    }

    /// The bytes of a file, and whether they are secret.
    fn file(&self, path: &[u8]) -> Result<(Arc<[u8]>, bool), Unreadable> {
        match self.entries.get(path) {
            Some(Some(VolumeFile { contents: Some(contents), is_secret, .. })) => {
                Ok((contents.clone(), *is_secret))
            }
            _ => Err(Unreadable::new("the file's contents are not known")),
        }
    }
}

impl View for Listed {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        let stat = |kind, mode, gid| {
            let meta = Meta { mode, gid, ..IMPLICIT_DIRECTORY.clone() };
            Ok(Some(Stat { kind, meta, link: Vec::new() }))
        };
        match self.entries.get(path) {
            Some(Some(file)) => stat(Kind::File, file.mode, file.gid),
            Some(None) => stat(Kind::Directory, 0o755, 0),
            None if path.is_empty() => stat(Kind::Directory, 0o777, 0),
            None if self.below(path).next().is_some() => stat(Kind::Directory, 0o755, 0),
            // kubelet keeps the files themselves below `..data`.
            None if self.more_files || (path.starts_with(b"/..") && !self.entries.is_empty()) => {
                Err(Unreadable::new("the volume's keys are not known"))
            }
            None => Ok(None),
        }
    }

    fn program(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable> {
        let program = Program::of(&self.file(path)?.0);
        program.map(Arc::new).ok_or_else(|| Unreadable::new("the file cannot be read"))
    }

    fn text(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        match self.file(path)? {
            (_, true) => Err(Unreadable::new("the file is a secret")),
            (contents, false) => Ok(contents),
        }
    }
}
