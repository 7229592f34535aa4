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
    helper::{self, Helper},
    kubectl::{Kubectl, Right, list_at, text_at},
    remote::{self, Remote},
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

    let daemons = match daemonset::pods(kubectl, Some(node)) {
        Err(PluginError::Forbidden(_)) => Vec::new(),
        found => found?,
    };
    let daemon = daemons.iter().max_by_key(|pod| daemonset::is_running(pod));
    // The DaemonSet's pod answers at once, but it may be unable to write or to reach a registry.
    let is_chosen = args.image.is_some() || args.helper_namespace.is_some();
    let needs_own_pod = args.repair || args.fetch || is_chosen;
    let helper;
    let (runner_namespace, runner) = match daemon {
        Some(pod) if daemonset::is_running(pod) && !needs_own_pod => {
            (text_at(pod, "/metadata/namespace"), text_at(pod, "/metadata/name"))
        }
        _ => {
            let namespace = helper::prepare(kubectl, args, daemon)?;
            helper = Helper::start(kubectl, args, &namespace, node, daemon)?;
            (helper.namespace.as_str(), helper.name.as_str())
        }
    };
    let mut arguments = remote::arguments(args, daemon);
    let fetches = arguments.iter().any(|word| word == "--fetch");
    let credentials = if fetches { pull_secrets(kubectl, &pod)? } else { None };
    arguments.push(format!("--pod={full_name}"));
    let remote =
        Remote { kubectl, node, namespace: runner_namespace, pod: runner, arguments, credentials };

    heading(&format!("Pod {full_name}, on the node {node}"))?;
    if args.repair {
        return repair(&remote, args);
    }
    let report = show(&remote.run(&["node"])?, args)?;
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
    let before = show(&remote.run(&command)?, args)?;
    if before.plan().is_none_or(|plan| plan.steps.is_empty()) {
        return Ok(before.verdict());
    }
    if !args.yes && !confirmed(remote.node, &remote.kubectl.stop)? {
        output::print("Nothing was changed.\n")?;
        return Ok(before.verdict());
    }

    command.push("--apply");
    let applied = remote.run(&command).inspect_err(|_| {
        output::warn("the repair may be half done, which leaves the node no worse; run it again");
    })?;
    let after = show(&applied, args)?;
    if after.verdict() != Verdict::Failed {
        output::print("A pod that crash-loops runs at its next restart, within five minutes.\n")?;
    }
    Ok(after.verdict())
}

fn heading(text: &str) -> Result<(), Failure> {
    let bold = Style::new().bold();
    output::print(&format!("{bold}{}{bold:#}\n", text::printable(text)))
}

/// Prints the JSON report of a node as text, with its plan or its repair.
fn show(json: &str, args: &args::Plugin) -> Result<Report, Failure> {
    let report: Report = serde_json::from_str(json).map_err(PluginError::Output)?;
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
