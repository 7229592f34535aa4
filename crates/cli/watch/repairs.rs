//! What `watch --repair` keeps and says of its repairs.

use std::time::{Duration, Instant};

use imgverify::text::count;
use imgverify::{Origin, Report, Severity};
use serde::{Deserialize, de::IgnoredAny};

use super::child::Answer;
use crate::{output, render::prometheus};

/// The JSON of `repair --apply`.
#[derive(Default, Deserialize)]
struct Line {
    repair: Changes,
}

#[derive(Default, Deserialize)]
struct Changes {
    steps: Vec<IgnoredAny>,
    advice: Vec<Advice>,
    quarantine: Option<String>,
}

#[derive(PartialEq, Deserialize)]
struct Advice {
    problem: String,
}

#[derive(Default)]
pub struct Repairs {
    pub metrics: prometheus::Repairs,
    /// What the last repair left undone, which is logged only when it changes.
    advice: Vec<Advice>,
    /// When the last repair failed. Trying again may fetch and stage whole layers.
    failed: Option<Instant>,
}

impl Repairs {
    /// Whether `report` calls for a repair. `pause` is the least time after one that failed.
    pub fn is_due(&mut self, report: &Report, pause: Duration) -> bool {
        let damaged = report.findings().iter().any(|finding| {
            finding.severity == Severity::Error && finding.origin == Some(Origin::Node)
        });
        if !damaged {
            self.advice.clear();
            self.metrics.damaged_again = false;
            self.metrics.quarantine_full = false;
        }
        damaged && self.failed.is_none_or(|when| when.elapsed() >= pause)
    }

    pub fn record_failure(&mut self) {
        self.metrics.failed += 1;
        self.failed = Some(Instant::now());
    }

    /// Says whether the repair did or found anything that the log does not have yet.
    pub fn record(&mut self, answer: &Answer) -> bool {
        let Line { repair } = serde_json::from_str(&answer.line).unwrap_or_default();
        self.failed = None;
        let steps = repair.steps.len();
        if steps > 0 {
            self.metrics.done += 1;
            self.metrics.steps += steps as u64;
            let mut line = format!("repaired the node in {}", count(steps, "step"));
            if let Some(folder) = &repair.quarantine {
                line += &format!("; what was displaced is in {folder}");
            }
            output::warn(line);
        }
        let new_advice = repair.advice != self.advice;
        if new_advice {
            for advice in &repair.advice {
                output::warn(format!("not repaired: {}", advice.problem));
            }
            self.advice = repair.advice;
        }
        steps > 0 || new_advice
    }
}
