//! A container's `/` takes its mode from a directory that the snapshotter makes, and not from any
//! layer. A strict umask thus locks users out of an image that is intact.

use std::{path::PathBuf, sync::Arc};

use imgverify_engine::{
    fs::disk::{self, Folder},
    layer::{
        meta::{ACCESS_ACL, AclEntry, DEFAULT_ACL, IMPLICIT_DIRECTORY, Kind},
        program::Program,
    },
    rootfs::view::{Stat, Unreadable, View},
};

use crate::{
    evidence::rootfs::Filesystems,
    inventory::{SnapshotId, SnapshotterId, Table},
    snapshotter::ContainerRoot,
};

/// A container's `/`, and why it is as it is.
#[derive(Clone, Debug)]
pub struct Root {
    pub(crate) stat: Stat,
    pub(crate) cause: RootCause,
}

#[derive(Clone, Debug)]
pub(crate) enum RootCause {
    /// It inherits the default ACL of this `snapshots` folder.
    DefaultAcl(PathBuf),
    /// fuse-overlayfs asks this `snapshots` folder's filesystem for ACLs, and it has none.
    NoAcls(PathBuf),
    /// The snapshotter's process has this umask.
    Umask { snapshotter: SnapshotterId, pid: u32, umask: u32 },
    /// The snapshotter has no process to ask, and its newest container has such a root.
    LikeNewest(SnapshotterId),
    /// It is a copy of the top of the snapshot at this location.
    Copied(String),
    /// A container got it from a umask or a default ACL that no longer applies.
    Past,
}

impl Root {
    pub(crate) fn locks_others_out(&self) -> bool {
        self.stat.meta.mode & 0o001 == 0
    }
}

/// A root directory that keeps nobody out.
pub(crate) fn open_root() -> Stat {
    Stat { kind: Kind::Directory, meta: IMPLICIT_DIRECTORY.clone(), link: Vec::new() }
}

/// A root directory with nothing in it, which is all that a user who is locked out finds.
pub(crate) struct EmptyRoot(pub(crate) Stat);

impl View for EmptyRoot {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        Ok(path.is_empty().then(|| self.0.clone()))
    }

    fn program(&self, _: &[u8]) -> Result<Arc<Program>, Unreadable> {
        Err(Unreadable::new("it is not unpacked"))
    }

    fn text(&self, _: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        Err(Unreadable::new("it is not unpacked"))
    }
}

pub(crate) fn next_roots(filesystems: &Filesystems<'_>) -> Table<SnapshotterId, Option<Root>> {
    filesystems.inventory.snapshotters.map(|id, _| next_root(filesystems, id))
}

/// The root that a new container on `top` would get, if it can be other than the usual one. With
/// no `top`, the image is not unpacked, and the first snapshotter would get it.
pub(crate) fn root_for_image(
    filesystems: &Filesystems<'_>,
    next_roots: &Table<SnapshotterId, Option<Root>>,
    top: Option<SnapshotId>,
) -> Option<Root> {
    let Some(top) = top else { return next_roots.values().first()?.clone() };
    let snapshotter = filesystems.inventory.snapshots[top].snapshotter;
    let reader = filesystems.reader(snapshotter);
    if reader.format.container_root != ContainerRoot::Copied {
        return next_roots[snapshotter].clone();
    }
    let folder = filesystems.files[top].folder()?;
    Some(Root { stat: reader.top(folder).ok()?, cause: RootCause::Copied(folder.locate(b"")?) })
}

fn next_root(filesystems: &Filesystems<'_>, id: SnapshotterId) -> Option<Root> {
    let snapshotter = &filesystems.inventory.snapshotters[id];
    if snapshotter.format.container_root != ContainerRoot::NewDirectory {
        return None;
    }
    // Through FUSE, the failed search for an ACL ends every check for anyone but a file's owner.
    if snapshotter.format.marks.marker_files
        && let Some(folder) = snapshotter.snapshots()
        && let Ok(directory) = Folder::Below(folder.as_path().into(), Vec::new()).open(b"")
        && disk::cannot_hold(directory, ACCESS_ACL)
    {
        let mut stat = open_root();
        stat.meta.mode = 0o700;
        return Some(Root { stat, cause: RootCause::NoAcls(folder) });
    }
    // Where there is a default ACL, the kernel ignores the umask.
    if let Some(folder) = snapshotter.snapshots()
        && let Ok(parent) =
            filesystems.reader(id).top(&Folder::Below(folder.as_path().into(), Vec::new()))
        && let Some(acl) = parent.meta.xattr(DEFAULT_ACL)
    {
        return Some(Root { stat: inheriting(acl)?, cause: RootCause::DefaultAcl(folder) });
    }

    let mut stat = open_root();
    let cause = if let Some(process) = &snapshotter.process
        && let Some(umask) = process.umask()
    {
        stat.meta.mode &= !umask;
        RootCause::Umask { snapshotter: id, pid: process.pid, umask }
    } else {
        let containers = filesystems.inventory.containers.values().iter();
        let newest = containers
            .filter(|container| container.snapshotter == Some(id) && !container.details.remapped)
            .max_by_key(|container| container.details.created)?;
        stat.meta.mode = filesystems.root_of(newest)?.meta.mode;
        RootCause::LikeNewest(id)
    };
    if stat.meta.mode == open_root().meta.mode { None } else { Some(Root { stat, cause }) }
}

/// A new directory in one that has the default ACL `acl`.
fn inheriting(acl: &[u8]) -> Option<Stat> {
    let bits = |tag| Some(AclEntry::all(acl).find(|entry| entry.tag == tag)?.permissions);
    let group = bits(AclEntry::MASK).or(bits(AclEntry::OWNING_GROUP))?;
    let mut stat = open_root();
    stat.meta.mode &= bits(AclEntry::OWNER)? << 6 | group << 3 | bits(AclEntry::OTHER)?;
    stat.meta.xattrs.push((ACCESS_ACL.into(), acl.into()));
    Some(stat)
}
