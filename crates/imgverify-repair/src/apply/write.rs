//! The system calls that change files. Like the reading side, they follow no link.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Seek},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use imgverify_engine::{
    fs::disk::{self, Inode},
    layer::meta::{self, Kind, Meta},
};
use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, SeekFrom, Uid, XattrFlags},
    io::Errno,
};

const SELINUX: &[u8] = b"security.selinux";

pub(crate) fn create_file(directory: impl AsFd, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Opens a file that this process has made in a private folder.
pub(crate) fn open_staged(folder: impl AsFd, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(folder, name, flags, Mode::empty())?.into())
}

pub(crate) fn open_directory(parent: impl AsFd, name: &[u8]) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(parent, name, flags, Mode::empty())?)
}

/// Creates a directory that only this user may enter.
pub(crate) fn create_directory(parent: impl AsFd, name: &[u8]) -> io::Result<OwnedFd> {
    fs::mkdirat(&parent, name, Mode::RWXU)?;
    open_directory(parent, name)
}

/// Like [`create_directory`], in a `parent` that may belong to another user, who could put a
/// directory of their own in its place.
pub(crate) fn create_own_directory(parent: impl AsFd, name: &[u8]) -> io::Result<OwnedFd> {
    let directory = create_directory(parent, name)?;
    if Inode::of(&directory)?.uid != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("a folder that was just made there belongs to another user"));
    }
    Ok(directory)
}

