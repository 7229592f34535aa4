//! `summary`: the reports of many nodes as one table.

mod files;
mod node;
pub mod read;
mod report;
mod row;
mod spread;
mod tables;

use std::{cmp::Reverse, time::Duration};

use imgverify_engine::report::{
    Origin, Severity, Verdict,
    render::{
        Detail, Text, json,
        style::{self, paint},
    },
    text::{self, count},
};
use serde_json::json;

use self::{read::Reports, row::Row};

/// What node-problem-detector keeps of a plugin's output. The newline counts too.
const DETECTOR_LINE: usize = 80;
/// Rows of each table, unless it is verbose.
const ROWS: usize = 50;

/// The judgement of every node in some [`Reports`].
#[derive(Debug)]
pub struct Summary<'a> {
    /// Worst first.
    rows: Vec<Row<'a>>,
    /// How many reports could not be read.
    broken: usize,
}

impl<'a> Summary<'a> {
    /// The usual limit on the age of a report.
    pub const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 3600);

    /// Judges each node. One whose report is older than `max_age` is incomplete. If `origins` are
    /// given, they decide as in [`Report::verdict_for`](imgverify_engine::Report::verdict_for).
    pub fn of(reports: &'a Reports, max_age: Duration, origins: &[Origin]) -> Self {
        let mut rows = Vec::new();
        for (name, namesakes) in &reports.nodes {
            for (index, node) in namesakes.iter().enumerate() {
                let name = match (namesakes.len(), &node.identity.pod) {
                    (1, _) => name.clone(),
                    (_, Some(pod)) => format!("{name} ({pod})"),
                    (all, None) => format!("{name} ({} of {all})", index + 1),
                };
                rows.push(Row::judge(&name, node, max_age, origins));
            }
        }
        for (node, why) in reports.without_report() {
            rows.push(Row::silent(node, why));
        }
        rows.sort_by_key(|row| Reverse(row.verdict));
        Self { rows, broken: reports.broken.len() }
    }

    /// That of the worst node. With no node, or a report that cannot be read, it is never `Ok`.
    pub fn verdict(&self) -> Verdict {
        let worst = self.rows.first().map_or(Verdict::Incomplete, |row| row.verdict);
        if self.broken > 0 { worst.max(Verdict::Incomplete) } else { worst }
    }

    /// Each node's name and verdict, and the reason in a few words. The worst come first.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, Verdict, &str)> {
        self.rows.iter().map(|row| (row.node.as_str(), row.verdict, row.reason.as_str()))
    }

    /// The tables that the program prints. [`Detail::Quiet`] gives node-problem-detector's line.
    pub fn render(&self, Text { detail, color }: Text) -> String {
        let Self { rows, broken } = self;
        let most = match detail {
            Detail::Quiet => return detector_line(rows, *broken),
            Detail::Verbose => usize::MAX,
            _ => ROWS,
        };
        let sections = [
            tables::nodes(rows, most),
            tables::findings(rows, most),
            tables::boot_repairs(rows, most),
            tables::drift(rows, most),
            paint(style::of_verdict(self.verdict()), tally(rows, *broken)) + "\n",
        ];
        style::finish(sections.concat(), color)
    }

    /// All that the tables say, with every node, as one line of JSON.
    pub fn json(&self) -> String {
        let node = |row: &Row<'_>| {
            json!({
                "node": row.node,
                "status": row.verdict,
                "reason": row.reason,
                "finished": row.report.and_then(|report| report.finished),
                "images": row.report.map(|report| report.image_count()),
                "errors": row.report.map(|_| row.count(Severity::Error)),
                "warnings": row.report.map(|_| row.count(Severity::Warning)),
                "boot_repairs": row.boot_repairs,
            })
        };
        json::line(&json!({
            // With `schema`, a saved summary would be read as a node's report.
            "summary_schema": 1,
            "verdict": self.verdict(),
            "nodes": Vec::from_iter(self.rows.iter().map(node)),
            "findings": spread::findings(&self.rows),
            "drift": spread::drift(&self.rows),
            "unreadable_reports": self.broken,
        }))
    }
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
