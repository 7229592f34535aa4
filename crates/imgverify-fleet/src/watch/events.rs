//! Findings as Kubernetes Events, on the pods that they affect.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use imgverify_engine::{
    Options,
    report::{Container, Finding, Origin, Report, Severity, text},
};
use reqwest::StatusCode;
use serde_json::json;

use super::api_server::{ApiError, ApiServer};

/// A power cut can empty hundreds of files under one pod. The report lists first what breaks a start.
const EVENTS_PER_POD: usize = 10;
/// An Event that still holds is updated this often. The API server drops one after an hour.
const RENEWAL: Duration = Duration::from_secs(300);
/// Between reports, this is how often Events are renewed if due, or tried again if they had failed.
const UPKEEP: Duration = Duration::from_secs(60);
/// The most bytes of each part of a message. Kubernetes expects about 1 KiB in all.
const PART_BYTES: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Pod {
    namespace: String,
    name: String,
    /// `kubectl describe` shows only the Events that carry it.
    uid: String,
}

impl Pod {
    fn of(container: &Container) -> Option<Self> {
        Some(Self {
            namespace: container.namespace.clone()?,
            name: container.pod.clone()?,
            uid: container.pod_uid.clone()?,
        })
    }
}

#[derive(Clone, Debug)]
struct Event {
    /// The same for one finding and pod, so that a new `watch` updates the Events of the last.
    name: String,
    pod: Pod,
    kind: &'static str,
    reason: String,
    message: String,
}

#[derive(Debug)]
struct Sent {
    when: Instant,
    count: u32,
}

/// Writes the findings of a [`Watch`](super::Watch) as Kubernetes Events.
#[derive(Debug)]
pub struct Events {
    server: ApiServer,
    /// By the Event's name.
    sent: HashMap<String, Sent>,
    /// The warnings of the last report, and its node.
    current: Vec<Event>,
    node: Option<String>,
    next_upkeep: Instant,
}

impl Events {
    /// Uses the API server and the service account of the pod that this runs in.
    ///
    /// # Errors
    /// Outside a pod, or without the account's certificate.
    pub fn in_cluster() -> Result<Self, ApiError> {
        Ok(Self {
            server: ApiServer::in_cluster()?,
            sent: HashMap::new(),
            current: Vec::new(),
            node: None,
            next_upkeep: Instant::now(),
        })
    }

    /// Creates an Event for each new finding and pod, and renews those that are due.
    pub(super) fn publish(&mut self, report: &Report, options: &Options) -> Result<(), ApiError> {
        self.current = warnings(report.findings());
        self.node = report.node().map(String::from);
        let names: BTreeSet<_> = self.current.iter().map(|event| &event.name).collect();
        self.sent.retain(|name, _| names.contains(name));
        self.next_upkeep = Instant::now();
        self.keep_up(options)
    }

    /// Keeps the Events of the last report from expiring. With no cache, the next is hours away.
    pub(super) fn keep_up(&mut self, options: &Options) -> Result<(), ApiError> {
        if Instant::now() < self.next_upkeep {
            return Ok(());
        }
        let result = self.send_all(&self.current.clone(), options);
        self.next_upkeep = Instant::now() + UPKEEP;
        result
    }

    /// Tells the pods that had an error before a repair, and have none now.
    pub(super) fn publish_repair(
        &mut self,
        before: &Report,
        after: &Report,
        options: &Options,
    ) -> Result<(), ApiError> {
        let mut events = Vec::new();
        for pod in pods_with_errors(before).difference(&pods_with_errors(after)) {
            events.push(Event {
                name: event_name((pod, "repaired")),
                pod: pod.clone(),
                kind: "Normal",
                reason: "ImageRepaired".into(),
                message: "imgverify has repaired this node's copy of the image".into(),
            });
        }
        self.send_all(&events, options)
    }

    /// Sends those that are new or due.
    fn send_all(&mut self, events: &[Event], options: &Options) -> Result<(), ApiError> {
        let mut first_error = None;
        for event in events {
            let count = match self.sent.get(&event.name) {
                Some(sent) if sent.when.elapsed() < RENEWAL => continue,
                Some(sent) => sent.count.saturating_add(1),
                None => 1,
            };
            if options.is_cancelled() {
                break;
            }
            match self.send(event, count) {
                Ok(()) => {
                    self.sent.insert(event.name.clone(), Sent { when: Instant::now(), count });
                }
                // A namespace that is being deleted refuses Events, and others may still take them.
                Err(error @ ApiError::Refused { status, .. })
                    if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS =>
                {
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        first_error.map_or(Ok(()), Err)
    }

    fn send(&self, event: &Event, count: u32) -> Result<(), ApiError> {
        let Event { name, pod, kind, reason, message } = event;
        let now = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let path = ["api", "v1", "namespaces", &pod.namespace, "events", name];
        let update = json!({"count": count, "lastTimestamp": now, "message": message});
        match self.server.patch(&path, &update) {
            Err(ApiError::Refused { status: StatusCode::NOT_FOUND, .. }) => {}
            patched => return patched,
        }
        let object = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name, "namespace": pod.namespace},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.name,
                "uid": pod.uid,
            },
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": "imgverify", "host": self.node},
            "count": count,
            "firstTimestamp": now,
            "lastTimestamp": now,
        });
        self.server.create(&path[..path.len() - 1], &object)
    }
}

