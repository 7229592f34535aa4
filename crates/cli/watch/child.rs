//! Each scan, repair and new layer gets a child process, all of whose memory goes when it ends.
//! A scan or a repair finds the daemon anew and may enter its namespace, which cannot be left again.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    process::ExitStatus,
    time::{Duration, Instant},
};

use duct::unix::HandleExt;
use imgverify::{FailedRun, Follower, Node, Report, Task, Unattended, Verdict};
use signal_hook::consts::SIGTERM;

use crate::{
    Failure, args, inputs, node,
    output::Output,
    stop::{self, Stop},
};

/// A child that takes longer than this is stuck, perhaps on a dead mount.
const LONGEST_RUN: Duration = Duration::from_secs(6 * 3600);
/// The time that a repair gets to stop and to say what it did. Kubernetes allows a pod 30 s.
const GRACE: Duration = Duration::from_secs(20);

/// Runs this program again, to do `task`.
pub fn run(task: Task, stop: &Stop) -> Result<Report, Box<FailedRun>> {
    let (status, line) =
        collect(task, stop).map_err(|error| FailedRun::new(Failure::Child(error)))?;
    if let Ok(report) = serde_json::from_slice(&line) {
        return Ok(report);
    }
    Err(Box::new(match (serde_json::from_slice(&line), status) {
        (Ok(failed), _) => failed,
        (Err(_), Some(status)) => {
            FailedRun::new(format!("the scan ended with {status}, and no report"))
        }
        (Err(_), None) if stop.requested() => FailedRun::new("it was stopped"),
        (Err(_), None) => FailedRun::new("the scan took too long, and was ended"),
    }))
}

/// Runs this program again, to record the layer in `blob`. The child prints its own error.
pub fn run_record(blob: File) -> io::Result<()> {
    let status = again("--record").stdin_file(blob).stdout_null().run()?.status;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("it ended with {status}"))) }
}

/// This program with the same arguments, and `option`.
fn again(option: &str) -> duct::Expression {
    let mut words: Vec<OsString> = std::env::args_os().skip(1).collect();
    words.insert(1, option.into());
    // This path outlives an upgrade that replaces the program's file.
    let command = duct::cmd("/proc/self/exe", words).before_spawn(|command| {
        command.arg0("imgverify");
        Ok(())
    });
    command.unchecked()
}

/// Gives the child's output, and its status unless it had to be ended.
fn collect(task: Task, stop: &Stop) -> io::Result<(Option<ExitStatus>, Vec<u8>)> {
    let command = again(&format!("--child={}", args::task_name(task)));
    let child = command.stdin_null().stdout_capture().start()?;

    let deadline = Instant::now() + LONGEST_RUN;
    let has_ended = stop::wait(&child, || stop.requested() || Instant::now() > deadline)?;
    if !has_ended {
        if task == Task::Repair {
            child.send_signal(SIGTERM)?;
            let deadline = Instant::now() + GRACE;
            stop::wait(&child, || Instant::now() > deadline)?;
        }
        child.kill()?;
    }
    let output = child.into_output()?;
    Ok((has_ended.then_some(output.status), output.stdout))
}

/// The child's side.
pub fn perform(task: Task, args: &args::Watch, output: &Output) -> Result<Verdict, Failure> {
    lower_priority()?;
    let mut options = inputs::options(&args.node.common)?;
    let mut node = node::open(&args.node)?;
    let mut unattended = Unattended::default();
    if let Some(bytes) = args.quarantine_limit {
        unattended = unattended.quarantine_limit(bytes);
    }
    if task == Task::Repair {
        node = args.quarantine.iter().fold(node, Node::quarantine);
        options = options.cancel_with(stop::cancel_on_signal()?);
    }
    output.write(&task.perform(&node, &options, &unattended)?)
}

/// The side of the child that records a layer.
pub fn record(args: &args::Watch) -> Result<(), Failure> {
    lower_priority()?;
    let blob = io::stdin().as_fd().try_clone_to_owned()?.into();
    Ok(Follower::record(blob, &inputs::options(&args.node.common)?, args.node.limit_rate)?)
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
