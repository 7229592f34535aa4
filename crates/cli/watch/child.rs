//! Each scan and each repair is a child process. It finds the daemon anew and may enter its
//! namespace, which cannot be left again, and all its memory goes when it ends.

use std::{
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use imgverify::{Node, Options, Repair, Report, Unattended, Verdict};
use rustix::process::{Pid, Signal};
use serde::Deserialize;

use crate::{
    Failure,
    args::{self, Task},
    inputs, node,
    output::Output,
    stop::{self, POLL, Stop},
};

/// A child that takes longer than this is stuck, perhaps on a dead mount.
const LONGEST_RUN: Duration = Duration::from_secs(6 * 3600);
/// The time that a repair gets to stop and to say what it did. Kubernetes allows a pod 30 s.
const GRACE: Duration = Duration::from_secs(20);

/// What a child printed.
pub struct Answer {
    pub report: Report,
    /// The report as JSON, with what a repair did.
    pub line: String,
}

/// Why a child could not do its task.
pub struct Failed {
    pub message: String,
    /// What it printed, if anything.
    pub line: String,
}

/// What a child prints when it could not run.
#[derive(Deserialize)]
struct ErrorLine {
    error: String,
}

/// Runs this program again, to do `task`.
pub fn run(task: Task, stop: &Stop) -> Result<Answer, Failed> {
    let (status, line) = collect(task, stop).map_err(|error| Failed {
        message: Failure::Child(error).to_string(),
        line: String::new(),
    })?;
    if let Ok(report) = serde_json::from_str(&line) {
        return Ok(Answer { report, line });
    }
    let message = match (serde_json::from_str::<ErrorLine>(&line), status) {
        (Ok(line), _) => line.error,
        (Err(_), Some(status)) => format!("the scan ended with {status}, and no report"),
        (Err(_), None) if stop.requested() => "it was stopped".into(),
        (Err(_), None) => "the scan took too long, and was ended".into(),
    };
    Err(Failed { message, line })
}

/// Gives the child's output, and its status unless it had to be ended.
fn collect(task: Task, stop: &Stop) -> io::Result<(Option<ExitStatus>, String)> {
    let name = task.to_possible_value().ok_or(io::ErrorKind::InvalidInput)?;
    let mut words = std::env::args_os().skip(1);
    // This path outlives an upgrade that replaces the program's file.
    let mut child = Command::new("/proc/self/exe")
        .arg0("imgverify")
        .args(words.next())
        .args(["--child", name.get_name()])
        .args(words)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut pipe = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let reader = thread::Builder::new().spawn(move || {
        let mut line = Vec::new();
        pipe.read_to_end(&mut line).map(|_| line)
    })?;

    let status = wait(&mut child, LONGEST_RUN, || stop.requested())?;
    if status.is_none() {
        if task == Task::Repair {
            rustix::process::kill_process(Pid::from_child(&child), Signal::TERM)?;
            wait(&mut child, GRACE, || false)?;
        }
        child.kill()?;
        child.wait()?;
    }
    let line = reader.join().map_err(|_| io::ErrorKind::BrokenPipe)??;
    Ok((status, String::from_utf8_lossy(&line).into_owned()))
}

fn wait(
    child: &mut Child,
    longest: Duration,
    give_up: impl Fn() -> bool,
) -> io::Result<Option<ExitStatus>> {
    let started = Instant::now();
    while !give_up() && started.elapsed() < longest {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(POLL);
    }
    Ok(None)
}

/// The child's side.
pub fn perform(task: Task, args: &args::Watch, output: &Output) -> Result<Verdict, Failure> {
    lower_priority()?;
    let options = inputs::options(&args.node.common)?;
    let mut node = node::open(&args.node)?;
    // A scan has just noted the damage in the cache, so a repair need not read the rest again.
    if task != Task::Scan && args.node.common.cache().is_some() {
        node = node.only_new(true);
    }
    match task {
        Task::Scan | Task::Look => output.write(&node.verify(&options)?),
        Task::Repair => output.write(&repair(node, options, args)?.report),
    }
}

fn repair(mut node: Node, options: Options, args: &args::Watch) -> Result<Repair, Failure> {
    if let Some(folder) = &args.quarantine {
        node = node.quarantine(folder);
    }
    let mut unattended = Unattended::default();
    if let Some(bytes) = args.quarantine_limit {
        unattended = unattended.quarantine_limit(bytes);
    }
    let options = options.cancel_with(stop::cancel_on_signal()?);
    Ok(node.repair_unattended(&options, &unattended)?)
}

/// Leaves the CPU and the disk to the workloads.
fn lower_priority() -> io::Result<()> {
    const PROCESS: libc::c_long = 1;
    // The lowest level of the best-effort class. The idle class could starve a scan for ever.
    const LOWEST: libc::c_long = 2 << 13 | 7;
    rustix::process::setpriority_process(None, 19)?;
    #[allow(unsafe_code)]
    // SAFETY: ioprio_set has no wrapper. It takes three integers and touches no memory.
    // If it is refused, the kernel derives the same level from the nice value.
    unsafe {
        libc::syscall(libc::SYS_ioprio_set, PROCESS, 0 as libc::c_long, LOWEST)
    };
    Ok(())
}
