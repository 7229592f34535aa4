//! Collects images and findings, and turns them into a report.

mod cause;
mod draft;
mod paths;
mod rules;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashSet},
    mem,
    sync::Arc,
    time::Instant,
};

pub use self::draft::Draft;
use self::{
    cause::{ByCause, sort_unique},
    paths::{Importance, PathFindings},
};
use crate::{
    Digest, Run,
    oci::{image, name},
    report::{
        BootRepairs, Code, Container, DiskUse, Finding, Image, Import, Mode, Origin, Report, Scope,
        Totals, Verdict,
    },
};

const SCHEMA: u32 = 1;

/// The images and containers that findings affect.
#[derive(Debug, Default)]
pub struct Affected {
    /// By id.
    pub images: Vec<Digest>,
    /// As the report names them.
    pub containers: Vec<Arc<Container>>,
}

/// A report in the making.
#[derive(Debug)]
pub struct Collector {
    started: Instant,
    images: BTreeMap<Digest, Image>,
    findings: BTreeSet<ByCause>,
    paths: PathFindings,
    /// See [`Report::mode`].
    pub mode: Mode,
    /// See [`Report::node`].
    pub node: Option<String>,
    /// See [`Report::machine`].
    pub machine: Option<String>,
    /// See [`Report::boot_repairs`].
    pub boot_repairs: Option<BootRepairs>,
    /// See [`Report::scope`].
    pub scope: Scope,
    /// See [`Report::sources`].
    pub sources: Vec<String>,
    /// See [`Report::totals`]. The collector counts the images itself.
    pub totals: Totals,
    /// See [`Report::disk`].
    pub disk: Vec<DiskUse>,
    /// See [`Report::import`].
    pub import: Option<Import>,
}

impl Default for Collector {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            images: BTreeMap::new(),
            findings: BTreeSet::new(),
            paths: PathFindings::default(),
            mode: Mode::Full,
            node: None,
            machine: None,
            boot_repairs: None,
            scope: Scope::default(),
            sources: Vec::new(),
            totals: Totals::default(),
            disk: Vec::new(),
            import: None,
        }
    }
}

impl Collector {
    /// Takes up a report on archives, to add what a node has to say.
    pub fn continuing(report: Report) -> Self {
        let now = Instant::now();
        let mut collector = Self {
            started: now.checked_sub(report.duration()).unwrap_or(now),
            images: report.images.into_iter().map(|image| (image.id, image)).collect(),
            mode: report.mode,
            scope: report.scope.unwrap_or_default(),
            sources: report.sources,
            totals: report.totals,
            ..Self::default()
        };
        for finding in report.findings {
            collector.insert(finding);
        }
        collector
    }

    /// Lists `image`, or adds names to it if it is listed.
    pub fn image(&mut self, image: &image::Image, names: &[String]) -> &mut Image {
        let entry = self.images.entry(image.id).or_insert_with(|| Image {
            id: image.id,
            names: Vec::new(),
            namespaces: Vec::new(),
            platform: None,
            user: None,
            unpacked: None,
            start: None,
            status: Verdict::Ok,
        });
        entry.names.extend_from_slice(names);
        if let Some(config) = &image.config {
            entry.platform = Some(config.platform.to_string());
            if !config.process.user.is_empty() {
                entry.user = Some(config.process.user.clone());
            }
        }
        entry
    }

    /// Adds a finding. One with the same message, origin, cause and fix as an earlier one joins it.
    ///
    /// Findings about a path in a layer may come in any number and order: those that matter most
    /// are kept, and the others are counted.
    pub fn add(&mut self, Draft(finding): Draft) {
        match finding.layer {
            Some(layer) if finding.path.is_some() => self.paths.add(layer, finding),
            _ => self.insert(finding),
        }
    }

