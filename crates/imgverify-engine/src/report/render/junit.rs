//! JUnit XML: a test case for each image, and one for each finding that is about no listed image.

use std::collections::{HashMap, HashSet};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{findings, page::Page};
use crate::Digest;
use crate::report::{Finding, Image, Report, Verdict, text};

/// How many findings an image's test case spells out.
const MOST_FINDINGS: usize = 10;

pub fn report(report: &Report) -> String {
    let page = Page::new(report, false);
    let mut by_image: HashMap<Digest, Vec<&Finding>> =
        report.images().iter().map(|image| (image.id, Vec::new())).collect();
    let mut others = Vec::new();
    for finding in report.findings() {
        let mut is_placed = false;
        for id in &finding.images {
            if let Some(own) = by_image.get_mut(id) {
                own.push(finding);
                is_placed = true;
            }
        }
        if !is_placed {
            others.push(finding);
        }
    }

    let mut cases = Vec::new();
    for image in report.images() {
        cases.push(image_case(&page, image, &by_image[&image.id]));
    }
    for finding in others {
        cases.push(finding_case(&page, finding));
    }
    number_repeats(&mut cases);

    let mut suite = TestSuite::new(text::printable(report.node().unwrap_or("imgverify")));
    suite.set_time(report.duration()).add_test_cases(cases);
    let sources: Vec<_> = report.sources().iter().map(|source| text::printable(source)).collect();
    suite.set_system_out(sources.join("\n"));
    xml(suite)
}

/// The report of a run that could not take place.
pub fn error(message: &str) -> String {
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
    status.set_message(text::printable(message));
    let mut case = TestCase::new("imgverify could not run", status);
    case.set_classname("run");
    let mut suite = TestSuite::new("imgverify");
    suite.add_test_case(case);
    xml(suite)
}

fn image_case(page: &Page<'_>, image: &Image, findings: &[&Finding]) -> TestCase {
    let name = match &image.platform {
        Some(platform) => format!("{} ({platform})", image.label()),
        None => image.label(),
    };
    let details = describe(page, findings);
    let deciding = findings.iter().find(|finding| finding.verdict() == image.status);
    let mut case = TestCase::new(text::printable(&name), TestCaseStatus::success());
    match deciding {
        Some(finding) if image.status != Verdict::Ok => case.status = status(finding, details),
        _ if findings.is_empty() => {}
        _ => case.system_out = Some(details.into()),
    }
    case.set_classname("image");
    case
}

fn finding_case(page: &Page<'_>, finding: &Finding) -> TestCase {
    let status = status(finding, describe(page, &[finding]));
    let mut case = TestCase::new(text::printable(&finding.message), status);
    case.set_classname(finding.code.as_str());
    case
}

/// What was not checked is an error in JUnit's sense, because "skipped" would read as a pass.
fn status(finding: &Finding, details: String) -> TestCaseStatus {
    let mut status = match finding.verdict() {
        Verdict::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Verdict::Incomplete => TestCaseStatus::non_success(NonSuccessKind::Error),
        Verdict::Ok => TestCaseStatus::skipped(),
    };
    status.set_type(finding.code.as_str());
    status.set_message(text::printable(&finding.message)).set_description(details);
    status
}

fn describe(page: &Page<'_>, all: &[&Finding]) -> String {
    let mut page = page.blank();
    for finding in all.iter().take(MOST_FINDINGS) {
        findings::in_full(&mut page, finding);
    }
    if all.len() > MOST_FINDINGS {
        page.line(format!("and {} more", text::grouped((all.len() - MOST_FINDINGS) as u64)));
    }
    page.into_plain_text()
}

/// GitLab shows only the first of several test cases with one name.
fn number_repeats(cases: &mut [TestCase]) {
    let mut seen = HashSet::new();
    for (number, case) in (1..).zip(cases) {
        if !seen.insert(case.name.clone()) {
            case.name = format!("{} #{number}", case.name.as_str()).into();
        }
    }
}

fn xml(suite: TestSuite) -> String {
    let skipped = format!(r#" skipped="{}""#, suite.skipped);
    let mut report = quick_junit::Report::new("imgverify");
    report.add_test_suite(suite);
    let xml = report.to_string().expect("writing UTF-8 to memory cannot fail");
    // Jenkins's junit-10.xsd allows this attribute on a suite, and not on the root element.
    xml.replacen(&skipped, "", 1)
}
