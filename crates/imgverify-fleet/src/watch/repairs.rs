//! When a watch repairs, and what it says of that. The safeguards are the repair's own.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use imgverify_engine::{
    Digest,
    report::{
        Code, Container, Finding, ImagePath, Origin, Report, Severity,
        render::prometheus,
        repair::{Changes, Halt, Step},
        text::count,
    },
};

/// The pause after a failed repair doubles with each further failure, at most this often.
const MOST_DOUBLINGS: u32 = 6;

#[derive(Debug, Default)]
pub struct Repairs {
    pub metrics: prometheus::Repairs,
    /// What the last repair left undone, which is logged only when it changes.
    problems: Vec<String>,
    /// When the last repair failed. Trying again may fetch and stage whole layers.
    gave_up: Option<Instant>,
    /// How many repairs have failed in a row.
    failures: u32,
    /// The errors for which the last repair was started.
    tried_for: Vec<Damage>,
    /// When that repair ended, if it could change nothing.
    left_alone: Option<Instant>,
}

/// An error of the node, without its wording.
#[derive(Debug, PartialEq)]
struct Damage {
    code: Code,
    layer: Option<Digest>,
    path: Option<ImagePath>,
    containers: Vec<Arc<Container>>,
}

impl Repairs {
    /// Whether `report` calls for a repair. `pause` is the least time after one that failed, or
    /// that could do nothing about the same errors.
    pub fn is_due(&mut self, report: &Report, pause: Duration) -> bool {
        let mut damage = Vec::new();
        for finding in report.findings() {
            if finding.severity == Severity::Error && finding.origin == Some(Origin::Node) {
                let Finding { code, layer, path, containers, .. } = finding.clone();
                damage.push(Damage { code, layer, path, containers });
            }
        }
        if damage.is_empty() {
            self.problems.clear();
            (self.gave_up, self.failures, self.left_alone) = (None, 0, None);
            self.metrics.damaged_again = false;
            self.metrics.quarantine_full = false;
            self.metrics.disk_full = false;
            return false;
        }
        let doublings = self.failures.saturating_sub(1).min(MOST_DOUBLINGS);
        if self.gave_up.is_some_and(|when| when.elapsed() < pause.saturating_mul(1 << doublings)) {
            return false;
        }
        if self.left_alone.is_some_and(|when| when.elapsed() < pause) && damage == self.tried_for {
            return false;
        }
        self.tried_for = damage;
        true
    }

    pub fn record_failure(&mut self, done: Option<&Changes>) {
        self.metrics.failed += 1;
        self.metrics.steps += done.map_or(0, |done| Step::count(&done.steps));
        self.metrics.bytes += done.map_or(0, |done| Step::total_bytes(&done.steps));
        self.gave_up = Some(Instant::now());
        self.failures = self.failures.saturating_add(1);
    }

    /// Says whether the repair did or found anything new, and gives the messages about that.
    pub fn record(&mut self, repair: Option<&Changes>) -> (bool, Vec<String>) {
        let repair = repair.cloned().unwrap_or_default();
        (self.gave_up, self.failures) = (None, 0);
        self.metrics.damaged_again = repair.halted == Some(Halt::DamagedAgain);
        self.metrics.quarantine_full = repair.halted == Some(Halt::QuarantineFull);
        self.metrics.disk_full = repair.halted == Some(Halt::DiskFull);
        let steps = repair.steps.len();
        self.left_alone = (steps == 0).then(Instant::now);
        let mut messages = Vec::new();
        if steps > 0 {
            self.metrics.done += 1;
            self.metrics.steps += Step::count(&repair.steps);
            self.metrics.bytes += Step::total_bytes(&repair.steps);
            let mut line = format!("repaired the node in {}", count(steps, "step"));
            if let Some(folder) = &repair.quarantine {
                line += &format!("; what was displaced is in {}", folder.display());
            }
            messages.push(line);
        }
        let problems: Vec<_> = repair.advice.into_iter().map(|advice| advice.problem).collect();
        let new_advice = problems != self.problems;
        if new_advice {
            messages.extend(problems.iter().map(|problem| format!("not repaired: {problem}")));
            self.problems = problems;
        }
        (steps > 0 || new_advice, messages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn report(path: &str) -> Report {
        let mut report: serde_json::Value =
            serde_json::from_str(include_str!("../../../../fixtures/report-v1.json")).unwrap();
        report["findings"] = serde_json::json!([{
            "code": "file-modified", "severity": "error", "origin": "node", "message": "", "path": path,
        }]);
        serde_json::from_value(report).unwrap()
    }

    #[test]
    fn a_repair_that_could_do_nothing_waits_for_other_damage() {
        for halted in [None, Some(Halt::DamagedAgain), Some(Halt::DiskFull)] {
            let mut repairs = Repairs::default();
            assert!(repairs.is_due(&report("/a"), HOUR));
            let mut nothing = Changes::default();
            nothing.halted = halted;
            repairs.record(Some(&nothing));
            assert!(!repairs.is_due(&report("/a"), HOUR));
            assert!(repairs.is_due(&report("/a"), Duration::ZERO));
            assert!(repairs.is_due(&report("/b"), HOUR));
        }
    }

    #[test]
    fn each_failure_doubles_the_pause() {
        let (mut repairs, pause) = (Repairs::default(), Duration::from_secs(10));
        for is_due in [true, false] {
            repairs.record_failure(None);
            repairs.gave_up = Some(Instant::now() - pause);
            assert_eq!(repairs.is_due(&report("/a"), pause), is_due);
        }
    }
}
