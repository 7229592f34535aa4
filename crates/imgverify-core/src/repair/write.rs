//! The system calls that change files. Like the reading side, they follow no link.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid, XattrFlags},
    io::Errno,
};

use crate::{
    layer::meta::{self, Kind, Meta},
    node::disk::{self, Inode},
};

const SELINUX: &[u8] = b"security.selinux";

pub(super) fn create_file(directory: impl AsFd, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

pub(super) fn open_directory(parent: impl AsFd, name: &[u8]) -> io::Result<OwnedFd> {
    Ok(fs::openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Creates a directory that only its owner may enter, unless there is one.
pub(super) fn private_directory(parent: impl AsFd, name: &[u8]) -> io::Result<OwnedFd> {
    match fs::mkdirat(&parent, name, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => open_directory(parent, name),
        Err(errno) => Err(errno.into()),
    }
}

/// Creates a symlink, device, FIFO or socket in a private directory. `meta` is in this process's ids.
pub(super) fn create_special(
    directory: impl AsFd,
    name: &[u8],
    kind: Kind,
    link: &[u8],
    device: u64,
    meta: &Meta,
) -> io::Result<()> {
    let node = |kind| {
        fs::mknodat(
            &directory,
            name,
            kind,
            Mode::empty(),
            fs::makedev((device >> 32) as u32, device as u32),
        )
    };
    match kind {
        Kind::Symlink => fs::symlinkat(link, &directory, name),
        Kind::CharDevice => node(FileType::CharacterDevice),
        Kind::BlockDevice => node(FileType::BlockDevice),
        Kind::Socket => node(FileType::Socket),
        _ => node(FileType::Fifo),
    }?;
    fs::chownat(
        &directory,
        name,
        Some(Uid::from_raw(meta.uid)),
        Some(Gid::from_raw(meta.gid)),
        AtFlags::SYMLINK_NOFOLLOW,
    )?;
    if kind != Kind::Symlink {
        fs::chmodat(&directory, name, Mode::from_raw_mode(meta.mode), AtFlags::empty())?;
    }
    Ok(())
}

/// Gives an open file or directory exactly `meta`, which is in this process's ids.
/// The order is containerd's: a change of owner drops setuid bits and file capabilities.
pub(super) fn set_metadata(file: impl AsFd, meta: &Meta) -> io::Result<()> {
    let current = Inode::of(&file)?;
    if (current.uid, current.gid) != (meta.uid, meta.gid) {
        fs::fchown(&file, Some(Uid::from_raw(meta.uid)), Some(Gid::from_raw(meta.gid)))?;
    }
    for (name, _) in disk::xattrs(&file)?
        .iter()
        .filter(|(name, _)| meta::is_compared_xattr(name) && meta.xattr(name).is_none())
    {
        remove_xattr(&file, name)?;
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

pub(super) fn remove_xattr(file: impl AsFd, name: &[u8]) -> io::Result<()> {
    if disk::xattr(&file, name)?.is_some() { Ok(fs::fremovexattr(file, name)?) } else { Ok(()) }
}

/// Gives a staged file the SELinux label that it would have got in the directory that it is for.
pub(super) fn copy_label(directory: impl AsFd, file: impl AsFd) -> io::Result<()> {
    match disk::xattr(directory, SELINUX)? {
        Some(label) if disk::xattr(&file, SELINUX)?.as_ref() != Some(&label) => {
            Ok(fs::fsetxattr(file, SELINUX, &label, XattrFlags::empty())?)
        }
        _ => Ok(()),
    }
}

/// Deletes `name` and all below it. It refuses to enter another filesystem.
pub(super) fn remove_tree(parent: impl AsFd, name: &[u8]) -> io::Result<()> {
    let Some(inode) = Inode::at(&parent, name)? else { return Ok(()) };
    if inode.kind != Kind::Directory {
        return Ok(fs::unlinkat(parent, name, AtFlags::empty())?);
    } else if inode.filesystem != Inode::of(&parent)?.filesystem {
        return Err(Errno::XDEV.into());
    }
    let directory = open_directory(&parent, name)?;
    disk::names(&directory)?.iter().try_for_each(|child| remove_tree(directory.as_fd(), child))?;
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// Copies `name` and all below it to another filesystem, and syncs the copy.
pub(super) fn copy_tree(
    from: impl AsFd,
    name: &[u8],
    to: impl AsFd,
    new_name: &[u8],
) -> io::Result<()> {
    let Some(inode) = Inode::at(&from, name)? else { return Ok(()) };
    let mut meta = Meta { mode: inode.mode, uid: inode.uid, gid: inode.gid, xattrs: Vec::new() };
    if !matches!(inode.kind, Kind::File | Kind::Directory) {
        let link =
            if inode.kind == Kind::Symlink { disk::link_target(from, name)? } else { Vec::new() };
        return create_special(to, new_name, inode.kind, &link, inode.size, &meta);
    }
    let mut source = disk::open_seen(&from, name, &inode)?;
    let copy = if inode.kind == Kind::File {
        let mut copy = create_file(&to, new_name)?;
        io::copy(&mut source, &mut copy)?;
        copy
    } else {
        let copy = private_directory(&to, new_name)?;
        disk::names(&source)?
            .iter()
            .try_for_each(|child| copy_tree(source.as_fd(), child, copy.as_fd(), child))?;
        copy.into()
    };
    meta.xattrs =
        disk::xattrs(&source)?.into_iter().filter(|(name, _)| meta::is_image_xattr(name)).collect();
    // The other filesystem may hold no owners. The list has them, and the bytes are what counts.
    let _ = set_metadata(&copy, &meta);
    copy.sync_all()
}
