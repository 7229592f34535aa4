//! `summary`: the reports of many nodes as one table.

mod read;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use imgverify::{Severity, Verdict};
use imgverify_core::text::{self, count};

use self::read::{NodeReport, Reports};
use crate::{
    Failure, args, output,
    render::style::{self, PLAIN, paint},
};

/// What node-problem-detector keeps of a plugin's output. The newline counts too.
const PLUGIN_LINE: usize = 80;
/// Rows of each table, without `--verbose`.
const ROWS: usize = 50;

struct Row<'a> {
    node: &'a str,
    report: &'a NodeReport,
    age: Option<Duration>,
    stale: bool,
    verdict: Verdict,
}

pub fn run(args: &args::Summary) -> Result<Verdict, Failure> {
    let mut reports = Reports::default();
    args.files.iter().try_for_each(|path| reports.read(path))?;
    for (places, what) in [
        (&reports.broken, "cannot read the report at"),
        (&reports.foreign, "passed over text that is no report at"),
    ] {
        if !places.is_empty() {
            output::warn(format!("{what} {}", text::some_of(places, 5)));
        }
    }
    let now = jiff::Timestamp::now();
    let mut rows = Vec::new();
    for (node, report) in &reports.newest {
        let age = report
            .finished
            .map(|finished| now.duration_since(finished).try_into().unwrap_or_default());
        let stale = args.max_age.is_some_and(|most| age.is_none_or(|age| age > most));
        rows.push(Row {
            node,
            report,
            age,
            stale,
            verdict: if stale { Verdict::Incomplete } else { report.verdict() },
        });
    }
    rows.sort_by_key(|row| Reverse(row.verdict));
    let worst = rows.first().ok_or(Failure::NoReports)?.verdict;
    let verdict = if reports.broken.is_empty() { worst } else { worst.max(Verdict::Incomplete) };

    let tally = tally(&rows, reports.broken.len());
    let most = if args.verbose { usize::MAX } else { ROWS };
    output::print(&match args.quiet {
        true => plugin_line(&rows, &tally),
        false => [
            nodes(&rows, most),
            findings(&rows, most),
            drift(&rows, most),
            paint(style::of_verdict(verdict), tally) + "\n",
        ]
        .concat(),
    })?;
    Ok(verdict)
}

impl Row<'_> {
    fn count(&self, severity: Severity) -> u64 {
        let findings = self.report.findings.iter().filter(|finding| finding.severity == severity);
        findings.fold(0, |sum, finding| {
            finding.omitted.unwrap_or(0).saturating_add(1).saturating_add(sum)
        })
    }

    /// The codes of its worst findings, or why there are none to trust.
    fn reason(&self) -> String {
        let worst = self
            .report
            .findings
            .iter()
            .map(|finding| finding.severity)
            .max()
            .filter(|worst| *worst > Severity::Note);
        let codes: BTreeSet<_> = self
            .report
            .findings
            .iter()
            .filter(|finding| Some(finding.severity) == worst)
            .map(|finding| &finding.code)
            .collect();
        let own = self
            .report
            .error
            .as_ref()
            .map_or_else(|| text::some_of(codes, 3), |error| format!("could not run: {error}"));
        let doubt = match (self.report.future, self.stale) {
            (true, _) => "report from the future, check the clock",
            (false, true) => "report too old",
            _ if own.is_empty() && self.report.mode.as_deref() == Some("quick") => {
                "quick scan only"
            }
            _ => return own,
        };
        if own.is_empty() { doubt.into() } else { format!("{doubt}; it had {own}") }
    }
}

