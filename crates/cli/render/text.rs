//! The text report.

use std::{collections::HashMap, fmt::Write};

use imgverify::text::{self, count};
use imgverify::{Code, Container, Digest, Finding, Image, Mode, Report, Severity};

use super::{
    Outcome, plan,
    style::{self, BOLD, DIM, PLAIN, paint},
};

/// How many paths, images or containers a finding lists before it counts the rest.
const LISTED: usize = 5;
/// A table of more images than this shows only those that are not fine.
const TABLE_ROWS: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Quiet,
    Plain,
    /// With a short table of images.
    Terminal,
    Verbose,
}

pub struct Page<'a> {
    pub out: String,
    images: HashMap<Digest, &'a Image>,
    /// The length at which lists are cut.
    pub most: usize,
}

pub fn outcome(outcome: Outcome<'_>, detail: Detail) -> String {
    let report = outcome.report();
    let images = report.images().iter().map(|image| (image.id, image)).collect();
    let mut page = Page {
        out: String::new(),
        images,
        most: if detail == Detail::Verbose { usize::MAX } else { LISTED },
    };
    if detail != Detail::Quiet {
        report.sources().iter().for_each(|source| page.line(paint(PLAIN, source)));
        page.line("");
        if let Outcome::Repair(repair) = outcome {
            plan::done(&mut page, repair);
        }
        if detail != Detail::Plain {
            page.table(report.images(), detail);
        }
        page.findings(report.findings());
        match outcome {
            Outcome::Plan(planned) => plan::planned(&mut page, planned),
            Outcome::Repair(repair) => plan::advice(&mut page, &repair.advice),
            Outcome::Report(_) => {}
        }
    }
    page.line(last_line(report));
    page.out
}

impl Page<'_> {
    pub fn line(&mut self, line: impl AsRef<str>) {
        let _ = writeln!(self.out, "{}", line.as_ref());
    }

    pub fn field(&mut self, name: &str, value: Option<impl ToString>) {
        if let Some(value) = value.map(|value| value.to_string()).filter(|value| !value.is_empty())
        {
            self.line(format!("  {} {}", paint(DIM, format!("{name:8}")), paint(PLAIN, value)));
        }
    }

    fn table(&mut self, images: &[Image], detail: Detail) {
        let all = detail == Detail::Verbose || images.len() <= TABLE_ROWS;
        let shown = images
            .iter()
            .filter(|image| all || image.status != imgverify::Verdict::Ok)
            .take(if all { usize::MAX } else { TABLE_ROWS });
        let row = |image: &Image| {
            let packed = if image.unpacked == Some(false) { "not unpacked" } else { "" };
            let cells = [
                image.status.to_string(),
                image.label(),
                image.platform.clone().unwrap_or_default(),
                packed.into(),
            ];
            (style::of_verdict(image.status), cells)
        };
        let rows: Vec<_> = shown.map(row).collect();
        let hidden = images.len() - rows.len();
        if !rows.is_empty() {
            self.out += &style::table(["STATUS", "IMAGE", "PLATFORM", ""], rows);
            if hidden > 0 {
                self.line(format!(
                    "and {} more; --verbose lists them",
                    text::grouped(hidden as u64)
                ));
            }
            self.line("");
        }
    }

    /// The images and containers that something affects. With `users`, each image's user is shown.
    pub fn affected(&self, ids: &[Digest], containers: &[Container], users: bool) -> String {
        let label = |id: &Digest| match self.images.get(id) {
            Some(image) => match image.user.as_ref().filter(|_| users) {
                Some(user) => format!("{} (user {user})", image.label()),
                None => image.label(),
            },
            None => id.short(),
        };
        let mut labels: Vec<_> = ids.iter().map(label).collect();
        labels.sort();
        let mut names: Vec<_> = containers.iter().map(Container::to_string).collect();
        names.sort();
        names.dedup();
        // Every image that shares a layer is named, up to a number that no screen would hold.
        let lists =
            [text::some_of(labels, self.most.saturating_mul(4)), text::some_of(names, self.most)];
        lists.into_iter().filter(|list| !list.is_empty()).collect::<Vec<_>>().join(", ")
    }

    fn findings(&mut self, findings: &[Finding]) {
        let mut groups: Vec<Vec<&Finding>> = Vec::new();
        let mut positions = HashMap::new();
        for finding in findings {
            // A path that breaks a start keeps its own entry.
            let foldable =
                finding.path.is_some() && finding.layer.is_some() && finding.symptom.is_none();
            let key = (finding.code, finding.severity, finding.layer, &finding.images);
            let position =
                if foldable { *positions.entry(key).or_insert(groups.len()) } else { groups.len() };
            match groups.get_mut(position) {
                Some(group) => group.push(finding),
                None => groups.push(vec![finding]),
            }
        }
        for group in groups {
            match group.len() {
                0..=2 => group.into_iter().for_each(|finding| self.finding(finding)),
                _ => self.folded(&group),
            }
        }
    }

    fn heading(&mut self, finding: &Finding, message: &str) {
        let tag = paint(
            style::of_severity(finding.severity),
            format!("{}[{}]", finding.severity, finding.code),
        );
        self.line(format!("{tag}: {}", paint(BOLD, message)));
    }

    fn finding(&mut self, finding: &Finding) {
        self.heading(finding, &finding.message);
        self.field("way", Some(finding.way.join(" → ")));
        self.field("cause", finding.cause.as_ref());
        // Many messages say these themselves.
        let news = |value: &&String| !finding.message.contains(&**value);
        self.field("expected", finding.expected.as_ref().filter(news));
        self.field("found", finding.found.as_ref().filter(news));
        self.field("layer", finding.layer);
        self.field("at", finding.location.as_ref().filter(news));
        self.field(
            "omitted",
            finding
                .omitted
                .map(|more| format!("{} with this code in this layer", count(more, "more path"))),
        );
        self.field(
            "affects",
            Some(self.affected(
                &finding.images,
                &finding.containers,
                finding.code == Code::RootfsLocked,
            )),
        );
        self.field("symptom", finding.symptom.as_ref());
        self.field(
            "recorded",
            finding.containers.iter().find_map(|container| container.error.as_ref()),
        );
        self.field("fix", finding.fix.as_ref());
        self.line("");
    }

    fn folded(&mut self, group: &[&Finding]) {
        let total =
            group.len() as u64 + group.iter().filter_map(|finding| finding.omitted).sum::<u64>();
        let (first, shown) = (group[0], group.len().min(self.most));
        self.heading(first, &format!("{} in one layer", count(total, "path")));
        group[..shown].iter().for_each(|finding| self.field("", Some(&finding.message)));
        self.field(
            "",
            (total > shown as u64)
                .then(|| format!("and {} more", text::grouped(total - shown as u64))),
        );
        self.field("layer", first.layer);
        self.field("affects", Some(self.affected(&first.images, &[], false)));
        self.field("fix", first.fix.as_ref());
        self.line("");
    }
}

