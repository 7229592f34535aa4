//! The three tables of a summary: nodes, findings, and tags that differ between nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anstyle::Style;
use imgverify_engine::report::{
    Severity, Verdict,
    render::style::{self, PLAIN},
    text,
};

use super::row::Row;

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

pub fn nodes(rows: &[Row<'_>], most: usize) -> String {
    let mut table = Vec::new();
    for row in rows {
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
    // Every node that is not fine is listed, however many there are.
    let bad = rows.iter().filter(|row| row.verdict != Verdict::Ok).count();
    section(["STATUS", "NODE", "AGE", "IMAGES", "ERRORS", "WARNINGS", "WHY"], table, most.max(bad))
}

/// Where one code was found.
#[derive(Default)]
struct Spread<'a> {
    nodes: BTreeSet<&'a str>,
    /// How often each message was given.
    messages: BTreeMap<&'a str, usize>,
}

pub fn findings(rows: &[Row<'_>], most: usize) -> String {
    let mut codes: BTreeMap<(Severity, &str), Spread<'_>> = BTreeMap::new();
    for row in rows {
        for finding in row.findings() {
            if finding.severity > Severity::Note {
                let spread = codes.entry((finding.severity, &finding.code)).or_default();
                spread.nodes.insert(&row.node);
                *spread.messages.entry(&finding.message).or_default() += 1;
            }
        }
    }
    let mut codes: Vec<_> = codes.into_iter().collect();
    codes.sort_by_key(|((severity, _), spread)| Reverse((*severity, spread.nodes.len())));

    let mut table = Vec::new();
    for ((severity, code), spread) in codes {
        let nodes = if spread.nodes.len() == rows.len() && rows.len() > 1 {
            format!("all {}, everywhere", text::grouped(rows.len() as u64))
        } else {
            some_nodes(&spread.nodes, 2)
        };
        let commonest = spread.messages.iter().min_by_key(|(_, count)| Reverse(**count));
        let message = commonest.map_or("", |(message, _)| message);
        let cells = [format!("{severity}[{code}]"), nodes, message.into()];
        table.push((style::of_severity(severity), cells));
    }
    section(["FINDING", "NODES", "MOST OFTEN"], table, most)
}

/// The tags that mean different images on different nodes. Other platforms differ by design.
pub fn drift(rows: &[Row<'_>], most: usize) -> String {
    // For each tag and platform, the nodes that have each image id.
    let mut tags: BTreeMap<(&str, &str), BTreeMap<&str, BTreeSet<&str>>> = BTreeMap::new();
    for row in rows {
        let Some(report) = row.report else { continue };
        for image in &report.images {
            // With no platform its config was not read, and its id may be a stand-in.
            let Some(platform) = &image.platform else { continue };
            for name in image.names.iter().filter(|name| !name.contains("sha256:")) {
                let ids = tags.entry((name, platform)).or_default();
                ids.entry(&image.id).or_default().insert(&row.node);
            }
        }
    }
    let mut table = Vec::new();
    for ((name, _), ids) in tags {
        // One tag can mean two images in two namespaces of the same nodes.
        let first = ids.values().next();
        if ids.values().all(|nodes| Some(nodes) == first) {
            continue;
        }
        for (id, nodes) in &ids {
            let cells = [name.into(), id.chars().take(SHORT_ID).collect(), some_nodes(nodes, 3)];
            table.push((PLAIN, cells));
        }
    }
    section(["TAG THAT DIFFERS", "IMAGE", "NODES"], table, most)
}
