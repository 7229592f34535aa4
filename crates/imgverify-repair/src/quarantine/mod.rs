//! Keeps whatever a repair displaces, with a list of where it came from: it may be evidence.

pub(crate) mod unattended;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

pub(crate) use imgverify_core::containerd::holdings::QUARANTINE as DEFAULT_NAME;
use imgverify_core::{containerd::Containerd, host::process, settings::Settings};
use imgverify_engine::{
    Digest, Result,
    fs::disk::{self, Inode, links},
    layer::meta::Kind,
    report::ImagePath,
    run::error,
};
use rustix::{
    fs::{self, AtFlags, Gid, Uid},
    io::Errno,
};
use serde::Serialize;

use crate::apply::write;

const LIST: &[u8] = b"list.jsonl";
const SCHEMA: u32 = 1;

/// The folder of the quarantine, which need not exist yet. It may not be in one of `homes`.
pub(crate) fn folder(
    containerd: &Containerd,
    settings: &Settings,
    homes: &[PathBuf],
) -> Result<PathBuf> {
    let Some(chosen) = &settings.quarantine else {
        return Ok(containerd.root.join(DEFAULT_NAME));
    };
    let chosen = std::path::absolute(chosen).map_err(error::writing(chosen))?;
    for home in homes {
        if chosen.ancestors().any(|folder| process::same_file(folder, home)) {
            let problem = "containerd deletes what it does not know there; choose a quarantine outside its snapshots and blobs";
            return Err(error::input(chosen.display(), problem));
        }
    }
    Ok(chosen)
}

/// Whether nothing is lost with `inode`, so that a full quarantine is no reason to leave it.
pub(crate) fn is_empty_file(inode: &Inode) -> bool {
    inode.kind == Kind::File && inode.size == 0
}

/// Passes over a write that the quarantine's filesystem has no room for.
pub(crate) fn if_room(written: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    match written {
        Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => Ok(()),
        written => written,
    }
}

/// Where something was.
#[derive(Clone, Serialize)]
pub(crate) struct Provenance {
    pub(crate) location: String,
    #[serde(flatten)]
    pub(crate) path: Option<ImagePath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) layer: Option<Digest>,
}

impl Provenance {
    /// For something that is no file of an image.
    pub(crate) fn at(location: &Path) -> Self {
        Self { location: location.display().to_string(), path: None, layer: None }
    }
}

/// One line of the list.
#[derive(Serialize)]
struct Line<'a> {
    schema: u32,
    /// Its name in this folder. Absent if no file was kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept: Option<&'a str>,
    #[serde(flatten)]
    provenance: &'a Provenance,
    r#type: String,
    mode: String,
    uid: u32,
    gid: u32,
    /// Names, and values in hex.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    xattrs: BTreeMap<String, String>,
}

/// The folder of one run.
struct RunFolder {
    path: PathBuf,
    directory: OwnedFd,
    list: File,
    /// The length of the list's whole lines.
    list_size: u64,
}

pub(crate) struct Quarantine {
    top: PathBuf,
    /// It is made when it is first needed.
    run: Option<RunFolder>,
    /// Lines that [`sync`](Self::sync) has yet to write.
    unwritten: Vec<u8>,
    /// The same for empty files.
    unwritten_if_room: Vec<u8>,
    kept_count: u64,
    /// Whether empty files are kept, and not only listed.
    keeps_empty_files: bool,
}

