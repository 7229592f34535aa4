//! `kubectl imgverify POD`: verifies one pod on its node, and repairs it.

use std::{
    io::{self, Write},
    thread,
};

use clap::builder::styling::Style;
use imgverify::{Detail, Format, Origin, Report, Text, Verdict, text};
use serde_json::{Map, Value, json};

use super::{
    daemonset,
    error::PluginError,
    helper::Runner,
    kubectl::{Kubectl, Right, list_at, text_at},
    peer,
    remote::{self, Remote, parse},
};
use crate::{
    Failure, args, output,
    stop::{POLL, Stop},
};

pub fn run(kubectl: &Kubectl, args: &args::Plugin, typed: &str) -> Result<Verdict, Failure> {
    let (namespace, name) = match typed.split_once('/') {
        Some(("pod" | "pods" | "po", name)) => (args.namespace.as_deref(), name),
        Some((namespace, name)) => (Some(namespace), name),
        None => (args.namespace.as_deref(), typed),
    };
    let pod = kubectl.get(Right { verb: "get", resource: "pods", namespace }, &["--", name])?;
    let namespace = text_at(&pod, "/metadata/namespace");
    let full_name = format!("{namespace}/{name}");
    let node = text_at(&pod, "/spec/nodeName");
    if node.is_empty() {
        return Err(PluginError::Unscheduled(full_name).into());
    }

    let daemon = daemonset::pod_on(kubectl, node)?;
    let runner = Runner::on(kubectl, args, node, daemon.as_ref())?;
    let mut arguments = remote::arguments(args, daemon.as_ref());
    let fetches = arguments.iter().any(|word| word == "--fetch");
    let credentials = if fetches { pull_secrets(kubectl, &pod)? } else { None };
    arguments.push(format!("--pod={full_name}"));
    let (namespace, pod) = (&runner.namespace, &runner.name);
    let remote = Remote { kubectl, node, namespace, pod, arguments, credentials };

    heading(&format!("Pod {full_name}, on the node {node}"))?;
    if args.repair {
        return repair(&remote, args);
    }
    let report = show(parse(&remote.run(&["node"])?)?, args)?;
    let discarded =
        report.findings().iter().any(|finding| finding.code == imgverify::Code::LayerDiscarded);
    if report.verdict_for(&[Origin::Node]) == Verdict::Failed {
        heading("The node is at fault. Add --repair to see how it can be mended.")?;
    } else if discarded && !fetches {
        heading("Add --fetch to compare with the layers in the registry.")?;
    }
    Ok(report.verdict())
}

fn repair(remote: &Remote<'_>, args: &args::Plugin) -> Result<Verdict, Failure> {
    let mut command = vec!["repair"];
    if args.force {
        command.push("--force");
    }
    let alone = parse(&remote.run(&command)?)?;
    let (peer, with_peer) = peer::find(remote, args, &command, &alone)?.unzip();
    let before = show(with_peer.unwrap_or(alone), args)?;
    if let Some(peer) = &peer {
        heading(&format!("The input is an export from the node {}.", peer.node))?;
    }
    if before.plan().is_none_or(|plan| plan.steps.is_empty()) {
        return Ok(before.verdict());
    }
    if !args.yes && !confirmed(remote.node, &remote.kubectl.stop)? {
        output::print("Nothing was changed.\n")?;
        return Ok(before.verdict());
    }

    command.push("--apply");
    let applied = remote.run_with(&command, peer.as_ref()).inspect_err(|_| {
        output::warn("the repair may be half done, which leaves the node no worse; run it again");
    })?;
    let after = show(parse(&applied)?, args)?;
    if after.verdict() != Verdict::Failed {
        output::print("A pod that crash-loops runs at its next restart, within five minutes.\n")?;
    }
    Ok(after.verdict())
}

fn heading(text: &str) -> Result<(), Failure> {
    let bold = Style::new().bold();
    output::print(&format!("{bold}{}{bold:#}\n", text::printable(text)))
}

/// Prints the report of a node, with its plan or its repair.
fn show(report: Report, args: &args::Plugin) -> Result<Report, Failure> {
    let detail = if args.verbose { Detail::Verbose } else { Detail::Plain };
    output::print(&report.render(Format::Text(Text { detail, color: true })))?;
    Ok(report)
}

/// Asks on standard error. Anything but a yes, and the end of the input, is a no.
fn confirmed(node: &str, stop: &Stop) -> Result<bool, PluginError> {
    let _ = write!(io::stderr(), "Carry it out on {}? [y/N] ", text::printable(node));
    // A read cannot be interrupted, so it gets a thread.
    let reader = thread::Builder::new().spawn(|| io::stdin().lines().next()?.ok())?;
    while !reader.is_finished() {
        if stop.requested() {
            return Err(PluginError::Interrupted);
        }
        thread::sleep(POLL);
    }
    let answer = reader.join().ok().flatten().unwrap_or_default();
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

/// The pod's `imagePullSecrets` as one Docker config.json. The kubelet keeps no copy on the node.
fn pull_secrets(kubectl: &Kubectl, pod: &Value) -> Result<Option<String>, PluginError> {
    const DECODED: &str =
        r#"--output=go-template={{index .data ".dockerconfigjson" | base64decode}}"#;
    let namespace = text_at(pod, "/metadata/namespace");
    let mut auths = Map::new();
    for secret in list_at(pod, "/spec/imagePullSecrets") {
        let name = text_at(secret, "/name");
        let reply = kubectl.call(Some(namespace), &["get", "secret", DECODED, "--", name])?;
        let config: Value = serde_json::from_str(&reply.stdout).unwrap_or_default();
        let Some(entries) = config["auths"].as_object() else {
            // kubectl's complaint about a template quotes the whole secret.
            output::warn(format!(
                "cannot read the pull secret {namespace}/{name}; going on without it"
            ));
            continue;
        };
        for (host, entry) in entries {
            auths.entry(host).or_insert_with(|| entry.clone());
        }
    }
    if auths.is_empty() { Ok(None) } else { Ok(Some(json!({"auths": auths}).to_string())) }
}
