//! Finds the JSON reports in logs and files, and keeps each node's newest.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::Path,
};

use imgverify::{Code, Origin, Severity, Verdict};
use serde::Deserialize;

use crate::Failure;

/// How far a node's clock may be ahead of this one.
const CLOCK_SLACK: jiff::SignedDuration = jiff::SignedDuration::from_mins(5);

/// As much of a report as a summary needs. Codes are text, since a node may run a later release.
#[derive(Deserialize)]
pub struct NodeReport {
    schema: u32,
    verdict: String,
    node: Option<String>,
    pub finished: Option<jiff::Timestamp>,
    /// Whether `finished` was dropped for lying in the future.
    #[serde(skip)]
    pub future: bool,
    /// Whether this is the short form that `watch --recap` prints.
    #[serde(default)]
    recap: bool,
    pub mode: Option<String>,
    pub error: Option<String>,
    #[serde(default)]
    pub images: Vec<Image>,
    #[serde(default)]
    pub findings: Vec<Finding>,
    totals: Option<Totals>,
}

#[derive(Deserialize)]
struct Totals {
    images: Option<u64>,
}

#[derive(Deserialize)]
pub struct Image {
    pub id: String,
    #[serde(default)]
    pub names: Vec<String>,
    pub platform: Option<String>,
}

#[derive(Deserialize)]
pub struct Finding {
    pub code: String,
    pub severity: Severity,
    origin: Option<String>,
    #[serde(default)]
    pub message: String,
    pub omitted: Option<u64>,
}

impl NodeReport {
    /// A run that could not take place has checked nothing.
    pub fn verdict(&self) -> Verdict {
        match self.verdict.as_str() {
            "ok" => Verdict::Ok,
            "failed" => Verdict::Failed,
            _ => Verdict::Incomplete,
        }
    }

    /// A recap has the number of images, but not their list.
    pub fn image_count(&self) -> u64 {
        let total = self.totals.as_ref().and_then(|totals| totals.images);
        total.unwrap_or(self.images.len() as u64)
    }

    /// Whether this report, which comes later in the input, replaces `known`.
    fn replaces(&self, known: &Self) -> bool {
        // A report with no time is as new as its place in the input says.
        if self.finished.is_none() {
            return true;
        }
        if self.recap {
            return self.finished > known.finished;
        }
        self.finished >= known.finished
    }
}

impl Finding {
    /// Reports of release 0.1.0 have no origins, so there the code decides.
    pub fn origin(&self) -> Option<Origin> {
        match &self.origin {
            Some(origin) => origin.parse().ok(),
            None => self.code.parse::<Code>().ok()?.usual_origin(),
        }
    }

    /// Whether it says that something was not checked.
    pub fn is_gap(&self) -> bool {
        self.code.parse().is_ok_and(Code::is_gap)
    }
}

/// A line that holds part of a report.
pub struct Fragment {
    /// The file and the line number.
    place: String,
    /// The prefix that `kubectl logs --prefix` gave it.
    pod: Option<String>,
}

impl std::fmt::Display for Fragment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.pod {
            Some(pod) => write!(f, "{} ({pod})", self.place),
            None => f.write_str(&self.place),
        }
    }
}

#[derive(Default)]
pub struct Reports {
    pub newest: BTreeMap<String, NodeReport>,
    /// Reports that cannot be read, and that no later one makes up for. A node may be missing for that.
    pub broken: Vec<Fragment>,
    /// The places of other lines, such as those of standard error, which kubectl logs mixes in.
    pub foreign: Vec<String>,
}

impl Reports {
    pub fn read(&mut self, path: &Path) -> Result<(), Failure> {
        let (name, read) = if path == Path::new("-") {
            let mut bytes = Vec::new();
            ("the input".into(), io::stdin().read_to_end(&mut bytes).map(|_| bytes))
        } else {
            (path.display().to_string(), std::fs::read(path))
        };
        let bytes = read.map_err(|source| Failure::Read { path: path.into(), source })?;
        self.add(&name, &encoding_rs::UTF_8.decode(&bytes).0);
        Ok(())
    }

    /// Adds the reports in `text`. Those that name no node are filed under their pod, or `source`.
    pub fn add(&mut self, source: &str, mut text: &str) {
        let mut number = 1;
        // Whether the last line that was not foreign text held a fragment.
        let mut after_fragment = false;
        while let Some(line) = text.split_inclusive('\n').next() {
            let pod = pod_prefix(line);
            let mut used = line.len();
            let place = format!("{source} line {number}");
            if let Some((report, end)) = report_at(text, line) {
                if after_fragment {
                    self.drop_superseded_fragment(pod, &report);
                }
                self.keep(pod.unwrap_or(source), report);
                after_fragment = false;
                used = end;
            } else if looks_like_report(line) {
                self.broken.push(Fragment { place, pod: pod.map(String::from) });
                after_fragment = true;
            } else if !line.trim().is_empty() {
                self.foreign.push(place);
            }
            number += text[..used].matches('\n').count();
            text = &text[used..];
        }
    }

    /// The runtime stores a long line as many, and `kubectl logs --tail` counts those, so a log can
    /// begin in the middle of a report. Nothing is lost if the same pod reports again.
    fn drop_superseded_fragment(&mut self, pod: Option<&str>, next: &NodeReport) {
        match pod {
            Some(pod) => {
                while self.broken.pop_if(|last| last.pod.as_deref() == Some(pod)).is_some() {}
            }
            // Without a prefix, only a recap is sure to come from the pod of the line before it.
            None if next.recap => {
                self.broken.pop_if(|last| last.pod.is_none());
            }
            None => {}
        }
    }

    fn keep(&mut self, fallback: &str, mut report: NodeReport) {
        let node = report.node.take().unwrap_or_else(|| fallback.into());
        // Otherwise one report from a wrong clock would hide all that follow it.
        let latest = jiff::Timestamp::now() + CLOCK_SLACK;
        report.future = report.finished.take_if(|finished| *finished > latest).is_some();
        if self.newest.get(&node).is_none_or(|known| report.replaces(known)) {
            self.newest.insert(node, report);
        }
    }
}

/// The `pod/NAME/CONTAINER` of a line that starts with it in brackets.
fn pod_prefix(line: &str) -> Option<&str> {
    let (pod, _) = line.trim_start().strip_prefix('[')?.split_once("] ")?;
    if pod.contains(['{', '"']) { None } else { Some(pod) }
}

/// The report that starts in `line`, the first line of `text`, and the offset of its end.
/// It may follow a prefix or a time, and jq may have spread it over many lines.
fn report_at(text: &str, line: &str) -> Option<(NodeReport, usize)> {
    let start = line.find('{')?;
    let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<NodeReport>();
    let report = values.next()?.ok()?;
    (report.schema == 1).then(|| (report, start + values.byte_offset()))
}

fn looks_like_report(line: &str) -> bool {
    let has_field = [r#"{""#, r#""schema""#, r#""totals""#].iter().any(|part| line.contains(part));
    // A cut can leave as little as the closing brace.
    has_field || line.trim_end().ends_with('}')
}
