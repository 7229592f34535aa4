//! Where a report goes, and in which format.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, IsTerminal, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use imgverify::{Node, Unfinished, Verdict, text};

use crate::{
    COULD_NOT_RUN, Failure,
    args::{self, Format},
    render::{self, Outcome, json::NodeName, prometheus::Metrics, text::Detail},
};

const PRIVATE: u32 = 0o600;
/// The mode that a shell gives a new file, less the umask.
const NEW_FILE: u32 = 0o666;

#[derive(Default)]
pub struct Output {
    /// Absent for the commands that have no report.
    format: Option<Format>,
    file: Option<PathBuf>,
    pub quiet: bool,
    verbose: bool,
    /// A failed run names its node too, so that a summary can count it.
    node: Option<NodeName>,
}

impl Output {
    pub fn new(args: &args::Common, default: Format, node: Option<&args::Node>) -> Self {
        let (format, file) = (Some(args.format.unwrap_or(default)), args.output.clone());
        Self { format, file, quiet: args.quiet, verbose: args.verbose, node: node.map(identify) }
    }

    /// One line of JSON on standard output, whatever the arguments say.
    pub fn json(node: &args::Node) -> Self {
        Self {
            format: Some(Format::Json),
            quiet: true,
            node: Some(identify(node)),
            ..Self::default()
        }
    }

    pub fn write(&self, outcome: Outcome<'_>) -> Result<Verdict, Failure> {
        let detail = match (self.quiet, self.verbose) {
            (true, _) => Detail::Quiet,
            (_, true) => Detail::Verbose,
            _ if self.file.is_none() && io::stdout().is_terminal() => Detail::Terminal,
            _ => Detail::Plain,
        };
        self.emit(&match self.format {
            Some(Format::Json) => render::json::outcome(outcome),
            Some(Format::Prometheus) => Metrics::of(outcome.report()).to_string(),
            Some(Format::Junit) => render::junit::report(outcome.report()),
            Some(Format::Sarif) => render::sarif::report(outcome.report()),
            Some(Format::Text) | None => render::text::outcome(outcome, detail),
        })?;
        Ok(outcome.report().verdict())
    }

    /// Fails if the report has nowhere to go, for work that cannot be done a second time.
    pub fn check_writable(&self) -> Result<(), Failure> {
        let Some(path) = self.file.as_ref().filter(|path| !is_special(path)) else { return Ok(()) };
        beside(path, PRIVATE)
            .map(drop)
            .map_err(|source| Failure::Write { path: path.clone(), source })
    }

    /// Replaces the last report with one that says that this run failed.
    pub fn write_failure(&self, message: &str) -> Result<(), Failure> {
        match self.format {
            Some(Format::Json) => self.emit(&render::json::error(message, self.node.as_ref())),
            Some(Format::Prometheus) => {
                self.emit(&Metrics::default().failed(Default::default()).to_string())
            }
            Some(Format::Junit) => self.emit(&render::junit::error(message)),
            Some(Format::Sarif) => self.emit(&render::sarif::error(message)),
            Some(Format::Text) if self.file.is_some() => {
                self.emit(&format!("imgverify: {}\n", text::printable(message)))
            }
            _ => Ok(()),
        }
    }

    /// Reports `failure`, and gives the exit status.
    pub fn fail(&self, failure: &Failure) -> u8 {
        warn(failure);
        // The status says it too, so a report that cannot be written is no further loss.
        let _ = match failure {
            Failure::Engine(error) if let Some(unfinished) = error.unfinished() => {
                self.write_unfinished(unfinished)
            }
            _ => self.write_failure(&failure.to_string()),
        };
        COULD_NOT_RUN
    }

    /// Says what a repair had done when it was stopped.
    fn write_unfinished(&self, unfinished: &Unfinished) -> Result<(), Failure> {
        let (message, done) = (unfinished.to_string(), &unfinished.done);
        match self.format {
            Some(Format::Json) => {
                self.emit(&render::json::error_after(&message, self.node.as_ref(), Some(done)))
            }
            Some(Format::Text) => self.emit(&render::plan::unfinished(unfinished, self.verbose)),
            _ => self.write_failure(&message),
        }
    }

    fn emit(&self, report: &str) -> Result<(), Failure> {
        match &self.file {
            Some(path) => replace(path, &anstream::adapter::strip_str(report).to_string()),
            None => print(report),
        }
    }
}

fn identify(args: &args::Node) -> NodeName {
    NodeName { node: node_name(args), machine: Node::machine(args.host_root.as_deref()) }
}

fn node_name(args: &args::Node) -> String {
    if let Some(name) = &args.node_name
        && !name.is_empty()
    {
        return name.trim().into();
    }
    if let Some(root) = &args.host_root
        && let Ok(name) = fs::read_to_string(root.join("etc/hostname"))
    {
        return name.trim().into();
    }
    rustix::system::uname().nodename().to_string_lossy().into()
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

/// A rename would replace /dev/null itself.
fn is_special(path: &Path) -> bool {
    let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    is_device || path.metadata().is_ok_and(|old| !old.is_file())
}

fn beside(path: &Path, mode: u32) -> io::Result<tempfile::NamedTempFile> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new()
        .prefix(".imgverify-")
        .suffix(".tmp")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)
}

/// Gives `file` the owner, group and mode of `old`, as far as this user may.
fn inherit(file: &File, old: &Metadata) -> io::Result<()> {
    let mut mode = old.mode() & 0o777;
    if fchown(file, None, Some(old.gid())).is_err() {
        // The rights of the old group must not pass to another.
        mode &= !0o070 | (mode & 0o007) << 3;
    }
    file.set_permissions(Permissions::from_mode(mode))?;
    // Only root may give a file away. For others it stays their own.
    let _ = fchown(file, Some(old.uid()), None);
    Ok(())
}

/// Replaces a file in one step, and keeps who may read it. A new file obeys the umask.
pub fn replace(path: &Path, contents: &str) -> Result<(), Failure> {
    let write = || {
        if is_special(path) {
            return fs::write(path, contents);
        }
        let old = path.metadata().ok();
        let mut file = beside(path, if old.is_some() { PRIVATE } else { NEW_FILE })?;
        file.write_all(contents.as_bytes())?;
        if let Some(old) = &old {
            inherit(file.as_file(), old)?;
        }
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().map_err(|source| Failure::Write { path: path.into(), source })
}
