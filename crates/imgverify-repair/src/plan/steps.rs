//! The steps that stand for work in a plan and in a report.

use imgverify_core::diff::difference::Remedy;
use imgverify_engine::report::{
    ImagePath,
    repair::{Action, Step},
};

use super::work::{Change, SnapshotJob, Work};

/// Every step names its images and containers. If the steps for single paths would hold more
/// names than this, their own included, they are folded.
const MOST_NAMES: usize = 20_000;

pub(crate) fn planned(work: &Work) -> Vec<Step> {
    list(work, work.removals.len(), |_| true, |_, _| true)
}

/// The steps for the first `removals`, and for the blobs and changes that are chosen by their
/// positions in `work`.
pub(crate) fn list(
    work: &Work,
    removals: usize,
    has_blob: impl Fn(usize) -> bool,
    has_change: impl Fn(usize, usize) -> bool,
) -> Vec<Step> {
    let mut steps = Vec::new();
    for path in work.removals.iter().take(removals) {
        steps.push(Step::new(Action::Remove, path.display().to_string(), Vec::new()));
    }
    for (position, job) in work.blobs.iter().enumerate() {
        if has_blob(position) {
            steps.push(job.step.clone());
        }
    }
    let folds = count_names(work) > MOST_NAMES;
    for (position, job) in work.snapshots.iter().enumerate() {
        if job.rebuild {
            if has_change(position, 0) {
                steps.push(whole_step(work, job, Action::RebuildSnapshot));
            }
            continue;
        }
        let chosen =
            job.changes.iter().enumerate().filter(|(index, _)| has_change(position, *index));
        let changes = chosen.map(|(_, change)| change);
        if folds {
            steps.extend(folded_steps(work, job, changes));
        } else {
            steps.extend(changes.map(|change| path_step(work, job, change)));
        }
    }
    steps
}

fn count_names(work: &Work) -> usize {
    let mut names = 0usize;
    for job in work.snapshots.iter().filter(|job| !job.rebuild) {
        let in_one_step = 1 + job.images.len() + job.containers.len();
        names = names.saturating_add(job.changes.len().saturating_mul(in_one_step));
    }
    names
}

/// One step for each action.
fn folded_steps<'a>(
    work: &Work,
    job: &SnapshotJob,
    changes: impl Iterator<Item = &'a Change>,
) -> Vec<Step> {
    // The first change of each action, and the number of them all.
    let mut groups: Vec<(&Change, u64)> = Vec::new();
    for change in changes {
        match groups.iter_mut().find(|(first, _)| action(first.1) == action(change.1)) {
            Some((_, count)) => *count += 1,
            None => groups.push((change, 1)),
        }
    }
    let step = |(first, count): (&Change, u64)| match count {
        1 => path_step(work, job, first),
        _ => {
            let mut step = whole_step(work, job, action(first.1));
            step.paths = Some(count);
            step
        }
    };
    groups.into_iter().map(step).collect()
}

fn whole_step(work: &Work, job: &SnapshotJob, action: Action) -> Step {
    let source = match action {
        Action::Restore | Action::RebuildSnapshot => source(work, job, job.copies.len() - 1),
        _ => None,
    };
    let mut step = Step::new(action, job.location(b""), job.images.clone());
    step.layer = Some(job.layer);
    step.source = source;
    step.containers = job.containers.clone();
    step
}

fn path_step(work: &Work, job: &SnapshotJob, (path, remedy): &Change) -> Step {
    let mut step = whole_step(work, job, action(*remedy));
    step.location = job.location(path);
    step.path = Some(ImagePath::new(path));
    // In a full copy, the bytes can be those of a lower layer.
    if *remedy == Remedy::Restore
        && let Some(body) = job.body(path)
    {
        step.source = source(work, job, body.layer.into());
    }
    step
}

fn source(work: &Work, job: &SnapshotJob, layer: usize) -> Option<String> {
    Some(job.copies[layer].as_ref()?.describe(&work.sources))
}

fn action(remedy: Remedy) -> Action {
    match remedy {
        Remedy::Restore => Action::Restore,
        Remedy::Remove => Action::Remove,
        Remedy::SetMetadata => Action::SetMetadata,
        Remedy::Hide | Remedy::SetOpaque | Remedy::ClearOpaque => Action::SetWhiteout,
    }
}