fn event_name(identity: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    format!("imgverify-{:016x}", hasher.finish())
}

fn pods_of(finding: &Finding) -> BTreeSet<Pod> {
    finding.containers.iter().filter_map(|container| Pod::of(container)).collect()
}

fn pods_with_errors(report: &Report) -> BTreeSet<Pod> {
    let errors = report.findings().iter().filter(|finding| finding.severity == Severity::Error);
    errors.flat_map(pods_of).collect()
}

fn warnings(findings: &[Finding]) -> Vec<Event> {
    let mut by_pod: BTreeMap<Pod, Vec<&Finding>> = BTreeMap::new();
    for finding in findings {
        // What was not checked is the concern of whoever runs imgverify, not of a pod's owner.
        if finding.severity == Severity::Note || finding.code.is_gap() {
            continue;
        }
        for pod in pods_of(finding) {
            by_pod.entry(pod).or_default().push(finding);
        }
    }
    let mut events = Vec::new();
    for (pod, findings) in by_pod {
        for (number, finding) in (1..=EVENTS_PER_POD).zip(&findings) {
            let mut message = message(finding, &pod);
            if number == EVENTS_PER_POD && findings.len() > number {
                message += &format!(" This pod has {} more findings.", findings.len() - number);
            }
            let code = finding.code.as_str();
            events.push(Event {
                name: event_name((&pod, code, finding.layer, &finding.path, &finding.message)),
                pod: pod.clone(),
                kind: "Warning",
                reason: camel_case(code),
                message,
            });
        }
    }
    events
}

fn message(finding: &Finding, pod: &Pod) -> String {
    let part = |text: &str| {
        let mut text = text::printable(text);
        if text.len() > PART_BYTES {
            text.truncate(text.floor_char_boundary(PART_BYTES));
            text += "..";
        }
        text
    };
    let mut message =
        format!("{}[{}]: {}.", finding.severity, finding.code, part(&finding.message));
    if let Some(cause) = &finding.cause {
        message += &format!(" Cause: {}.", part(cause));
    }
    let in_store = finding.layer.is_some() || finding.blob.is_some();
    if finding.origin == Some(Origin::Node) && in_store {
        let Pod { namespace, name, .. } = pod;
        message += &format!(
            " This node's copy of the image is damaged. Fix: kubectl imgverify -n {namespace} {name} --repair"
        );
    } else if let Some(fix) = &finding.fix {
        message += &format!(" Fix: {}", part(fix));
    }
    message
}

/// `FileModified` for `file-modified`, as Kubernetes writes reasons.
fn camel_case(code: &str) -> String {
    let mut reason = String::new();
    for word in code.split('-') {
        let mut letters = word.chars();
        reason.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        reason.extend(letters);
    }
    reason
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn container(pod: &str, id: &str) -> Value {
        json!({"id": id, "pod": pod, "namespace": "shop", "pod_uid": format!("uid-{pod}")})
    }

    fn emptied(path: &str, containers: Value) -> Finding {
        let finding = json!({
            "code": "file-modified", "severity": "error", "origin": "node", "path": path,
            "layer": format!("sha256:{}", "0".repeat(64)), "message": format!("{path} is empty"),
            "cause": "a power cut", "containers": containers,
        });
        serde_json::from_value(finding).unwrap()
    }

    #[test]
    fn a_finding_and_a_pod_have_one_event_across_restarts() {
        let first =
            json!([container("a", "1"), container("a", "2"), container("b", "3"), {"id": "4"}]);
        let events = warnings(&[emptied("/app", first)]);
        let [a, b] = &events[..] else { panic!("{events:?}") };
        assert_ne!(a.name, b.name);
        assert_eq!(a.reason, "FileModified");
        assert_eq!(
            a.message,
            "error[file-modified]: /app is empty. Cause: a power cut. \
             This node's copy of the image is damaged. Fix: kubectl imgverify -n shop a --repair"
        );
        assert_eq!(warnings(&[emptied("/app", json!([container("a", "5")]))])[0].name, a.name);
    }

    #[test]
    fn wide_damage_and_hostile_names_stay_small() {
        let path = |number| format!("/{number}\u{1b}\n{}", "é".repeat(2000));
        let findings: Vec<_> =
            (0..50).map(|number| emptied(&path(number), json!([container("a", "1")]))).collect();
        let events = warnings(&findings);
        assert_eq!(events.len(), EVENTS_PER_POD);
        assert!(events[9].message.ends_with("This pod has 40 more findings."));
        for event in events {
            assert!(event.message.len() < 1024 && !event.message.contains(char::is_control));
        }
    }

    #[test]
    fn notes_and_gaps_make_no_event() {
        let mut note = emptied("/app", json!([container("a", "1")]));
        let mut gap = note.clone();
        note.severity = Severity::Note;
        gap.code = imgverify_engine::Code::LayerDiscarded;
        assert!(warnings(&[note, gap]).is_empty());
    }
}
