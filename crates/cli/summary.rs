//! `summary`: the reports of many nodes as one table.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use imgverify::{Detail, Reports, Summary, Text, Verdict, text};

use crate::{Failure, args, output};

/// How many places a warning names.
const PLACES: usize = 5;

pub fn run(args: &args::Summary) -> Result<Verdict, Failure> {
    let mut reports = Reports::default();
    for path in &args.files {
        let (name, read) = if path == Path::new("-") {
            let mut bytes = Vec::new();
            ("the input".into(), io::stdin().read_to_end(&mut bytes).map(|_| bytes))
        } else {
            (path.display().to_string(), fs::read(path))
        };
        let bytes = read.map_err(|source| Failure::Read { path: path.into(), source })?;
        if let Some(invalid) = reports.add(&name, &bytes) {
            output::warn(format!("{name}: {invalid}"));
        }
    }
    if !reports.passed_over().is_empty() {
        let places = text::some_of(reports.passed_over(), PLACES);
        output::warn(format!("passed over text that is no report at {places}"));
    }
    if reports.is_empty() {
        return Err(Failure::NoReports);
    }
    show(&reports, args)
}

/// Prints the summary.
pub fn show(reports: &Reports, args: &args::Summary) -> Result<Verdict, Failure> {
    let unreadable = reports.unreadable();
    if !unreadable.is_empty() {
        output::warn(format!("cannot read the report at {}", text::some_of(unreadable, PLACES)));
    }
    let summary = Summary::of(reports, args.max_age.unwrap_or(Summary::MAX_AGE), &args.origin);
    if summary.nodes().next().is_none() {
        return Err(Failure::NoReports);
    }
    let detail = match (args.quiet, args.verbose) {
        (true, _) => Detail::Quiet,
        (_, true) => Detail::Verbose,
        _ => Detail::Plain,
    };
    output::print(&summary.render(Text { detail, color: true }))?;
    Ok(summary.verdict())
}
