//! Findings as text, folded as far as it takes to fit them in a number of lines.

use std::{
    collections::{BTreeSet, HashMap},
    hash::Hash,
    sync::Arc,
};

use super::{
    page::Page,
    style::{self, BOLD, paint},
};
use crate::Digest;
use crate::report::{
    Code, Container, Finding,
    text::{self, count},
};

/// How many findings of a folded group are listed. Each is tried in turn until the text fits.
const FOLDS: [usize; 5] = [40, 20, 10, 5, 2];

/// More paths than this say little more than their count does.
const LISTED_PATHS: usize = 10;

/// The lines that are kept for headings, when not even the folded groups fit.
const HEADINGS: usize = 20;

/// Findings that are shown together. The collector has put those that matter most first.
type Group<'a> = Vec<&'a Finding>;

#[derive(PartialEq, Eq, Hash)]
enum Subject {
    PathsInLayer(Option<Digest>),
    Paths,
    /// The finding at this position, by itself.
    Single(usize),
    Others,
}

/// Writes `findings` in at most `room` lines, unless the page is verbose.
pub fn write(page: &mut Page<'_>, findings: &[Finding], room: usize) {
    let unfolded = group(findings, false);
    if page.is_verbose() {
        for group in &unfolded {
            write_group(page, group, usize::MAX);
        }
        return;
    }
    if write_if_all_fit(page, &unfolded, page.most, room) {
        return;
    }
    let folded = group(findings, true);
    for listed in FOLDS {
        if write_if_all_fit(page, &folded, listed, room) {
            return;
        }
    }

    let (fitting, written) = fit(page, &folded, 2, room.saturating_sub(HEADINGS + 2));
    page.out += &fitting;
    let rest = &folded[written..];
    for group in rest.iter().take(HEADINGS) {
        let others = match total(group) - 1 {
            0 => String::new(),
            others => format!(" (and {} like it)", text::grouped(others)),
        };
        heading(page, group[0], &format!("{}{others}", group[0].message));
    }
    match rest.iter().skip(HEADINGS).map(|group| total(group)).sum() {
        0 => page.line("--verbose gives each in full"),
        unnamed => page.line(format!("and {} more; --verbose lists them", text::grouped(unnamed))),
    }
    page.line("");
}

fn write_if_all_fit(page: &mut Page<'_>, groups: &[Group<'_>], listed: usize, room: usize) -> bool {
    let (fitting, written) = fit(page, groups, listed, room);
    if written == groups.len() {
        page.out += &fitting;
    }
    written == groups.len()
}

/// The text of the first groups that fit in `room` lines, and how many they are.
fn fit(page: &Page<'_>, groups: &[Group<'_>], listed: usize, room: usize) -> (String, usize) {
    let mut trial = page.blank();
    for (written, group) in groups.iter().enumerate() {
        let end = trial.out.len();
        write_group(&mut trial, group, listed);
        if trial.line_count() > room {
            trial.out.truncate(end);
            return (trial.out, written);
        }
    }
    (trial.out, groups.len())
}

/// Unfolded, only the paths of one layer are a group. Folded, all findings of one kind are.
fn group(findings: &[Finding], folded: bool) -> Vec<Group<'_>> {
    group_by(findings, |index, finding| {
        let subject = match (is_plain_path(finding), folded) {
            (true, false) => Subject::PathsInLayer(finding.layer),
            (true, true) => Subject::Paths,
            (false, false) => Subject::Single(index),
            (false, true) => Subject::Others,
        };
        (finding.code, finding.severity, finding.origin, subject)
    })
}

/// Groups the findings that have the same `key`, in the order of each group's first.
fn group_by<'a, K: Eq + Hash>(
    findings: impl IntoIterator<Item = &'a Finding>,
    key: impl Fn(usize, &'a Finding) -> K,
) -> Vec<Group<'a>> {
    let mut groups: Vec<Group<'_>> = Vec::new();
    let mut positions = HashMap::new();
    for (index, finding) in findings.into_iter().enumerate() {
        let position = *positions.entry(key(index, finding)).or_insert(groups.len());
        match groups.get_mut(position) {
            Some(group) => group.push(finding),
            None => groups.push(vec![finding]),
        }
    }
    groups
}

/// Whether the finding is about a path in a layer that breaks no start.
fn is_plain_path(finding: &Finding) -> bool {
    finding.path.is_some() && finding.layer.is_some() && finding.symptom.is_none()
}

/// The number of findings, with those that the collector only counted.
fn total(group: &[&Finding]) -> u64 {
    group.iter().map(|finding| 1 + finding.omitted.unwrap_or(0)).sum()
}

fn write_group(page: &mut Page<'_>, group: &[&Finding], listed: usize) {
    if group.len() <= 2 {
        for finding in group {
            in_full(page, finding);
            page.line("");
        }
        return;
    }
    if is_plain_path(group[0]) {
        let listed = if page.is_verbose() { listed } else { listed.min(LISTED_PATHS) };
        paths(page, group, listed);
    } else {
        in_full(page, group[0]);
        likewise(page, group, listed);
    }
    page.line("");
}

