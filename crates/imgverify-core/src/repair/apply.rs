//! Carries work out: stage and prove everything, then swap one thing at a time.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    ops::Range,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FlockOperation},
    io::Errno,
};

use super::{
    Advice, advice, mend,
    plan::{BlobJob, Work},
    quarantine::{Provenance, Quarantine},
    running,
    stage::{self, Staging},
    write,
};
use crate::{
    Error, Result, Run, error,
    layer::meta::{Kind, Meta},
    node::{
        containerd::Containerd,
        containerd::content,
        disk::{self, Inode},
        settings::Settings,
    },
    report::Container,
};

#[derive(Default)]
pub(super) struct Done {
    /// Steps that were left out, because they were not permitted, or a container has started on
    /// their layer since the plan.
    pub(super) skipped: Vec<Range<usize>>,
    pub(super) advice: Vec<Advice>,
    pub(super) quarantine: Option<PathBuf>,
    pub(super) recreate: Vec<Container>,
}

pub(super) fn apply(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    work: &Work,
) -> Result<Done> {
    // The kernel drops the lock when the process ends, however it ends. containerd never takes it.
    let lock = File::open(&containerd.root).map_err(error::reading(&containerd.root))?;
    fs::flock(&lock, FlockOperation::NonBlockingLockExclusive).map_err(|errno| match errno {
        Errno::WOULDBLOCK => Error::RepairRunning { root: containerd.root.clone() },
        errno => error::writing(&containerd.root)(errno),
    })?;
    let mut quarantine = Quarantine::new(quarantine_folder(containerd, settings, work)?);
    for home in work.homes.iter().filter(|home| home.exists()) {
        Staging::clear(home).map_err(error::writing(home))?;
    }

    let mut stagings = BTreeMap::new();
    for job in &work.snapshots {
        if !stagings.contains_key(&job.home) {
            stagings.insert(&job.home, Staging::new(&job.home)?);
        }
    }
    let jobs: Vec<_> = work.snapshots.iter().map(|job| (job, &stagings[&job.home])).collect();
    stage::bodies(containerd, settings, run, &jobs)?;
    if !work.blobs.is_empty() {
        let home = containerd.root.join(content::FOLDER);
        write::private_directory(&lock, content::FOLDER.as_bytes())
            .map_err(error::writing(&home))?;
        let staging = Staging::new(&home)?;
        stage::blobs(containerd, settings, run, &work.blobs, &staging)?;
        work.blobs
            .iter()
            .try_for_each(|job| replace_blob(&containerd.root, job, &staging, &mut quarantine))?;
    }

    let running = running::among(containerd, work.snapshots.iter().flat_map(|job| &job.tenants))?;
    let mut done = Done::default();
    for (job, staging) in jobs {
        let users = running.of(&job.tenants);
        if users.is_empty() || settings.force {
            mend::snapshot(run, job, staging, &mut quarantine, &mut done)?;
            done.recreate.extend(users);
        } else {
            done.skipped.push(job.steps.clone());
            done.advice.push(advice::in_use(job.layer, &users));
        }
    }
    done.recreate.sort();
    done.recreate.dedup();
    done.quarantine = quarantine.folder().map(PathBuf::from);
    Ok(done)
}

fn quarantine_folder(containerd: &Containerd, settings: &Settings, work: &Work) -> Result<PathBuf> {
    let Some(chosen) = &settings.quarantine else {
        return Ok(containerd.root.join("imgverify-quarantine"));
    };
    let chosen = std::path::absolute(chosen).map_err(error::writing(chosen))?;
    let inside = |home: &PathBuf| {
        chosen.ancestors().any(|folder| crate::node::host::process::same_file(folder, home))
    };
    match work.homes.iter().any(inside) {
        true => Err(error::input(
            chosen.display(),
            "containerd deletes what it does not know there; choose a quarantine outside its snapshots and blobs",
        )),
        false => Ok(chosen),
    }
}

/// Keeps what is at `name`, if anything, and says whether it is still there.
pub(super) fn displace(
    quarantine: &mut Quarantine,
    parent: &OwnedFd,
    name: &[u8],
    provenance: &Provenance,
) -> Result<bool> {
    let Some(old) = Inode::at(parent, name).map_err(error::writing(&provenance.location))? else {
        return Ok(false);
    };
    quarantine.keep(parent, name, &old, provenance).map(|()| old.kind != Kind::Directory)
}

/// Puts `staged` at `name` in one step, and makes that last.
pub(super) fn swap_in(
    quarantine: &mut Quarantine,
    staging: &Staging,
    staged: &[u8],
    parent: &OwnedFd,
    name: &[u8],
    provenance: &Provenance,
) -> Result<()> {
    let occupied = displace(quarantine, parent, name, provenance)?;
    let swap = || {
        match fs::renameat(&staging.folder, staged, parent, name) {
            // A directory cannot be renamed over anything else.
            Err(Errno::NOTDIR) if occupied => match fs::renameat_with(
                &staging.folder,
                staged,
                parent,
                name,
                fs::RenameFlags::EXCHANGE,
            ) {
                Err(Errno::INVAL) => fs::unlinkat(parent, name, AtFlags::empty())
                    .and_then(|()| fs::renameat(&staging.folder, staged, parent, name)),
                exchanged => exchanged,
            },
            renamed => renamed,
        }?;
        // After an exchange, or a rename onto another name of the same file, something is still there.
        write::remove_tree(&staging.folder, staged)?;
        Ok::<_, io::Error>(fs::fsync(parent)?)
    };
    swap().map_err(error::writing(&provenance.location))
}

fn replace_blob(
    root: &Path,
    job: &BlobJob,
    staging: &Staging,
    quarantine: &mut Quarantine,
) -> Result<()> {
    let (path, name) = (content::blob_path(root, job.digest), job.digest.hex());
    let prepare = || {
        let owner = root.join(content::FOLDER).metadata()?;
        let meta = |mode| Meta { mode, uid: owner.uid(), gid: owner.gid(), xattrs: Vec::new() };
        let mut parent = OwnedFd::from(File::open(root.join(content::FOLDER))?);
        for level in [&b"blobs"[..], b"sha256"] {
            let new = Inode::at(&parent, level)?.is_none();
            parent = write::private_directory(&parent, level)?;
            if new {
                write::set_metadata(&parent, &meta(0o755))?;
            }
        }
        let (file, _) = disk::open_file(&staging.folder, name.as_bytes())?;
        write::set_metadata(&file, &meta(0o444))
            .and_then(|()| write::copy_label(&parent, &file))?;
        file.sync_all().map(|()| parent)
    };
    let parent = prepare().map_err(error::writing(&path))?;
    let provenance = Provenance { location: path.display().to_string(), path: None, layer: None };
    swap_in(quarantine, staging, name.as_bytes(), &parent, name.as_bytes(), &provenance)
}
