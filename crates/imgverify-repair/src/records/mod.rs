//! Gives a store whose databases are lost, damaged or out of step new ones, and deletes nothing.
//!
//! containerd deletes what has no record soon after it starts. So the first step is a fence: a
//! meta.db that is no database, with which containerd serves nothing and deletes nothing. The new
//! meta.db replaces it last, and a run that is cut off before that starts again from the old files.

pub(crate) mod advice;
mod afresh;
mod files;
mod live;
mod preserve;

use std::{
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use imgverify_core::{
    containerd::{
        Containerd, content,
        rebuild::{Hashing, Rebuilt, Survey},
    },
    inventory::Inventory,
    settings::Settings,
};
use imgverify_engine::{
    Code, Result, Run,
    fs::disk::links,
    report::repair::{Action, Advice, Step},
    run::error,
};

use self::files::Databases;
use crate::{
    apply::{Keeping, folders, write},
    quarantine::{self, Provenance, Quarantine},
};

/// What a rebuild has done, also if it then failed.
#[derive(Default)]
pub(crate) struct Done {
    pub(crate) steps: Vec<Step>,
    pub(crate) advice: Vec<Advice>,
    /// Whether it has stopped behind its fence, for blobs with wrong bytes to be replaced.
    pub(crate) waits_for_blobs: bool,
}

fn step(action: Action, location: &Path) -> Step {
    Step::new(action, location.display().to_string(), Vec::new())
}

/// The steps that write `databases`, and move `unrecorded` to the quarantine.
fn steps<'a>(
    databases: impl IntoIterator<Item = &'a PathBuf>,
    unrecorded: &[PathBuf],
) -> Vec<Step> {
    let mut steps = Vec::new();
    steps.extend(databases.into_iter().map(|path| step(Action::RebuildRecords, path)));
    steps.extend(unrecorded.iter().map(|path| step(Action::Remove, path)));
    steps
}

/// Whether `--allow` accepts faulty databases. They serve all images, so one image's allowance does not.
pub(crate) fn is_accepted(run: &Run) -> bool {
    run.allowed().contains(&(Code::MetadataCorrupt, None))
}

/// What [`mend`] would do to the store of `inventory`.
pub(crate) fn planned(inventory: &Inventory, run: &Run) -> Vec<Step> {
    match &inventory.records.inferred {
        _ if is_accepted(run) => Vec::new(),
        Some(inferred) if inferred.is_in_use => {
            live::steps(&inferred.databases[0], inferred.stale_layers.iter().copied())
        }
        Some(inferred) if inferred.refusal.is_none() => {
            steps(&inferred.databases, &inferred.unrecorded)
        }
        _ => Vec::new(),
    }
}

/// Does nothing to a sound store. What it must leave, the plan that follows explains.
pub(crate) fn mend(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    is_unattended: bool,
    may_wait_for_blobs: bool,
    keeping: &mut Option<Keeping>,
    done: &mut Done,
) -> Result<()> {
    if is_accepted(run) {
        return Ok(());
    }
    let survey = Survey::take(containerd, settings, run)?;
    let paths = survey.databases();
    if survey.is_sound() && !files::has_leftovers(&paths) {
        return Ok(());
    }
    let mut homes: Vec<_> =
        paths.iter().filter_map(|path| path.parent().map(PathBuf::from)).collect();
    homes.push(containerd.root.join(content::FOLDER));
    for home in &homes {
        folders::require_daemon_owns(containerd, home)?;
    }
    let quarantine =
        &mut Keeping::open(keeping, containerd, settings, &homes, is_unattended)?.quarantine;
    if survey.is_sound() {
        return files::put_leftovers_away(&paths, quarantine);
    }

    let Some(databases) = Databases::fence(containerd, &paths, quarantine)? else {
        let rebuilt = survey.infer(containerd, settings, run, Hashing::Later)?;
        if live::remove_stale_layers(containerd, &survey, &rebuilt, run, &mut done.steps)? {
            return Ok(());
        }
        if is_unattended {
            done.advice.push(preserve::preserve(containerd, &survey, quarantine.top())?);
        }
        return Ok(());
    };
    // Until the fence stood, a daemon could have changed the files.
    let survey = Survey::of_stopped(containerd, settings, run)?;
    let rebuilt = survey.infer(containerd, settings, run, Hashing::Now)?;
    if rebuilt.refusal.is_some() {
        if is_unattended {
            done.advice.push(preserve::preserve(containerd, &survey, quarantine.top())?);
        }
        return databases.put_back();
    }

    if rebuilt.has_wrong_blobs && may_wait_for_blobs {
        survey.expect_new_blobs(run);
        done.waits_for_blobs = true;
        return Ok(());
    }

    for database in rebuilt.databases() {
        files::write_new(&database.path, |file| database.write(file), quarantine)?;
    }
    move_unrecorded(&rebuilt, quarantine, &mut done.steps, &mut done.advice)?;
    if !survey.verify(&rebuilt, files::NEW)? {
        let problem = "the new databases do not read back as they were written, so they are not used; check the disk, and run the repair again";
        return Err(error::input(rebuilt.meta.path.display(), problem));
    }
    run.proceed()?;
    let written: Vec<_> = rebuilt.databases().map(|database| database.path.clone()).collect();
    databases.replace(&written, quarantine)?;
    done.steps.splice(0..0, steps(written.iter().rev(), &[]));
    done.advice.extend(advice::of_losses(containerd, &rebuilt.losses));
    Ok(())
}

/// Moves what gets no record to the quarantine. On another filesystem that would take a copy, so
/// there it goes to a quarantine beside the snapshots or blobs.
fn move_unrecorded(
    rebuilt: &Rebuilt,
    quarantine: &mut Quarantine,
    steps: &mut Vec<Step>,
    advice: &mut Vec<Advice>,
) -> Result<()> {
    for paths in rebuilt.unrecorded.chunk_by(|one, other| one.parent() == other.parent()) {
        let Some(folder) = paths[0].parent() else { continue };
        let parent = links::open_directory(folder).map_err(error::reading(folder))?;
        let mut own = None;
        if let Some(top) = quarantine_beside(folder, quarantine.top())? {
            own = Some(Quarantine::open(top, true)?);
        }
        let chosen = own.as_mut().unwrap_or(quarantine);
        for path in paths {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            chosen.take(parent.as_fd(), name, &Provenance::at(path))?;
            steps.push(step(Action::Remove, path));
        }
        rustix::fs::fsync(&parent).map_err(error::writing(folder))?;
        if let Some(kept) = own.as_ref().and_then(Quarantine::folder) {
            advice.push(advice::kept_elsewhere(folder, kept));
        }
    }
    Ok(())
}

/// The quarantine for what is in `folder`, if a rename cannot reach the usual one at `top`.
fn quarantine_beside(folder: &Path, top: &Path) -> Result<Option<PathBuf>> {
    let parent = links::open_directory(folder).map_err(error::reading(folder))?;
    let is_on_same_mount = |path: &Path| {
        let nearest = path.ancestors().find_map(|own| links::open_directory(own).ok());
        nearest.is_some_and(|other| write::require_same_mount(&parent, other).is_ok())
    };
    if is_on_same_mount(top) {
        return Ok(None);
    }
    // containerd looks at everything in `snapshots`, and in `blobs`.
    let levels = if folder.ends_with("blobs/sha256") { 2 } else { 1 };
    let beside = folder.ancestors().nth(levels).map(|home| home.join(quarantine::DEFAULT_NAME));
    Ok(beside.filter(|beside| is_on_same_mount(beside)))
}
