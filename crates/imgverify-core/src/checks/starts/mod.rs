//! Whether each image and container starts, and if not, who is at fault. Where only the tree on
//! disk fails, that is this node's copy; where the layers fail alike, the image or the workload.

pub mod findings;
pub(crate) mod locks;
pub(crate) mod read;
pub(crate) mod roots;
#[cfg(test)]
mod tests;
pub(crate) mod volumes;

use std::collections::{HashMap, HashSet};

use imgverify_engine::{
    Digest,
    fs::path,
    report::{End, Origin},
};
use imgverify_start::{Failure, Outcome, Starter};

use self::{
    findings::{Compared, StartProblem},
    read::{ContainerStart, DryRun, ImageStart},
};
use super::{
    problem::{Kind, Problem},
    snapshots,
};
use crate::{
    diff::difference::Difference,
    evidence::Evidence,
    inventory::{
        ImageId, Inventory, SnapshotId,
        details::{Exit, StartError},
    },
};

pub(crate) fn check(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let judge = Judge { inventory, evidence, own_failures: own_failures(evidence) };
    let mut problems = Vec::new();
    let mut in_use = HashSet::new();
    for start in &evidence.starts.containers {
        let (found, starts) = judge.container(start);
        for problem in found {
            problems.push(Problem::of_container(start.container, Kind::Start(problem)));
        }
        if starts && let Some(image) = inventory.containers[start.container].image {
            in_use.insert(inventory.images[image].content.id);
        }
    }
    problems.extend(unchecked_start_errors(inventory, evidence));
    for start in &evidence.starts.images {
        for problem in judge.image(start, &in_use) {
            problems.push(Problem::of_image(start.image, Kind::Start(problem)));
        }
    }
    problems
}

/// The recorded errors of containers whose start could not be checked at all.
fn unchecked_start_errors(inventory: &Inventory, evidence: &Evidence) -> Vec<Problem> {
    let checked: HashSet<_> =
        evidence.starts.containers.iter().map(|start| start.container).collect();
    let mut problems = Vec::new();
    for (id, container) in inventory.containers.iter() {
        if container.is_current()
            && !checked.contains(&id)
            && let Some(error) = &container.details.start_error
        {
            let problem = StartProblem::Unexplained { error: error.gist.clone() };
            problems.push(Problem::of_container(id, Kind::Start(problem)));
        }
    }
    problems
}

/// What to say of a recorded `error` that the check, with `outcome`, does not explain.
fn unexplained(error: &StartError, outcome: &Outcome) -> StartProblem {
    let has_changed = outcome.last_change.is_some_and(|time| time > error.recorded_at);
    if error.is_of_lookup && has_changed {
        StartProblem::Mended { error: error.gist.clone() }
    } else {
        StartProblem::Unexplained { error: error.gist.clone() }
    }
}

/// How each image's own command fails, on disk and on its layers.
fn own_failures(evidence: &Evidence) -> HashMap<ImageId, Vec<&Failure>> {
    let mut failures: HashMap<_, Vec<_>> = HashMap::new();
    for start in &evidence.starts.images {
        let own = failures.entry(start.image).or_default();
        own.extend(&start.dry_run.outcome().failure);
        if let DryRun::OnDisk { on_layers: Some(outcome), .. } = &start.dry_run {
            own.extend(&outcome.failure);
        }
    }
    failures
}

struct Judge<'a> {
    inventory: &'a Inventory,
    evidence: &'a Evidence,
    own_failures: HashMap<ImageId, Vec<&'a Failure>>,
}