fn heading(page: &mut Page<'_>, finding: &Finding, message: &str) {
    let tag = format!("{}[{}]", finding.severity, finding.code);
    let tag = paint(style::of_severity(finding.severity), tag);
    page.line(format!("{tag}: {}", paint(BOLD, message)));
}

/// Writes the heading and every field of one finding.
pub fn in_full(page: &mut Page<'_>, finding: &Finding) {
    heading(page, finding, &finding.message);
    fields(page, finding);
}

pub fn fields(page: &mut Page<'_>, finding: &Finding) {
    // Many messages say these themselves.
    let is_news = |value: &String| !finding.message.contains(value);
    let location = match (&finding.location, finding.line) {
        (Some(file), Some(line)) => Some(format!("{file}:{line}")),
        (location, _) => location.clone(),
    };
    let omitted = finding.omitted.map(|more| count(more, "more path"));
    let shows_users = finding.code == Code::RootfsLocked;

    page.field("way", Some(finding.way.join(" → ")));
    page.field("cause", finding.cause.as_ref());
    page.field("expected", finding.expected.clone().filter(is_news));
    page.field("found", finding.found.clone().filter(is_news));
    page.field("layer", finding.layer);
    page.field("at", location.filter(is_news));
    page.field("omitted", omitted.map(|more| format!("{more} with this code in this layer")));
    page.field("origin", finding.origin);
    page.field("affects", Some(page.affected(&finding.images, &finding.containers, shows_users)));
    page.field("symptom", finding.symptom.as_ref());
    page.field("recorded", finding.containers.iter().find_map(|each| each.error.as_ref()));
    page.field("fix", finding.fix.as_ref());
}

/// Gives a line to each finding after the first, and its fix where that is another.
fn likewise(page: &mut Page<'_>, group: &[&Finding], listed: usize) {
    let shown = &group[..group.len().min(1 + listed)];
    for (index, finding) in shown.iter().enumerate().skip(1) {
        let line = with_affected(page, &finding.message, &[finding]);
        page.field(if index == 1 { "likewise" } else { "" }, Some(line));
        if finding.fix != group[0].fix {
            page.field("", finding.fix.as_ref().map(|fix| format!("  fix: {fix}")));
        }
    }
    count_the_rest(page, total(group) - total(shown));
}

fn paths(page: &mut Page<'_>, group: &[&Finding], listed: usize) {
    let first = group[0];
    let layers: BTreeSet<_> = group.iter().map(|finding| finding.layer).collect();
    let is_one_layer = layers.len() == 1;
    let place = if is_one_layer { "one layer".into() } else { count(layers.len(), "layer") };
    heading(page, first, &format!("{} in {place}", count(total(group), "path")));

    let mut shown = 0;
    // One path that is damaged in the same way in many layers needs only one line.
    let by_message = group_by(group.iter().copied(), |_, finding| &finding.message);
    for same in by_message.iter().take(listed) {
        let message = &same[0].message;
        let line = if is_one_layer { message.clone() } else { with_affected(page, message, same) };
        page.field("", Some(line));
        shown += same.len() as u64;
    }
    count_the_rest(page, total(group) - shown);

    if is_one_layer {
        page.field("layer", first.layer);
    }
    let (images, containers) = all_affected(group);
    page.field("origin", first.origin);
    page.field("affects", Some(page.affected(&images, &containers, false)));
    let fixes: BTreeSet<_> = group.iter().filter_map(|finding| finding.fix.as_ref()).collect();
    for fix in fixes.into_iter().take(listed) {
        page.field("fix", Some(fix));
    }
}

/// `message`, and the first image or else container that `findings` affect.
fn with_affected(page: &Page<'_>, message: &str, findings: &[&Finding]) -> String {
    let (images, containers) = all_affected(findings);
    let (first, number) = match (images.first_chunk::<1>(), containers.first_chunk::<1>()) {
        (Some(image), _) => (page.affected(image, &[], false), images.len()),
        (None, Some([container])) => (briefly(container), containers.len()),
        (None, None) => return message.into(),
    };
    match number - 1 {
        0 => format!("{message}: {first}"),
        more => format!("{message}: {first} and {} more", text::grouped(more as u64)),
    }
}

/// A manifest's line says enough.
fn briefly(container: &Container) -> String {
    match (&container.file, container.line) {
        (Some(file), Some(line)) => format!("{file}:{line}"),
        _ => container.to_string(),
    }
}

fn all_affected(findings: &[&Finding]) -> (Vec<Digest>, Vec<Arc<Container>>) {
    let images: BTreeSet<_> = findings.iter().flat_map(|finding| &finding.images).collect();
    let containers: BTreeSet<_> = findings.iter().flat_map(|finding| &finding.containers).collect();
    (images.into_iter().copied().collect(), containers.into_iter().cloned().collect())
}

fn count_the_rest(page: &mut Page<'_>, rest: u64) {
    if rest == 0 {
        return;
    }
    let hint = if page.is_verbose() { "" } else { "; see --verbose" };
    page.field("", Some(format!("and {} more{hint}", text::grouped(rest))));
}
