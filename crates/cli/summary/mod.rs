//! `summary`: the reports of many nodes as one table.

mod node;
mod read;
mod report;
mod row;
mod tables;

use std::{cmp::Reverse, time::Duration};

use imgverify::Verdict;
use imgverify::text::{self, count};
use imgverify_engine::report::render::style::{self, paint};

pub use self::read::Reports;
use self::row::Row;
use crate::{Failure, args, output};

/// What node-problem-detector keeps of a plugin's output. The newline counts too.
const DETECTOR_LINE: usize = 80;
/// The default of `--max-age`.
const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);
/// Rows of each table, without `--verbose`.
const ROWS: usize = 50;

pub fn run(args: &args::Summary) -> Result<Verdict, Failure> {
    let mut reports = Reports::default();
    for path in &args.files {
        reports.read(path)?;
    }
    if !reports.foreign.is_empty() {
        let places = text::some_of(&reports.foreign, 5);
        output::warn(format!("passed over text that is no report at {places}"));
    }
    for (pod, has_report) in &reports.pods {
        if !has_report {
            reports.silent.insert(pod.clone(), "its log has only other text".into());
        }
    }
    if reports.nodes.is_empty() {
        return Err(Failure::NoReports);
    }
    show(&reports, args)
}

/// Prints the summary.
pub fn show(reports: &Reports, args: &args::Summary) -> Result<Verdict, Failure> {
    let broken = reports.broken.len();
    if broken > 0 {
        output::warn(format!("cannot read the report at {}", text::some_of(&reports.broken, 5)));
    }
    let mut rows = Vec::new();
    for (name, namesakes) in &reports.nodes {
        for (index, node) in namesakes.iter().enumerate() {
            let name = match (namesakes.len(), &node.identity.pod) {
                (1, _) => name.clone(),
                (_, Some(pod)) => format!("{name} ({pod})"),
                (all, None) => format!("{name} ({} of {all})", index + 1),
            };
            rows.push(Row::judge(&name, node, args.max_age.unwrap_or(MAX_AGE), &args.origin));
        }
    }
    for (node, why) in &reports.silent {
        rows.push(Row::silent(node, why));
    }
    rows.sort_by_key(|row| Reverse(row.verdict));
    let mut verdict = rows.first().ok_or(Failure::NoReports)?.verdict;
    if broken > 0 {
        verdict = verdict.max(Verdict::Incomplete);
    }

    if args.quiet {
        output::print(&detector_line(&rows, broken))?;
    } else {
        let most = if args.verbose { usize::MAX } else { ROWS };
        let sections = [
            tables::nodes(&rows, most),
            tables::findings(&rows, most),
            tables::drift(&rows, most),
            paint(style::of_verdict(verdict), tally(&rows, broken)) + "\n",
        ];
        output::print(&sections.concat())?;
    }
    Ok(verdict)
}

/// `3 nodes: 1 failed, 2 ok`.
fn tally(rows: &[Row<'_>], broken: usize) -> String {
    let mut parts = Vec::new();
    for verdict in [Verdict::Failed, Verdict::Incomplete, Verdict::Ok] {
        let number = rows.iter().filter(|row| row.verdict == verdict).count();
        if number > 0 {
            parts.push(format!("{} {verdict}", text::grouped(number as u64)));
        }
    }
    if broken > 0 {
        parts.push(count(broken, "unreadable report"));
    }
    format!("{}: {}", count(rows.len(), "node"), parts.join(", "))
}

/// One line of ASCII for node-problem-detector. The rows are sorted, worst first.
fn detector_line(rows: &[Row<'_>], broken: usize) -> String {
    let line = match rows {
        [only] if only.verdict != Verdict::Ok => format!("{}: {}", only.verdict, only.reason),
        [Row { report: Some(report), .. }] if broken == 0 => {
            format!("ok: {}", count(report.image_count(), "image"))
        }
        [worst, ..] if worst.verdict != Verdict::Ok => {
            format!("{}; {}: {}", tally(rows, broken), worst.node, worst.reason)
        }
        _ => tally(rows, broken),
    };
    let ascii = line.chars().map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' });
    ascii.take(DETECTOR_LINE - 1).chain(['\n']).collect()
}
