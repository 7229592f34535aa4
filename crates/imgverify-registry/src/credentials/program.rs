//! Runs a program that gives credentials.

use std::{
    ffi::CString,
    io::{Read, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use imgverify_engine::Run;
use rustix::process::{Pid, Signal};

/// The kubelet's limit.
const TIME_LIMIT: Duration = Duration::from_secs(60);
const OUTPUT_LIMIT: u64 = 1 << 20;

/// Makes `command` start inside the host that is mounted at `root`. A plugin needs the host's
/// CAs, cloud settings and interpreter, and a pod has none of them.
#[allow(unsafe_code)]
pub fn change_root(command: &mut Command, root: &Path) -> Result<(), String> {
    let root = CString::new(root.as_os_str().as_bytes()).map_err(|_| "has an invalid path")?;
    let enter = move || {
        rustix::process::chroot(root.as_c_str())?;
        Ok(rustix::process::chdir(c"/")?)
    };
    // SAFETY: between fork and exec, `enter` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

/// Gives `command` the short `input`, and returns how it ended and its standard output.
/// Its standard error is dropped, as it can hold secrets.
pub fn run(run: &Run, command: &mut Command, input: &str) -> Result<(ExitStatus, Vec<u8>), String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    let mut child = command.spawn().map_err(|error| format!("cannot be run: {error}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // A program need not read its input.
        let _ = stdin.write_all(input.as_bytes());
    }
    let (sender, receiver) = mpsc::channel();
    if let Some(stdout) = child.stdout.take() {
        // Without the thread, the wait below ends at its limit.
        let _ = thread::Builder::new().spawn(move || {
            let mut output = Vec::new();
            let _ = stdout.take(OUTPUT_LIMIT).read_to_end(&mut output);
            let _ = sender.send(output);
        });
    }

    let started = Instant::now();
    let mut output = None;
    while started.elapsed() < TIME_LIMIT && run.proceed().is_ok() {
        if output.is_none() {
            output = receiver.try_recv().ok();
        }
        if let Some(output) = &mut output
            && let Ok(Some(status)) = child.try_wait()
        {
            return Ok((status, std::mem::take(output)));
        }
        thread::sleep(Duration::from_millis(5));
    }
    // The child has not been waited for, so its group's id is still its own.
    let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
    let _ = child.wait();
    Err("gave no answer within a minute".into())
}
