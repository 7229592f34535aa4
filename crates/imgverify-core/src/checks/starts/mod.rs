//! Whether each image and container starts, and if not, who is at fault. Where only the tree on
//! disk fails, that is this node's copy; where the layers fail alike, the image or the workload.

pub mod findings;
pub(super) mod locks;
pub(crate) mod read;
pub(crate) mod roots;
#[cfg(test)]
mod tests;
pub(crate) mod volumes;

use std::collections::{HashMap, HashSet};

use imgverify_engine::{
    Code, Digest, Severity,
    fs::path,
    report::{Draft, End, Origin},
};
use imgverify_start::{Failure, Outcome};

use self::{
    findings::{Blame, StartProblem},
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
        if let (true, Some(image)) = (starts, inventory.containers[start.container].image) {
            in_use.insert(inventory.images[image].content.id);
        }
    }
    problems.extend(unchecked_start_errors(inventory, evidence));
    for start in &evidence.starts.images {
        for kind in judge.image(start, &in_use) {
            problems.push(Problem::of_image(start.image, kind));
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

/// Whose start is judged.
#[derive(Clone, Copy)]
enum Starter {
    Image,
    /// With the image that it was made from.
    Container(Option<ImageId>),
}

struct Judge<'a> {
    inventory: &'a Inventory,
    evidence: &'a Evidence,
    own_failures: HashMap<ImageId, Vec<&'a Failure>>,
}

impl Judge<'_> {
    /// `in_use` has the ids of the images that some container starts from.
    fn image(&self, start: &ImageStart, in_use: &HashSet<Digest>) -> Vec<Kind> {
        let mut kinds = Vec::new();
        if self.inventory.runtime.is_rootless {
            kinds.extend(
                start
                    .dry_run
                    .outcome()
                    .unmapped_user(&self.evidence.idmap)
                    .map(|finding| Kind::Start(StartProblem::UnmappedUser(finding.into()))),
            );
        }
        let is_in_use = in_use.contains(&self.inventory.images[start.image].content.id);
        for mut problem in self.judge(&start.dry_run, start.top, Starter::Image) {
            // Its containers have commands of their own.
            if let (true, StartProblem::Fails { finding, .. }) = (is_in_use, &mut problem) {
                finding.0.severity = finding.0.severity.min(Severity::Warning);
            }
            kinds.push(Kind::Start(problem));
        }
        kinds
    }

    /// Its problems, and whether it is known to start.
    fn container(&self, start: &ContainerStart) -> (Vec<StartProblem>, bool) {
        let container = &self.inventory.containers[start.container];
        let outcome = start.dry_run.outcome();
        let mut problems =
            self.judge(&start.dry_run, container.base, Starter::Container(container.image));
        let has_started = container.is_running || container.details.exit == Exit::Succeeded;
        if has_started
            && (outcome.fails()
                || outcome.reach.as_ref().is_some_and(|reach| reach.end == End::Failure))
        {
            // A hook or the like has supplied what the image lacks.
            problems.retain(|problem| matches!(problem, StartProblem::Damage { .. }));
        }
        let starts = outcome.identity.is_some() && problems.is_empty();

        if let (Some(finding), false) = (&start.own_layer, has_started) {
            problems.push(StartProblem::OwnLayer(finding.clone().into()));
        }
        let is_explained = outcome.fails() || start.own_layer.is_some() || start.lockout.is_some();
        if let (Some(error), false) = (&container.details.start_error, is_explained) {
            problems.push(unexplained(error, outcome));
        }
        (problems, starts)
    }

    fn judge(
        &self,
        dry_run: &DryRun,
        top: Option<SnapshotId>,
        starter: Starter,
    ) -> Vec<StartProblem> {
        let outcome = dry_run.outcome();
        let Some(finding) = &outcome.problem else { return Vec::new() };
        // The check itself blames the workload for what lies in its volumes.
        let is_of_spec =
            finding.0.code == Code::CommandUnset || finding.0.origin == Some(Origin::Workload);
        let depends_on_files = outcome.fails() && !is_of_spec;
        let (DryRun::OnDisk { on_layers, .. }, Some(top), true) = (dry_run, top, depends_on_files)
        else {
            return Vec::from_iter(self.failure(outcome, Blame::NoCopy, starter));
        };

        // A check on the layers that could not be finished shows nothing.
        let on_layers = on_layers.as_deref().filter(|own| own.problem.is_none() || own.fails());
        let of_layers = on_layers.and_then(|own| self.failure(own, Blame::Layers, starter));
        if on_layers.is_some_and(|own| own.failure == outcome.failure) {
            return Vec::from_iter(of_layers);
        }

        let finding = Box::new(finding.clone());
        let of_copy = if let Some((snapshot, difference)) = self.culprit(top, outcome, on_layers) {
            StartProblem::Damage { snapshot, difference: difference.clone(), finding }
        } else if on_layers.is_some() {
            StartProblem::Fails { finding, blame: Blame::NodeCopy, origin: Some(Origin::Node) }
        } else {
            let origin = self.origin_without_layers(top, outcome, starter);
            StartProblem::Fails { finding, blame: Blame::Uncompared, origin }
        };
        [of_copy].into_iter().chain(of_layers).collect()
    }

    /// The problem of an outcome that this node's copy has no part in.
    fn failure(&self, outcome: &Outcome, blame: Blame, starter: Starter) -> Option<StartProblem> {
        let finding = outcome.problem.clone()?;
        let origin = match (outcome.fails(), self.is_of_workload(outcome, starter)) {
            (false, _) => finding.0.origin,
            (true, true) => Some(Origin::Workload),
            (true, false) => Some(Origin::Image),
        };
        Some(StartProblem::Fails { finding: finding.into(), blame, origin })
    }

    /// Whether a container fails for what its spec asks, and the image's own command does not.
    fn is_of_workload(&self, outcome: &Outcome, starter: Starter) -> bool {
        let Starter::Container(image) = starter else { return false };
        let (Some(failure), Some(Draft(finding))) = (&outcome.failure, &outcome.problem) else {
            return false;
        };
        // A program that is there and cannot run is the image's, whoever asks for it.
        if matches!(
            finding.code,
            Code::EntrypointFormat
                | Code::InterpreterMissing
                | Code::LibraryMissing
                | Code::CpuUnsupported
        ) && finding.origin != Some(Origin::Workload)
        {
            return false;
        }
        let own = image.and_then(|image| self.own_failures.get(&image));
        finding.code == Code::CommandUnset || !own.is_some_and(|own| own.contains(&failure))
    }

    /// With no layers to compare with, the node is blamed only if a snapshot has shrunk: a typo in
    /// a pod must not get a machine replaced.
    fn origin_without_layers(
        &self,
        top: SnapshotId,
        outcome: &Outcome,
        starter: Starter,
    ) -> Option<Origin> {
        for id in self.inventory.visible_from(top) {
            if snapshots::usage(self.inventory, self.evidence, id)
                .is_some_and(|own| own.is_damage())
            {
                return Some(Origin::Node);
            }
        }
        self.is_of_workload(outcome, starter).then_some(Origin::Workload)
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

        let named = on_disk.problem.as_ref().and_then(|finding| finding.0.path.as_ref());
        let named = named.map(|path| path.as_path().as_os_str().as_encoded_bytes());
        // The path that the failure names; else a name on its way; else one that it came to; else the deepest.
        suspects.into_iter().max_by_key(|(_, Difference { path, .. })| {
            let name = path::split(path).1;
            let is_on_way = on_disk.way.iter().any(|step| step.file_name() == name);
            (Some(&path[..]) == named, is_on_way, has_touched(on_disk, path), path.len())
        })
    }
}
