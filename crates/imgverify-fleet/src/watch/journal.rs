//! What a watch tells its caller, who does the printing.

use std::{fmt, time::Instant};

use imgverify_engine::report::{FailedRun, Mode, Report, render::Format};

use super::recap;

/// News from a [`Watch`](super::Watch).
#[non_exhaustive]
pub enum Update<'a> {
    /// The report of a scan, or of a look or a repair that has something new to say.
    #[non_exhaustive]
    Report {
        /// The report.
        report: &'a Report,
        /// Its line for a log. That of a look also names the scan before it, for a summary.
        json: &'a str,
        /// The metrics, in Prometheus's text format.
        metrics: &'a dyn fmt::Display,
    },
    /// A scan or a look could not run.
    #[non_exhaustive]
    Failed {
        /// Why.
        run: &'a FailedRun,
        /// The metrics. They keep the last counts, so that an alert on damage does not clear.
        metrics: &'a dyn fmt::Display,
    },
    /// The node is as it was, but the times and counters in these metrics are new.
    Metrics(&'a dyn fmt::Display),
    /// The short form of the last report, as a line for a log. See [`Watch::recap`](super::Watch::recap).
    Recap(&'a str),
    /// A sentence about a repair or an Event. It can hold text from an image.
    Message(&'a str),
}

pub struct Journal<'a> {
    publish: &'a mut dyn FnMut(Update<'_>),
    recaps: bool,
    /// The recap of the last report, unless a failure has followed it.
    recap: Option<String>,
    /// When it is to be given again.
    recap_due: Option<Instant>,
    /// When the last scan ended that read every layer.
    scanned: Option<jiff::Timestamp>,
}

impl<'a> Journal<'a> {
    pub fn new(publish: &'a mut dyn FnMut(Update<'_>), recaps: bool) -> Self {
        Self { publish, recaps, recap: None, recap_due: None, scanned: None }
    }

    pub fn report(&mut self, report: &Report, metrics: &dyn fmt::Display) {
        if matches!(report.mode(), Mode::Full | Mode::Partial) {
            self.scanned = report.finished().try_into().ok();
        }
        let json = self.linked(report, &report.render(Format::Json));
        (self.publish)(Update::Report { report, json: &json, metrics });
        if self.recaps {
            let recap = self.linked(report, &recap::of(report));
            if json.len() > recap::LOG_LINE {
                (self.publish)(Update::Recap(&recap));
            }
            self.recap = Some(recap);
            self.recap_due = Some(Instant::now() + recap::DELAY);
        }
    }

    /// A look reads again all that the scan before it found damaged. Its JSON `line` names that
    /// scan, so that `summary` lets it clear the scan's findings.
    fn linked(&self, report: &Report, line: &str) -> String {
        match (self.scanned, line.trim_end().strip_suffix('}')) {
            (Some(scanned), Some(fields)) if report.mode() == Mode::New => {
                format!("{fields},\"follows\":\"{scanned}\"}}\n")
            }
            _ => line.into(),
        }
    }

    /// Says that a scan could not run. That is said again within a minute, so it needs no recap.
    pub fn failure(&mut self, run: &FailedRun, metrics: &dyn fmt::Display) {
        self.recap = None;
        (self.publish)(Update::Failed { run, metrics });
    }

    /// A recap follows, so that messages cannot push the node's state out of `kubectl logs --tail`.
    pub fn message(&mut self, message: &str) {
        (self.publish)(Update::Message(message));
        self.recap_due.get_or_insert_with(Instant::now);
    }

    pub fn metrics(&mut self, metrics: &dyn fmt::Display) {
        (self.publish)(Update::Metrics(metrics));
    }

    pub fn recap_if_due(&mut self) {
        if self.recap_due.take_if(|due| *due <= Instant::now()).is_some()
            && let Some(recap) = &self.recap
        {
            (self.publish)(Update::Recap(recap));
        }
    }
}
