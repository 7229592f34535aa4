//! Runs imgverify in a pod on a node, through `kubectl exec`.

use serde_json::{Map, Value};

use super::{
    daemonset::{self, NAME},
    error::PluginError,
    kubectl::{Kubectl, Right},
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

fn flag_of(word: &str) -> &str {
    word.split_once('=').map_or(word, |(flag, _)| flag)
}

impl Remote<'_> {
    /// Runs `imgverify COMMAND`, and gives its JSON report.
    pub fn run(&self, command: &[&str]) -> Result<String, PluginError> {
        let mut words = vec!["exec", self.pod, "--container", NAME];
        if self.credentials.is_some() {
            words.push("--stdin");
        }
        words.extend(["--", "imgverify"]);
        words.extend(command);
        words.push("--format=json");
        if self.credentials.is_some() {
            words.push("--auth-file=/dev/stdin");
        }
        words.extend(self.arguments.iter().map(String::as_str));

        let input = self.credentials.as_deref().unwrap_or_default();
        let reply = self.kubectl.exec(self.namespace, &words, input)?;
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
