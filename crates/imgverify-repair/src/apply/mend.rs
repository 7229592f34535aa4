//! Makes the planned changes in one snapshot, in the form that its snapshotter uses.

use std::{
    collections::HashSet,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use imgverify_core::{
    diff::difference::Remedy,
    snapshotter::format::{FUSE_OPAQUE, TRUSTED_OPAQUE, USER_OPAQUE},
};
use imgverify_engine::{
    Error, Result, Run,
    fs::{
        disk::{self, Folder, Inode, LastDirectory},
        path,
    },
    layer::{
        listing::{OPAQUE_MARKER, WHITEOUT_PREFIX},
        meta::Kind,
    },
    report::ImagePath,
    rootfs::tree::{EntryId, Node},
    run::{error, parallel},
};
use rustix::{
    fs::{self, AtFlags},
    io::Errno,
};

use super::{
    batch::{self, BATCH_SIZE, LastStep, Waiting},
    folders, prepare, write,
};
use crate::{
    plan::{links_of, work::SnapshotJob},
    quarantine::{Provenance, Quarantine},
    staging::{Staging, fill},
};

/// Past this many changes, syncing the whole filesystem for a batch of files beats syncing each.
const FEW_CHANGES: usize = 16;

/// What became of one planned change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    NotDone,
    Done,
    /// The kernel refused it, as for an immutable file.
    NotPermitted,
}

/// Makes the changes of `job`. Even if it fails, `statuses` then says what became of each.
pub(crate) fn snapshot(
    run: &Run,
    job: &SnapshotJob,
    staging: &Staging,
    quarantine: &mut Quarantine,
    statuses: &mut [Status],
) -> Result<()> {
    let mut mender = Mender {
        job,
        staging,
        folder: job.folder.clone(),
        last_directory: LastDirectory::default(),
        linked_bodies: job.linked_bodies(),
        quarantine,
        statuses,
        syncs_each: !job.rebuild && job.changes.len() <= FEW_CHANGES,
        started: 0,
        refused: None,
        batch: Vec::new(),
        staged_count: 0,
        check_mounts: job.checks_mounts(),
    };
    if job.rebuild {
        return mender.rebuild(run);
    }
    let made = mender.make_changes(run);
    let finished = mender.finish_batch();
    let synced = if mender.syncs_each { Ok(()) } else { staging.sync_filesystem() };
    made.and(finished).and(synced)
}

struct Mender<'a> {
    job: &'a SnapshotJob,
    staging: &'a Staging,
    /// The snapshot's directory or, while it is rebuilt, the new one in the staging folder.
    folder: Folder,
    last_directory: LastDirectory,
    linked_bodies: HashSet<EntryId>,
    quarantine: &'a mut Quarantine,
    statuses: &'a mut [Status],
    /// Otherwise the changes are synced together, after the last.
    syncs_each: bool,
    /// How many of the changes have been started.
    started: usize,
    /// A path that could not be restored, below which nothing can be either.
    refused: Option<&'a [u8]>,
    batch: Vec<Waiting>,
    staged_count: u64,
    check_mounts: bool,
}

