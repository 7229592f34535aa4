//! `kubectl imgverify` with no pod: the table of all nodes.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
    thread,
};

use imgverify::{Reports, Verdict, text::count};
use serde_json::Value;

use super::{
    daemonset::{self, NAME},
    error::PluginError,
    helper::{self, Helper},
    kubectl::{Kubectl, Right, list_at, text_at},
    remote::{self, Remote},
};
use crate::{Failure, args, output, summary};

/// Nodes that are asked at once.
const PARALLEL: usize = 16;
/// Enough for a whole report of 300 KiB. A larger one is known by its recap.
const TAIL: &str = "--tail=20";

/// The reports of one node, or why there is none.
type Answer = Result<String, String>;

pub fn run(kubectl: &Kubectl, args: &args::Plugin) -> Result<Verdict, Failure> {
    let list = Right { verb: "list", resource: "nodes", namespace: None };
    let nodes = kubectl.get(list, &["--selector=kubernetes.io/os=linux"])?;
    let nodes = list_at(&nodes, "/items");
    let daemons = daemonset::pods(kubectl, None)?;

    let reports = if let Some(first) = daemons.first() {
        let namespace = Some(text_at(first, "/metadata/namespace"));
        // kubectl gets a pod before its log.
        for resource in ["pods", "pods/log"] {
            kubectl.require(Right { verb: "get", resource, namespace })?;
        }
        let by_node: HashMap<_, _> =
            daemons.iter().map(|pod| (text_at(pod, "/spec/nodeName"), pod)).collect();
        ask_each(kubectl, nodes, |node| read_log(kubectl, by_node.get(node).copied()))
    } else {
        let namespace = &helper::prepare(kubectl, args, None)?;
        let number = count(nodes.len(), "node");
        output::warn(format!("there is no DaemonSet, so scanning {number} from temporary pods"));
        let scan = |node: &str| {
            let helper = Helper::start(kubectl, args, namespace, node, None)?;
            let arguments = remote::arguments(args, None);
            Remote { kubectl, node, namespace, pod: &helper.name, arguments, credentials: None }
                .run(&["node"])
        };
        ask_each(kubectl, nodes, |node| scan(node).map_err(|error| error.to_string()))
    };
    if kubectl.stop.requested() {
        return Err(PluginError::Interrupted.into());
    }
    summary::show(&reports, &args::Summary { verbose: args.verbose, ..Default::default() })
}

/// Calls `ask` for each node whose kubelet answers, several at once.
fn ask_each(kubectl: &Kubectl, nodes: &[Value], ask: impl Fn(&str) -> Answer + Sync) -> Reports {
    let reports = Mutex::new(Reports::default());
    let ask_one = |node: &Value| {
        let name = text_at(node, "/metadata/name");
        let answer =
            if kubelet_answers(node) { ask(name) } else { Err("the node is not ready".into()) };
        let mut reports = reports.lock().unwrap_or_else(PoisonError::into_inner);
        match answer {
            Ok(log) => reports.add_log(name, &log),
            Err(why) => reports.add_silent(name, &why),
        }
    };
    thread::scope(|scope| {
        for share in nodes.chunks(nodes.len().div_ceil(PARALLEL).max(1)) {
            scope
                .spawn(|| share.iter().take_while(|_| !kubectl.stop.requested()).for_each(ask_one));
        }
    });
    reports.into_inner().unwrap_or_else(PoisonError::into_inner)
}

/// A kubelet that has stopped reporting has the status `Unknown`, and would not answer. One that
/// says `False`, as for a missing CNI, still serves logs.
pub fn kubelet_answers(node: &Value) -> bool {
    let conditions = list_at(node, "/status/conditions");
    conditions
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] != "Unknown")
}

fn read_log(kubectl: &Kubectl, pod: Option<&Value>) -> Answer {
    let pod = pod.ok_or("it has no imgverify pod")?;
    let name = text_at(pod, "/metadata/name");
    // An older report in the log of a pod that has stopped says nothing of the node now.
    if !daemonset::is_running(pod) {
        let why = daemonset::trouble(pod).map_or("Pending".into(), daemonset::describe);
        return Err(format!("its pod {name} is not running: {why}"));
    }
    let words = ["logs", name, "--container", NAME, "--prefix", TAIL];
    let namespace = Some(text_at(pod, "/metadata/namespace"));
    let reply = kubectl.call(namespace, &words).map_err(|error| error.to_string())?;
    if reply.success { Ok(reply.stdout) } else { Err(reply.complaint()) }
}
