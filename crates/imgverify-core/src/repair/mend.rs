//! Mends one snapshot, in the form that its snapshotter uses.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    fs::{self, AtFlags, Mode, XattrFlags},
    io::Errno,
};

use super::{
    advice,
    apply::{Done, displace, swap_in},
    plan::SnapshotJob,
    quarantine::{Provenance, Quarantine},
    stage::{self, Staging},
    write,
};
use crate::{
    Error, Result, Run, error,
    layer::{
        listing::{OPAQUE_MARKER, WHITEOUT_PREFIX},
        meta::{ACCESS_ACL, DEFAULT_ACL, IMPLICIT_DIRECTORY, Kind, Meta},
    },
    node::{
        disk::{self, Folder, Inode},
        snapshot::difference::Remedy,
        snapshotter::format::{FUSE_OPAQUE, FUSE_OPAQUE_WHITEOUT, TRUSTED_OPAQUE, USER_OPAQUE},
    },
    path,
    report::ImagePath,
    rootfs::tree::Node,
};

/// The name in a staging folder of the one thing that is about to be swapped in.
const NEXT: &[u8] = b"next";

pub(super) fn snapshot(
    run: &Run,
    job: &SnapshotJob,
    staging: &Staging,
    quarantine: &mut Quarantine,
    done: &mut Done,
) -> Result<()> {
    Mender { job, staging, folder: job.folder.clone(), quarantine }.run(run, done)
}

struct Mender<'a> {
    job: &'a SnapshotJob,
    staging: &'a Staging,
    /// The snapshot's directory or, while it is rebuilt, the new one in the staging folder.
    folder: Folder,
    quarantine: &'a mut Quarantine,
}

