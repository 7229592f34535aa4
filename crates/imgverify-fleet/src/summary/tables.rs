//! The tables of a summary: nodes, findings, repairs at boot, and tags that differ between nodes.

use std::{collections::BTreeSet, time::Duration};

use anstyle::Style;
use imgverify_engine::report::{
    Severity, Verdict,
    render::style::{self, PLAIN},
    text,
};

use super::{
    row::{Row, age_of},
    spread,
};

/// `sha256:` and twelve digits.
const SHORT_ID: usize = 19;

/// A table of at most `most` rows, or nothing if there are none.
fn section<const N: usize>(
    headings: [&str; N],
    mut rows: Vec<(Style, [String; N])>,
    most: usize,
) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let more = match rows.len().saturating_sub(most) {
        0 => String::new(),
        more => format!("and {} more; --verbose lists them\n", text::grouped(more as u64)),
    };
    rows.truncate(most);
    format!("{}{more}\n", style::table(headings, rows))
}

fn short_age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds @ 7200..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    }
}

/// `3: node-1, node-2 and 1 more`.
fn some_nodes(nodes: &BTreeSet<&str>, most: usize) -> String {
    format!("{}: {}", text::grouped(nodes.len() as u64), text::some_of(nodes, most))
}

/// The healthy nodes are only counted, unless there is no limit on the rows.
pub fn nodes(rows: &[Row<'_>], most: usize) -> String {
    let mut table = Vec::new();
    for row in rows.iter().filter(|row| most == usize::MAX || !row.is_healthy()) {
        let [images, errors, warnings] = match row.report {
            Some(report) => {
                [report.image_count(), row.count(Severity::Error), row.count(Severity::Warning)]
                    .map(text::grouped)
            }
            None => ["?"; 3].map(String::from),
        };
        let age = row.age.map_or("?".into(), short_age);
        let (status, node, why) = (row.verdict.to_string(), row.node.clone(), row.reason.clone());
        let cells = [status, node, age, images, errors, warnings, why];
        table.push((style::of_verdict(row.verdict), cells));
    }
    // Every node that is not ok is listed, however many there are.
    let bad = rows.iter().filter(|row| row.verdict != Verdict::Ok).count();
    table.truncate(most.max(bad));
    if table.is_empty() {
        return String::new();
    }
    let rest = match rows.len() - table.len() {
        0 => String::new(),
        rest => format!("and {} ok; --verbose lists them\n", text::grouped(rest as u64)),
    };
    let headings = ["STATUS", "NODE", "AGE", "IMAGES", "ERRORS", "WARNINGS", "WHY"];
    format!("{}{rest}\n", style::table(headings, table))
}

pub fn findings(rows: &[Row<'_>], most: usize) -> String {
    let mut table = Vec::new();
    for spread::Spread { code, severity, nodes, message } in spread::findings(rows) {
        let nodes = if nodes.len() == rows.len() && rows.len() > 1 {
            format!("all {}, everywhere", text::grouped(rows.len() as u64))
        } else {
            some_nodes(&nodes, 2)
        };
        let cells = [format!("{severity}[{code}]"), nodes, message.into()];
        table.push((style::of_severity(severity), cells));
    }
    section(["FINDING", "NODES", "MOST OFTEN"], table, most)
}

pub fn boot_repairs(rows: &[Row<'_>], most: usize) -> String {
    let mut table = Vec::new();
    for row in rows {
        for repair in &row.boot_repairs {
            let age = short_age(age_of(repair.finished()));
            table.push((PLAIN, [row.node.clone(), age, repair.describe()]));
        }
    }
    section(["REPAIR AT BOOT", "AGE", "RESULT"], table, most)
}

pub fn drift(rows: &[Row<'_>], most: usize) -> String {
    let mut table = Vec::new();
    for spread::Drift { tag, id, nodes, .. } in spread::drift(rows) {
        let cells = [tag.into(), id.chars().take(SHORT_ID).collect(), some_nodes(&nodes, 3)];
        table.push((PLAIN, cells));
    }
    section(["TAG THAT DIFFERS", "IMAGE", "NODES"], table, most)
}
