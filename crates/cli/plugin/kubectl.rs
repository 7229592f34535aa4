//! Calls to kubectl, which knows the user's clusters and every way of logging in to them.

use std::{
    ffi::OsString,
    fmt,
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread,
};

use serde_json::Value;

use super::error::PluginError;
use crate::{
    args,
    stop::{POLL, Stop},
};

/// Keeps a call to a dead node or API server from hanging.
pub const TIMEOUT: &str = "--request-timeout=30s";

/// What a call needs of the user.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub verb: &'a str,
    /// Such as `pods` or `pods/exec`.
    pub resource: &'a str,
    /// Absent for the context's namespace, and for what has none.
    pub namespace: Option<&'a str>,
}

impl fmt::Display for Right<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        match self.namespace {
            Some(namespace) => write!(f, " in the namespace {namespace}"),
            None => Ok(()),
        }
    }
}

pub struct Reply {
    pub success: bool,
    pub stdout: String,
    stderr: String,
}

impl Reply {
    /// The line that says why the call failed. Warnings and logs come before it.
    pub fn complaint(&self) -> String {
        let mut lines = self.stderr.lines().map(str::trim).filter(|line| !line.is_empty());
        let error = lines.clone().find(|line| line.to_lowercase().starts_with("error"));
        error.or(lines.next_back()).unwrap_or("kubectl failed, and gave no reason").into()
    }
}

pub struct Kubectl {
    /// The flags that choose the cluster.
    flags: Vec<OsString>,
    pub stop: Stop,
}

impl Kubectl {
    pub fn new(args: &args::Plugin, stop: Stop) -> Self {
        let mut flags = Vec::new();
        if let Some(context) = &args.context {
            flags.extend(["--context".into(), context.into()]);
        }
        if let Some(file) = &args.kubeconfig {
            flags.extend(["--kubeconfig".into(), file.into()]);
        }
        Self { flags, stop }
    }

    fn command(&self, namespace: Option<&str>, words: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.args(&self.flags);
        if let Some(namespace) = namespace {
            command.arg(format!("--namespace={namespace}"));
        }
        command.args(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// A call that a signal ends.
    pub fn call(
        &self,
        namespace: Option<&str>,
        words: &[&str],
        input: &str,
    ) -> Result<Reply, PluginError> {
        let child = self.command(namespace, words).spawn()?;
        let reply = communicate(child, input, || self.stop.requested())?;
        if self.stop.requested() { Err(PluginError::Interrupted) } else { Ok(reply) }
    }

    /// A call that creates or deletes a pod. It has a process group of its own, so that Ctrl-C
    /// cannot leave it half done.
    pub fn call_to_the_end(
        &self,
        namespace: &str,
        words: &[&str],
        input: &str,
    ) -> io::Result<Reply> {
        let child = self.command(Some(namespace), words).process_group(0).spawn()?;
        communicate(child, input, || false)
    }

    /// The output of a call that must succeed.
    pub fn output(&self, right: Right<'_>, words: &[&str]) -> Result<String, PluginError> {
        let reply = self.call(right.namespace, words, "")?;
        if reply.success {
            return Ok(reply.stdout);
        }
        self.require(right)?;
        Err(PluginError::Kubectl(reply.complaint()))
    }

    /// `kubectl get RESOURCE WORDS`, as JSON.
    pub fn get(&self, right: Right<'_>, words: &[&str]) -> Result<Value, PluginError> {
        let words = [&["get", right.resource, "--output=json", TIMEOUT], words].concat();
        Ok(serde_json::from_str(&self.output(right, &words)?)?)
    }

    /// Fails if the API server says that the user lacks `right`.
    pub fn require(&self, right: Right<'_>) -> Result<(), PluginError> {
        let (resource, subresource) =
            right.resource.split_once('/').unwrap_or((right.resource, ""));
        let subresource = format!("--subresource={subresource}");
        let words = ["auth", "can-i", right.verb, resource, &subresource, TIMEOUT];
        if self.call(right.namespace, &words, "")?.stdout.starts_with("no") {
            return Err(PluginError::Forbidden(right.to_string()));
        }
        Ok(())
    }
}

/// Feeds `input` to `child` and collects its output. It is killed once `give_up` holds.
fn communicate(mut child: Child, input: &str, give_up: impl Fn() -> bool) -> io::Result<Reply> {
    let (stdin, input) = (child.stdin.take(), input.to_owned());
    // If kubectl stops reading, its status says why.
    thread::Builder::new().spawn(move || stdin.map(|mut pipe| pipe.write_all(input.as_bytes())))?;
    let stdout = read_in_background(child.stdout.take())?;
    let stderr = read_in_background(child.stderr.take())?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if give_up() {
            child.kill()?;
            child.wait()?;
            // A login helper that kubectl started may still hold the pipes.
            return Ok(Reply { success: false, stdout: String::new(), stderr: String::new() });
        }
        thread::sleep(POLL);
    };
    Ok(Reply {
        success: status.success(),
        stdout: stdout.join().map_err(|_| io::ErrorKind::BrokenPipe)??,
        stderr: stderr.join().map_err(|_| io::ErrorKind::BrokenPipe)??,
    })
}

fn read_in_background(
    pipe: Option<impl Read + Send + 'static>,
) -> io::Result<thread::JoinHandle<io::Result<String>>> {
    let mut pipe = pipe.ok_or(io::ErrorKind::BrokenPipe)?;
    thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    })
}

/// The text at `pointer` in a Kubernetes object, or nothing.
pub fn text_at<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The list at `pointer` in a Kubernetes object, or an empty one.
pub fn list_at<'a>(object: &'a Value, pointer: &str) -> &'a [Value] {
    object.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