impl Mender<'_> {
    fn run(mut self, run: &Run, done: &mut Done) -> Result<()> {
        let job = self.job;
        let new = job.id.to_string();
        if job.rebuild {
            self.start_directory(new.as_bytes()).map_err(error::writing(&self.staging.path))?;
            self.folder = Folder::Below(
                self.staging.path.clone(),
                format!("/{new}{}", if job.format.is_layered() { "/fs" } else { "" }).into(),
            );
        }
        for (step, (path, remedy)) in (job.steps.start..).zip(&job.changes) {
            run.proceed()?;
            match self.change(path, *remedy) {
                // One immutable file is no reason to leave the rest damaged.
                Err(Error::Write { source, .. })
                    if !job.rebuild && Errno::from_io_error(&source) == Some(Errno::PERM) =>
                {
                    self.failed(path, write::remove_tree(&self.staging.folder, NEXT))?;
                    done.skipped.push(step..step + 1);
                    done.advice
                        .push(advice::not_permitted(self.provenance(path).location.as_ref()));
                }
                changed => changed?,
            }
        }
        if !job.rebuild {
            return Ok(());
        }
        // One sync for the whole tree, and then one rename: it is never seen half built.
        let snapshots = job.home.join("snapshots");
        let parent = fs::syncfs(&self.staging.folder)
            .map_err(Into::into)
            .and_then(|()| write::private_directory(File::open(&job.home)?, b"snapshots"));
        let parent = parent.map_err(error::writing(&snapshots))?;
        let provenance = Provenance {
            location: snapshots.join(&new).display().to_string(),
            path: None,
            layer: Some(job.layer),
        };
        // Another repair may have rebuilt it since the plan, and by now it may be mounted.
        if job.folder.open(b"").is_ok() {
            return Ok(());
        }
        swap_in(self.quarantine, self.staging, new.as_bytes(), &parent, new.as_bytes(), &provenance)
    }

    /// The empty directories of a snapshot, as its snapshotter makes them.
    fn start_directory(&self, name: &[u8]) -> io::Result<()> {
        let top = write::private_directory(&self.staging.folder, name)?;
        let snapshots =
            File::open(self.job.home.join("snapshots")).or_else(|_| File::open(&self.job.home))?;
        write::copy_label(snapshots, &top)?;
        let own = |mode| self.on_disk(&Meta { mode, ..IMPLICIT_DIRECTORY.clone() });
        if !self.job.format.is_layered() {
            return write::set_metadata(top, &own(0o755)?);
        }
        write::set_metadata(write::private_directory(&top, b"fs")?, &own(0o755)?)?;
        write::set_metadata(write::private_directory(&top, b"work")?, &own(0o711)?)?;
        write::set_metadata(top, &own(0o700)?)
    }

    fn on_disk(&self, meta: &Meta) -> io::Result<Meta> {
        self.job
            .idmap
            .outward(meta)
            .ok_or_else(|| io::Error::other("its owner has no id on this machine"))
    }

    /// The metadata of `node`, with what the kernel hands down to it from `parent` during an unpacking.
    fn handed_down(&self, path: &[u8], node: &Node, parent: &OwnedFd) -> io::Result<Meta> {
        let tree = &self.job.tree;
        let (mut meta, above) = (tree.meta(node).clone(), tree.node(path::split(path).0));
        let setgid =
            above.as_ref().map(|above| tree.meta(above)).filter(|above| above.mode & 0o2000 != 0);
        if let (None, Some(above)) = (node.entry(), setgid) {
            meta.gid = above.gid;
        }
        let mut meta = self.on_disk(&meta)?;
        // A default ACL does not reach what was there before it.
        let later = node.entry().is_none_or(|own| above.as_ref().and_then(Node::entry) < Some(own));
        if let Some(acl) = disk::xattr(parent, DEFAULT_ACL)?.filter(|_| later) {
            for name in [ACCESS_ACL].into_iter().chain(node.as_directory().map(|_| DEFAULT_ACL)) {
                if meta.xattr(name).is_none() {
                    meta.xattrs.push((name.into(), acl.clone()));
                }
            }
            meta.xattrs.sort();
        }
        Ok(meta)
    }

    fn provenance(&self, path: &[u8]) -> Provenance {
        Provenance {
            location: self.job.folder.locate(path).unwrap_or_default(),
            path: Some(ImagePath::new(path)),
            layer: Some(self.job.layer),
        }
    }

    fn failed<T>(&self, path: &[u8], result: io::Result<T>) -> Result<T> {
        result.map_err(|source| error::writing(self.provenance(path).location)(source))
    }

    /// Opens the directory at `path`, first making those on the way that only lower layers have.
    fn directory(&mut self, path: &[u8]) -> Result<OwnedFd> {
        match self.folder.open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_empty() => {
                self.change(path, Remedy::Restore)?
            }
            opened => return self.failed(path, opened),
        }
        self.failed(path, self.folder.open(path))
    }

    fn change(&mut self, path: &[u8], remedy: Remedy) -> Result<()> {
        let (parent, name) = path::split(path);
        let (parent, provenance) = (self.directory(parent)?, self.provenance(path));
        let current = self.failed(path, Inode::at(&parent, name))?;
        let expected = self.job.tree.node(path);
        match (remedy, &expected) {
            (Remedy::Restore, Some(Node::Directory(_)))
                if current.is_some_and(|inode| inode.kind == Kind::Directory) => {}
            (Remedy::Restore, Some(node)) => {
                self.failed(path, self.stage_node(path, node, &parent))?;
                swap_in(self.quarantine, self.staging, NEXT, &parent, name, &provenance)?;
            }
            (Remedy::Hide, _) => return self.hide(path, &parent),
            (Remedy::Remove, _) => self.remove(path, &parent, name)?,
            (Remedy::SetMetadata, Some(node)) => {
                let inode = self.failed(
                    path,
                    current
                        .filter(|inode| inode.kind == self.job.tree.kind(node))
                        .ok_or(io::ErrorKind::NotFound.into()),
                )?;
                self.quarantine.note(&parent, name, &inode, &provenance)?;
                let file = self.failed(path, disk::open_seen(&parent, name, &inode))?;
                let set = self
                    .handed_down(path, node, &parent)
                    .and_then(|meta| write::set_metadata(&file, &meta));
                return self.failed(path, set.and_then(|()| file.sync_all()));
            }
            (Remedy::SetOpaque, _) => {
                let directory = self.directory(path)?;
                return self.failed(path, self.set_opaque(&directory));
            }
            (Remedy::ClearOpaque, _) => return self.clear_opaque(path, &parent, current),
            (Remedy::Restore | Remedy::SetMetadata, None) => return Ok(()),
        }
        // The other form of whiteout would still hide the name.
        if self.job.format.marks.marker_files {
            self.remove(path, &parent, &[WHITEOUT_PREFIX, name].concat())
        } else {
            Ok(())
        }
    }

    fn remove(&mut self, path: &[u8], parent: &OwnedFd, name: &[u8]) -> Result<()> {
        let provenance = self.provenance(&path::join(path::split(path).0, name));
        let occupied = displace(self.quarantine, parent, name, &provenance)?;
        let removed = if occupied { fs::unlinkat(parent, name, AtFlags::empty()) } else { Ok(()) };
        self.failed(
            path,
            removed
                .and_then(|()| if self.job.rebuild { Ok(()) } else { fs::fsync(parent) })
                .map_err(Into::into),
        )
    }

    /// Makes `node` in the staging folder, under the name [`NEXT`].
    fn stage_node(&self, path: &[u8], node: &Node, parent: &OwnedFd) -> io::Result<()> {
        let (staging, tree) = (&self.staging.folder, &self.job.tree);
        let meta = self.handed_down(path, node, parent)?;
        let file = match (node, self.job.body(path)) {
            (_, Some(body)) => {
                // Every name of the file is linked to the one staged copy.
                let staged = stage::body_name(self.job.id, body);
                fs::linkat(staging, &staged[..], staging, NEXT, AtFlags::empty())?;
                disk::open_file(staging, NEXT)?.0
            }
            (Node::Directory(_), _) => write::private_directory(staging, NEXT)?.into(),
            (Node::Leaf { inode, .. }, _) => {
                let entry = tree.entry(*inode);
                return write::create_special(
                    staging,
                    NEXT,
                    tree.kind(node),
                    entry.link,
                    entry.size,
                    &meta,
                );
            }
        };
        write::set_metadata(&file, &meta).and_then(|()| write::copy_label(parent, &file))?;
        if self.job.rebuild { Ok(()) } else { file.sync_all() }
    }

    fn hide(&mut self, path: &[u8], parent: &OwnedFd) -> Result<()> {
        let name = path::split(path).1;
        let meta =
            self.failed(path, self.on_disk(&Meta { mode: 0, ..IMPLICIT_DIRECTORY.clone() }))?;
        let provenance = self.provenance(path);
        match write::create_special(&self.staging.folder, NEXT, Kind::CharDevice, b"", 0, &meta) {
            // Before Linux 5.8 a user namespace may not make the device, and fuse-overlayfs has a file for that.
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied
                    && self.job.format.marks.marker_files =>
            {
                self.failed(path, self.marker(parent, &[WHITEOUT_PREFIX, name].concat()))?;
                self.remove(path, parent, name)
            }
            made => self.failed(path, made).and_then(|()| {
                swap_in(self.quarantine, self.staging, NEXT, parent, name, &provenance)
            }),
        }
    }

    /// One of the empty files by which fuse-overlayfs marks things.
    fn marker(&self, directory: impl AsFd, name: &[u8]) -> io::Result<()> {
        match write::create_file(&directory, name) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            file => write::set_metadata(
                file?,
                &self.on_disk(&Meta { mode: Mode::RWXU.bits(), ..IMPLICIT_DIRECTORY.clone() })?,
            ),
        }
    }

    fn set_opaque(&self, directory: &OwnedFd) -> io::Result<()> {
        fs::fsetxattr(
            directory,
            if self.job.rootless { FUSE_OPAQUE } else { TRUSTED_OPAQUE },
            b"y",
            XattrFlags::empty(),
        )?;
        if self.job.format.marks.marker_files {
            self.marker(directory, OPAQUE_MARKER)?;
        }
        if self.job.format.marks.marker_files && self.job.rebuild {
            // containerd counted these inodes, and without them the snapshot would read as shrunk.
            let meta = self.on_disk(&Meta { mode: 0, ..IMPLICIT_DIRECTORY.clone() })?;
            match write::create_special(
                directory,
                FUSE_OPAQUE_WHITEOUT,
                Kind::CharDevice,
                b"",
                0,
                &meta,
            ) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                made => made?,
            }
        }
        Ok(if self.job.rebuild { Ok(()) } else { fs::fsync(directory) }?)
    }

    fn clear_opaque(
        &mut self,
        path: &[u8],
        parent: &OwnedFd,
        current: Option<Inode>,
    ) -> Result<()> {
        let directory = self.directory(path)?;
        let provenance = self.provenance(path);
        current.map_or(Ok(()), |inode| {
            self.quarantine.note(parent, path::split(path).1, &inode, &provenance)
        })?;
        if self.job.format.marks.marker_files {
            self.remove(&path::join(path, OPAQUE_MARKER), &directory, OPAQUE_MARKER)?;
        }
        let cleared = [TRUSTED_OPAQUE, USER_OPAQUE, FUSE_OPAQUE]
            .into_iter()
            .try_for_each(|mark| write::remove_xattr(&directory, mark));
        self.failed(path, cleared.and_then(|()| Ok(fs::fsync(&directory)?)))
    }
}
