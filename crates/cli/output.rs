//! Where a report goes, and in which format.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use imgverify::{Detail, FailedRun, Node, Report, Text, Verdict, file, text};

use crate::{
    COULD_NOT_RUN, Failure,
    args::{self, Format},
};

#[derive(Default)]
pub struct Output {
    /// Absent for the commands that have no report.
    format: Option<Format>,
    file: Option<PathBuf>,
    pub quiet: bool,
    verbose: bool,
    /// A failed run names its node too, so that a summary can count it.
    node: Option<String>,
    machine: Option<String>,
}

impl Output {
    pub fn new(args: &args::Common, default: Format, node: Option<&args::Node>) -> Self {
        Self {
            format: Some(args.format.unwrap_or(default)),
            file: args.output.clone(),
            quiet: args.quiet,
            verbose: args.verbose,
            node: node.map(node_name),
            machine: node.and_then(|node| Node::machine(node.place.host_root.as_deref())),
        }
    }

    pub fn in_format(format: Option<Format>) -> Self {
        Self { format, ..Self::default() }
    }

    /// One line of JSON on standard output, whatever the arguments say.
    pub fn json(node: &args::Node) -> Self {
        let chosen = Self::new(&node.common, Format::Json, Some(node));
        Self { format: Some(Format::Json), file: None, quiet: true, ..chosen }
    }

    fn rendering(&self) -> imgverify::Format {
        let detail = match (self.quiet, self.verbose) {
            (true, _) => Detail::Quiet,
            (_, true) => Detail::Verbose,
            _ if self.file.is_none() && io::stdout().is_terminal() => Detail::Terminal,
            _ => Detail::Plain,
        };
        match self.format.unwrap_or(Format::Text) {
            Format::Text => imgverify::Format::Text(Text { detail, color: self.file.is_none() }),
            Format::Json => imgverify::Format::Json,
            Format::Prometheus => imgverify::Format::Prometheus,
            Format::Junit => imgverify::Format::Junit,
            Format::Sarif => imgverify::Format::Sarif,
        }
    }

    pub fn write(&self, report: &Report) -> Result<Verdict, Failure> {
        self.emit(&report.render(self.rendering()))?;
        Ok(report.verdict())
    }

    /// Fails if the report has nowhere to go, for work that cannot be done a second time.
    pub fn check_writable(&self) -> Result<(), Failure> {
        let Some(path) = &self.file else { return Ok(()) };
        file::check_writable(path).map_err(|source| Failure::Write { path: path.clone(), source })
    }

    /// Replaces the last report with one that says that this run failed.
    pub fn write_failure(&self, mut failed: FailedRun) -> Result<(), Failure> {
        // Text would only repeat on standard output what standard error has.
        let is_repeat = self.file.is_none() && failed.repair.is_none();
        if self.format.is_none() || (self.format == Some(Format::Text) && is_repeat) {
            return Ok(());
        }
        failed.node.clone_from(&self.node);
        failed.machine.clone_from(&self.machine);
        self.emit(&failed.render(self.rendering()))
    }

    /// Reports `failure`, and gives the exit status.
    pub fn fail(&self, failure: &Failure) -> u8 {
        warn(failure);
        // The status says it too, so a report that cannot be written is no further loss.
        let _ = self.write_failure(match failure {
            Failure::Engine(error) => error.into(),
            _ => FailedRun::new(failure),
        });
        COULD_NOT_RUN
    }

    /// Writes `text` to the file, or else to standard output.
    pub fn emit(&self, text: &str) -> Result<(), Failure> {
        match &self.file {
            Some(path) => replace(path, text),
            None => print(text),
        }
    }
}

fn node_name(args: &args::Node) -> String {
    match &args.node_name {
        Some(name) if !name.is_empty() => name.trim().into(),
        _ => Node::host_name(args.place.host_root.as_deref()),
    }
}

/// Writes one line to standard error.
pub fn warn(message: impl ToString) {
    let _ = writeln!(io::stderr(), "imgverify: {}", text::printable(&message.to_string()));
}

/// Writes to standard output, with colour only on a terminal that wants it. A closed pipe is no
/// error, and leaves the exit status to the verdict.
pub fn print(text: &str) -> Result<(), Failure> {
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(source) if source.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Write { path: "the standard output".into(), source })
        }
        _ => Ok(()),
    }
}

pub fn replace(path: &Path, contents: &str) -> Result<(), Failure> {
    file::replace(path, contents).map_err(|source| Failure::Write { path: path.into(), source })
}
