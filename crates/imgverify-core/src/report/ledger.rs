//! Collects images and findings, and turns them into a report.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Instant,
};

use super::{
    Code, Draft, Finding, Image, ImagePath, Mode, Origin, Report, Severity, Totals, Verdict,
};
use crate::{Digest, Run, image, name};

const SCHEMA: u32 = 1;

/// How many damaged paths are listed for one layer and code.
const PATHS_LISTED: usize = 100;

/// Findings with the same key have one cause.
type Cause = (Code, Option<Digest>, Option<ImagePath>, String);

/// A report in the making.
#[derive(Debug)]
pub struct Ledger {
    started: Instant,
    images: BTreeMap<Digest, Image>,
    findings: BTreeMap<Cause, Finding>,
    /// See [`Report::mode`].
    pub mode: Mode,
    /// See [`Report::node`].
    pub node: Option<String>,
    /// See [`Report::sources`].
    pub sources: Vec<String>,
    /// See [`Report::totals`]. The ledger counts the images itself.
    pub totals: Totals,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            images: BTreeMap::new(),
            findings: BTreeMap::new(),
            mode: Mode::Full,
            node: None,
            sources: Vec::new(),
            totals: Totals::default(),
        }
    }
}

impl Ledger {
    /// Lists `image`, or adds names to it if it is listed.
    pub fn image(&mut self, image: &image::Image, names: &[String]) -> &mut Image {
        let entry = self.images.entry(image.id).or_insert_with(|| Image {
            id: image.id,
            names: Vec::new(),
            namespaces: Vec::new(),
            platform: None,
            user: None,
            unpacked: None,
            status: Verdict::Ok,
        });
        entry.names.extend_from_slice(names);
        if let Some(config) = &image.config {
            entry.platform = Some(config.platform.to_string());
            entry.user = Some(config.process.user.clone()).filter(|user| !user.is_empty());
        }
        entry
    }

    /// Adds a finding. One with the same cause as an earlier one joins it.
    pub fn add(&mut self, Draft(new): Draft) {
        let cause = (new.code, new.layer, new.path.clone(), new.message.clone());
        let Some(old) = self.findings.get_mut(&cause) else {
            self.findings.insert(cause, new);
            return;
        };
        old.severity = old.severity.max(new.severity);
        old.images.extend(new.images);
        old.containers.extend(new.containers);
        if old.symptom.is_none() && new.symptom.is_some() {
            (old.symptom, old.way) = (new.symptom, new.way);
        }
    }

    /// Adds `image-missing` for each expected image that is not `present`.
    pub fn check_expected(&mut self, run: &Run, present: &BTreeSet<String>) {
        for wanted in run.expected().iter().filter(|wanted| !present.contains(*wanted)) {
            self.add(image_missing(wanted, present));
        }
    }

    /// Applies `--allow`, folds long runs of findings, and gives the verdicts.
    pub fn finish(mut self, run: &Run) -> Report {
        if self.images.is_empty() && self.findings.values().all(|f| verdict(f) == Verdict::Ok) {
            let empty = Draft::new(Code::Unverified, "there is no image, so nothing was checked");
            self.add(empty.fix("check that this is the right archive, daemon and namespace"));
        }
        let mut findings = Vec::new();
        for mut finding in self.findings.into_values() {
            // Where no node was looked at, what is wrong is wrong with the bundle.
            if self.node.is_none() && finding.origin == Some(Origin::Node) {
                finding.origin = Some(Origin::Image);
            }
            allow(finding, run, &self.images, &mut findings);
        }
        let mut findings = fold(findings);
        for finding in &mut findings {
            tidy(&mut finding.images);
            tidy(&mut finding.containers);
            for id in &finding.images {
                if let Some(image) = self.images.get_mut(id) {
                    image.status = image.status.max(verdict(finding));
                }
            }
        }
        findings.sort_by_key(|finding| (Reverse(finding.severity), finding.symptom.is_none()));

        let mut images: Vec<_> = self.images.into_values().collect();
        for image in &mut images {
            tidy(&mut image.namespaces);
            tidy(&mut image.names);
            image.names.sort_by_key(|name| (name::image_id(name).is_some(), name.contains('@')));
        }
        images.sort_by_cached_key(Image::label);
        self.totals.images = images.len() as u64;
        if self.node.is_some() {
            let packed = images.iter().filter(|image| image.unpacked == Some(false));
            self.totals.not_unpacked = Some(packed.count() as u64);
        }
        Report {
            schema: SCHEMA,
            verdict: findings.iter().map(verdict).max().unwrap_or(Verdict::Ok),
            mode: self.mode,
            node: self.node,
            finished: jiff::Timestamp::now(),
            duration_ms: self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            sources: self.sources,
            images,
            findings,
            totals: self.totals,
        }
    }
}

