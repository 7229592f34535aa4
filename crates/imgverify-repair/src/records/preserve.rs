//! Keeps a store that cannot be rebuilt now from containerd's collector.
//!
//! The copy is a containerd root of its own in the quarantine. Its blobs and files are hard links,
//! so it takes little space, and the store is left as it is.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use imgverify_core::containerd::{
    Containerd,
    rebuild::{AtRisk, Survey},
};
use imgverify_engine::{
    Result,
    fs::disk::{self, Inode, links},
    layer::meta::{Kind, Meta},
    report::repair::Advice,
    run::error,
};
use rustix::{
    fs::{self, AtFlags},
    io::Errno,
};

use super::{advice, quarantine_beside};
use crate::{apply::write, quarantine};

/// Its folder is named after what it holds, so each boot with the same fault finds it made.
pub(super) fn preserve(containerd: &Containerd, survey: &Survey, top: &Path) -> Result<Advice> {
    let (name, items) = survey.at_risk();
    let name = format!("store-{}", &name.hex()[..12]);
    let mut copies = vec![top.join(&name)];
    for items in items.chunk_by(|one, other| one.path.parent() == other.path.parent()) {
        let Some(folder) = items[0].path.parent() else { continue };
        let is_database = items[0].is_database;
        let beside = if is_database { None } else { quarantine_beside(folder, top)? };
        let copy = beside.as_deref().unwrap_or(top).join(&name);
        keep_all(folder, items, &copy).map_err(error::writing(&copy))?;
        if !copies.contains(&copy) {
            copies.push(copy);
        }
    }
    Ok(advice::preserved(containerd, &copies))
}

/// `items` are in `folder`. Each gets its name in the copy only when it is whole.
fn keep_all(folder: &Path, items: &[AtRisk], copy: &Path) -> io::Result<()> {
    const PARTIAL: &[u8] = b"partial";
    let from = links::open_directory(folder)?;
    let to: OwnedFd =
        quarantine::open_or_create(&copy.join(items[0].in_copy.parent().unwrap_or(Path::new(""))))?;
    for item in items {
        let [old, new] = [&item.path, &item.in_copy]
            .map(|path| path.file_name().unwrap_or_default().as_encoded_bytes());
        if Inode::at(&to, new)?.is_some() {
            continue;
        }
        write::remove_tree(to.as_fd(), PARTIAL)?;
        // containerd writes into a database, so that is copied.
        let keep = if item.is_database { write::copy_tree } else { link_tree };
        match keep(from.as_fd(), old, to.as_fd(), PARTIAL) {
            // No link leads out of a btrfs subvolume.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::XDEV) => {
                write::remove_tree(to.as_fd(), PARTIAL)?;
                fs::renameat(&from, old, &to, new)?;
            }
            // A running daemon has removed it meanwhile.
            Ok(()) if Inode::at(&to, PARTIAL)?.is_none() => {}
            Ok(()) => fs::renameat(&to, PARTIAL, &to, new)?,
            Err(error) => return Err(error),
        }
    }
    Ok(fs::syncfs(&to)?)
}

/// Like `cp -al`.
fn link_tree(
    from: BorrowedFd<'_>,
    name: &[u8],
    to: BorrowedFd<'_>,
    new_name: &[u8],
) -> io::Result<()> {
    let Some(inode) = Inode::at(from, name)? else { return Ok(()) };
    if inode.kind != Kind::Directory {
        return match fs::linkat(from, name, to, new_name, AtFlags::empty()) {
            // The kernel lets a user link only some kinds of another's files.
            Err(Errno::PERM | Errno::MLINK) => write::copy_tree(from, name, to, new_name),
            linked => Ok(linked?),
        };
    }
    let source = write::open_directory(from, name)?;
    let copy = write::create_directory(to, new_name)?;
    for child in disk::names(&source)? {
        link_tree(source.as_fd(), &child, copy.as_fd(), &child)?;
    }
    let xattrs = disk::xattrs(&source)?;
    write::set_metadata(&copy, &Meta { mode: inode.mode, uid: inode.uid, gid: inode.gid, xattrs })
}
