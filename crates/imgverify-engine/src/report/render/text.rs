//! The text report: what was checked, the images, the findings, and one line that sums them up.

use super::{
    Detail, disk, findings, images, import,
    page::Page,
    plan,
    style::{self, PLAIN, paint},
};
use crate::report::{
    Mode, Report, Severity, Verdict,
    text::{self, count},
};

/// The longest report, unless it is verbose or has a repair's steps.
const MOST_LINES: usize = 100;
/// What the findings get however long a repair's steps are.
const LEAST_FOR_FINDINGS: usize = 60;
const MOST_SOURCES: usize = 10;
/// How long a repair at boot is shown, unless the report is verbose.
const BOOT_REPAIR_AGE: jiff::SignedDuration = jiff::SignedDuration::from_hours(7 * 24);

pub fn report(report: &Report, detail: Detail) -> String {
    let mut page = Page::new(report, detail == Detail::Verbose);
    if detail != Detail::Quiet {
        sources(&mut page, report.sources());
        if let Some(repair) = report.repair() {
            plan::done(&mut page, repair);
        } else {
            boot_repairs(&mut page, report);
        }
        if detail != Detail::Plain {
            images::table(&mut page, report);
        }
        if let Some(planned) = report.import() {
            import::write(&mut page, planned);
        }
        disk::table(&mut page, report);
        let room = MOST_LINES.saturating_sub(page.line_count() + 1).max(LEAST_FOR_FINDINGS);
        findings::write(&mut page, report.findings(), room);
        if let Some(planned) = report.plan() {
            plan::planned(&mut page, planned);
        } else if let Some(repair) = report.repair() {
            plan::advice(&mut page, &repair.advice);
        }
    }
    let tally = paint(style::of_verdict(report.verdict()), tally(report));
    page.line(format!("{}. {tally} ({:.1} s)", extent(report), report.duration().as_secs_f64()));
    page.out
}

fn sources(page: &mut Page<'_>, sources: &[String]) {
    let shown = if page.is_verbose() { sources.len() } else { sources.len().min(MOST_SOURCES) };
    for source in &sources[..shown] {
        page.line(paint(PLAIN, source));
    }
    if shown < sources.len() {
        let more = text::grouped((sources.len() - shown) as u64);
        page.line(format!("and {more} more; --verbose lists them"));
    }
    page.line("");
}

fn boot_repairs(page: &mut Page<'_>, report: &Report) {
    let Some(repairs) = report.boot_repairs() else { return };
    let before = page.line_count();
    for repair in &repairs.recent {
        if page.is_verbose() || report.finished.duration_since(repair.finished) < BOOT_REPAIR_AGE {
            let time = repair.finished.strftime("%F %R UTC");
            page.line(paint(PLAIN, format!("Repair at boot, {time}: {}", repair.describe())));
        }
    }
    if page.line_count() > before {
        page.line("");
    }
}

/// How far the run looked.
fn extent(report: &Report) -> String {
    let totals = report.totals();
    let mut line = format!("{}, {}", count(totals.images, "image"), count(totals.layers, "layer"));
    if let Some(scope) = report.scope() {
        let part = if scope.is_partial() { ", part of the node" } else { "" };
        line = format!("{}{part}: {line}", text::printable(&scope.platforms.join(" and ")));
    }
    line += &match report.mode() {
        Mode::Full | Mode::Partial if report.is_intact() => {
            format!(", {} intact", count(totals.files, "file"))
        }
        Mode::Full | Mode::Partial => format!(", {} read", count(totals.files, "file")),
        Mode::New => format!(
            "; {} compared, {} skipped as found intact before",
            count(totals.snapshots.unwrap_or(0), "snapshot"),
            text::grouped(totals.skipped.unwrap_or(0))
        ),
        _ => "; quick check, so no layer was read".into(),
    };
    if let Some(packed) = totals.not_unpacked {
        line += &format!("; {} not unpacked", count(packed, "image"));
    }
    line
}

/// `2 errors, 1 warning.`
fn tally(report: &Report) -> String {
    let mut parts = Vec::new();
    for severity in [Severity::Error, Severity::Warning, Severity::Note] {
        let findings = report.findings().iter().filter(|finding| finding.severity == severity);
        let number: u64 = findings.map(|finding| 1 + finding.omitted.unwrap_or(0)).sum();
        if number > 0 {
            parts.push(count(number, &severity.to_string()));
        } else if severity == Severity::Error {
            parts.push("No errors".into());
        }
    }
    match report.verdict() {
        Verdict::Incomplete => format!("{}; not everything could be checked.", parts.join(", ")),
        Verdict::Ok | Verdict::Failed => format!("{}.", parts.join(", ")),
    }
}
