//! `watch`: scans again and again, and in between follows containerd's events and looks at what is new.

#[cfg(feature = "events")]
pub mod api_server;
#[cfg(feature = "events")]
pub mod events;
pub mod follower;
pub mod host_mount;
pub mod journal;
mod recap;
mod repairs;
#[cfg(feature = "server")]
mod server;
pub mod task;
pub mod triggers;

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, mpsc::Receiver},
    thread,
    time::{Duration, Instant},
};

use imgverify_engine::{
    Options,
    report::{Code, FailedRun, Finding, Mode, Report, Severity, render::prometheus::Metrics},
    run::parallel::lock,
};
use imgverify_repair::{Node, Unattended};

use self::{
    follower::Follower,
    journal::{Journal, Update},
    repairs::Repairs,
    task::Task,
    triggers::{Trigger, Triggers},
};

/// After a repair that failed or halted, this many looks pass before the next.
const LOOKS_PER_RETRY: u32 = 10;
/// How soon a cancel or a trigger is noticed.
const POLL: Duration = Duration::from_millis(100);

type Perform<'a> = dyn FnMut(Task) -> Result<Report, Box<FailedRun>> + 'a;

/// Verifies a node again and again, and can mend it.
///
/// It scans at once and then on a timer. In between it follows containerd's events, and syncs each
/// new snapshot. With a [cache](Options::cache) it also records each new layer before containerd
/// can discard it, and looks at new snapshots and failed starts.
/// It runs until its options are [cancelled](Options::cancel_with).
#[derive(Debug)]
pub struct Watch {
    options: Options,
    triggers: Triggers,
    follows: bool,
    follower: Option<Follower>,
    recaps: bool,
    repairs: Option<Repairs>,
    metrics: Metrics,
    /// The copy of the metrics that the server gives out.
    served: Arc<Mutex<Metrics>>,
    #[cfg(feature = "server")]
    servers: Vec<server::Server>,
    #[cfg(feature = "events")]
    events: Option<events::Events>,
    /// The last report that was published, unless a failure has followed it.
    published: Option<Report>,
    /// The store of the last report.
    root: Option<String>,
    /// Whether the last look had to check everything, as with a cache that cannot be written.
    /// That is too costly for every minute, so the next one comes after the next scan.
    looks_are_full: bool,
    /// Whether the last scan found something that it could not record. A look would skip that.
    cache_is_behind: bool,
}

impl Watch {
    /// A watch that scans every six hours and changes nothing. It looks every minute, unless the
    /// node is sound and its events show that nothing has happened.
    pub fn new(options: &Options) -> Self {
        Self {
            options: options.clone(),
            triggers: Triggers::new(Duration::from_secs(6 * 3600), Duration::from_secs(60)),
            follows: true,
            follower: None,
            recaps: false,
            repairs: None,
            metrics: Metrics::default(),
            served: Arc::default(),
            #[cfg(feature = "server")]
            servers: Vec::new(),
            #[cfg(feature = "events")]
            events: None,
            published: None,
            root: None,
            looks_are_full: false,
            cache_is_behind: false,
        }
    }

    /// Sets the time between scans, give or take a tenth.
    #[must_use]
    pub fn every(mut self, pause: Duration) -> Self {
        self.triggers.every = pause;
        self
    }

    /// Looks after each such pause, give or take a tenth, even if nothing has happened.
    #[must_use]
    pub fn look_every(mut self, pause: Duration) -> Self {
        self.triggers.look_every = pause;
        self.triggers.looks_when_idle = true;
        self
    }

    /// With `false`, goes by the timer alone, and leaves containerd's events unread.
    #[must_use]
    pub fn follow(mut self, follow: bool) -> Self {
        self.follows = follow;
        self
    }

    /// Says how to follow the events. [`run_with`](Self::run_with) follows none without this.
    #[must_use]
    pub fn follow_with(mut self, follower: Follower) -> Self {
        self.follower = Some(follower);
        self
    }

    /// Starts an unattended repair for an error of the node. After one that fails, it waits longer.
    #[must_use]
    pub fn repair(mut self, repair: bool) -> Self {
        self.repairs = repair.then(Repairs::default);
        self.serve_metrics();
        self
    }

