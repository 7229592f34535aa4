//! Metrics in Prometheus's text format. Every label value is one of our own words, so none needs escaping.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::report::{BootRepairs, Code, DiskUse, Holder, Mode, Origin, Report, Severity, Verdict};

#[derive(Clone, Debug, Default)]
pub struct Metrics {
    images: HashMap<Verdict, u64>,
    findings: HashMap<(Code, Severity), u64>,
    errors: HashMap<Option<Origin>, u64>,
    /// From the last run that counted it.
    disk: Vec<DiskUse>,
    finished: Option<SystemTime>,
    duration: Duration,
    /// The bytes of the layers that the last full scan read.
    bytes: u64,
    success: bool,
    /// When the last run ended that was no full scan.
    looked: Option<SystemTime>,
    /// Absent before a node's first report: a counter that went from 0 to its stored value would
    /// look like a new repair.
    boot_repairs: Option<BootRepairs>,
    /// Present with `watch --repair`.
    pub repairs: Option<Repairs>,
}

/// What `watch --repair` has done since it started.
#[derive(Clone, Debug, Default)]
pub struct Repairs {
    /// Repairs that changed something.
    pub done: u64,
    /// Repairs that ended with an error.
    pub failed: u64,
    pub steps: u64,
    pub bytes: u64,
    /// Whether the last repair left damage because a file that was mended has gone bad again.
    pub damaged_again: bool,
    /// Whether it left damage because the quarantine has no room.
    pub quarantine_full: bool,
    /// Whether it left damage because a filesystem has no room.
    pub disk_full: bool,
}

impl Metrics {
    pub fn of(report: &Report) -> Self {
        let mut metrics = Self::default();
        match report.mode() {
            Mode::Full => metrics.record_scan(report),
            _ => metrics.record_look(report),
        }
        metrics
    }

    /// After a scan that could not run. The counts stay, so that an alert on damage does not clear.
    pub fn record_failed_scan(&mut self, duration: Duration) {
        self.duration = duration;
        self.success = false;
    }

    /// A scan that did not read every layer in its scope counts as a look.
    pub fn record_scan(&mut self, report: &Report) {
        if !matches!(report.mode(), Mode::Full | Mode::Partial) {
            return self.record_look(report);
        }
        self.count(report);
        self.finished = Some(report.finished());
        self.duration = report.duration();
        self.bytes = report.totals().bytes;
    }

    /// A look renews the counts. The time of the last full scan stays, so that it can grow stale.
    pub fn record_look(&mut self, report: &Report) {
        self.count(report);
        self.looked = Some(report.finished());
    }

    pub fn record_failed_look(&mut self) {
        self.success = false;
    }

    fn count(&mut self, report: &Report) {
        self.success = true;
        self.images.clear();
        self.findings.clear();
        self.errors.clear();
        if report.node().is_some() {
            self.boot_repairs = Some(report.boot_repairs().cloned().unwrap_or_default());
        }
        if !report.disk().is_empty() {
            self.disk = report.disk().to_vec();
            self.disk.retain(|used| used.holder != Holder::Unknown);
        }
        for image in report.images() {
            *self.images.entry(image.status).or_default() += 1;
        }
        for finding in report.findings() {
            let number = 1 + finding.omitted.unwrap_or(0);
            *self.findings.entry((finding.code, finding.severity)).or_default() += number;
            if finding.severity == Severity::Error {
                *self.errors.entry(finding.origin).or_default() += number;
            }
        }
    }

