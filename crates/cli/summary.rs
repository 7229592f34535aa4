//! `summary`: the reports of many nodes as one table.

use std::io::{self, Read};

use imgverify::{Detail, Reports, Summary, Text, Verdict};

use crate::{Failure, args, output};

pub fn run(args: &args::Summary) -> Result<Verdict, Failure> {
    let mut reports = Reports::default();
    args.nodes.iter().try_for_each(|list| reports.expect_nodes(list))?;
    for path in &args.paths {
        if path == "-" {
            let mut bytes = Vec::new();
            let read = io::stdin().read_to_end(&mut bytes);
            read.map_err(|source| Failure::Read { path: path.into(), source })?;
            reports.add("the input", &bytes);
        } else {
            reports.read(path)?;
        }
    }
    if reports.is_empty() && args.nodes.is_none() {
        reports.warnings().into_iter().for_each(output::warn);
        return Err(Failure::NoReports);
    }
    show(&reports, args)
}

/// Prints the summary.
pub fn show(reports: &Reports, args: &args::Summary) -> Result<Verdict, Failure> {
    reports.warnings().into_iter().for_each(output::warn);
    let summary = Summary::of(reports, args.max_age.unwrap_or(Summary::MAX_AGE), &args.origin);
    if summary.nodes().next().is_none() {
        return Err(Failure::NoReports);
    }
    let detail = match (args.quiet, args.verbose) {
        (true, _) => Detail::Quiet,
        (_, true) => Detail::Verbose,
        _ => Detail::Plain,
    };
    output::print(&match args.format {
        Some(args::Format::Json) => summary.json(),
        _ => summary.render(Text { detail, color: true }),
    })?;
    Ok(summary.verdict())
}
