//! Metrics in Prometheus's text format. Every label value is one of our own words, so none needs escaping.

use std::{
    collections::HashMap,
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use imgverify::{Code, Report, Severity, Verdict};

#[derive(Clone, Default)]
pub struct Metrics {
    images: HashMap<Verdict, u64>,
    findings: HashMap<(Code, Severity), u64>,
    finished: Option<SystemTime>,
    duration: Duration,
    success: bool,
}

impl Metrics {
    pub fn of(report: &Report) -> Self {
        let mut metrics = Self {
            finished: Some(report.finished()),
            duration: report.duration(),
            success: true,
            ..Self::default()
        };
        for image in report.images() {
            *metrics.images.entry(image.status).or_default() += 1;
        }
        for finding in report.findings() {
            *metrics.findings.entry((finding.code, finding.severity)).or_default() +=
                1 + finding.omitted.unwrap_or(0);
        }
        metrics
    }

    /// After a scan that could not run. The counts stay, so that an alert on damage does not clear.
    pub fn failed(self, duration: Duration) -> Self {
        Self { finished: Some(SystemTime::now()), duration, success: false, ..self }
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut gauge = |name: &str, help: &str, samples: &[(String, f64)]| {
            writeln!(f, "# HELP imgverify_{name} {help}\n# TYPE imgverify_{name} gauge")?;
            samples
                .iter()
                .try_for_each(|(labels, value)| writeln!(f, "imgverify_{name}{labels} {value}"))
        };
        let number = |count: Option<&u64>| count.copied().unwrap_or(0) as f64;
        let images = [Verdict::Ok, Verdict::Failed, Verdict::Incomplete]
            .map(|status| (format!(r#"{{status="{status}"}}"#), number(self.images.get(&status))));
        gauge("images", "Images by status in the last scan.", &images)?;
        let kinds = Code::ALL.iter().flat_map(|code| {
            [Severity::Error, Severity::Warning, Severity::Note].map(|severity| (*code, severity))
        });
        let findings = kinds.map(|(code, severity)| {
            (
                format!(r#"{{code="{code}",severity="{severity}"}}"#),
                number(self.findings.get(&(code, severity))),
            )
        });
        gauge(
            "findings",
            "Findings by code and severity in the last scan.",
            &findings.collect::<Vec<_>>(),
        )?;
        let finished =
            self.finished.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        gauge(
            "last_run_timestamp_seconds",
            "When the last scan ended, or 0 before the first.",
            &[(String::new(), finished.as_secs() as f64)],
        )?;
        gauge(
            "run_duration_seconds",
            "How long the last scan took.",
            &[(String::new(), self.duration.as_millis() as f64 / 1000.0)],
        )?;
        gauge(
            "run_success",
            "Whether the last scan could run, whatever it found.",
            &[(String::new(), u8::from(self.success).into())],
        )
    }
}