fn tally(rows: &[Row<'_>], broken: usize) -> String {
    let part = |verdict: Verdict| {
        let number = rows.iter().filter(|row| row.verdict == verdict).count();
        (number > 0).then(|| format!("{} {verdict}", text::grouped(number as u64)))
    };
    let parts = [
        part(Verdict::Failed),
        part(Verdict::Incomplete),
        part(Verdict::Ok),
        (broken > 0).then(|| count(broken, "unreadable report")),
    ];
    format!("{}: {}", count(rows.len(), "node"), text::some_of(parts.into_iter().flatten(), 4))
}

fn plugin_line(rows: &[Row<'_>], tally: &str) -> String {
    let line = match rows {
        [only] if only.verdict == Verdict::Ok && !tally.contains("unreadable") => {
            format!("ok: {}", count(only.report.images.len(), "image"))
        }
        [only] if only.verdict != Verdict::Ok => format!("{}: {}", only.verdict, only.reason()),
        [worst, ..] if worst.verdict != Verdict::Ok => {
            format!("{tally}; {}: {}", worst.node, worst.reason())
        }
        _ => tally.into(),
    };
    line.chars()
        .map(|c| if c == ' ' || c.is_ascii_graphic() { c } else { '?' })
        .take(PLUGIN_LINE - 1)
        .chain(['\n'])
        .collect()
}

/// A table of at most `most` rows, or nothing if there are none.
fn section<const N: usize>(
    headings: [&str; N],
    mut rows: Vec<(clap::builder::styling::Style, [String; N])>,
    most: usize,
) -> String {
    let more = match rows.len().saturating_sub(most) {
        _ if rows.is_empty() => return String::new(),
        0 => String::new(),
        more => format!("and {} more; --verbose lists them\n", text::grouped(more as u64)),
    };
    rows.truncate(most);
    format!("{}{more}\n", style::table(headings, rows))
}

fn nodes(rows: &[Row<'_>], most: usize) -> String {
    let age = |age: Duration| match age.as_secs() {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds @ 7200..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    };
    let row = |row: &Row<'_>| {
        let [images, errors, warnings] = [
            row.report.images.len() as u64,
            row.count(Severity::Error),
            row.count(Severity::Warning),
        ]
        .map(text::grouped);
        (
            style::of_verdict(row.verdict),
            [
                row.verdict.to_string(),
                row.node.into(),
                row.age.map_or("?".into(), age),
                images,
                errors,
                warnings,
                row.reason(),
            ],
        )
    };
    // Every node that is not fine is listed, however many there are.
    let bad = rows.iter().filter(|row| row.verdict != Verdict::Ok).count();
    section(
        ["STATUS", "NODE", "AGE", "IMAGES", "ERRORS", "WARNINGS", "WHY"],
        rows.iter().map(row).collect(),
        most.max(bad),
    )
}

fn findings(rows: &[Row<'_>], most: usize) -> String {
    // For each code, the nodes that have it, and how many have each of its messages.
    let mut codes: BTreeMap<_, (BTreeSet<&str>, BTreeMap<&str, usize>)> = BTreeMap::new();
    for row in rows {
        for finding in
            row.report.findings.iter().filter(|finding| finding.severity > Severity::Note)
        {
            let (nodes, messages) =
                codes.entry((Reverse(finding.severity), &finding.code)).or_default();
            nodes.insert(row.node);
            *messages.entry(&finding.message).or_default() += 1;
        }
    }
    let mut codes: Vec<_> = codes.into_iter().collect();
    codes.sort_by_key(|((severity, _), (nodes, _))| (*severity, Reverse(nodes.len())));
    let table = codes.into_iter().map(|((Reverse(severity), code), (nodes, messages))| {
        let spread = match nodes.len() {
            all if all == rows.len() && all > 1 => {
                format!("all {}, everywhere", text::grouped(all as u64))
            }
            some => format!("{}: {}", text::grouped(some as u64), text::some_of(nodes, 2)),
        };
        let commonest = messages
            .iter()
            .min_by_key(|(_, count)| Reverse(**count))
            .map_or("", |(message, _)| message);
        (style::of_severity(severity), [format!("{severity}[{code}]"), spread, commonest.into()])
    });
    section(["FINDING", "NODES", "MOST OFTEN"], table.collect(), most)
}

/// The tags that mean different images on different nodes. Other platforms differ by design.
fn drift(rows: &[Row<'_>], most: usize) -> String {
    let mut tags: BTreeMap<_, BTreeMap<&str, BTreeSet<&str>>> = BTreeMap::new();
    for row in rows {
        // With no platform its config was not read, and its id may be a stand-in.
        for (image, platform) in
            row.report.images.iter().filter_map(|image| Some((image, image.platform.as_ref()?)))
        {
            for name in image.names.iter().filter(|name| !name.contains("sha256:")) {
                tags.entry((name, platform))
                    .or_default()
                    .entry(&image.id)
                    .or_default()
                    .insert(row.node);
            }
        }
    }
    tags.retain(|_, ids| ids.values().any(|nodes| Some(nodes) != ids.values().next()));
    let mut table = Vec::new();
    for ((name, _), ids) in tags {
        let row = |(id, nodes): (&str, BTreeSet<&str>)| {
            let spread =
                format!("{}: {}", text::grouped(nodes.len() as u64), text::some_of(nodes, 3));
            (PLAIN, [name.clone(), id.chars().take(19).collect(), spread])
        };
        table.extend(ids.into_iter().map(row));
    }
    section(["TAG THAT DIFFERS", "IMAGE", "NODES"], table, most)
}
