//! `watch`: scans again and again.
//!
//! Each scan is a child process. It finds the daemon anew and may enter its namespace, which
//! cannot be left again, and all its memory goes when it ends.

mod server;

use std::{
    io::{self, Read},
    process::{Child, Command, Stdio},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use imgverify::{Report, Verdict};
use serde::Deserialize;

use crate::{
    Failure,
    args::{self, Format},
    inputs, node,
    output::{self, Output},
    render::{Outcome, prometheus::Metrics},
};

/// How soon a signal is noticed.
const POLL: Duration = Duration::from_millis(100);
/// The wait after a scan that could not run, as when containerd is still starting.
const RETRY: Duration = Duration::from_secs(60);
/// A scan that takes longer than this is stuck, perhaps on a dead mount.
const LONGEST_SCAN: Duration = Duration::from_secs(6 * 3600);

/// What a child prints when it could not run.
#[derive(Deserialize)]
struct ErrorLine {
    error: String,
}

pub fn run(args: &args::Watch) -> Result<(), Failure> {
    // A bad --expect file would fail every scan in the same way.
    inputs::options(&args.node.common)?;
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGINT] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let metrics = Arc::new(Mutex::new(Metrics::default()));
    if let Some(address) = args.listen {
        let bound = server::start(address, metrics.clone())
            .map_err(|source| Failure::Listen { address, source })?;
        if address.port() == 0 {
            output::warn(format!("serving /metrics on {bound}"));
        }
    }
    // With --output the chosen format goes to the file, and the log still gets its line.
    let log = args.node.common.output.as_ref().map(|_| Output::json(&args.node));
    let outputs: Vec<_> = [Output::new(&args.node.common, Format::Json, Some(&args.node))]
        .into_iter()
        .chain(log)
        .collect();

    loop {
        let started = Instant::now();
        let result = scan(&stop).unwrap_or_else(|error| Err(Failure::Child(error).to_string()));
        if stop.load(Ordering::Relaxed) {
            return Ok(());
        }
        let mut current = metrics.lock().unwrap_or_else(PoisonError::into_inner);
        *current =
            result.as_ref().map_or_else(|_| current.clone().failed(started.elapsed()), Metrics::of);
        drop(current);
        for output in &outputs {
            let written = result.as_ref().map_or_else(
                |message| output.write_failure(message),
                |report| output.write(Outcome::Report(report)).map(drop),
            );
            written.unwrap_or_else(output::warn);
        }

        // The jitter keeps the nodes of a fleet from reading their disks in step.
        let pause = if result.is_ok() { args.every } else { args.every.min(RETRY) }
            .mul_f64(0.9 + fastrand::f64() / 5.0);
        let paused = Instant::now();
        while paused.elapsed() < pause {
            thread::sleep(POLL.min(pause));
            if stop.load(Ordering::Relaxed) {
                return Ok(());
            }
        }
    }
}

/// Runs this program again, as the child. The inner error says why the scan could not run.
fn scan(stop: &AtomicBool) -> io::Result<Result<Report, String>> {
    let mut words = std::env::args_os().skip(1);
    // This path outlives an upgrade that replaces the program's file.
    let mut command = Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, "imgverify");
    command
        .args(words.next())
        .arg("--child")
        .args(words)
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    let mut child = command.spawn()?;
    let mut pipe = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let reader = thread::Builder::new().spawn(move || {
        let mut line = Vec::new();
        pipe.read_to_end(&mut line).map(|_| line)
    })?;
    let Some(status) = wait(&mut child, stop)? else {
        return Ok(Err("the scan took too long, and was ended".into()));
    };
    let line = reader.join().map_err(|_| io::ErrorKind::BrokenPipe)??;
    Ok(serde_json::from_slice(&line).map_err(|_| {
        match serde_json::from_slice::<ErrorLine>(&line) {
            Ok(line) => line.error,
            Err(_) => format!("the scan ended with {status}, and no report"),
        }
    }))
}

/// Waits for the child, or kills it.
fn wait(child: &mut Child, stop: &AtomicBool) -> io::Result<Option<std::process::ExitStatus>> {
    let started = Instant::now();
    while !stop.load(Ordering::Relaxed) && started.elapsed() < LONGEST_SCAN {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(POLL / 5);
    }
    child.kill()?;
    child.wait().map(|_| None)
}

/// The child: one scan, at a priority that leaves the workloads alone.
pub fn scan_once(args: &args::Watch, output: &Output) -> Result<Verdict, Failure> {
    const PROCESS: libc::c_long = 1;
    // The lowest level of the best-effort class. The idle class could starve a scan for ever.
    const LOWEST: libc::c_long = 2 << 13 | 7;
    rustix::process::setpriority_process(None, 19).map_err(io::Error::from)?;
    #[allow(unsafe_code)]
    // SAFETY: ioprio_set has no wrapper. It takes three integers and touches no memory.
    // If it is refused, the kernel derives the same level from the nice value.
    unsafe {
        libc::syscall(libc::SYS_ioprio_set, PROCESS, 0 as libc::c_long, LOWEST)
    };
    node::run(&args.node, output)
}