    /// Adds findings that all affect the same images and containers. Those lists can be long, so
    /// they are copied only for the findings that may be listed.
    pub fn add_all(&mut self, drafts: impl IntoIterator<Item = Draft>, affected: &Affected) {
        let mut counted = HashSet::new();
        for Draft(mut finding) in drafts {
            let is_first_of_its_kind =
                counted.insert((finding.code, finding.layer, finding.severity, finding.origin));
            if is_first_of_its_kind || self.paths.may_list(&finding) {
                finding.images.reserve_exact(affected.images.len());
                finding.containers.reserve_exact(affected.containers.len());
                finding.images.extend(&affected.images);
                finding.containers.extend_from_slice(&affected.containers);
            }
            self.add(Draft(finding));
        }
    }

    fn insert(&mut self, finding: Finding) {
        let mut joined = ByCause(finding.into());
        if let Some(mut old) = self.findings.take(&joined) {
            cause::join(&mut old.0, *joined.0);
            joined = old;
        }
        self.findings.insert(joined);
    }

    /// Adds `image-missing` for each expected image that is not `present`.
    pub fn check_expected(&mut self, run: &Run, present: &BTreeSet<String>) {
        for wanted in run.expected().iter().filter(|wanted| !present.contains(*wanted)) {
            self.add(name::image_missing(wanted, present));
        }
    }

    /// Applies `--deny` and `--allow`, and gives the verdicts.
    pub fn finish(mut self, run: &Run) -> Report {
        for finding in mem::take(&mut self.paths).finish() {
            self.insert(finding);
        }
        let is_empty = self.images.is_empty() && self.totals.snapshots.unwrap_or(0) == 0;
        if is_empty && self.findings.iter().all(|own| own.0.verdict() == Verdict::Ok) {
            let empty = Draft::new(Code::Unverified, "there is no image, so nothing was checked");
            self.add(empty.fix("check that this is the right archive, daemon and namespace"));
        }
        for note in run.notes() {
            self.add(note);
        }
        let findings = self.take_findings(run);
        let images = self.take_images(&findings);

        self.totals.images = images.len() as u64;
        if self.node.is_some() {
            let packed = images.iter().filter(|image| image.unpacked == Some(false));
            self.totals.not_unpacked = Some(packed.count() as u64);
        }
        Report {
            schema: SCHEMA,
            verdict: findings.iter().map(Finding::verdict).max().unwrap_or(Verdict::Ok),
            mode: self.mode,
            node: self.node,
            machine: self.machine,
            scope: Some(self.scope),
            finished: jiff::Timestamp::now(),
            duration_ms: self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            sources: self.sources,
            images,
            findings,
            totals: self.totals,
            boot_repairs: self.boot_repairs,
            disk: self.disk,
            import: self.import,
            plan: None,
            repair: None,
        }
    }

    /// The findings with their final severities, those that matter most first.
    fn take_findings(&mut self, run: &Run) -> Vec<Finding> {
        let mut findings = Vec::with_capacity(self.findings.len());
        for ByCause(finding) in mem::take(&mut self.findings) {
            let mut finding = *finding;
            // Where no node was looked at, what is wrong is wrong with the bundle.
            if self.node.is_none() && self.import.is_none() && finding.origin == Some(Origin::Node)
            {
                finding.origin = Some(Origin::Image);
            }
            sort_unique(&mut finding.images);
            sort_unique(&mut finding.containers);
            rules::deny(&mut finding, run);
            findings.extend(rules::allow(&mut finding, run, &self.images));
            findings.push(finding);
        }
        findings.sort_by_cached_key(|finding| (Reverse(finding.severity), Importance::of(finding)));
        findings
    }

    /// The images with their verdicts, sorted by name.
    fn take_images(&mut self, findings: &[Finding]) -> Vec<Image> {
        for finding in findings {
            for id in &finding.images {
                if let Some(image) = self.images.get_mut(id) {
                    image.status = image.status.max(finding.verdict());
                }
            }
        }
        let mut images: Vec<_> = mem::take(&mut self.images).into_values().collect();
        for image in &mut images {
            sort_unique(&mut image.namespaces);
            sort_unique(&mut image.names);
            image.names.sort_by_key(|name| (name::image_id(name).is_some(), name.contains('@')));
        }
        images.sort_by_cached_key(Image::label);
        images
    }
}
