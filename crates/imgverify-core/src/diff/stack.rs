//! The tree that is really on disk: snapshot directories, merged as a mount would merge them.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, Read},
    sync::Arc,
};

use imgverify_engine::{
    fs::{
        disk::{self, Folder},
        path,
    },
    layer::{keep::TEXT_SIZE, meta::Kind, program::Program},
    rootfs::view::{Stat, Unreadable, View},
};
use rustix::fs::AtFlags;

use super::reader::{Reader, Slot};

/// What a path is, and the folders that supply it: one, or for a directory each that it merges.
type Merged = Option<(Stat, Vec<usize>)>;

pub(crate) struct Stack<'a> {
    reader: Reader<'a>,
    /// The top one first.
    folders: &'a [Folder],
    known: RefCell<HashMap<Vec<u8>, Merged>>,
}

impl<'a> Stack<'a> {
    /// `root` is what the container's `/` is like, which no layer decides.
    pub(crate) fn new(reader: Reader<'a>, folders: &'a [Folder], root: Stat) -> Self {
        let merged = if reader.format.is_layered() { folders.len() } else { folders.len().min(1) };
        Self {
            reader,
            folders,
            known: RefCell::new([(Vec::new(), Some((root, (0..merged).collect())))].into()),
        }
    }

    fn look_up(&self, path: &[u8]) -> io::Result<Merged> {
        if let Some(known) = self.known.borrow().get(path) {
            return Ok(known.clone());
        }
        let (parent, name) = path::split(path);
        let mut merged: Merged = None;
        let suppliers = self
            .look_up(parent)?
            .filter(|(stat, _)| stat.kind == Kind::Directory && !name.contains(&0));
        for index in suppliers.map(|(_, folders)| folders).unwrap_or_default() {
            let directory = self.folders[index].open(parent)?;
            let inode = match self.reader.slot(&directory, name)? {
                Slot::Empty => continue,
                Slot::Taken(inode) if merged.is_none() || inode.kind == Kind::Directory => inode,
                _ => break,
            };
            let found = self.reader.inspect(&directory, name, &inode)?;
            merged.get_or_insert((found.stat, Vec::new())).1.push(index);
            if found.opaque || inode.kind != Kind::Directory {
                break;
            }
        }
        self.known.borrow_mut().insert(path.into(), merged.clone());
        Ok(merged)
    }

    fn read<T>(
        &self,
        path: &[u8],
        read: impl FnOnce(File, u64) -> io::Result<T>,
    ) -> Result<T, Unreadable> {
        let (parent, name) = path::split(path);
        let open = || {
            let folder = self
                .look_up(path)?
                .and_then(|(_, folders)| folders.first().copied())
                .ok_or(io::ErrorKind::NotFound)?;
            disk::open_file(self.folders[folder].open(parent)?, name)
        };
        open()
            .and_then(|(file, inode)| read(file, inode.size))
            .map_err(|error| unreadable(path, &error))
    }
}

fn unreadable(path: &[u8], error: &io::Error) -> Unreadable {
    Unreadable::new(format!("{} cannot be read: {error}", path::show(path)))
}

impl View for Stack<'_> {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        Ok(self.look_up(path).map_err(|error| unreadable(path, &error))?.map(|(stat, _)| stat))
    }

    fn program(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable> {
        self.read(path, |file, size| Program::read(&file, size).map(Arc::new))
    }

    fn text(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        self.read(path, |file, size| {
            let mut bytes = Vec::with_capacity(size.min(TEXT_SIZE) as usize);
            file.take(TEXT_SIZE).read_to_end(&mut bytes)?;
            if size > TEXT_SIZE {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            Ok(bytes.into())
        })
    }

    fn list(&self, directory: &[u8]) -> Option<Vec<Vec<u8>>> {
        let mut names = BTreeSet::new();
        for index in self.look_up(directory).ok()??.1 {
            names.extend(disk::names(self.folders[index].open(directory).ok()?).ok()?);
        }
        let mut present = Vec::new();
        for name in names.into_iter().filter(|name| !self.reader.is_marker(name)) {
            if self.look_up(&path::join(directory, &name)).ok()?.is_some() {
                present.push(name.into_vec());
            }
        }
        Some(present)
    }

    fn size(&self, path: &[u8]) -> Option<u64> {
        self.read(path, |_, size| Ok(size)).ok()
    }

    fn changed_at(&self, path: &[u8]) -> Option<i128> {
        let (parent, name) = path::split(path);
        let folders = self.look_up(path).ok()??.1;
        let in_folder = |index: usize| {
            let directory = self.folders[index].open(parent).ok()?;
            let stat = rustix::fs::statat(
                directory,
                name,
                AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH,
            );
            Some(disk::change_time(&stat.ok()?))
        };
        folders.into_iter().filter_map(in_folder).max()
    }
}
