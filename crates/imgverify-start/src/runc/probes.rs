//! Exec probes and lifecycle hooks, which runc starts beside the container's own command.

use imgverify_engine::{
    Severity,
    report::{Draft, Origin},
};

use super::lookup::Caller;
use crate::{
    container::{
        Container,
        changes::{Changes, Effect, Scope},
        process::Process,
    },
    workload::Occasion,
};

fn consequence(occasion: Occasion) -> &'static str {
    match occasion {
        Occasion::Readiness => "the pod is never Ready",
        Occasion::Startup => "the container never counts as started",
        Occasion::Liveness => "the probe never passes",
        Occasion::PostStart => "kubelet kills the container with FailedPostStartHook",
        Occasion::PreStop => "the container is stopped without it, with FailedPreStopHook",
    }
}

impl Container<'_> {
    /// The findings for the probes and hooks. `changes` are those before the container's program began.
    pub(crate) fn check_probes(&mut self, process: &Process, mut changes: Changes) -> Vec<Draft> {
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
        let mut findings = Vec::new();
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
            let mut draft = fault.draft.clone().origin(Origin::Workload);
            let finding = &mut draft.0;
            finding.message = format!("the {} fails: {}", probe.occasion, finding.message);
            finding.way.insert(0, probe.occasion.to_string());
            let symptom = finding.symptom.take().unwrap_or_default();
            finding.symptom = Some(format!("{symptom}; {}", consequence(probe.occasion)));
            if probe.occasion == Occasion::PreStop {
                finding.severity = Severity::Warning;
            }
            findings.push(draft);
        }
        findings
    }
}