    fn write_counts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        header(f, "images", "gauge", "Images by status in the last scan.")?;
        for status in [Verdict::Ok, Verdict::Failed, Verdict::Incomplete] {
            let number = self.images.get(&status).unwrap_or(&0);
            writeln!(f, r#"imgverify_images{{status="{status}"}} {number}"#)?;
        }
        header(f, "findings", "gauge", "Findings by code and severity in the last scan.")?;
        for code in Code::ALL {
            for severity in [Severity::Error, Severity::Warning, Severity::Note] {
                let Some(number) = self.findings.get(&(*code, severity)) else { continue };
                let labels = format!(r#"code="{code}",severity="{severity}""#);
                writeln!(f, "imgverify_findings{{{labels}}} {number}")?;
            }
        }
        header(f, "errors", "gauge", "Errors in the last scan, by who is at fault.")?;
        for origin in Origin::ALL.map(Some).into_iter().chain([None]) {
            let number = self.errors.get(&origin).unwrap_or(&0);
            let origin = origin.map_or("unknown", Origin::as_str);
            writeln!(f, r#"imgverify_errors{{origin="{origin}"}} {number}"#)?;
        }
        Ok(())
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_counts(f)?;
        write_disk(f, &self.disk)?;
        if let Some(repairs) = &self.repairs {
            repairs.fmt(f)?;
        }
        if let Some(repairs) = &self.boot_repairs {
            write_boot_repairs(f, repairs)?;
        }
        if let Some(looked) = self.looked {
            let help = "When the last run ended that was no full scan.";
            gauge(f, "last_look_timestamp_seconds", help, unix_seconds(looked))?;
        }
        let help = "When the last full scan ended, or 0 before the first.";
        gauge(f, "last_run_timestamp_seconds", help, self.finished.map_or(0, unix_seconds))?;
        let seconds = self.duration.as_millis() as f64 / 1000.0;
        gauge(f, "run_duration_seconds", "How long the last scan took.", seconds)?;
        gauge(
            f,
            "run_bytes",
            "The bytes of the layers that the last full scan verified.",
            self.bytes,
        )?;
        let help = "Whether the last scan could run, whatever it found.";
        gauge(f, "run_success", help, u8::from(self.success))
    }
}

impl fmt::Display for Repairs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        header(f, "repairs_total", "counter", "Unattended repairs, by their result.")?;
        writeln!(f, r#"imgverify_repairs_total{{result="done"}} {}"#, self.done)?;
        writeln!(f, r#"imgverify_repairs_total{{result="failed"}} {}"#, self.failed)?;
        counter(f, "repair_steps_total", "Files and blobs that repairs have changed.", self.steps)?;
        counter(f, "repair_bytes_total", "Bytes that repairs have put back.", self.bytes)?;
        let help = "Whether the last repair left damage for this reason.";
        header(f, "repair_stopped", "gauge", help)?;
        for (reason, stopped) in [
            ("damaged-again", self.damaged_again),
            ("quarantine-full", self.quarantine_full),
            ("disk-full", self.disk_full),
        ] {
            writeln!(f, r#"imgverify_repair_stopped{{reason="{reason}"}} {}"#, u8::from(stopped))?;
        }
        Ok(())
    }
}

fn write_boot_repairs(f: &mut fmt::Formatter<'_>, repairs: &BootRepairs) -> fmt::Result {
    header(f, "boot_repairs_total", "counter", "Repairs at boot, by their result.")?;
    writeln!(f, r#"imgverify_boot_repairs_total{{result="done"}} {}"#, repairs.done)?;
    writeln!(f, r#"imgverify_boot_repairs_total{{result="failed"}} {}"#, repairs.failed)?;
    counter(f, "boot_repair_steps_total", "The steps of the repairs at boot.", repairs.steps)?;
    counter(f, "boot_repair_bytes_total", "Bytes that repairs at boot put back.", repairs.bytes)?;
    let Some(last) = repairs.recent.first() else { return Ok(()) };
    let name = "last_boot_repair_timestamp_seconds";
    let result = if last.error.is_some() { "failed" } else { "done" };
    header(f, name, "gauge", "When the last repair at boot ended.")?;
    writeln!(f, r#"imgverify_{name}{{result="{result}"}} {}"#, unix_seconds(last.finished()))
}

fn write_disk(f: &mut fmt::Formatter<'_>, disk: &[DiskUse]) -> fmt::Result {
    if disk.is_empty() {
        return Ok(());
    }
    header(f, "disk_bytes", "gauge", "The space that the store takes, by what holds it.")?;
    for DiskUse { holder, bytes, .. } in disk {
        writeln!(f, r#"imgverify_disk_bytes{{holder="{holder}"}} {bytes}"#)?;
    }
    let reclaimable = disk.iter().fold(0u64, |sum, used| sum.saturating_add(used.reclaimable));
    gauge(f, "disk_reclaimable_bytes", "The space that nothing can use again.", reclaimable)
}

fn header(f: &mut fmt::Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP imgverify_{name} {help}\n# TYPE imgverify_{name} {kind}")
}

/// A counter with no labels.
fn counter(f: &mut fmt::Formatter<'_>, name: &str, help: &str, value: u64) -> fmt::Result {
    header(f, name, "counter", help)?;
    writeln!(f, "imgverify_{name} {value}")
}

/// A gauge with no labels.
fn gauge(
    f: &mut fmt::Formatter<'_>,
    name: &str,
    help: &str,
    value: impl fmt::Display,
) -> fmt::Result {
    header(f, name, "gauge", help)?;
    writeln!(f, "imgverify_{name} {value}")
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
