//! Finds the JSON reports in logs and files, and files them by node.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use imgverify_engine::report::text;

use super::{
    node::{Identity, Node},
    report::NodeReport,
};

/// How far a node's clock may be ahead of this one.
const CLOCK_SLACK: jiff::SignedDuration = jiff::SignedDuration::from_mins(5);
/// How many places a warning names.
const PLACES: usize = 5;

/// A line that holds part of a report.
#[derive(Debug)]
pub struct Fragment {
    /// The file and the line number.
    place: String,
    /// The prefix that `kubectl logs --prefix` gave it.
    pod: Option<String>,
}

/// The JSON reports of many nodes, from files and logs. Give them to a [`Summary`](super::Summary).
#[derive(Debug, Default)]
pub struct Reports {
    /// By name, which several nodes can share.
    pub(super) nodes: BTreeMap<String, Vec<Node>>,
    /// The inputs and nodes that have no report, each with the reason.
    silent: BTreeMap<String, String>,
    /// For each prefix of `kubectl logs`, whether it had a report.
    pods: BTreeMap<String, bool>,
    /// Reports that cannot be read, and that no later one makes up for. A node may be missing for that.
    pub(super) broken: Vec<Fragment>,
    /// The places of other lines, such as those of standard error, which `kubectl logs` mixes in.
    foreign: Vec<String>,
    /// A warning for each input that is not all valid text.
    invalid: Vec<String>,
    /// The nodes that must have reported.
    pub(super) expected: BTreeSet<String>,
    /// The files that name them.
    pub(super) node_lists: Vec<PathBuf>,
}

impl Reports {
    /// Adds the reports in a file or a log, with or without the prefixes of `kubectl logs`.
    /// Those that name no node are filed under their pod, or `source`.
    /// If it is not all valid text, the rest is still read.
    pub fn add(&mut self, source: &str, bytes: &[u8]) {
        let found = match text::decode(bytes) {
            Ok(text) => self.add_lines(source, &text, None),
            Err(invalid) => {
                self.invalid.push(format!("{source}: {invalid}"));
                self.add_lines(source, &invalid.lossy, Some(invalid.line))
            }
        };
        if found == 0 {
            self.add_silent(source, if bytes.is_empty() { "it is empty" } else { "it holds none" });
        }
    }

    /// Adds the reports in the log of one known `node`.
    pub fn add_log(&mut self, node: &str, log: &str) {
        // The node stands for its pod, which must not be listed beside it.
        let pods = std::mem::take(&mut self.pods);
        // A log has messages as a matter of course.
        let foreign = self.foreign.len();
        if self.add_lines(node, log, None) == 0 {
            self.add_silent(node, "its log has none; the first scan may be running");
        }
        self.pods = pods;
        self.foreign.truncate(foreign);
    }

    /// Adds a `node` that should have sent a report, and `why` it has not.
    pub fn add_silent(&mut self, node: &str, why: &str) {
        self.silent.insert(node.into(), why.into());
    }

    /// Whether no report was found.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// What was wrong with the inputs, such as a report that was cut. It can hold their text.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.invalid.clone();
        if !self.foreign.is_empty() {
            let places = text::some_of(&self.foreign, PLACES);
            warnings.push(format!("passed over text that is no report at {places}"));
        }
        if !self.broken.is_empty() {
            let places = self.broken.iter().map(|Fragment { place, pod }| match pod {
                Some(pod) => format!("{place} ({pod})"),
                None => place.clone(),
            });
            warnings.push(format!("cannot read the report at {}", text::some_of(places, PLACES)));
        }
        warnings
    }

    /// The inputs, nodes and pods that have no report, each with the reason.
    pub(super) fn without_report(&self) -> BTreeMap<&str, &str> {
        let mut all: BTreeMap<_, _> =
            self.silent.iter().map(|(name, why)| (&**name, &**why)).collect();
        for (pod, has_report) in &self.pods {
            if !has_report {
                all.insert(pod, "its log has only other text");
            }
        }
        // Kubernetes writes a host's name in lower case. An empty node-3.json stands for node-3.
        let stems = self.silent.keys().filter_map(|file| Path::new(file).file_stem()?.to_str());
        let names = self.nodes.keys().map(String::as_str).chain(stems);
        let listed: HashSet<_> = names.map(str::to_lowercase).collect();
        for node in &self.expected {
            if !listed.contains(&node.to_lowercase()) {
                all.entry(node).or_insert("no input has its name");
            }
        }
        all
    }

    fn add_lines(&mut self, source: &str, mut text: &str, invalid_line: Option<usize>) -> usize {
        let mut found = 0;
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
                // Zeros before a report stand where an earlier one was lost.
                let lines = number..=number + text[..end].matches('\n').count();
                if line.contains('\0') || invalid_line.is_some_and(|at| lines.contains(&at)) {
                    self.broken.push(Fragment { place, pod: None });
                }
                self.keep(source, pod, report);
                found += 1;
                after_fragment = false;
                used = end;
            } else if looks_like_report(line) || !is_message(line) {
                self.broken.push(Fragment { place, pod: pod.map(String::from) });
                after_fragment = true;
            } else if !line.trim().is_empty() {
                self.foreign.push(place);
                if let Some(pod) = pod {
                    self.pods.entry(pod.into()).or_insert(false);
                }
            }
            number += text[..used].matches('\n').count();
            text = &text[used..];
        }
        found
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

    fn keep(&mut self, source: &str, pod: Option<&str>, mut report: NodeReport) {
        if let Some(pod) = pod {
            self.pods.insert(pod.into(), true);
        }
        let name = report.node.take().unwrap_or_else(|| pod.unwrap_or(source).into());
        // Otherwise one report from a wrong clock would hide all that follow it.
        let latest = jiff::Timestamp::now() + CLOCK_SLACK;
        report.future = report.finished.take_if(|finished| *finished > latest).is_some();

        let identity = Identity::of(&report, pod);
        let namesakes = self.nodes.entry(name).or_default();
        let known = namesakes.iter().position(|node| node.identity.matches(&identity));
        let place = known.unwrap_or(namesakes.len());
        if known.is_none() {
            namesakes.push(Node::default());
        }
        namesakes[place].add(identity, report);
    }
}

/// The `pod/NAME/CONTAINER` of a line that starts with it in brackets.
fn pod_prefix(line: &str) -> Option<&str> {
    let (pod, _) = line.trim_start().strip_prefix('[')?.split_once("] ")?;
    if !pod.contains('/') || pod.contains(['{', '"']) { None } else { Some(pod) }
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

/// Whether `line` can be what a program wrote to standard error. A report in another encoding
/// than the rest of its file reads as zeros, or as letters that are not ASCII.
fn is_message(line: &str) -> bool {
    !line.contains('\0') && (line.is_ascii() || line.contains("imgverify: "))
}
