//! Finds the JSON reports in logs and files, and keeps each node's newest.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    path::Path,
};

use imgverify::{Severity, Verdict};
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
    pub mode: Option<String>,
    pub error: Option<String>,
    #[serde(default)]
    pub images: Vec<Image>,
    #[serde(default)]
    pub findings: Vec<Finding>,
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
}

#[derive(Default)]
pub struct Reports {
    pub newest: BTreeMap<String, NodeReport>,
    /// The places of lines that start like a report and cannot be read. A node may be missing for that.
    pub broken: Vec<String>,
    /// The places of other lines, such as those of standard error, which kubectl logs mixes in.
    pub foreign: Vec<String>,
}

impl Reports {
    pub fn read(&mut self, path: &Path) -> Result<(), Failure> {
        let mut bytes = Vec::new();
        let stdin = path == Path::new("-");
        let read = if stdin {
            io::stdin().read_to_end(&mut bytes)
        } else {
            std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes))
        };
        read.map_err(|source| Failure::Read { path: path.into(), source })?;
        let name = if stdin { "the input".into() } else { path.display().to_string() };
        self.add(&name, &encoding_rs::UTF_8.decode(&bytes).0);
        Ok(())
    }

    fn add(&mut self, file: &str, mut text: &str) {
        let mut number = 1;
        while !text.is_empty() {
            let line = text.split_inclusive('\n').next().unwrap_or(text);
            // A report may follow a prefix or a time, and may have been spread over lines by jq.
            let parsed = line.find('{').and_then(|start| {
                let mut values =
                    serde_json::Deserializer::from_str(&text[start..]).into_iter::<NodeReport>();
                Some((
                    values.next()?.ok().filter(|report| report.schema == 1)?,
                    start,
                    start + values.byte_offset(),
                ))
            });
            let used = match parsed {
                Some((report, start, end)) => {
                    let pod = line[..start]
                        .split_once('[')
                        .and_then(|(_, rest)| rest.split_once(']'))
                        .map(|(pod, _)| pod);
                    self.keep(pod.unwrap_or(file), report);
                    end
                }
                None => {
                    let is_report = line.contains(r#"{""#)
                        || line.contains(r#""schema""#)
                        || line.contains(r#""totals""#);
                    let places = if is_report { &mut self.broken } else { &mut self.foreign };
                    places
                        .extend((!line.trim().is_empty()).then(|| format!("{file} line {number}")));
                    line.len()
                }
            };
            number += text[..used].matches('\n').count();
            text = &text[used..];
        }
    }

    fn keep(&mut self, fallback: &str, mut report: NodeReport) {
        let node = report.node.take().unwrap_or_else(|| fallback.into());
        // Otherwise one report from a wrong clock would hide all that follow it.
        let latest = jiff::Timestamp::now() + CLOCK_SLACK;
        report.future = report.finished.take_if(|finished| *finished > latest).is_some();
        // A report with no time is taken to be as new as its place in the input says.
        if self
            .newest
            .get(&node)
            .is_none_or(|known| report.finished.is_none() || known.finished <= report.finished)
        {
            self.newest.insert(node, report);
        }
    }
}
