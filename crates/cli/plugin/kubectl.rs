//! Calls to kubectl, which knows the user's clusters and every way of logging in to them.

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    time::{Duration, Instant},
};

use serde_json::Value;

use super::error::PluginError;
use crate::{
    args,
    stop::{self, Stop},
};

/// Keeps a call to a dead node or API server from hanging. kubectl's own `--request-timeout` would
/// turn off the config that it finds in a pod.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A person may have to open a browser.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(600);

/// What a call needs of the user.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub verb: &'a str,
    /// Such as `pods` or `pods/exec`.
    pub resource: &'a str,
    /// Absent for the context's namespace, and for what has none.
    pub namespace: Option<&'a str>,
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

    fn command(&self, namespace: Option<&str>, words: &[&str]) -> duct::Expression {
        let mut all = self.flags.clone();
        all.extend(namespace.map(|namespace| format!("--namespace={namespace}").into()));
        all.extend(words.iter().map(OsString::from));
        duct::cmd("kubectl", all).unchecked()
    }

    /// Makes one call on the user's own terminal, where a login helper can ask what it needs.
    /// Such helpers keep their token, so the later calls need no terminal.
    pub fn log_in(&self) -> Result<(), PluginError> {
        let command = self.command(None, &["get", "--raw=/version"]);
        let reply = finish(&command, LOGIN_TIMEOUT, Some(&self.stop))?;
        if reply.success { Ok(()) } else { Err(PluginError::NoCluster) }
    }

    /// A short call, which a signal ends.
    pub fn call(&self, namespace: Option<&str>, words: &[&str]) -> Result<Reply, PluginError> {
        let command = self.command(namespace, words).stdin_null().stderr_capture();
        finish(&command, TIMEOUT, Some(&self.stop))
    }

    /// A call that runs a program in a pod, for as long as that takes.
    pub fn exec(&self, namespace: &str, words: &[&str], input: &str) -> Result<Reply, PluginError> {
        let command = self.command(Some(namespace), words).stdin_bytes(input).stderr_capture();
        finish(&command, Duration::MAX, Some(&self.stop))
    }

    /// Like [`exec`](Self::exec), with the output of the call `from` as its input.
    pub fn pipe(&self, from: (&str, &[&str]), to: (&str, &[&str])) -> Result<Reply, PluginError> {
        let source = self.command(Some(from.0), from.1).stdin_null().stderr_null();
        let command = source.pipe(self.command(Some(to.0), to.1).stderr_capture());
        finish(&command, Duration::MAX, Some(&self.stop))
    }

    /// A call that creates or deletes a pod. It has a process group of its own, so that Ctrl-C
    /// cannot leave it half done.
    pub fn call_to_the_end(
        &self,
        namespace: &str,
        words: &[&str],
        input: &str,
    ) -> Result<Reply, PluginError> {
        let command = self.command(Some(namespace), words).before_spawn(|command| {
            command.process_group(0);
            Ok(())
        });
        finish(&command.stdin_bytes(input).stderr_capture(), TIMEOUT, None)
    }

    /// `kubectl get RESOURCE WORDS`, as JSON.
    pub fn get(&self, right: Right<'_>, words: &[&str]) -> Result<Value, PluginError> {
        let words = [&["get", right.resource, "--output=json"], words].concat();
        let reply = self.call(right.namespace, &words)?;
        if !reply.success {
            self.require(right)?;
            return Err(PluginError::Kubectl(reply.complaint()));
        }
        Ok(serde_json::from_str(&reply.stdout)?)
    }

    /// Fails if the API server says that the user lacks `right`.
    pub fn require(&self, right: Right<'_>) -> Result<(), PluginError> {
        let Right { verb, resource, namespace } = right;
        let (kind, part) = resource.split_once('/').unwrap_or((resource, ""));
        let words = ["auth", "can-i", verb, kind, "--subresource", part];
        if self.call(namespace, &words)?.stdout.starts_with("no") {
            let place = namespace.map_or(String::new(), |name| format!(" in the namespace {name}"));
            return Err(PluginError::Forbidden(format!("{verb} {resource}{place}")));
        }
        Ok(())
    }
}

/// Runs `command` until it ends, `timeout` has passed or `stop` is requested.
fn finish(
    command: &duct::Expression,
    timeout: Duration,
    stop: Option<&Stop>,
) -> Result<Reply, PluginError> {
    let (child, started) = (command.stdout_capture().start()?, Instant::now());
    let is_stopped = || stop.is_some_and(Stop::requested);
    let has_ended = stop::wait(&child, || is_stopped() || started.elapsed() > timeout)?;
    if is_stopped() || !has_ended {
        // It is not waited for: a login helper that kubectl started may still hold the pipes.
        child.kill()?;
        let too_late = PluginError::NoAnswer(timeout);
        return Err(if is_stopped() { PluginError::Interrupted } else { too_late });
    }
    let output = child.wait()?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into());
    Ok(Reply { success: output.status.success(), stdout, stderr })
}

/// The text at `pointer` in a Kubernetes object, or nothing.
pub fn text_at<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The list at `pointer` in a Kubernetes object, or an empty one.
pub fn list_at<'a>(object: &'a Value, pointer: &str) -> &'a [Value] {
    object.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
