//! The steps that stand for work in a plan and in a report.

use imgverify_core::diff::difference::Remedy;
use imgverify_engine::report::{
    ImagePath,
    repair::{Action, Step},
};

use super::work::{Change, FileCopy, SnapshotJob, Work};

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
    let mut steps = Vec::with_capacity(work.snapshots.len());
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
                let mut step = whole_step(work, job, Action::RebuildSnapshot);
                step.bytes = restored_bytes(job, &job.changes);
                steps.push(step);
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
    let mut groups: Vec<Vec<&Change>> = Vec::new();
    for change in changes {
        match groups.iter_mut().find(|group| action(group[0].1) == action(change.1)) {
            Some(group) => group.push(change),
            None => groups.push(vec![change]),
        }
    }
    let step = |group: Vec<&Change>| match group.len() {
        1 => path_step(work, job, group[0]),
        count => {
            let mut step = whole_step(work, job, action(group[0].1));
            step.paths = Some(count as u64);
            step.bytes = restored_bytes(job, group);
            step
        }
    };
    groups.into_iter().map(step).collect()
}

/// The size of the regular files that `changes` put back, if there are any.
fn restored_bytes<'a>(
    job: &SnapshotJob,
    changes: impl IntoIterator<Item = &'a Change>,
) -> Option<u64> {
    let restored = changes.into_iter().filter(|(_, remedy)| *remedy == Remedy::Restore);
    let bodies = restored.filter_map(|(path, _)| job.body(path));
    bodies.map(|body| job.tree.entry(body).size).reduce(u64::saturating_add)
}

fn whole_step(work: &Work, job: &SnapshotJob, action: Action) -> Step {
    let source = match action {
        Action::Restore | Action::RebuildSnapshot => {
            source(work, job, job.top_layer()).or_else(|| job.files.values().find_map(file_source))
        }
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
        step.source = match job.files.get(&body) {
            Some(copy) => file_source(copy),
            None => source(work, job, body.layer),
        };
        step.bytes = Some(job.tree.entry(body).size);
    }
    step
}

fn source(work: &Work, job: &SnapshotJob, layer: u16) -> Option<String> {
    Some(job.copies.get(&layer)?.describe(&work.sources))
}

fn file_source(copy: &FileCopy) -> Option<String> {
    match copy {
        FileCopy::Empty => None,
        FileCopy::Found { source, .. } => Some(source.clone()),
    }
}

fn action(remedy: Remedy) -> Action {
    match remedy {
        Remedy::Restore => Action::Restore,
        Remedy::Remove => Action::Remove,
        Remedy::SetMetadata => Action::SetMetadata,
        Remedy::Hide | Remedy::SetOpaque | Remedy::ClearOpaque => Action::SetWhiteout,
    }
}
