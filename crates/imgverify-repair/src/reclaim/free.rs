//! Frees what was planned, as far as the store still says that it is waste.

use std::{
    collections::{BTreeSet, HashSet},
    fs::File,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use imgverify_core::{
    containerd::{
        Containerd,
        collect::Sweep,
        content,
        holdings::{self, Holding, Item, Owner},
        rebuild::Survey,
    },
    host::space::Space,
    settings::Settings,
};
use imgverify_engine::{
    Error, Result, Run,
    fs::disk::{self, links},
    report::repair::{Advice, Step},
    run::error,
};
use rustix::{
    fs::{self, FlockOperation},
    io::Errno,
};

use super::{Obstacle, Reclaim, advice, obstacle};
use crate::apply::{folders, write};

/// With fewer bytes or inodes than this, a lack of room can be why containerd fails.
const WORKING_ROOM: (u64, u64) = (1 << 20, 32);
/// The bytes and inodes of the empty download that a sweep of the content store begins.
const INGEST: (u64, u64) = (32 << 10, 8);

/// What has been freed, also if that then failed, and what was left.
#[derive(Default)]
pub(crate) struct Freed {
    pub(crate) steps: Vec<Step>,
    pub(crate) advice: Vec<Advice>,
}

pub(crate) fn free(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    plan: &Reclaim,
    freed: &mut Freed,
) -> Result<()> {
    let mut freer = Freer { containerd, settings, run, plan, failure: None };
    let ended = freer.free();
    let (left, gone): (Vec<_>, Vec<_>) = plan.waste.iter().partition(|own| exists(&own.path));
    freed.steps = super::steps(gone);
    match ended? {
        Some(obstacle) => freed.advice.push(advice::held_back(settings, &obstacle)),
        None => {
            // What has got an owner since the plan was made is rightly left.
            if !left.is_empty()
                && let Ok(left) = freer.confirm()?
            {
                freed.advice.extend(advice::not_freed(settings, &left, freer.failure.as_ref()));
            }
        }
    }
    Ok(())
}

struct Freer<'a> {
    containerd: &'a Containerd,
    settings: &'a Settings,
    run: &'a Run,
    plan: &'a Reclaim,
    /// The last thing that went wrong. It does not keep the rest from being freed.
    failure: Option<Error>,
}

