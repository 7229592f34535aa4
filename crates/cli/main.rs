//! The `imgverify` program: arguments in, reports and an exit status out.

mod airgap;
mod args;
mod export;
mod generate;
mod inputs;
mod node;
mod output;
mod plugin;
mod progress;
#[cfg(feature = "registry")]
mod registry;
mod repair;
#[cfg(target_env = "gnu")]
mod resolver;
mod stop;
mod summary;
mod watch;

use std::{io, panic, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use imgverify::{FailedRun, Verdict};

use self::{
    args::{Cli, Command, Format},
    output::Output,
};

/// Why a command could not run.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Engine(#[from] imgverify::Error),
    #[error("cannot read {}: {source}; check the path and its permissions", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}; check the folder, its permissions and its free space", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("the report would replace {}, which is an input; give --output another file", .0.display())]
    Overwrite(PathBuf),
    #[error("cannot listen on {address}: {source}; choose another address with --listen")]
    Listen { address: std::net::SocketAddr, source: io::Error },
    #[error(
        "found no containerd in this pod; the node's files are at /host, so give --host-root /host"
    )]
    InPod,
    #[error(
        "stopped before anything was changed; the next boot goes on from here; to finish in one, raise the unit's TimeoutStartSec, or run imgverify node once"
    )]
    BootStopped,
    #[error("cannot use --events: {0}")]
    Events(imgverify::ApiError),
    #[error(transparent)]
    Plugin(#[from] plugin::PluginError),
    #[error("cannot run a scan: {0}")]
    Child(#[from] io::Error),
    #[error(
        "the input holds no JSON report; give the output of imgverify watch, or of --format json"
    )]
    NoReports,
    #[error("standard input is a terminal; pipe an archive into it, or name a file")]
    Terminal,
    #[error("an archive is not written to a terminal; give --output FILE, or pipe it")]
    ArchiveToTerminal,
    #[error("internal fault; please report it, with the lines above")]
    Panic,
}

/// The exit status when a command could not run.
const COULD_NOT_RUN: u8 = 2;

fn status(verdict: Verdict) -> u8 {
    match verdict {
        Verdict::Ok => 0,
        Verdict::Failed => 1,
        Verdict::Incomplete => 3,
    }
}

fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    resolver::use_built_in_services();
    if plugin::is_invoked() {
        let args = args::Plugin::parse();
        return finish(&Output::default(), || plugin::run(&args));
    }
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        let words: Vec<_> = std::env::args_os().collect();
        let json = words.iter().any(|word| word == "--format=json")
            || words.windows(2).any(|pair| pair == ["--format", "json"]);
        if json && error.use_stderr() {
            let message = error.to_string();
            let first =
                message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            let _ = output::print(&FailedRun::new(first).render(imgverify::Format::Json));
        }
        error.exit()
    });
    if let Some(path) = cli.command.overwritten_input() {
        return Output::default().fail(&Failure::Overwrite(path.clone())).into();
    }
    let output = match &cli.command {
        Command::Airgap(airgap) => Output::new(&airgap.common, Format::Text, None),
        #[cfg(feature = "registry")]
        Command::Registry(registry) => Output::new(&registry.common, Format::Text, None),
        Command::Node(node) | Command::Repair(args::Repair { node, .. }) => {
            Output::new(&node.common, Format::Text, Some(node))
        }
        Command::Watch(watch) => Output::json(&watch.node),
        Command::Summary(summary) => Output::in_format(summary.format),
        _ => Output::default(),
    };
    finish(&output, || run(&cli.command, &output))
}

/// Does `work`, and gives the exit status.
fn finish(output: &Output, work: impl FnOnce() -> Result<Verdict, Failure>) -> ExitCode {
    // Exit 1 can make a remedy system replace a node, so no fault of ours may look like a finding.
    let result = panic::catch_unwind(panic::AssertUnwindSafe(work)).unwrap_or(Err(Failure::Panic));
    result.map_or_else(|failure| output.fail(&failure), status).into()
}

fn run(command: &Command, output: &Output) -> Result<Verdict, Failure> {
    match command {
        Command::Airgap(args) => return airgap::run(args, output),
        #[cfg(feature = "registry")]
        Command::Registry(args) => return registry::run(args, output),
        Command::Node(args) => return node::run(args, output),
        Command::Repair(args) => return repair::run(args, output),
        Command::Export(args) => return export::run(args),
        Command::Watch(args) => match args.child {
            Some(task) => return watch::perform(task, args, output),
            None if args.record => watch::record(args),
            None => watch::run(args),
        },
        Command::Summary(args) => return summary::run(args),
        Command::Explain { code } => output::print(&imgverify::explain(*code, true)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "imgverify", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Command::Idle => plugin::idle(),
        Command::Generate { what, folder } => generate::run(*what, folder),
    }
    .map(|()| Verdict::Ok)
}
