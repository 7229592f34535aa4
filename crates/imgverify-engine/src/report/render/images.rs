//! The table of images in a text report.

use std::{cmp::Reverse, collections::HashMap};

use super::{page::Page, style};
use crate::Digest;
use crate::report::{Code, Image, Report, Severity, Verdict, text};

/// A table of more images than this shows only those that are not fine.
const ROWS: usize = 20;
/// The widest name, unless the page is verbose.
const NAME_WIDTH: usize = 64;

pub fn table(page: &mut Page<'_>, report: &Report) {
    let mut shown: Vec<_> = report.images().iter().collect();
    if shown.len() > ROWS && !page.is_verbose() {
        shown.retain(|image| image.status != Verdict::Ok);
        shown.sort_by_key(|image| Reverse(image.status));
        shown.truncate(ROWS);
    }
    if shown.is_empty() {
        return;
    }

    let codes = codes_by_image(report);
    let mut rows = Vec::new();
    for image in &shown {
        let name = if page.is_verbose() { image.label() } else { shortened(&image.label()) };
        let platform = image.platform.clone().unwrap_or_default();
        let cells = [image.status.to_string(), name, platform, why(image, codes.get(&image.id))];
        rows.push((style::of_verdict(image.status), cells));
    }
    page.out += &style::table(["STATUS", "IMAGE", "PLATFORM", "WHY"], rows);
    let hidden = report.images().len() - shown.len();
    if hidden > 0 {
        page.line(format!("and {} more; --verbose lists them", text::grouped(hidden as u64)));
    }
    page.line("");
    if page.is_verbose() {
        starts(page, &shown);
    }
}

/// How far the start of each image's own command was followed.
fn starts(page: &mut Page<'_>, images: &[&Image]) {
    let mut rows = Vec::new();
    for image in images {
        if let Some(reach) = &image.start {
            rows.push((style::PLAIN, [image.label(), reach.to_string()]));
        }
    }
    if !rows.is_empty() {
        page.out += &style::table(["IMAGE", "START CHECKED"], rows);
        page.line("");
    }
}

/// The codes of each image's errors and warnings, those that matter most first.
fn codes_by_image(report: &Report) -> HashMap<Digest, Vec<Code>> {
    let mut by_image: HashMap<_, Vec<_>> = HashMap::new();
    for finding in report.findings().iter().filter(|finding| finding.severity > Severity::Note) {
        for id in &finding.images {
            let codes = by_image.entry(*id).or_default();
            if !codes.contains(&finding.code) {
                codes.push(finding.code);
            }
        }
    }
    by_image
}

fn why(image: &Image, codes: Option<&Vec<Code>>) -> String {
    match codes {
        Some(codes) => text::some_of(codes, 2),
        None if image.unpacked == Some(false) => "not unpacked".into(),
        None => String::new(),
    }
}

/// Cuts a digest short, and then the middle of a name that is still too wide.
fn shortened(name: &str) -> String {
    let mut name = name.to_owned();
    if let Some((repository, digest)) = name.split_once('@')
        && let Ok(digest) = digest.parse::<Digest>()
    {
        name = format!("{repository}@{}", digest.short());
    }
    let mut letters: Vec<_> = text::printable(&name).chars().collect();
    if letters.len() > NAME_WIDTH {
        // The end says more than the registry does.
        let (head, tail) = (NAME_WIDTH / 4, NAME_WIDTH * 3 / 4 - 1);
        letters.splice(head..letters.len() - tail, ['…']);
    }
    letters.into_iter().collect()
}