impl Freer<'_> {
    fn free(&mut self) -> Result<Option<Obstacle>> {
        // The locks of a stopped store keep containerd from starting on it meanwhile.
        let mut locks = Vec::new();
        if !self.containerd.is_running() {
            for path in Survey::of_stopped(self.containerd, self.settings, self.run)?.databases() {
                match lock(&path) {
                    Ok(file) => locks.push(file),
                    Err(error) if disk::is_absence(&error) => {}
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        return Ok(Some(Obstacle::InUse));
                    }
                    Err(source) => return Err(error::reading(path)(source)),
                }
            }
        }
        let waste = match self.confirm()? {
            Ok(waste) => waste,
            Err(obstacle) => return Ok(Some(obstacle)),
        };
        for holding in &waste {
            self.run.proceed()?;
            if holding.owner == Owner::Staging || !self.containerd.is_running() {
                self.remove(holding)?;
            }
        }
        if self.containerd.is_running() { self.through_daemon(waste) } else { Ok(None) }
    }

    /// What was planned and is still waste, by the databases as they are now.
    fn confirm(&self) -> Result<Result<Vec<Holding>, Obstacle>> {
        let Self { containerd, settings, run, .. } = *self;
        let survey = Survey::take(containerd, settings, run)?;
        let mut all = holdings::read(containerd, &survey, settings, run)?;
        if let Some(obstacle) = obstacle(&survey, &all) {
            return Ok(Err(obstacle));
        }
        let planned: HashSet<&PathBuf> = self.plan.waste.iter().map(|own| &own.path).collect();
        all.retain(|holding| holding.is_waste() && planned.contains(&holding.path));
        Ok(Ok(all))
    }

    /// containerd must write to collect. If the disk is too full for that, files are removed for
    /// it one by one, until it can.
    fn through_daemon(&mut self, mut waste: Vec<Holding>) -> Result<Option<Obstacle>> {
        loop {
            self.failure = None;
            self.collect(&waste)?;
            if self.failure.is_none() || !waste.iter().any(|own| exists(&own.path)) {
                return Ok(None);
            }
            waste = match self.confirm()? {
                Ok(waste) => waste,
                Err(obstacle) => return Ok(Some(obstacle)),
            };
            if !self.make_room(&waste)? {
                return Ok(None);
            }
        }
    }

    /// The collections that write least come first, and make room for the others.
    fn collect(&mut self, waste: &[Holding]) -> Result<()> {
        let mut sweeps = BTreeSet::new();
        for holding in waste {
            match &holding.owner {
                Owner::Abandoned(download) => {
                    self.note(self.containerd.abort_ingest(&download.namespace, &download.name));
                }
                Owner::ExpiredLease(_) | Owner::Unreferenced => drop(sweeps.insert(Sweep::Records)),
                _ => {}
            }
            sweeps.extend(sweep_for(holding));
        }
        for sweep in sweeps {
            self.run.proceed()?;
            let needs_it = |own: &Holding| {
                (sweep == Sweep::Records || sweep_for(own).as_ref() == Some(&sweep))
                    && exists(&own.path)
            };
            if !waste.iter().any(needs_it) {
                continue;
            }
            let content = self.containerd.root.join(content::FOLDER);
            let is_full = Space::of(&content).is_some_and(|own| own.is_below(INGEST.0, INGEST.1));
            if sweep == Sweep::Content && is_full {
                // containerd never collects a download whose name it could not write.
                self.note(Err(error::writing(content)(Errno::NOSPC)));
            } else {
                self.note(self.containerd.collect(&self.plan.namespace, &sweep));
            }
        }
        Ok(())
    }

    /// Says whether it removed anything. It takes only what containerd never reads again: the
    /// files that no record names, and downloads, which a client begins anew.
    fn make_room(&mut self, waste: &[Holding]) -> Result<bool> {
        let is_full = |path: &Path| {
            let space = path.parent().and_then(Space::of);
            space.is_some_and(|space| space.is_below(WORKING_ROOM.0, WORKING_ROOM.1))
        };
        let mut has_removed = false;
        for holding in waste {
            self.run.proceed()?;
            let is_safe =
                holding.owner == Owner::Unrecorded || matches!(holding.item, Item::Ingest { .. });
            if is_safe && is_full(&holding.path) {
                self.remove(holding)?;
                has_removed |= !exists(&holding.path);
            }
        }
        Ok(has_removed)
    }

    fn remove(&mut self, holding: &Holding) -> Result<()> {
        let (Some(folder), Some(name)) = (holding.path.parent(), holding.path.file_name()) else {
            return Ok(());
        };
        folders::require_daemon_owns(self.containerd, folder)?;
        let removed = links::open_directory(folder)
            .and_then(|parent| write::remove_tree(parent.as_fd(), name.as_encoded_bytes()));
        self.note(removed.map_err(error::writing(&holding.path)));
        Ok(())
    }

    fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.failure = Some(error);
        }
    }
}

/// The sweep that looks at the folder in which `holding` is.
fn sweep_for(holding: &Holding) -> Option<Sweep> {
    match &holding.item {
        Item::Blob(_) | Item::Ingest { .. } => Some(Sweep::Content),
        Item::Directory { snapshotter, .. } => Some(Sweep::Snapshotter(snapshotter.clone())),
        Item::Foreign => None,
    }
}

/// Takes the lock that a daemon takes on a database.
fn lock(database: &Path) -> io::Result<File> {
    let file = disk::open_regular(database)?;
    fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

fn exists(path: &Path) -> bool {
    !path.symlink_metadata().is_err_and(|error| disk::is_absence(&error))
}
