//! `watch`: scans again and again, and with a cache looks for what is new in between.

mod api_server;
mod child;
mod events;
mod host_mount;
mod log;
mod recap;
mod repairs;
mod server;

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use imgverify::{Finding, Mode, Report};
use imgverify_engine::report::render::prometheus::Metrics;
use signal_hook::consts::{SIGINT, SIGTERM};

pub use self::{api_server::ApiError, child::perform};
use self::{events::Events, host_mount::HostMount, log::Log, repairs::Repairs};
use crate::{
    Failure,
    args::{self, Task},
    inputs, output,
    stop::Stop,
};

/// The wait after a scan that could not run, as when containerd is still starting.
const RETRY: Duration = Duration::from_secs(60);
/// A look reads every damaged layer again. After a long one, the pause is this many times as long.
const PAUSE_PER_LOOK: u32 = 2;
/// After a repair that failed or halted, this many looks pass before the next.
const LOOKS_PER_RETRY: u32 = 10;

struct Watcher<'a> {
    args: &'a args::Watch,
    stop: Stop,
    log: Log,
    metrics: Metrics,
    /// The copy of the metrics that the server gives out.
    served: Arc<Mutex<Metrics>>,
    host_mount: Option<HostMount>,
    events: Option<Events>,
    repairs: Option<Repairs>,
    /// The last report in the log, unless a failure has followed it.
    logged: Option<Report>,
    /// Whether the last look had to check everything, as with a cache that cannot be written.
    /// That is too costly for every minute, so the next one comes after the next scan.
    looks_are_full: bool,
}

pub fn run(args: &args::Watch) -> Result<(), Failure> {
    let mut watcher = Watcher::start(args)?;
    let has_cache = args.node.common.cache().is_some();
    let mut next_scan = Instant::now();
    while !watcher.stop.requested() {
        let started = Instant::now();
        let task = if started >= next_scan { Task::Scan } else { Task::Look };
        let could_run = watcher.check(task);
        if task == Task::Scan {
            let pause = if could_run { args.every } else { args.every.min(RETRY) };
            next_scan = Instant::now() + jittered(pause);
        }
        // Looks must not cover up a full scan that cannot run.
        let may_look = has_cache && !watcher.looks_are_full && (could_run || task == Task::Look);
        let mut wake = next_scan;
        if may_look {
            let mut pause = jittered(args.look_every);
            if task == Task::Look {
                pause = pause.max(started.elapsed() * PAUSE_PER_LOOK);
            }
            wake = wake.min(Instant::now() + pause);
        }
        watcher.sleep_until(wake);
    }
    Ok(())
}

/// The jitter keeps the nodes of a fleet from reading their disks in step.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.9 + fastrand::f64() / 5.0)
}

impl<'a> Watcher<'a> {
    fn start(args: &'a args::Watch) -> Result<Self, Failure> {
        // A bad --expect file would fail every scan in the same way.
        inputs::options(&args.node.common)?;
        let mut host_mount = None;
        if args.read_only_host
            && let Some(folder) = &args.node.host_root
        {
            host_mount = HostMount::isolate(folder).map_err(warn_writable).ok();
        }
        let mut watcher = Self {
            args,
            stop: Stop::on(&[SIGTERM, SIGINT])?,
            log: Log::new(args),
            metrics: Metrics::default(),
            served: Arc::default(),
            host_mount,
            events: args.events.then(Events::in_cluster).transpose().map_err(Failure::Events)?,
            repairs: args.repair.then(Repairs::default),
            logged: None,
            looks_are_full: false,
        };
        watcher.serve_metrics();
        if let Some(address) = args.listen {
            let bound = server::start(address, watcher.served.clone())
                .map_err(|source| Failure::Listen { address, source })?;
            if address.port() == 0 {
                output::warn(format!("serving /metrics on {bound}"));
            }
        }
        Ok(watcher)
    }

    /// Makes one scan or look, publishes it, and repairs what it found. Says whether it could run.
    fn check(&mut self, task: Task) -> bool {
        if let Some(Err(error)) = self.host_mount.as_ref().map(HostMount::make_read_only) {
            warn_writable(error);
            self.host_mount = None;
        }
        let started = Instant::now();
        let result = child::run(task, &self.stop);
        if self.stop.requested() {
            return false;
        }
        let answer = match result {
            Ok(answer) => answer,
            Err(failed) => {
                match task {
                    Task::Scan => self.metrics.record_failed_scan(started.elapsed()),
                    _ => self.metrics.record_failed_look(),
                }
                self.serve_metrics();
                self.log.failure(&failed.message, &self.metrics);
                self.logged = None;
                return false;
            }
        };

        let report = &answer.report;
        self.looks_are_full = task == Task::Look && report.mode() != Mode::New;
        match task {
            Task::Scan => self.metrics.record_scan(report),
            _ => self.metrics.record_look(report),
        }
        let pause = self.args.look_every * LOOKS_PER_RETRY;
        let repair_is_due = self.repairs.as_mut().is_some_and(|state| state.is_due(report, pause));
        self.publish(&answer, task == Task::Scan);
        if repair_is_due {
            self.repair(report);
        }
        true
    }

    fn repair(&mut self, before: &Report) {
        let Some(repairs) = &mut self.repairs else { return };
        match child::run(Task::Repair, &self.stop) {
            Ok(answer) => {
                let is_news = repairs.record(&answer.line);
                self.metrics.record_look(&answer.report);
                self.publish(&answer, is_news);
                if let Some(events) = &mut self.events
                    && let Err(error) = events.publish_repair(before, &answer.report, &self.stop)
                {
                    self.log.warn(format!("cannot write an Event: {error}"));
                }
            }
            Err(failed) => {
                repairs.record_failure(&failed.line);
                self.log.warn(format!("the repair failed: {}", failed.message));
                self.serve_metrics();
                self.log.renew_metrics(&self.metrics);
            }
        }
    }

    /// A report that says nothing new stays out of the log, unless `always_log` is set.
    fn publish(&mut self, answer: &child::Answer, always_log: bool) {
        self.serve_metrics();
        let repeats = self.logged.as_ref().is_some_and(|last| same_state(last, &answer.report));
        if repeats && !always_log {
            self.log.renew_metrics(&self.metrics);
        } else {
            self.log.report(answer, &self.metrics);
            self.logged = Some(answer.report.clone());
        }
        if let Some(events) = &mut self.events
            && let Err(error) = events.publish(&answer.report, &self.stop)
        {
            self.log.warn(format!("cannot write an Event: {error}"));
        }
    }

    fn serve_metrics(&mut self) {
        self.metrics.repairs = self.repairs.as_ref().map(|repairs| repairs.metrics.clone());
        *self.served.lock().unwrap_or_else(PoisonError::into_inner) = self.metrics.clone();
    }

    fn sleep_until(&mut self, wake: Instant) {
        if let Some(due) = self.log.recap_due()
            && due < wake
        {
            self.stop.sleep(due.saturating_duration_since(Instant::now()));
            self.log.print_recap();
        }
        self.stop.sleep(wake.saturating_duration_since(Instant::now()));
    }
}

/// Scans write nothing to the host, so they go on without this guard.
fn warn_writable(error: io::Error) {
    output::warn(format!(
        "cannot make the mounts below --host-root read-only: {error}; \
         that needs SYS_ADMIN, Linux 5.12, and a --host-root that is a mount point"
    ));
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
    one.images() == other.images() && subjects(one) == subjects(other)
}