impl Mender<'_> {
    /// Builds the whole snapshot in the staging folder, and then moves it in with one rename.
    fn rebuild(&mut self, run: &Run) -> Result<()> {
        let job = self.job;
        let name = job.id.to_string();
        let snapshots_path = job.site.home.join("snapshots");
        let snapshots = folders::open_or_restore(&snapshots_path, 0o700, self.quarantine)?;
        let top = prepare::empty_snapshot(job, self.staging, name.as_bytes(), snapshots.as_fd());
        self.folder = Folder::Detached(Arc::new(top.map_err(error::writing(&self.staging.path))?));
        for (path, remedy) in &job.changes {
            run.proceed()?;
            let parent = self.directory(path::split(path).0)?;
            self.change(path, *remedy, parent.as_fd())?;
        }
        self.staging.sync_filesystem()?;
        let provenance =
            Provenance { layer: Some(job.layer), ..Provenance::at(&snapshots_path.join(&name)) };
        let name = name.as_bytes();
        self.staging.replace(name, snapshots.as_fd(), name, self.quarantine, &provenance)?;
        self.statuses.fill(Status::Done);
        Ok(())
    }

    /// Leaves the last batch unfinished. Each of the others is moved in while the next is prepared.
    fn make_changes(&mut self, run: &Run) -> Result<()> {
        let (job, staging) = (self.job, self.staging);
        self.fill_batch(run)?;
        while self.started < job.changes.len() {
            let mut batch = std::mem::take(&mut self.batch);
            self.quarantine.sync()?;
            let move_in = || batch::move_in(job, staging, &mut batch);
            let (moved, filled) = parallel::both(run, move_in, || self.fill_batch(run))?;
            if let Err(error) = self.finish_changes(&batch, moved) {
                // The quarantine may have lost the lines of the next batch.
                self.batch.clear();
                return Err(error);
            }
            filled?;
        }
        Ok(())
    }

    /// Starts changes until the batch is full. Those to one path stay together.
    fn fill_batch(&mut self, run: &Run) -> Result<()> {
        let changes = &self.job.changes;
        while let Some((path, remedy)) = changes.get(self.started) {
            let index = self.started;
            if self.batch.len() >= BATCH_SIZE && changes[index - 1].0 != *path {
                break;
            }
            run.proceed()?;
            self.started += 1;
            if self.refused.is_some_and(|above| **path != *above && path::within(path, above)) {
                self.statuses[index] = Status::NotPermitted;
                continue;
            }
            let status = status_of(self.start_change(index))?;
            self.statuses[index] = status;
            if *remedy == Remedy::Restore && status == Status::NotPermitted {
                self.refused = Some(path);
            }
        }
        Ok(())
    }

    /// Makes a change, or adds it to the batch.
    fn start_change(&mut self, index: usize) -> Result<Status> {
        let job = self.job;
        let (path, remedy) = &job.changes[index];
        // The changes to one path must keep their order.
        if self.batch.last().is_some_and(|last| job.changes[last.index].0 == *path) {
            self.finish_batch()?;
        }
        let (parent, name) = path::split(path);
        let parent = self.directory(parent)?;
        let parent = parent.as_fd();
        let current = self.at(path, Inode::at(parent, name))?;
        // What is below a directory depends on it.
        let can_wait =
            !self.syncs_each && current.is_none_or(|inode| inode.kind != Kind::Directory);
        let step = match (remedy, job.tree.node(path)) {
            (Remedy::Restore, Some(leaf @ Node::Leaf { .. })) if can_wait => {
                let staged = self.staged_name(&leaf);
                self.at(path, prepare::node(job, self.staging, &staged, path, &leaf, parent))?;
                self.quarantine.keep_seen(parent, name, current, &self.provenance(path))?;
                LastStep::MoveIn(staged)
            }
            (Remedy::Remove, None | Some(Node::Leaf { .. })) if can_wait && current.is_some() => {
                self.quarantine.keep_seen(parent, name, current, &self.provenance(path))?;
                LastStep::Unlink
            }
            (Remedy::SetMetadata, Some(_)) if can_wait => {
                self.note_metadata(path, parent)?;
                LastStep::SetMetadata
            }
            _ => return self.change(path, *remedy, parent).map(|()| Status::Done),
        };
        self.batch.push(Waiting { index, step });
        Ok(Status::NotDone)
    }

    fn finish_batch(&mut self) -> Result<()> {
        let mut batch = std::mem::take(&mut self.batch);
        if batch.is_empty() {
            return Ok(());
        }
        self.quarantine.sync()?;
        let moved = batch::move_in(self.job, self.staging, &mut batch);
        self.finish_changes(&batch, moved)
    }

    /// Takes the steps that [`batch::move_in`] leaves. `moved` is how that ended.
    fn finish_changes(&mut self, batch: &[Waiting], moved: Result<()>) -> Result<()> {
        for waiting in batch {
            // A marker file may still hide what was moved in.
            if let LastStep::Moved(status) = waiting.step
                && !self.job.site.format.marks.marker_files
            {
                self.statuses[waiting.index] = status;
            }
        }
        moved?;
        self.last_directory = LastDirectory::default();
        for waiting in batch {
            self.statuses[waiting.index] = status_of(self.finish_change(waiting))?;
        }
        Ok(())
    }

    fn finish_change(&mut self, Waiting { index, step }: &Waiting) -> Result<Status> {
        let job = self.job;
        let path = &job.changes[*index].0;
        let parent = self.directory(path::split(path).0)?;
        let parent = parent.as_fd();
        match step {
            LastStep::MoveIn(_) => return Ok(Status::NotDone),
            LastStep::Moved(Status::Done) => {}
            LastStep::Moved(status) => return Ok(*status),
            LastStep::Unlink => self.unlink(path, parent)?,
            LastStep::SetMetadata => return self.set_metadata(path, parent).map(|()| Status::Done),
        }
        self.remove_whiteout_file(path, parent)?;
        Ok(Status::Done)
    }

    /// Makes one change at once.
    fn change(&mut self, path: &[u8], remedy: Remedy, parent: BorrowedFd<'_>) -> Result<()> {
        let job = self.job;
        match (remedy, job.tree.node(path)) {
            (Remedy::Restore, Some(node)) => {
                self.restore(path, &node, parent)?;
                self.remove_whiteout_file(path, parent)
            }
            (Remedy::Remove, _) => {
                self.remove(path, parent)?;
                self.remove_whiteout_file(path, parent)
            }
            (Remedy::Hide, _) => self.hide(path, parent),
            (Remedy::SetMetadata, Some(_)) => {
                self.note_metadata(path, parent)?;
                self.quarantine.sync()?;
                self.set_metadata(path, parent)
            }
            (Remedy::SetOpaque, _) => {
                let directory = self.directory(path)?;
                self.at(path, prepare::mark_opaque(job, directory.as_fd()))?;
                self.sync(path, directory)
            }
            (Remedy::ClearOpaque, _) => self.clear_opaque(path, parent),
            (Remedy::Restore | Remedy::SetMetadata, None) => Ok(()),
        }
    }

    fn restore(&mut self, path: &[u8], node: &Node, parent: BorrowedFd<'_>) -> Result<()> {
        let current = self.at(path, Inode::at(parent, path::split(path).1))?;
        let is_directory = current.is_some_and(|inode| inode.kind == Kind::Directory);
        if is_directory && node.as_directory().is_some() {
            return Ok(());
        }
        let staged = self.staged_name(node);
        let file = prepare::node(self.job, self.staging, &staged, path, node, parent);
        // A snapshot that is being rebuilt is synced as a whole, before it is moved in.
        if let Some(file) = self.at(path, file)?
            && !self.job.rebuild
        {
            self.at(path, file.sync_all())?;
        }
        self.replace(path, &staged, parent)
    }

    fn replace(&mut self, path: &[u8], staged: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        let name = path::split(path).1;
        if self.job.rebuild {
            return self.at(path, self.staging.rename(staged, parent, name));
        }
        let provenance = self.provenance(path);
        self.staging.replace(staged, parent, name, self.quarantine, &provenance)
    }

    fn remove(&mut self, path: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        let name = path::split(path).1;
        if self.at(path, Inode::at(parent, name))?.is_none() {
            return Ok(());
        }
        self.quarantine.keep(parent, name, &self.provenance(path))?;
        self.quarantine.sync()?;
        self.unlink(path, parent)
    }

    fn unlink(&self, path: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        match fs::unlinkat(parent, path::split(path).1, AtFlags::empty()) {
            // The quarantine takes a directory away by itself.
            Ok(()) | Err(Errno::NOENT) => self.sync(path, parent),
            Err(errno) => self.at(path, Err(errno.into())),
        }
    }

    /// With fuse-overlayfs, a file `.wh.NAME` would still hide the name.
    fn remove_whiteout_file(&mut self, path: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        if !self.job.site.format.marks.marker_files {
            return Ok(());
        }
        let (folder, name) = path::split(path);
        self.remove(&path::join(folder, &[WHITEOUT_PREFIX, name].concat()), parent)
    }

    fn hide(&mut self, path: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        let staged = self.next_name();
        match prepare::whiteout(self.job, self.staging.folder.as_fd(), &staged, parent) {
            Ok(()) => self.replace(path, &staged, parent),
            // Before Linux 5.8 a user namespace may not make the device, and fuse-overlayfs has a file for that.
            Err(error)
                if error.kind() == io::ErrorKind::PermissionDenied
                    && self.job.site.format.marks.marker_files =>
            {
                let marker = [WHITEOUT_PREFIX, path::split(path).1].concat();
                self.at(path, prepare::marker_file(self.job, parent, &marker))?;
                self.remove(path, parent)
            }
            Err(error) => self.at(path, Err(error)),
        }
    }

    fn note_metadata(&mut self, path: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        self.open_for_metadata(path, parent)?;
        self.quarantine.note(parent, path::split(path).1, &self.provenance(path))
    }

    fn set_metadata(&mut self, path: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        let (file, node) = self.open_for_metadata(path, parent)?;
        let meta = self.at(path, prepare::metadata(self.job, path, &node, parent))?;
        self.at(path, write::set_metadata(&file, &meta))?;
        self.sync(path, file)
    }

    /// Fails unless `path` is of the right type, and has no name that its layers do not give it.
    fn open_for_metadata(
        &mut self,
        path: &[u8],
        parent: BorrowedFd<'_>,
    ) -> Result<(Arc<OwnedFd>, Node)> {
        let name = path::split(path).1;
        let (inode, node) =
            match (self.at(path, Inode::at(parent, name))?, self.job.tree.node(path)) {
                (Some(inode), Some(node)) if inode.kind == self.job.tree.kind(&node) => {
                    (inode, node)
                }
                _ => return self.at(path, Err(io::ErrorKind::NotFound.into())),
            };
        let file = if inode.kind == Kind::Directory {
            self.directory(path)?
        } else {
            Arc::new(self.at(path, disk::open_seen(parent, name, &inode))?.into())
        };
        if inode.kind == Kind::File {
            let stat = self.at(path, fs::fstat(&file).map_err(io::Error::from))?;
            let (number, links) = links_of(&stat);
            if links > self.job.own_links.get(&number).copied().unwrap_or(1) {
                return self.at(path, Err(Errno::MLINK.into()));
            }
        }
        Ok((file, node))
    }

    fn clear_opaque(&mut self, path: &[u8], parent: BorrowedFd<'_>) -> Result<()> {
        let directory = self.directory(path)?;
        let name = if path.is_empty() { b"." } else { path::split(path).1 };
        self.quarantine.note(parent, name, &self.provenance(path))?;
        self.quarantine.sync()?;
        if self.job.site.format.marks.marker_files {
            self.remove(&path::join(path, OPAQUE_MARKER), directory.as_fd())?;
        }
        for mark in [TRUSTED_OPAQUE, USER_OPAQUE, FUSE_OPAQUE] {
            self.at(path, write::remove_xattr(&directory, mark))?;
        }
        self.sync(path, directory)
    }

    /// Opens the directory at `path`, first making those on the way that only lower layers have.
    fn directory(&mut self, path: &[u8]) -> Result<Arc<OwnedFd>> {
        let opened = match self.last_directory.open(&self.folder, path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_empty() => {
                let parent = self.directory(path::split(path).0)?;
                self.change(path, Remedy::Restore, parent.as_fd())?;
                self.last_directory.open(&self.folder, path)
            }
            opened => opened,
        };
        let directory = self.at(path, opened)?;
        if self.check_mounts {
            self.at(path, write::require_same_mount(&self.staging.folder, &directory))?;
        }
        Ok(directory)
    }

    /// Syncs a change that has been made.
    fn sync(&self, path: &[u8], file: impl AsFd) -> Result<()> {
        if !self.syncs_each {
            return Ok(());
        }
        self.at(path, fs::fsync(file).map_err(io::Error::from))
    }

    /// The name under which `node` is made ready. The bytes of a file with one name are moved in themselves.
    fn staged_name(&mut self, node: &Node) -> Vec<u8> {
        match node {
            Node::Leaf { inode, .. }
                if self.job.tree.kind(node) == Kind::File
                    && !self.linked_bodies.contains(inode) =>
            {
                fill::body_name(self.job, *inode)
            }
            _ => self.next_name(),
        }
    }

    /// A free name in the staging folder.
    fn next_name(&mut self) -> Vec<u8> {
        self.staged_count += 1;
        format!("next-{}-{}", self.job.id, self.staged_count).into()
    }

    fn provenance(&self, path: &[u8]) -> Provenance {
        Provenance {
            location: self.job.location(path),
            path: Some(ImagePath::new(path)),
            layer: Some(self.job.layer),
        }
    }

    /// Names the snapshot's `path` in an error.
    fn at<T>(&self, path: &[u8], result: io::Result<T>) -> Result<T> {
        result.map_err(|source| error::writing(self.job.location(path))(source))
    }
}

/// One immutable file is no reason to leave the rest damaged.
pub(super) fn status_of(result: Result<Status>) -> Result<Status> {
    match result {
        Err(Error::Write { source, .. }) if Errno::from_io_error(&source) == Some(Errno::PERM) => {
            Ok(Status::NotPermitted)
        }
        // The file has got another name since the plan. The next repair replaces it.
        Err(Error::Write { source, .. }) if Errno::from_io_error(&source) == Some(Errno::MLINK) => {
            Ok(Status::NotDone)
        }
        other => other,
    }
}
