//! Exec probes and lifecycle hooks, which runc starts beside the container's own command.

use imgverify_engine::{Severity, report::Origin};

use super::lookup::Caller;
use crate::{
    Problem,
    container::{
        Container,
        changes::{Effect, FileChanges, Scope},
        process::Process,
    },
    problem::Condition,
    workload::Occasion,
};

impl Container<'_> {
    /// The problems of the probes and hooks. `changes` are those before the container's program began.
    pub(crate) fn check_probes(
        &mut self,
        process: &Process,
        mut changes: FileChanges,
    ) -> Vec<Problem> {
        // The program is taken to install nothing in the image, but it may fill its volumes.
        for (point, _) in &self.mounts {
            changes.add(Effect::Anything, Scope::Below(point.clone()));
        }
        for folder in ["/tmp", "/run", "/var/run"] {
            changes.add(Effect::Anything, Scope::Below(folder.into()));
        }
        // It may well write the files that a probe tests.
        changes.add(Effect::Entry, self.writable_scope());

        let mut probes: Vec<_> = self.workload.probes.iter().collect();
        probes.sort_by_key(|probe| probe.occasion != Occasion::PostStart);
        let mut problems = Vec::new();
        for probe in probes {
            let process = Process { changes: changes.clone(), ..process.clone() };
            let ending = self.run(process, &probe.arguments, Caller::Runc);
            if self.budget.is_spent() {
                break;
            }
            if probe.occasion == Occasion::PostStart {
                changes = ending.changes;
            }
            let Some(fault) = ending.fault else { continue };
            let mut problem = fault.problem.clone();
            problem.condition = Some(Condition::Probe(probe.occasion));
            problem.origin = Some(Origin::Workload);
            if probe.occasion == Occasion::PreStop {
                problem.severity = Severity::Warning;
            }
            problems.push(problem);
        }
        problems
    }
}
