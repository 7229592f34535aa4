//! Carries work out: stages and proves everything, and then replaces one thing at a time.

mod batch;
pub(crate) mod folders;
pub(crate) mod in_use;
pub(crate) mod lock;
mod mend;
mod prepare;
pub(crate) mod repairer;
pub(crate) mod write;

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use imgverify_core::{
    containerd::{Containerd, content},
    evidence::blobs::Blobs,
    settings::Settings,
};
use imgverify_engine::{
    Result, Run,
    fs::disk::{self, Inode, links},
    layer::meta::Meta,
    report::{Container, repair::Advice},
    run::{error, parallel},
};

use self::{in_use::InUse, mend::Status};
use crate::{
    plan::{
        advice,
        work::{BlobJob, SnapshotJob, Work},
    },
    quarantine::{
        self, Provenance, Quarantine,
        unattended::{Key, Record},
    },
    staging::{Staging, fill},
};

/// The pause between two syncs while many files are staged.
const SYNC_PAUSE: Duration = Duration::from_millis(200);

/// What has been done so far.
#[derive(Default)]
pub(crate) struct Progress {
    /// How many of the work's removals.
    pub(crate) removals: usize,
    /// For each blob of the work.
    pub(crate) blobs: Vec<Status>,
    /// For each snapshot of the work, and each of its changes.
    pub(crate) snapshots: Vec<Vec<Status>>,
    pub(crate) advice: Vec<Advice>,
    pub(crate) recreate: BTreeSet<Container>,
}

impl Progress {
    pub(crate) fn new(work: &Work) -> Self {
        // An empty snapshot is rebuilt with no change to any path, and has a status all the same.
        let statuses = |job: &SnapshotJob| vec![Status::NotDone; job.changes.len().max(1)];
        let snapshots = work.snapshots.iter().map(statuses);
        Self {
            blobs: vec![Status::NotDone; work.blobs.len()],
            snapshots: snapshots.collect(),
            ..Self::default()
        }
    }
}

/// What one repair keeps in the quarantine, however many plans it carries out.
pub(crate) struct Keeping {
    pub(crate) quarantine: Quarantine,
    /// Present in an unattended repair.
    record: Option<Record>,
}

impl Keeping {
    /// The one in `opened`, or else a new one. It may not be in one of `homes`.
    pub(crate) fn open<'a>(
        opened: &'a mut Option<Self>,
        containerd: &Containerd,
        settings: &Settings,
        homes: &[PathBuf],
        is_unattended: bool,
    ) -> Result<&'a mut Self> {
        match opened {
            Some(keeping) => Ok(keeping),
            None => {
                let folder = quarantine::folder(containerd, settings, homes)?;
                let quarantine = Quarantine::open(folder, !is_unattended)?;
                Ok(opened.insert(Self { quarantine, record: is_unattended.then(Record::default) }))
            }
        }
    }

    /// This repair's folder, if anything is listed in it.
    pub(crate) fn folder(&self) -> Option<PathBuf> {
        self.quarantine.folder().map(PathBuf::from)
    }
}

/// Does `work` while the caller holds the lock. `progress` says how far it came, even if it fails.
pub(crate) fn apply(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    work: &Work,
    Keeping { quarantine, record }: &mut Keeping,
    progress: &mut Progress,
) -> Result<()> {
    let (record, in_use) = (record.as_mut(), InUse::new(containerd));
    Applier { containerd, settings, run, quarantine, record, in_use, progress }.apply(work)
}

struct Applier<'a> {
    containerd: &'a Containerd,
    settings: &'a Settings,
    run: &'a Run,
    quarantine: &'a mut Quarantine,
    record: Option<&'a mut Record>,
    in_use: InUse<'a>,
    progress: &'a mut Progress,
}

