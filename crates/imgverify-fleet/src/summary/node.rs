//! One node, with those of its reports that no newer one has replaced.

use super::report::NodeReport;

/// What tells two nodes of one name apart. Any part may be unknown.
#[derive(Debug, Default)]
pub struct Identity {
    pub machine: Option<String>,
    pub root: Option<String>,
    /// The prefix that `kubectl logs --prefix` gave its lines.
    pub pod: Option<String>,
}

impl Identity {
    pub fn of(report: &NodeReport, pod: Option<&str>) -> Self {
        Self {
            machine: report.machine.clone(),
            root: report.root().map(String::from),
            pod: pod.map(String::from),
        }
    }

    /// Whether nothing shows that `other` is another node.
    pub fn matches(&self, other: &Self) -> bool {
        let differ = |a: &Option<String>, b: &Option<String>| a.is_some() && b.is_some() && a != b;
        // A node gets a new pod at each upgrade, so pods count only where the machine is unknown.
        let is_same_host = if self.machine.is_some() && other.machine.is_some() {
            self.machine == other.machine
        } else {
            !differ(&self.pod, &other.pod)
        };
        is_same_host && !differ(&self.root, &other.root)
    }
}

#[derive(Debug, Default)]
pub struct Node {
    pub identity: Identity,
    /// Oldest first, and never empty once one was added.
    pub reports: Vec<NodeReport>,
}

impl Node {
    /// A report replaces only the older ones that it covers.
    pub fn add(&mut self, identity: Identity, report: NodeReport) {
        let known = &mut self.identity;
        known.machine = known.machine.take().or(identity.machine);
        known.root = known.root.take().or(identity.root);
        known.pod = identity.pod.or(known.pod.take());

        let is_replaced =
            self.reports.iter().any(|known| !report.is_newer_than(known) && known.covers(&report));
        if is_replaced {
            return;
        }
        self.reports.retain(|known| !(report.is_newer_than(known) && report.covers(known)));
        let place = self.reports.iter().position(|known| !report.is_newer_than(known));
        self.reports.insert(place.unwrap_or(self.reports.len()), report);
    }
}