/// The finding for an image that is wanted and is not among the names that are `present`.
pub fn image_missing(wanted: &str, present: &BTreeSet<String>) -> Draft {
    let missing = Draft::new(Code::ImageMissing, format!("{wanted} is not present"))
        .expected(wanted)
        .symptom("ErrImagePull, on a node that reaches no registry");
    match name::near_miss(wanted, present.iter().map(String::as_str)) {
        Some(near) if present.iter().any(|name| name::normalise(name) == wanted) => {
            missing.found(near).fix(format!("name the image {wanted}"))
        }
        Some(near) => missing.found(near).fix("add the image, or use the name that is present"),
        None => missing.fix("add the image"),
    }
}

fn verdict(finding: &Finding) -> Verdict {
    match finding.severity {
        Severity::Error => Verdict::Failed,
        Severity::Warning if finding.code.is_gap() => Verdict::Incomplete,
        _ => Verdict::Ok,
    }
}

fn tidy<T: Ord>(items: &mut Vec<T>) {
    items.sort();
    items.dedup();
}

/// Turns `finding` into a note for the images that it is allowed for; the others keep it.
fn allow(
    mut finding: Finding,
    run: &Run,
    images: &BTreeMap<Digest, Image>,
    out: &mut Vec<Finding>,
) {
    let rules = run.allowed().iter().filter(|(code, _)| *code == finding.code);
    let rules: Vec<_> = rules.map(|(_, image)| image.as_deref()).collect();
    let allows = |name: &str| rules.iter().flatten().any(|typed| name::selects(typed, name));
    let (allowed, others): (Vec<_>, Vec<_>) = finding.images.iter().partition(|id| {
        let names = images.get(id).map_or(&[][..], |image| &image.names);
        !rules.is_empty() && (allows(&id.to_string()) || names.iter().any(|name| allows(name)))
    });
    // An absent image has no id, only the name that was expected.
    let absent = finding.images.is_empty() && finding.expected.as_deref().is_some_and(allows);
    if rules.contains(&None) || absent || (others.is_empty() && !allowed.is_empty()) {
        finding.severity = Severity::Note;
    } else if !allowed.is_empty() {
        let containers = Vec::new();
        out.push(Finding {
            severity: Severity::Note,
            images: allowed,
            containers,
            ..finding.clone()
        });
        finding.images = others;
    }
    out.push(finding);
}

/// Keeps [`PATHS_LISTED`] paths for each layer and code, first those that break a start.
fn fold(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(|finding| finding.symptom.is_none());
    let mut kept: Vec<Finding> = Vec::new();
    let mut groups = HashMap::new();
    for finding in findings {
        if finding.path.is_none() || finding.layer.is_none() {
            kept.push(finding);
            continue;
        }
        let (listed, last) =
            groups.entry((finding.code, finding.severity, finding.layer)).or_insert((0, 0));
        if *listed < PATHS_LISTED {
            (*listed, *last) = (*listed + 1, kept.len());
            kept.push(finding);
        } else {
            let last = &mut kept[*last];
            *last.omitted.get_or_insert(0) += 1;
            if last.images != finding.images {
                last.images.extend(finding.images);
                tidy(&mut last.images);
            }
        }
    }
    kept
}
