//! Makes single files, directories and marks as containerd would have made them in an unpacking.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use imgverify_core::snapshotter::format::{FUSE_OPAQUE, FUSE_OPAQUE_WHITEOUT, TRUSTED_OPAQUE};
use imgverify_engine::{
    fs::{disk, path},
    layer::{
        listing::OPAQUE_MARKER,
        meta::{ACCESS_ACL, DEFAULT_ACL, IMPLICIT_DIRECTORY, Kind, Meta},
    },
    rootfs::tree::Node,
};
use rustix::fs::{self, AtFlags, XattrFlags};

use super::write;
use crate::{
    plan::work::SnapshotJob,
    staging::{Staging, fill},
};

const SETGID: u32 = 0o2000;

/// Makes the directories of a snapshot as `name` in the staging folder, and opens the one for its files.
pub(crate) fn empty_snapshot(
    job: &SnapshotJob,
    staging: &Staging,
    name: &[u8],
    snapshots: BorrowedFd<'_>,
) -> io::Result<OwnedFd> {
    let top = write::create_directory(&staging.folder, name)?;
    write::copy_label(snapshots, &top)?;
    if !job.site.format.is_layered() {
        write::set_metadata(&top, &owned_by_daemon(job, 0o755)?)?;
        return Ok(top);
    }
    let files = write::create_directory(&top, b"fs")?;
    let work = write::create_directory(&top, b"work")?;
    for (directory, mode) in [(&files, 0o755), (&work, 0o711), (&top, 0o700)] {
        write::copy_label(snapshots, directory)?;
        write::set_metadata(directory, &owned_by_daemon(job, mode)?)?;
    }
    Ok(files)
}

/// Makes `node` as `name` in the staging folder, ready to be renamed to `path` in `parent`.
/// Gives a regular file or a directory back, for syncing.
pub(crate) fn node(
    job: &SnapshotJob,
    staging: &Staging,
    name: &[u8],
    path: &[u8],
    node: &Node,
    parent: BorrowedFd<'_>,
) -> io::Result<Option<File>> {
    let folder = staging.folder.as_fd();
    let meta = metadata(job, path, node, parent)?;
    let file = match node {
        Node::Directory(_) => write::create_directory(folder, name)?.into(),
        Node::Leaf { inode, .. } if job.tree.kind(node) == Kind::File => {
            // Every name of the file is linked to the one staged copy.
            let body = fill::body_name(job, *inode);
            if body != name {
                fs::linkat(folder, &body[..], folder, name, AtFlags::empty())?;
            }
            write::open_staged(folder, name)?
        }
        Node::Leaf { inode, .. } => {
            let entry = job.tree.entry(*inode);
            write::create_special(
                folder,
                name,
                job.tree.kind(node),
                entry.link,
                entry.size,
                &meta,
            )?;
            write::copy_label_to_special(parent, folder, name)?;
            return Ok(None);
        }
    };
    write::set_metadata(&file, &meta)?;
    write::copy_label(parent, &file)?;
    Ok(Some(file))
}

/// The metadata of `node` on disk, with what the kernel hands down to it from `parent`.
pub(crate) fn metadata(
    job: &SnapshotJob,
    path: &[u8],
    node: &Node,
    parent: BorrowedFd<'_>,
) -> io::Result<Meta> {
    let mut meta = job.tree.meta(node).clone();
    let parent_node = job.tree.node(path::split(path).0);
    let is_implicit = node.entry().is_none();
    if is_implicit
        && let Some(parent_node) = &parent_node
        && job.tree.meta(parent_node).mode & SETGID != 0
    {
        meta.gid = job.tree.meta(parent_node).gid;
    }
    let mut meta = on_disk(job, &meta)?;

    // A default ACL does not reach what was there before it.
    let made_after_parent =
        is_implicit || parent_node.as_ref().and_then(Node::entry) < node.entry();
    if made_after_parent && let Some(acl) = disk::xattr(parent, DEFAULT_ACL)? {
        let inherited = match node {
            Node::Directory(_) => &[ACCESS_ACL, DEFAULT_ACL][..],
            Node::Leaf { .. } => &[ACCESS_ACL],
        };
        for name in inherited {
            if meta.xattr(name).is_none() {
                meta.xattrs.push(((*name).into(), acl.clone()));
            }
        }
        meta.xattrs.sort();
    }
    Ok(meta)
}

/// Makes a 0:0 device as `name` in `directory`, ready to be renamed into `destination`.
pub(crate) fn whiteout(
    job: &SnapshotJob,
    directory: BorrowedFd<'_>,
    name: &[u8],
    destination: BorrowedFd<'_>,
) -> io::Result<()> {
    write::create_special(directory, name, Kind::CharDevice, b"", 0, &owned_by_daemon(job, 0)?)?;
    write::copy_label_to_special(destination, directory, name)
}

/// Makes one of the empty files by which fuse-overlayfs marks things.
pub(crate) fn marker_file(
    job: &SnapshotJob,
    directory: BorrowedFd<'_>,
    name: &[u8],
) -> io::Result<()> {
    match write::create_file(directory, name) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => write::set_metadata(created?, &owned_by_daemon(job, 0o700)?),
    }
}

pub(crate) fn mark_opaque(job: &SnapshotJob, directory: BorrowedFd<'_>) -> io::Result<()> {
    let xattr = if job.site.rootless { FUSE_OPAQUE } else { TRUSTED_OPAQUE };
    fs::fsetxattr(directory, xattr, b"y", XattrFlags::empty())?;
    if !job.site.format.marks.marker_files {
        return Ok(());
    }
    marker_file(job, directory, OPAQUE_MARKER)?;
    if !job.rebuild {
        return Ok(());
    }
    // containerd counted this inode, and without it the snapshot would read as shrunk.
    match whiteout(job, directory, FUSE_OPAQUE_WHITEOUT, directory) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        made => made,
    }
}

fn owned_by_daemon(job: &SnapshotJob, mode: u32) -> io::Result<Meta> {
    on_disk(job, &Meta { mode, ..IMPLICIT_DIRECTORY.clone() })
}

fn on_disk(job: &SnapshotJob, meta: &Meta) -> io::Result<Meta> {
    job.site
        .idmap
        .outward(meta)
        .ok_or_else(|| io::Error::other("its owner has no id on this machine"))
}
