//! As much of a report as a summary needs.

use std::collections::HashSet;

use imgverify_engine::report::{BootRepairs, Code, Origin, Scope, Severity, Verdict, verdict};
use jiff::Timestamp;
use serde::Deserialize;

/// Codes and modes are text, since a node may run a later release.
#[derive(Debug, Deserialize)]
pub struct NodeReport {
    pub schema: u32,
    verdict: String,
    pub node: Option<String>,
    pub machine: Option<String>,
    pub finished: Option<Timestamp>,
    /// Whether `finished` was dropped for lying in the future.
    #[serde(skip)]
    pub future: bool,
    /// Whether this is the short form that `watch --recap` prints.
    #[serde(default)]
    pub recap: bool,
    /// For a look of `watch`, the end of the scan whose damage it has read again.
    follows: Option<Timestamp>,
    mode: Option<String>,
    scope: Option<Scope>,
    #[serde(default)]
    sources: Vec<String>,
    pub error: Option<String>,
    #[serde(default)]
    pub images: Vec<Image>,
    #[serde(default)]
    pub findings: Vec<Finding>,
    totals: Option<Totals>,
    pub boot_repairs: Option<BootRepairs>,
}

#[derive(Debug, Deserialize)]
struct Totals {
    images: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Image {
    pub id: String,
    #[serde(default)]
    pub names: Vec<String>,
    pub platform: Option<String>,
    status: Option<String>,
}

#[derive(Debug, Deserialize)]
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

    /// The root of the store. A report with no scope has it at the end of its second source.
    pub fn root(&self) -> Option<&str> {
        if let Some(scope) = &self.scope {
            return scope.root.as_deref();
        }
        let (_, root) = self.sources.get(1)?.rsplit_once("root ")?;
        Some(root)
    }

    /// What it left out, in words, unless it is of the whole node.
    pub fn narrowness(&self) -> Option<&'static str> {
        match self.mode.as_deref() {
            Some("quick") => Some("quick scan only"),
            _ if !self.reads_layers() => Some("new layers only"),
            Some("partial") => Some("part of the node only"),
            _ if self.scope.as_ref().is_some_and(Scope::is_partial) => {
                Some("part of the node only")
            }
            _ => None,
        }
    }

    /// Whether it speaks for every layer in its scope.
    fn reads_layers(&self) -> bool {
        self.follows.is_some() || matches!(self.mode.as_deref(), None | Some("full" | "partial"))
    }

    /// Whether this report, which comes later in the input, is newer than `known`.
    pub fn is_newer_than(&self, known: &Self) -> bool {
        // A report with no time is as new as its place in the input says.
        if self.finished.is_none() {
            return true;
        }
        if self.recap {
            return self.finished > known.finished;
        }
        self.finished >= known.finished
    }

    /// Whether this run would have found all that the `older` one found.
    pub fn covers(&self, older: &Self) -> bool {
        if older.error.is_some() || self.error.is_some() {
            return older.error.is_some();
        }
        let is_as_deep = match self.follows {
            Some(scan) => older.finished <= Some(scan) || older.mode.as_deref() == Some("new"),
            None => self.reads_layers() || (self.mode == older.mode && !older.reads_layers()),
        };
        let is_as_wide = match &self.scope {
            Some(scope) => scope.covers(older.scope.as_ref().unwrap_or(&Scope::default())),
            // Earlier releases did not say that they were given some images. A recap lists none.
            None => self.recap || self.lists_bad_images_of(older),
        };
        is_as_deep && is_as_wide
    }

    fn lists_bad_images_of(&self, older: &Self) -> bool {
        let mut listed = HashSet::new();
        for image in &self.images {
            listed.insert(&image.id);
            listed.extend(&image.names);
        }
        let mut bad = older.images.iter().filter(|image| image.status.as_deref() != Some("ok"));
        bad.all(|image| {
            listed.contains(&image.id) || image.names.iter().any(|name| listed.contains(name))
        })
    }
}

impl Finding {
    /// What it means for `origins`, if it concerns them.
    pub fn verdict_for(&self, origins: &[Origin]) -> Option<Verdict> {
        let origin = self.origin.as_ref().and_then(|origin| origin.parse().ok());
        let code = self.code.parse().unwrap_or(Code::Unknown);
        verdict::of_finding(code, self.severity, origin, origins)
    }
}