impl Quarantine {
    /// The quarantine in the folder `top`, which need not exist yet.
    pub(crate) fn open(top: PathBuf, keeps_empty_files: bool) -> Result<Self> {
        match links::enter(&top) {
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error::writing(top)(error)),
        }
        Ok(Self {
            top,
            run: None,
            unwritten: Vec::new(),
            unwritten_if_room: Vec::new(),
            kept_count: 0,
            keeps_empty_files,
        })
    }

    pub(crate) fn top(&self) -> &Path {
        &self.top
    }

    /// This run's folder, if anything is listed in it.
    pub(crate) fn folder(&self) -> Option<&Path> {
        let run = self.run.as_ref()?;
        (run.list_size > 0).then_some(&run.path)
    }

    /// Creates another file beside this run's list.
    pub(crate) fn create_file(&mut self, name: &[u8]) -> io::Result<File> {
        let run = self.run_folder()?;
        let file = write::create_file(&run.directory, name)?;
        fs::fsync(&run.directory)?;
        Ok(file)
    }

    /// Lists the metadata that `name` has, which [`sync`](Self::sync) must write before it is changed.
    pub(crate) fn note(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        provenance: &Provenance,
    ) -> Result<()> {
        let mut note = || {
            let inode = Inode::at(parent, name)?.ok_or(Errno::NOENT)?;
            self.unwritten.extend(line(parent, name, &inode, None, provenance)?);
            io::Result::Ok(())
        };
        note().map_err(error::writing(&self.top))
    }

    /// Keeps `name`, if it exists. A directory is taken away. Anything else stays, for a rename to
    /// replace it in one step, and [`sync`](Self::sync) must come before that.
    pub(crate) fn keep(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        provenance: &Provenance,
    ) -> Result<()> {
        let found = Inode::at(parent, name).map_err(error::writing(&provenance.location))?;
        self.keep_seen(parent, name, found, provenance)
    }

    /// Like [`keep`](Self::keep), for a caller that has just `found` what is there.
    pub(crate) fn keep_seen(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        found: Option<Inode>,
        provenance: &Provenance,
    ) -> Result<()> {
        let Some(inode) = found else { return Ok(()) };
        if inode.kind == Kind::Directory {
            self.take_away(parent, name, &inode, provenance)
        } else {
            self.keep_file(parent, name, &inode, provenance).map_err(error::writing(&self.top))
        }
    }

    /// Takes `name` away, whatever it is, if it exists.
    pub(crate) fn take(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        provenance: &Provenance,
    ) -> Result<()> {
        match Inode::at(parent, name).map_err(error::writing(&provenance.location))? {
            Some(inode) => self.take_away(parent, name, &inode, provenance),
            None => Ok(()),
        }
    }

    /// Makes all that was kept, and its lines, outlast a power cut.
    pub(crate) fn sync(&mut self) -> Result<()> {
        self.write_list().map_err(error::writing(&self.top))
    }

    fn keep_file(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        inode: &Inode,
        provenance: &Provenance,
    ) -> io::Result<()> {
        if !is_empty_file(inode) {
            let kept = self.link_or_copy(parent, name)?;
            self.unwritten.extend(line(parent, name, inode, Some(&kept), provenance)?);
            return Ok(());
        }
        let mut kept = None;
        if self.keeps_empty_files {
            if_room(self.link_or_copy(parent, name).map(|name| kept = Some(name)))?;
        }
        self.unwritten_if_room.extend(line(parent, name, inode, kept.as_deref(), provenance)?);
        Ok(())
    }

    /// Gives the name under which the file is kept.
    fn link_or_copy(&mut self, parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<String> {
        let kept = self.next_name();
        let folder = self.run_folder()?.directory.as_fd();
        match fs::linkat(parent, name, folder, &kept, AtFlags::empty()) {
            Ok(()) => {}
            Err(errno) if needs_copy(errno) => copy(parent, name, folder, &kept)?,
            Err(errno) => return Err(errno.into()),
        }
        Ok(kept)
    }

    fn take_away(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        inode: &Inode,
        provenance: &Provenance,
    ) -> Result<()> {
        let kept = self.next_name();
        let mut move_or_copy = || -> io::Result<()> {
            let line = line(parent, name, inode, Some(&kept), provenance)?;
            self.write_list()?;
            // A rename takes it away, so its line comes first, and is withdrawn if the rename fails.
            let run = self.run_folder()?;
            let size_before = run.list_size;
            run.append(&line)?;
            let Err(errno) = fs::renameat(parent, name, &run.directory, &kept) else {
                return Ok(fs::fsync(&run.directory)?);
            };
            run.truncate(size_before)?;
            if !needs_copy(errno) {
                return Err(errno.into());
            }
            copy(parent, name, run.directory.as_fd(), &kept)?;
            run.append(&line)
        };
        move_or_copy().map_err(error::writing(&self.top))?;
        write::remove_tree(parent, name).map_err(error::writing(&provenance.location))
    }

    fn next_name(&mut self) -> String {
        self.kept_count += 1;
        format!("{:06}", self.kept_count)
    }

    fn write_list(&mut self) -> io::Result<()> {
        let lines = std::mem::take(&mut self.unwritten);
        self.append(&lines)?;
        let lines = std::mem::take(&mut self.unwritten_if_room);
        if_room(self.append(&lines))
    }

    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        self.run_folder()?.append(lines)
    }

    fn run_folder(&mut self) -> io::Result<&mut RunFolder> {
        let run = match self.run.take() {
            Some(run) => run,
            None => RunFolder::create(&self.top)?,
        };
        Ok(self.run.insert(run))
    }
}

