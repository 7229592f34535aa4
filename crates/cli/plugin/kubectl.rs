//! Calls to kubectl, which knows the user's clusters and every way of logging in to them.

use std::{ffi::OsString, fmt, io, os::unix::process::CommandExt};

use serde_json::Value;

use super::error::PluginError;
use crate::{
    args,
    stop::{self, Stop},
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
    fn of(output: &std::process::Output) -> Self {
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into());
        Self { success: output.status.success(), stdout, stderr }
    }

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

    fn command(&self, namespace: Option<&str>, words: &[&str], input: &str) -> duct::Expression {
        let mut all = self.flags.clone();
        all.extend(namespace.map(|namespace| format!("--namespace={namespace}").into()));
        all.extend(words.iter().map(OsString::from));
        duct::cmd("kubectl", all).stdin_bytes(input).stdout_capture().stderr_capture().unchecked()
    }

    /// A call that a signal ends.
    pub fn call(
        &self,
        namespace: Option<&str>,
        words: &[&str],
        input: &str,
    ) -> Result<Reply, PluginError> {
        let child = self.command(namespace, words, input).start()?;
        stop::wait(&child, || self.stop.requested())?;
        if self.stop.requested() {
            // It is not waited for: a login helper that kubectl started may still hold the pipes.
            child.kill()?;
            return Err(PluginError::Interrupted);
        }
        Ok(Reply::of(child.wait()?))
    }

    /// A call that creates or deletes a pod. It has a process group of its own, so that Ctrl-C
    /// cannot leave it half done.
    pub fn call_to_the_end(
        &self,
        namespace: &str,
        words: &[&str],
        input: &str,
    ) -> io::Result<Reply> {
        let command = self.command(Some(namespace), words, input).before_spawn(|command| {
            command.process_group(0);
            Ok(())
        });
        Ok(Reply::of(&command.run()?))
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

/// The text at `pointer` in a Kubernetes object, or nothing.
pub fn text_at<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The list at `pointer` in a Kubernetes object, or an empty one.
pub fn list_at<'a>(object: &'a Value, pointer: &str) -> &'a [Value] {
    object.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
