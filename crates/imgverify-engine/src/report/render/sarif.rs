//! SARIF 2.1.0: a result for each finding, at the manifest's line where there is one.

use std::collections::{BTreeSet, HashMap};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_sarif::sarif::{
    self, ArtifactLocation, Invocation, Location, MultiformatMessageString, Notification,
    PhysicalLocation, PropertyBag, Region, ReportingDescriptor, ResultLevel, Sarif, ToolComponent,
};

use super::{findings, json, page::Page};
use crate::Digest;
use crate::report::{Code, Finding, Image, Report, Severity, text};

/// How many further places a result names.
const MOST_RELATED: usize = 20;

const ESCAPED_IN_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn report(report: &Report) -> String {
    let page = Page::new(report, false);
    let images: HashMap<_, _> = report.images().iter().map(|image| (image.id, image)).collect();
    let mut results = Vec::new();
    for finding in report.findings() {
        // GitHub refuses a result that has no location.
        let mut places = manifest_lines(finding);
        if places.is_empty() {
            places.push(location(&subject(finding, &images, report), finding.line.unwrap_or(1)));
        }
        results.push(result(&page, finding, places));
    }
    let codes: BTreeSet<_> = report.findings().iter().map(|finding| finding.code).collect();

    let mut run = run(codes.into_iter().map(rule).collect());
    run.results = Some(results);
    run.invocations = Some(vec![Invocation::builder().execution_successful(true).build()]);
    run.properties = Some(property("verdict", report.verdict()));
    log(run)
}

/// The log of a run that could not take place. An empty list of results would mean a pass.
pub fn error(message: &str) -> String {
    let notification = Notification::builder().message(&plain(message)).level("error").build();
    let invocation = Invocation::builder()
        .execution_successful(false)
        .tool_execution_notifications(vec![notification])
        .build();
    let mut run = run(Vec::new());
    run.invocations = Some(vec![invocation]);
    log(run)
}

fn run(rules: Vec<ReportingDescriptor>) -> sarif::Run {
    let version = env!("CARGO_PKG_VERSION");
    let driver = ToolComponent::builder().name("imgverify").version(version).rules(rules).build();
    sarif::Run::builder().tool(driver).build()
}

fn log(run: sarif::Run) -> String {
    let log = Sarif::builder()
        .schema("https://json.schemastore.org/sarif-2.1.0.json")
        .version(sarif::Version::V2_1_0.to_string())
        .runs(vec![run])
        .build();
    json::line(&log)
}

fn rule(code: Code) -> ReportingDescriptor {
    let about = code.explain();
    let words = |text: &str| MultiformatMessageString::builder().text(text).build();
    ReportingDescriptor::builder()
        .id(code.as_str())
        .short_description(words(about.meaning.split_inclusive(". ").next().unwrap_or("").trim()))
        .full_description(words(about.meaning))
        .help(words(&format!("Causes: {}\nCure: {}", about.causes, about.cure)))
        .build()
}

fn result(page: &Page<'_>, finding: &Finding, mut places: Vec<Location>) -> sarif::Result {
    let mut page = page.blank();
    page.line(text::printable(&finding.message));
    findings::fields(&mut page, finding);
    let level = match finding.severity {
        Severity::Error => ResultLevel::Error,
        Severity::Warning => ResultLevel::Warning,
        Severity::Note => ResultLevel::Note,
    };
    let related = places.split_off(1);
    let mut result = sarif::Result::builder()
        .rule_id(finding.code.as_str())
        .level(level)
        .message(&plain(page.into_plain_text().trim_end()))
        .locations(places)
        .build();
    if !related.is_empty() {
        result.related_locations = Some(related);
    }
    result.properties = finding.origin.map(|origin| property("origin", origin));
    result
}

fn manifest_lines(finding: &Finding) -> Vec<Location> {
    let lines: BTreeSet<_> =
        finding.containers.iter().filter_map(|each| each.file.as_ref().zip(each.line)).collect();
    lines.into_iter().take(1 + MOST_RELATED).map(|(file, line)| location(file, line)).collect()
}

/// What stands for the file of a finding that names no manifest.
fn subject(finding: &Finding, images: &HashMap<Digest, &Image>, report: &Report) -> String {
    if let Some(location) = &finding.location {
        location.clone()
    } else if let Some(image) = finding.images.iter().find_map(|id| images.get(id)) {
        image.label()
    } else {
        report.node().unwrap_or("images").into()
    }
}

fn location(file: &str, line: u64) -> Location {
    let path = utf8_percent_encode(file.trim_start_matches("./"), ESCAPED_IN_PATH);
    let uri = if file.starts_with('/') { format!("file://{path}") } else { path.to_string() };
    let place = PhysicalLocation::builder()
        .artifact_location(ArtifactLocation::builder().uri(uri).build())
        .region(Region::builder().start_line(i64::try_from(line).unwrap_or(1).max(1)).build())
        .build();
    Location::builder().physical_location(place).build()
}

fn property(name: &str, value: impl ToString) -> PropertyBag {
    let mut bag = PropertyBag::builder().build();
    bag.additional_properties.insert(name.into(), value.to_string().into());
    bag
}

/// In a message, square brackets make a link and braces a placeholder.
fn plain(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '[' | ']' | '\\' => escaped.push('\\'),
            '{' | '}' => escaped.push(c),
            _ => {}
        }
        escaped.push(c);
    }
    escaped
}