impl Judge<'_> {
    /// `in_use` has the ids of the images that some container starts from.
    fn image(&self, start: &ImageStart, in_use: &HashSet<Digest>) -> Vec<StartProblem> {
        let in_use = in_use.contains(&self.inventory.images[start.image].content.id);
        let mut problems = self.judge(&start.dry_run, start.top, Starter::Image { in_use });
        if self.inventory.runtime.is_rootless
            && let Some(user) = start.dry_run.outcome().unmapped_user(&self.evidence.idmap)
        {
            problems.push(StartProblem::UnmappedUser(user));
        }
        problems
    }

    /// Its problems, and whether it is known to start.
    fn container(&self, start: &ContainerStart) -> (Vec<StartProblem>, bool) {
        let container = &self.inventory.containers[start.container];
        let outcome = start.dry_run.outcome();
        let own = container.image.and_then(|image| self.own_failures.get(&image));
        let starter = Starter::Container { own: own.map_or(&[], Vec::as_slice) };
        let mut problems = self.judge(&start.dry_run, container.base, starter);
        let has_started = container.is_running || container.details.exit == Exit::Succeeded;
        if has_started
            && (outcome.fails()
                || outcome.reach.as_ref().is_some_and(|reach| reach.end == End::Failure))
        {
            // A hook or the like has supplied what the image lacks.
            problems.retain(|problem| matches!(problem, StartProblem::Damage { .. }));
        }
        let starts = outcome.identity.is_some() && problems.is_empty();

        if !has_started && let Some(problem) = &start.own_layer {
            problems.push(StartProblem::OwnLayer(problem.clone()));
        }
        let is_explained = outcome.fails() || start.own_layer.is_some() || start.lockout.is_some();
        if !is_explained && let Some(error) = &container.details.start_error {
            problems.push(unexplained(error, outcome));
        }
        (problems, starts)
    }

    fn judge(
        &self,
        dry_run: &DryRun,
        top: Option<SnapshotId>,
        starter: Starter<'_>,
    ) -> Vec<StartProblem> {
        let outcome = dry_run.outcome();
        let Some(mut problem) = outcome.blame(starter).map(Box::new) else { return Vec::new() };
        let (DryRun::OnDisk { on_layers, .. }, Some(top), true) =
            (dry_run, top, outcome.fails_on_files())
        else {
            return vec![StartProblem::Fails(problem, Compared::NoCopy)];
        };

        // A check on the layers that could not be finished shows nothing.
        let on_layers = on_layers.as_deref().filter(|own| own.problem.is_none() || own.fails());
        let of_layers = on_layers.and_then(|own| own.blame(starter));
        let of_layers = of_layers.map(|own| StartProblem::Fails(own.into(), Compared::Layers));
        if on_layers.is_some_and(|own| own.failure == outcome.failure) {
            return Vec::from_iter(of_layers);
        }

        let of_copy = if let Some((snapshot, difference)) = self.culprit(top, outcome, on_layers) {
            StartProblem::Damage { snapshot, difference: difference.clone(), problem }
        } else if on_layers.is_some() {
            problem.origin = Some(Origin::Node);
            StartProblem::Fails(problem, Compared::NodeCopy)
        } else {
            // With no layers to compare with, the node is blamed only if a snapshot has shrunk: a
            // typo in a pod must not get a machine replaced.
            if self.has_shrunk(top) {
                problem.origin = Some(Origin::Node);
            } else if problem.origin == Some(Origin::Image) {
                problem.origin = None;
            }
            StartProblem::Fails(problem, Compared::Uncompared)
        };
        [of_copy].into_iter().chain(of_layers).collect()
    }

    fn has_shrunk(&self, top: SnapshotId) -> bool {
        self.inventory.visible_from(top).into_iter().any(|id| {
            snapshots::usage(self.inventory, self.evidence, id).is_some_and(|own| own.is_damage())
        })
    }

    /// The damage below `top` that best explains the failure `on_disk`.
    fn culprit(
        &self,
        top: SnapshotId,
        on_disk: &Outcome,
        on_layers: Option<&Outcome>,
    ) -> Option<(SnapshotId, &Difference)> {
        let has_touched = |outcome: &Outcome, path| outcome.touched.binary_search(path).is_ok();
        let mut suspects = Vec::new();
        for id in self.inventory.visible_from(top) {
            for difference in self.evidence.contents[id].differences() {
                let path = &difference.path;
                let is_touched = has_touched(on_disk, path)
                    || on_layers.is_some_and(|outcome| has_touched(outcome, path));
                if difference.is_damage() && is_touched {
                    suspects.push((id, difference));
                }
            }
        }

        let problem = on_disk.problem.as_ref()?;
        // The path that the failure names; else a name in its call chain; else one that it came to; else the deepest.
        suspects.into_iter().max_by_key(|(_, Difference { path, .. })| {
            let name = path::split(path).1;
            let is_called = problem.call_chain.iter().any(|step| step.file_name() == name);
            (Some(path) == problem.path.as_ref(), is_called, has_touched(on_disk, path), path.len())
        })
    }
}
