//! Runs imgverify in a pod on a node, through `kubectl exec`.

use imgverify::Report;
use serde_json::{Map, Value};

use super::{
    daemonset::{self, NAME},
    error::PluginError,
    kubectl::{Kubectl, Right},
    peer::Peer,
};
use crate::args;

pub struct Remote<'a> {
    pub kubectl: &'a Kubectl,
    pub node: &'a str,
    /// The pod in which imgverify runs.
    pub namespace: &'a str,
    pub pod: &'a str,
    /// What every command gets.
    pub arguments: Vec<String>,
    /// A Docker config.json. It travels on standard input, so that no object or log holds it.
    pub credentials: Option<String>,
}

/// The DaemonSet's arguments, as far as the user's do not replace them, and then the user's.
pub fn arguments(args: &args::Plugin, daemon: Option<&Value>) -> Vec<String> {
    let mut words = match daemon {
        Some(pod) => daemonset::node_arguments(pod),
        // The temporary pod has nowhere to write.
        None => vec!["--host-root=/host".into(), "--no-cache".into()],
    };
    if daemon.is_some_and(|pod| !daemonset::shares_namespace(pod, args)) {
        words.retain(|word| flag_of(word) != "--auth-file");
    }
    if args.fetch || args.repair {
        words.retain(|word| word != "--fetch");
        words.push("--fetch".into());
    }
    if args.no_fetch {
        words.retain(|word| !FETCH_FLAGS.contains(&flag_of(word)));
    }
    words.retain(|word| !args.node_arguments.iter().any(|own| flag_of(own) == flag_of(word)));
    words.extend(args.node_arguments.iter().cloned());
    words
}

const FETCH_FLAGS: [&str; 6] =
    ["--fetch", "--hosts-dir", "--registries", "--auth-file", "--plain-http", "--registry-timeout"];

pub fn flag_of(word: &str) -> &str {
    word.split_once('=').map_or(word, |(flag, _)| flag)
}

pub fn parse(json: &str) -> Result<Report, PluginError> {
    Ok(serde_json::from_str(json)?)
}

fn exec(pod: &str) -> Vec<&str> {
    vec!["exec", pod, "--container", NAME, "--stdin", "--", "imgverify"]
}

impl Remote<'_> {
    /// Runs `imgverify COMMAND`, and gives its JSON report.
    pub fn run(&self, command: &[&str]) -> Result<String, PluginError> {
        self.run_with(command, None)
    }

    /// With a `peer`, its export is the input, which then cannot carry the credentials.
    pub fn run_with(
        &self,
        command: &[&str],
        peer: Option<&Peer<'_>>,
    ) -> Result<String, PluginError> {
        let mut words = exec(self.pod);
        words.extend(command);
        words.push("--format=json");
        words.extend(match peer {
            Some(_) => Some("--against=-"),
            None => self.credentials.as_ref().map(|_| "--auth-file=/dev/stdin"),
        });
        words.extend(self.arguments.iter().map(String::as_str));
        let reply = if let Some(Peer { runner, export, .. }) = peer {
            let mut source = exec(&runner.name);
            source.extend(export.iter().map(String::as_str));
            self.kubectl.pipe((&runner.namespace, &source), (self.namespace, &words))?
        } else {
            self.kubectl.exec(
                self.namespace,
                &words,
                self.credentials.as_deref().unwrap_or_default(),
            )?
        };
        let message = match serde_json::from_str::<Map<_, _>>(&reply.stdout) {
            Ok(line) => match line.get("error").and_then(Value::as_str) {
                Some(message) => message.into(),
                None => return Ok(reply.stdout),
            },
            Err(_) => {
                let namespace = Some(self.namespace);
                self.kubectl.require(Right { verb: "get", resource: "pods", namespace })?;
                self.kubectl.require(Right { verb: "create", resource: "pods/exec", namespace })?;
                reply.complaint()
            }
        };
        Err(PluginError::OnNode { node: self.node.into(), message })
    }
}