/// Whether a finding, even an allowed one, means that some bytes are wrong or were not compared.
fn spoils_intact(finding: &Finding) -> bool {
    match finding.code {
        Code::Leftover | Code::ArchiveImportRefused | Code::PlatformMissing => false,
        code => {
            ["archive", "content", "snapshot", "coverage"].contains(&code.explain().area)
                && !is_aside(finding)
        }
    }
}

/// Notes about containers and stray files say nothing about the images' bytes.
fn is_aside(finding: &Finding) -> bool {
    finding.severity == Severity::Note
        && (!finding.containers.is_empty() || finding.code == Code::ArchiveNotImage)
}

fn last_line(report: &Report) -> String {
    let (totals, findings) = (report.totals(), report.findings());
    let mut line = format!("{}, {}", count(totals.images, "image"), count(totals.layers, "layer"));
    line += &match report.mode() {
        Mode::Full if totals.images > 0 && !findings.iter().any(spoils_intact) => {
            format!(", {} intact", count(totals.files, "file"))
        }
        Mode::Full => format!(", {} read", count(totals.files, "file")),
        _ => "; quick check, so no layer was read".into(),
    };
    if let Some(packed) = totals.not_unpacked {
        line += &format!("; {} not unpacked", count(packed, "image"));
    }
    let tally = |severity: Severity| {
        let number: u64 = findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .map(|finding| 1 + finding.omitted.unwrap_or(0))
            .sum();
        (number > 0).then(|| count(number, &severity.to_string()))
    };
    let errors = tally(Severity::Error).unwrap_or("No errors".into());
    let mut tallies = [Some(errors), tally(Severity::Warning), tally(Severity::Note)]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(", ");
    if report.verdict() == imgverify::Verdict::Incomplete {
        tallies += "; not everything could be checked";
    }
    format!(
        "{line}. {} ({:.1} s)",
        paint(style::of_verdict(report.verdict()), tallies + "."),
        report.duration().as_secs_f64()
    )
}
