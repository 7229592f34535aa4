//! The judgement of one node.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use imgverify_engine::report::{BootRepair, Origin, Severity, Verdict, system_time, text};

use super::{
    node::Node,
    report::{Finding, NodeReport},
};

#[derive(Debug)]
pub struct Row<'a> {
    pub node: String,
    /// The report that decides. Absent if the node sent none.
    pub report: Option<&'a NodeReport>,
    pub age: Option<Duration>,
    pub verdict: Verdict,
    /// The codes of the worst findings that count, or why the report cannot be trusted.
    pub reason: String,
    /// Those that are no older than a report may be, newest first.
    pub boot_repairs: Vec<&'a BootRepair>,
}

impl<'a> Row<'a> {
    /// The worst report decides, and among equals one of the whole node, and then the newest.
    /// With no `origins`, every finding counts.
    pub fn judge(name: &str, node: &'a Node, max_age: Duration, origins: &[Origin]) -> Self {
        let mut rows = Vec::new();
        for (position, report) in node.reports.iter().enumerate() {
            let (is_whole, is_newest) =
                (report.narrowness().is_none(), position + 1 == node.reports.len());
            // A narrow run that found nothing is no reason to doubt the node once it is old.
            if is_whole || is_newest || report.verdict() != Verdict::Ok {
                rows.push((Self::of_report(name, report, max_age, origins), is_whole));
            }
        }
        let worst = rows.into_iter().max_by_key(|(row, is_whole)| (row.verdict, *is_whole));
        let mut row = worst.map_or_else(|| Self::silent(name, "it has none"), |(row, _)| row);
        if let Some(repairs) = node.reports.iter().rev().find_map(|it| it.boot_repairs.as_ref()) {
            row.boot_repairs.extend(&repairs.recent);
            row.boot_repairs.retain(|repair| age_of(repair.finished()) <= max_age);
        }
        row
    }

    fn of_report(
        name: &str,
        report: &'a NodeReport,
        max_age: Duration,
        origins: &[Origin],
    ) -> Self {
        let age = report.finished.map(system_time).map(age_of);
        let stale = age.is_none_or(|age| age > max_age);
        let mut counted = Vec::from_iter(&report.findings);
        counted.retain(|finding| finding.verdict_for(origins).is_some());
        let verdict = if stale {
            Verdict::Incomplete
        } else if origins.is_empty() || report.findings.is_empty() {
            report.verdict()
        } else {
            let verdicts = counted.iter().filter_map(|finding| finding.verdict_for(origins));
            verdicts.max().unwrap_or(Verdict::Ok)
        };
        let reason = reason(report, &counted, stale);
        Self {
            node: name.into(),
            report: Some(report),
            age,
            verdict,
            reason,
            boot_repairs: Vec::new(),
        }
    }

    /// A node or an input that has no report.
    pub fn silent(name: &str, why: &str) -> Self {
        let reason = format!("sent no report: {why}");
        Self {
            node: name.into(),
            report: None,
            age: None,
            verdict: Verdict::Incomplete,
            reason,
            boot_repairs: Vec::new(),
        }
    }

    /// Whether it is ok by a report of the whole node.
    pub fn is_healthy(&self) -> bool {
        self.verdict == Verdict::Ok && self.report.is_some_and(|it| it.narrowness().is_none())
    }

    pub fn findings(&self) -> &'a [Finding] {
        self.report.map_or(&[], |report| &report.findings)
    }

    /// The number of findings of any origin, with those that the report left out.
    pub fn count(&self, severity: Severity) -> u64 {
        let mut sum = 0u64;
        for finding in self.findings() {
            if finding.severity == severity {
                sum = sum.saturating_add(1).saturating_add(finding.omitted.unwrap_or(0));
            }
        }
        sum
    }
}

/// A time in the future has the age 0.
pub fn age_of(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

fn reason(report: &NodeReport, counted: &[&Finding], stale: bool) -> String {
    let found = match &report.error {
        Some(error) => format!("could not run: {error}"),
        None => text::some_of(worst_codes(counted), 3),
    };
    let doubt = if report.future {
        "report from the future, check the clock"
    } else if report.finished.is_none() {
        "report has no time"
    } else if stale {
        "report too old"
    } else if found.is_empty()
        && let Some(narrowness) = report.narrowness()
    {
        narrowness
    } else {
        return found;
    };
    if found.is_empty() { doubt.into() } else { format!("{doubt}; it had {found}") }
}

fn worst_codes<'a>(findings: &[&'a Finding]) -> BTreeSet<&'a str> {
    let worst = findings.iter().map(|finding| finding.severity).max();
    let mut codes = BTreeSet::new();
    for finding in findings {
        if Some(finding.severity) == worst && finding.severity > Severity::Note {
            codes.insert(finding.code.as_str());
        }
    }
    codes
}
