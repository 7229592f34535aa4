//! What shows only across nodes: where each finding is, and the tags that differ between nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use imgverify_engine::report::Severity;
use serde::Serialize;

use super::row::Row;

/// Where one code was found.
#[derive(Serialize)]
pub struct Spread<'a> {
    pub code: &'a str,
    pub severity: Severity,
    pub nodes: BTreeSet<&'a str>,
    /// The one that was given most often.
    pub message: &'a str,
}

/// The errors and warnings, with the worst and the most widespread first.
pub fn findings<'a>(rows: &'a [Row<'_>]) -> Vec<Spread<'a>> {
    // For each code, the nodes, and how often each message was given.
    let mut codes: BTreeMap<_, (BTreeSet<&str>, BTreeMap<&str, usize>)> = BTreeMap::new();
    for row in rows {
        for finding in row.findings() {
            if finding.severity > Severity::Note {
                let (nodes, messages) =
                    codes.entry((finding.severity, finding.code.as_str())).or_default();
                nodes.insert(&row.node);
                *messages.entry(&finding.message).or_default() += 1;
            }
        }
    }
    let mut spreads = Vec::new();
    for ((severity, code), (nodes, messages)) in codes {
        let commonest = messages.into_iter().min_by_key(|(_, count)| Reverse(*count));
        let message = commonest.map_or("", |(message, _)| message);
        spreads.push(Spread { code, severity, nodes, message });
    }
    spreads.sort_by_key(|spread| Reverse((spread.severity, spread.nodes.len())));
    spreads
}

/// One of the images that a tag means.
#[derive(Serialize)]
pub struct Drift<'a> {
    pub tag: &'a str,
    pub platform: &'a str,
    pub id: &'a str,
    pub nodes: BTreeSet<&'a str>,
}

/// The tags that mean different images on different nodes. Other platforms differ by design.
pub fn drift<'a>(rows: &'a [Row<'_>]) -> Vec<Drift<'a>> {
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
    let mut drift = Vec::new();
    for ((tag, platform), ids) in tags {
        // One tag can mean two images in two namespaces of the same nodes.
        let first = ids.values().next();
        if ids.values().all(|nodes| Some(nodes) == first) {
            continue;
        }
        for (id, nodes) in ids {
            drift.push(Drift { tag, platform, id, nodes });
        }
    }
    drift
}