impl RunFolder {
    fn create(top: &Path) -> io::Result<Self> {
        let name = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ").to_string();
        let parent = open_or_create(top)?;
        let directory = write::create_own_directory(&parent, name.as_bytes())?;
        let list = write::create_file(&directory, LIST)?;
        fs::fsync(parent)?;
        Ok(Self { path: top.join(name), directory, list, list_size: 0 })
    }

    /// Adds whole lines or none, after the files that they name are on disk.
    fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        fs::fsync(&self.directory)?;
        let written = self.list.write_all(lines).and_then(|()| self.list.sync_data());
        if written.is_ok() {
            self.list_size += lines.len() as u64;
        } else {
            self.truncate(self.list_size)?;
        }
        written
    }

    fn truncate(&mut self, size: u64) -> io::Result<()> {
        self.list_size = size;
        self.list.set_len(size)?;
        fs::seek(&self.list, fs::SeekFrom::Start(size))?;
        Ok(())
    }
}

/// Opens the folder at the absolute `path`, and first makes it and its parents if need be.
pub(crate) fn open_or_create(path: &Path) -> io::Result<OwnedFd> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return links::open_directory(path);
    };
    match links::open_directory(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        opened => return opened,
    }
    let parent = open_or_create(parent)?;
    let directory = write::create_own_directory(&parent, name.as_bytes())?;
    // After root has repaired a rootless store, its user must still be able to.
    if name == DEFAULT_NAME && links::is_host_root() {
        let owner = Inode::of(&parent)?;
        fs::fchown(&directory, Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)))?;
    }
    fs::fsync(parent)?;
    Ok(directory)
}

/// Whether a link or a rename failed for a reason that does not stop a copy.
fn needs_copy(errno: Errno) -> bool {
    matches!(errno, Errno::XDEV | Errno::PERM | Errno::ACCESS | Errno::MLINK)
}

/// Copies all of `name` into `folder`, or none of it.
fn copy(parent: BorrowedFd<'_>, name: &[u8], folder: BorrowedFd<'_>, kept: &str) -> io::Result<()> {
    let copied = write::copy_tree(parent, name, folder, kept.as_bytes());
    if copied.is_err() {
        // The first error is the one to report, and what is left has no line in the list.
        let _ = write::remove_tree(folder, kept.as_bytes());
    }
    copied
}

fn line(
    parent: BorrowedFd<'_>,
    name: &[u8],
    inode: &Inode,
    kept: Option<&str>,
    provenance: &Provenance,
) -> io::Result<Vec<u8>> {
    let mut xattrs = BTreeMap::new();
    // What is damaged may not be readable, and is listed all the same.
    if matches!(inode.kind, Kind::File | Kind::Directory)
        && let Ok(file) = disk::open_seen(parent, name, inode)
    {
        for (name, value) in disk::xattrs(file).unwrap_or_default() {
            xattrs.insert(String::from_utf8_lossy(&name).into(), hex::encode(value));
        }
    }
    let mut line = serde_json::to_vec(&Line {
        schema: SCHEMA,
        kept,
        provenance,
        r#type: inode.kind.to_string(),
        mode: format!("{:04o}", inode.mode),
        uid: inode.uid,
        gid: inode.gid,
        xattrs,
    })?;
    line.push(b'\n');
    Ok(line)
}
