//! Where `watch` writes its reports: standard output, and the file of `--output`.

use std::{path::PathBuf, time::Instant};

use imgverify::{Mode, Report};
use imgverify_engine::report::render::prometheus::Metrics;

use super::{child::Answer, recap};
use crate::{
    args::{self, Format},
    output::{self, Output},
};

pub struct Log {
    format: Format,
    file: Option<PathBuf>,
    /// Writes in the chosen format, to the file or else to standard output.
    chosen: Output,
    json: Output,
    recaps: bool,
    /// The recap of the last report, unless a failure has followed it.
    recap: Option<String>,
    /// When it is to be printed again.
    recap_due: Option<Instant>,
    /// When the last scan ended that read every layer.
    scanned: Option<jiff::Timestamp>,
}

impl Log {
    pub fn new(args: &args::Watch) -> Self {
        let common = &args.node.common;
        Self {
            format: common.format.unwrap_or(Format::Json),
            file: common.output.clone(),
            chosen: Output::new(common, Format::Json, Some(&args.node)),
            json: Output::json(&args.node),
            recaps: args.recap,
            recap: None,
            recap_due: None,
            scanned: None,
        }
    }

    /// With `--output` the chosen format goes to the file, and the log still gets its line.
    fn prints_json(&self) -> bool {
        self.format == Format::Json || self.file.is_some()
    }

    pub fn report(&mut self, answer: &Answer, metrics: &Metrics) {
        if matches!(answer.report.mode(), Mode::Full | Mode::Partial) {
            self.scanned = answer.report.finished().try_into().ok();
        }
        let line = self.linked(&answer.report, &answer.line);
        match self.format {
            Format::Prometheus => self.write(&metrics.to_string()),
            Format::Json if self.file.is_some() => self.write(&line),
            Format::Json => {}
            _ => {
                let written = self.chosen.write(&answer.report.clone().without_changes());
                written.map(drop).unwrap_or_else(output::warn);
            }
        }
        if !self.prints_json() {
            return;
        }
        output::print(&line).unwrap_or_else(output::warn);
        if self.recaps {
            let recap = self.linked(&answer.report, &recap::of(&answer.report));
            if line.len() > recap::LOG_LINE {
                output::print(&recap).unwrap_or_else(output::warn);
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
    pub fn failure(&mut self, message: &str, metrics: &Metrics) {
        self.recap = None;
        if self.format == Format::Prometheus {
            self.write(&metrics.to_string());
        } else {
            self.chosen
                .write_failure(imgverify::FailedRun::new(message))
                .unwrap_or_else(output::warn);
        }
        if self.file.is_some() {
            self.json
                .write_failure(imgverify::FailedRun::new(message))
                .unwrap_or_else(output::warn);
        }
    }

    /// A recap follows, so that warnings cannot push the node's state out of `kubectl logs --tail`.
    pub fn warn(&mut self, message: impl ToString) {
        output::warn(message);
        self.recap_due.get_or_insert_with(Instant::now);
    }

    /// Renews a metrics file when the report is unchanged, as its times and counters are not.
    pub fn renew_metrics(&self, metrics: &Metrics) {
        if self.format == Format::Prometheus && self.file.is_some() {
            self.write(&metrics.to_string());
        }
    }

    pub fn recap_due(&self) -> Option<Instant> {
        self.recap_due
    }

    pub fn print_recap(&mut self) {
        self.recap_due = None;
        if let Some(recap) = &self.recap {
            output::print(recap).unwrap_or_else(output::warn);
        }
    }

    fn write(&self, text: &str) {
        let written = match &self.file {
            Some(file) => output::replace(file, text),
            None => output::print(text),
        };
        written.unwrap_or_else(output::warn);
    }
}