impl<'a> Applier<'a> {
    fn sources(&self) -> Blobs<'a> {
        Blobs { root: &self.containerd.root, sources: &self.settings.against, run: self.run }
    }

    fn apply(&mut self, work: &Work) -> Result<()> {
        for path in &work.removals {
            self.remove(path)?;
            self.progress.removals += 1;
        }
        let mut stagings = BTreeMap::new();
        for job in &work.snapshots {
            if !stagings.contains_key(&job.site.home) {
                stagings.insert(&job.site.home, Staging::new(&job.site.home)?);
            }
        }
        let jobs: Vec<_> =
            work.snapshots.iter().map(|job| (job, &stagings[&job.site.home])).collect();
        self.stage(&jobs)?;
        if !work.blobs.is_empty() {
            self.replace_blobs(&work.blobs)?;
        }
        for (position, (job, staging)) in jobs.into_iter().enumerate() {
            self.run.proceed()?;
            self.mend_snapshot(position, job, staging)?;
        }
        Ok(())
    }

    /// With many files, the disk writes the first while the rest are staged.
    fn stage(&self, jobs: &[(&SnapshotJob, &Staging)]) -> Result<()> {
        let sources = self.sources();
        let Some((_, staging)) = jobs.iter().find(|(job, _)| job.is_large()) else {
            return fill::bodies(sources, jobs);
        };
        let (is_staging, has_ended) = mpsc::channel::<()>();
        let fill = move || {
            let _is_staging = is_staging;
            fill::bodies(sources, jobs)
        };
        let sync = || {
            while has_ended.recv_timeout(SYNC_PAUSE) == Err(RecvTimeoutError::Timeout) {
                staging.sync_filesystem()?;
            }
            Ok(())
        };
        let (filled, synced) = parallel::both(self.run, fill, sync)?;
        filled.and(synced)
    }

    fn remove(&mut self, path: &Path) -> Result<()> {
        let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        let parent = links::open_directory(folder).map_err(error::reading(folder))?;
        self.quarantine.take(parent.as_fd(), name.as_encoded_bytes(), &Provenance::at(path))?;
        rustix::fs::fsync(parent).map_err(error::writing(folder))
    }

    fn replace_blobs(&mut self, jobs: &[BlobJob]) -> Result<()> {
        let home = self.containerd.root.join(content::FOLDER);
        folders::open_or_restore(&home, 0o755, self.quarantine)?;
        let staging = Staging::new(&home)?;
        fill::blobs(self.sources(), jobs, &staging)?;
        folders::open_or_restore(&home.join("blobs"), 0o755, self.quarantine)?;
        let blobs = folders::open_or_restore(&home.join("blobs/sha256"), 0o755, self.quarantine)?;

        for (position, job) in jobs.iter().enumerate() {
            self.run.proceed()?;
            let path = content::blob_path(&self.containerd.root, job.digest);
            let hex = job.digest.hex();
            let name = hex.as_bytes();
            let prepare = || {
                let Inode { uid, gid, .. } = Inode::of(&staging.home)?;
                let (file, _) = disk::open_file(&staging.folder, name)?;
                write::set_metadata(&file, &Meta { mode: 0o444, uid, gid, xattrs: Vec::new() })?;
                write::copy_label(&blobs, &file)?;
                file.sync_all()
            };
            prepare().map_err(error::writing(&path))?;
            staging.replace(name, blobs.as_fd(), name, self.quarantine, &Provenance::at(&path))?;
            self.progress.blobs[position] = Status::Done;
            if let Some(record) = &mut self.record {
                record
                    .add(self.quarantine, &Key::of_mended_blob(job.digest, job.imported, &path))?;
            }
        }
        Ok(())
    }

    /// The node has moved on since the plan, so it is looked at again before and after the writing.
    fn mend_snapshot(
        &mut self,
        position: usize,
        job: &SnapshotJob,
        staging: &Staging,
    ) -> Result<()> {
        if !self.in_use.exists(job)? {
            return Ok(());
        }
        let mut running = self.in_use.running_on(job)?;
        if !running.is_empty() && !self.settings.force {
            running = self.in_use.still_running_on(job)?;
            if !running.is_empty() {
                self.progress.advice.push(advice::in_use(self.settings, job, &running));
                return Ok(());
            }
        }

        let statuses = &mut self.progress.snapshots[position];
        let mended = mend::snapshot(self.run, job, staging, self.quarantine, statuses);
        let (mut keys, mut refused) = (Vec::new(), Vec::new());
        for ((path, _), status) in job.changes.iter().zip(statuses.iter()) {
            match status {
                Status::Done => keys.push(Key::of_path(job, path)),
                Status::NotPermitted => refused.push(job.location(path)),
                Status::NotDone => {}
            }
        }
        if !refused.is_empty() {
            self.progress.advice.push(advice::not_permitted(self.settings, &refused));
        }
        if !statuses.contains(&Status::Done) {
            return mended;
        }
        self.progress.recreate.extend(running);
        let started_meanwhile = self.in_use.running_on(job);
        self.progress.recreate.extend(started_meanwhile.iter().flatten().cloned());
        mended?;
        if let Some(record) = &mut self.record {
            record.add(self.quarantine, &keys)?;
        }
        started_meanwhile.map(drop)
    }
}