/// Creates a symlink, device, FIFO or socket in a private directory. `meta` is in this process's ids.
pub(crate) fn create_special(
    directory: impl AsFd,
    name: &[u8],
    kind: Kind,
    link: &[u8],
    device: u64,
    meta: &Meta,
) -> io::Result<()> {
    let device = fs::makedev((device >> 32) as u32, device as u32);
    let make_node = |kind| fs::mknodat(&directory, name, kind, Mode::empty(), device);
    match kind {
        Kind::Symlink => fs::symlinkat(link, &directory, name)?,
        Kind::CharDevice => make_node(FileType::CharacterDevice)?,
        Kind::BlockDevice => make_node(FileType::BlockDevice)?,
        Kind::Socket => make_node(FileType::Socket)?,
        _ => make_node(FileType::Fifo)?,
    }
    let (uid, gid) = (Uid::from_raw(meta.uid), Gid::from_raw(meta.gid));
    fs::chownat(&directory, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if kind != Kind::Symlink {
        fs::chmodat(&directory, name, Mode::from_raw_mode(meta.mode), AtFlags::empty())?;
    }
    Ok(())
}

/// Gives an open file or directory exactly `meta`, which is in this process's ids.
/// The order is containerd's: a change of owner drops setuid bits and file capabilities.
pub(crate) fn set_metadata(file: impl AsFd, meta: &Meta) -> io::Result<()> {
    let current = Inode::of(&file)?;
    if (current.uid, current.gid) != (meta.uid, meta.gid) {
        fs::fchown(&file, Some(Uid::from_raw(meta.uid)), Some(Gid::from_raw(meta.gid)))?;
    }
    for (name, _) in disk::xattrs(&file)? {
        if meta::is_compared_xattr(&name) && meta.xattr(&name).is_none() {
            remove_xattr(&file, &name)?;
        }
    }
    for (name, value) in &meta.xattrs {
        match fs::fsetxattr(&file, &name[..], value, XattrFlags::empty()) {
            // containerd drops what the filesystem cannot hold.
            Ok(()) | Err(Errno::NOTSUP) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(fs::fchmod(file, Mode::from_raw_mode(meta.mode))?)
}

pub(crate) fn remove_xattr(file: impl AsFd, name: &[u8]) -> io::Result<()> {
    if disk::xattr(&file, name)?.is_some() {
        fs::fremovexattr(file, name)?;
    }
    Ok(())
}

/// Gives a staged file the SELinux label that it would have got in `destination`.
pub(crate) fn copy_label(destination: impl AsFd, file: impl AsFd) -> io::Result<()> {
    if let Some(label) = disk::xattr(destination, SELINUX)?
        && disk::xattr(&file, SELINUX)?.as_ref() != Some(&label)
    {
        fs::fsetxattr(file, SELINUX, &label, XattrFlags::empty())?;
    }
    Ok(())
}

/// Like [`copy_label`], for `name` in `directory`, which is a symlink, a FIFO or a device.
pub(crate) fn copy_label_to_special(
    destination: impl AsFd,
    directory: BorrowedFd<'_>,
    name: &[u8],
) -> io::Result<()> {
    let Some(label) = disk::xattr(destination, SELINUX)? else { return Ok(()) };
    // These cannot be opened, and before Linux 6.13 no xattr call starts at a directory.
    let folder = format!("/proc/self/fd/{}", directory.as_raw_fd());
    let path = Path::new(&folder).join(OsStr::from_bytes(name));
    match fs::lsetxattr(path, SELINUX, &label, XattrFlags::empty()) {
        // A policy may let nobody relabel a device. containerd's own then keep their first label too.
        Ok(()) | Err(Errno::ACCESS | Errno::NOTSUP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Fails unless two directories are in one mount.
pub(crate) fn require_same_mount(one: impl AsFd, other: impl AsFd) -> io::Result<()> {
    // Linux compares the mounts before it refuses to rename a dot.
    match fs::renameat(one, ".", other, ".") {
        Err(Errno::XDEV) => Err(Errno::XDEV.into()),
        _ => Ok(()),
    }
}

/// Deletes `name` and all below it. It refuses to enter another mount.
pub(crate) fn remove_tree(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    let Some(inode) = Inode::at(parent, name)? else { return Ok(()) };
    if inode.kind != Kind::Directory {
        return Ok(fs::unlinkat(parent, name, AtFlags::empty())?);
    }
    let directory = open_directory(parent, name)?;
    require_same_mount(parent, &directory)?;
    for child in disk::names(&directory)? {
        remove_tree(directory.as_fd(), &child)?;
    }
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// The space on disk that `name` and all below it take. What cannot be listed counts as empty.
pub(crate) fn tree_size(parent: BorrowedFd<'_>, name: &[u8]) -> u64 {
    let Ok(stat) = fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { return 0 };
    let mut size = u64::try_from(stat.st_blocks).unwrap_or(0).saturating_mul(512);
    if FileType::from_raw_mode(stat.st_mode) == FileType::Directory
        && let Ok(directory) = open_directory(parent, name)
    {
        for child in disk::names(&directory).unwrap_or_default() {
            size = size.saturating_add(tree_size(directory.as_fd(), &child));
        }
    }
    size
}

/// Copies `name` and all below it to another filesystem, and syncs the copy.
pub(crate) fn copy_tree(
    from: BorrowedFd<'_>,
    name: &[u8],
    to: BorrowedFd<'_>,
    new_name: &[u8],
) -> io::Result<()> {
    let Some(inode) = Inode::at(from, name)? else { return Ok(()) };
    let mut meta = Meta { mode: inode.mode, uid: inode.uid, gid: inode.gid, xattrs: Vec::new() };
    match inode.kind {
        Kind::File | Kind::Directory => {}
        Kind::Symlink => {
            let link = disk::link_target(from, name)?;
            return create_special(to, new_name, inode.kind, &link, 0, &meta);
        }
        _ => return create_special(to, new_name, inode.kind, b"", inode.size, &meta),
    }
    let source = disk::open_seen(from, name, &inode)?;
    let copy = if inode.kind == Kind::File {
        let copy = create_file(to, new_name)?;
        copy_sparse(&source, &copy)?;
        copy
    } else {
        let copy = create_directory(to, new_name)?;
        for child in disk::names(&source)? {
            copy_tree(source.as_fd(), &child, copy.as_fd(), &child)?;
        }
        copy.into()
    };
    meta.xattrs = disk::xattrs(&source)?;
    meta.xattrs.retain(|(name, _)| meta::is_image_xattr(name));
    // The other filesystem may hold no owners. The list has them, and the bytes are what counts.
    let _ = set_metadata(&copy, &meta);
    copy.sync_all()
}

/// Copies a file, and leaves its holes as holes.
fn copy_sparse(mut from: &File, mut to: &File) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match fs::seek(from, SeekFrom::Data(end)) {
            Ok(start) => start,
            Err(Errno::NXIO) => break,
            Err(errno) => return Err(errno.into()),
        };
        end = fs::seek(from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start))?;
        to.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    to.set_len(from.metadata()?.len())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_has_the_same_bytes_and_the_same_holes() {
        let folder = tempfile::tempdir().unwrap();
        let directory = File::open(folder.path()).unwrap();
        let sparse = create_file(&directory, b"sparse").unwrap();
        sparse.write_all_at(b"first", 1 << 20).unwrap();
        sparse.write_all_at(b"past 4 GiB", 5 << 30).unwrap();
        sparse.set_len(6 << 30).unwrap();

        copy_tree(directory.as_fd(), b"sparse", directory.as_fd(), b"copy").unwrap();
        let copy = File::open(folder.path().join("copy")).unwrap();
        assert_eq!(copy.metadata().unwrap().len(), 6 << 30);
        assert!(copy.metadata().unwrap().blocks() < 1000);
        for (offset, expected) in [(1 << 20, b"first\0\0\0\0\0"), (5 << 30, b"past 4 GiB")] {
            let mut found = [1; 10];
            copy.read_exact_at(&mut found, offset).unwrap();
            assert_eq!(&found, expected);
        }
    }

    #[test]
    fn mounts_are_told_apart() {
        let (root, proc) = (File::open("/").unwrap(), File::open("/proc").unwrap());
        assert!(require_same_mount(&root, &root).is_ok());
        assert!(require_same_mount(&root, &proc).is_err());
    }
}