    /// Follows each report with a short form, which outlasts `kubectl logs --tail` and log rotation.
    #[must_use]
    pub fn recap(mut self, recap: bool) -> Self {
        self.recaps = recap;
        self
    }

    /// Puts each finding on the pods that it affects, as a Kubernetes Event.
    #[cfg(feature = "events")]
    #[must_use]
    pub fn events(mut self, events: events::Events) -> Self {
        self.events = Some(events);
        self
    }

    /// Serves `/metrics` and `/healthz` until the watch ends, and gives the bound address.
    ///
    /// # Errors
    /// If `address` cannot be bound.
    #[cfg(feature = "server")]
    pub fn listen(
        &mut self,
        address: std::net::SocketAddr,
    ) -> std::io::Result<std::net::SocketAddr> {
        let (server, bound) = server::start(address, self.served.clone())?;
        self.servers.push(server);
        Ok(bound)
    }

    /// A handle that wakes this watch, for a source of news other than the timer.
    pub fn trigger(&self) -> Trigger {
        self.triggers.outside.clone()
    }

    /// Watches `node` in this process, and gives all news to `publish`.
    pub fn run(mut self, node: &Node, publish: impl FnMut(Update<'_>)) {
        self.follower.get_or_insert_with(|| Follower::in_process(node, &self.options));
        let (options, unattended) = (self.options.clone(), Unattended::default());
        let perform = |task: Task| {
            task.perform(node, &options, &unattended).map_err(|error| Box::new((&error).into()))
        };
        self.run_with(perform, publish);
    }

    /// Like [`run`](Self::run), but `perform` does each task, with [`Task::perform`]. It can do so
    /// in a child process, which may enter a rootless daemon's namespace and gives back its memory.
    pub fn run_with(
        mut self,
        mut perform: impl FnMut(Task) -> Result<Report, Box<FailedRun>>,
        mut publish: impl FnMut(Update<'_>),
    ) {
        let mut journal = Journal::new(&mut publish, self.recaps);
        let follower = if self.follows { self.follower.take() } else { None };
        let messages = follower.map(|own| own.start(&self.options, &self.triggers.outside));
        while !self.options.is_cancelled() {
            for message in messages.iter().flat_map(Receiver::try_iter) {
                journal.message(&message);
            }
            if let Some(task) = self.triggers.take_due(self.is_settled()) {
                let started = Instant::now();
                let could_run = self.check(task, &mut perform, &mut journal);
                let can_look = self.options.has_cache() && !self.looks_are_full;
                self.triggers.rearm(task, started.elapsed(), could_run, can_look);
            }
            journal.recap_if_due();
            #[cfg(feature = "events")]
            if let Some(events) = &mut self.events
                && let Err(error) = events.keep_up(&self.options)
            {
                journal.message(&format!("cannot write an Event: {error}"));
            }
            thread::sleep(
                self.triggers.alarm().saturating_duration_since(Instant::now()).min(POLL),
            );
        }
    }

    /// Whether a look could tell nothing more until something happens. An error may be mended and
    /// a gap may close with no event, and the Events of warnings must be renewed.
    fn is_settled(&self) -> bool {
        let is_open = |finding: &Finding| match finding.severity {
            Severity::Error => true,
            Severity::Note => false,
            _ if finding.code.is_gap() => finding.code != Code::LayerDiscarded,
            _ => !finding.containers.is_empty(),
        };
        self.published.as_ref().is_some_and(|last| !last.findings().iter().any(is_open))
    }

    /// Makes one scan or look, publishes it, and repairs what it found. Says whether it could run.
    fn check(&mut self, task: Task, perform: &mut Perform<'_>, journal: &mut Journal<'_>) -> bool {
        let started = Instant::now();
        let result = perform(task);
        if self.options.is_cancelled() {
            return false;
        }
        let report = match result {
            Ok(report) => report,
            Err(failed) => {
                match task {
                    Task::Scan => self.metrics.record_failed_scan(started.elapsed()),
                    _ => self.metrics.record_failed_look(),
                }
                self.serve_metrics();
                journal.failure(&failed, &self.metrics);
                self.published = None;
                return false;
            }
        };

        // Discovery prefers a Kubernetes that was installed since, and its events must be followed.
        let root = report.scope().and_then(|scope| scope.root.clone());
        if std::mem::replace(&mut self.root, root).is_some_and(|last| Some(last) != self.root) {
            self.triggers.outside.note_move();
        }
        if report.mode() != Mode::New {
            self.cache_is_behind = !report.is_ok() && self.options.has_cache_failed(&report);
        } else if task == Task::Look && self.cache_is_behind {
            // The cache can be written again, so one scan brings it up to date.
            let could_run = self.check(Task::Scan, perform, journal);
            self.cache_is_behind = !could_run;
            return could_run;
        }
        self.looks_are_full = task == Task::Look && report.mode() != Mode::New;
        match task {
            Task::Scan => self.metrics.record_scan(&report),
            _ => self.metrics.record_look(&report),
        }
        let pause = self.triggers.look_every.saturating_mul(LOOKS_PER_RETRY);
        let repair_is_due = self.repairs.as_mut().is_some_and(|state| state.is_due(&report, pause));
        self.publish(&report, task == Task::Scan, journal);
        if repair_is_due {
            self.mend(&report, perform, journal);
        }
        true
    }

    #[cfg_attr(not(feature = "events"), expect(unused_variables))]
    fn mend(&mut self, before: &Report, perform: &mut Perform<'_>, journal: &mut Journal<'_>) {
        let Some(repairs) = &mut self.repairs else { return };
        match perform(Task::Repair) {
            Ok(after) => {
                let (is_news, messages) = repairs.record(after.repair());
                for message in messages {
                    journal.message(&message);
                }
                self.metrics.record_look(&after);
                self.publish(&after, is_news, journal);
                #[cfg(feature = "events")]
                if let Some(events) = &mut self.events
                    && let Err(error) = events.publish_repair(before, &after, &self.options)
                {
                    journal.message(&format!("cannot write an Event: {error}"));
                }
            }
            Err(failed) => {
                repairs.record_failure(failed.repair.as_deref());
                journal.message(&format!("the repair failed: {}", failed.error));
                self.serve_metrics();
                journal.metrics(&self.metrics);
            }
        }
    }

    /// A report that says nothing new is left out, unless `always` is set.
    fn publish(&mut self, report: &Report, always: bool, journal: &mut Journal<'_>) {
        self.serve_metrics();
        let repeats = self.published.as_ref().is_some_and(|last| same_state(last, report));
        if repeats && !always {
            journal.metrics(&self.metrics);
        } else {
            journal.report(report, &self.metrics);
            self.published = Some(report.clone());
        }
        #[cfg(feature = "events")]
        if let Some(events) = &mut self.events
            && let Err(error) = events.publish(report, &self.options)
        {
            journal.message(&format!("cannot write an Event: {error}"));
        }
    }

    fn serve_metrics(&mut self) {
        self.metrics.repairs = self.repairs.as_ref().map(|repairs| repairs.metrics.clone());
        *lock(&self.served) = self.metrics.clone();
    }
}

/// Whether two reports have the same images, findings and pods. Messages and container ids are
/// left out: free space and the restarts of a crash loop change them all the time.
fn same_state(one: &Report, other: &Report) -> bool {
    fn subjects(report: &Report) -> Vec<impl Ord> {
        let mut subjects: Vec<_> = report.findings().iter().map(subject).collect();
        subjects.sort();
        subjects
    }
    fn subject(finding: &Finding) -> impl Ord {
        let Finding { code, severity, origin, layer, blob, path, images, omitted, .. } = finding;
        let pods: BTreeSet<_> = finding.containers.iter().map(ToString::to_string).collect();
        (code.as_str(), severity, origin, layer, blob, path, images, omitted, pods)
    }
    // Discovery may choose another store, as when a daemon has finished starting.
    let is_same_store = one.scope() == other.scope() && one.boot_repairs() == other.boot_repairs();
    is_same_store && one.images() == other.images() && subjects(one) == subjects(other)
}
