//! What a watch waits on: its timer, and any other source of news about the node.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use imgverify_engine::run::parallel::lock;

use super::task::Task;

/// The wait after a scan that could not run, as when containerd is still starting.
const RETRY: Duration = Duration::from_secs(60);
/// A look reads every damaged layer again. After a long one, the pause is this many times as long.
const PAUSE_PER_LOOK: u32 = 2;
/// The least pause between two looks that were asked for, so that a flood of requests costs little.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// The layers of one image share a look if they come within this time of each other.
const QUIET: Duration = Duration::from_millis(500);

/// Wakes a [`Watch`](super::Watch) before its timer does, from any thread.
/// Requests that come while it is busy count as one, and are served next.
#[derive(Clone, Debug, Default)]
pub struct Trigger(Arc<Mutex<Requests>>);

/// What has come from outside since the last task began.
#[derive(Debug, Default)]
struct Requests {
    scan: bool,
    look: bool,
    /// When the last layer or image came.
    arrival: Option<Instant>,
    has_changed: bool,
    /// Whether containerd's events are arriving, so that each change is known. It outlasts a task.
    is_following: bool,
    /// Whether a scan has found another store than the one before. It lasts until it is taken.
    has_moved: bool,
}

impl Trigger {
    /// Asks for a scan of everything.
    pub fn scan(&self) {
        lock(&self.0).scan = true;
    }

    /// Asks for a look at what is new. With no cache to look by, that waits for the next scan.
    /// After a look, the watch first pauses for a second, or twice as long as that look took.
    pub fn look(&self) {
        lock(&self.0).look = true;
    }

    /// Asks for a look when no more such requests have come for a moment.
    pub(super) fn look_once_quiet(&self) {
        lock(&self.0).arrival = Some(Instant::now());
    }

    /// Says that the timer's next look is needed.
    pub(super) fn note_change(&self) {
        lock(&self.0).has_changed = true;
    }

    pub(super) fn note_move(&self) {
        lock(&self.0).has_moved = true;
    }

    pub(super) fn take_move(&self) -> bool {
        std::mem::take(&mut lock(&self.0).has_moved)
    }

    pub(super) fn set_following(&self, is_following: bool) {
        lock(&self.0).is_following = is_following;
    }
}

#[derive(Debug)]
pub struct Triggers {
    pub every: Duration,
    pub look_every: Duration,
    /// Whether the timer brings a look even if nothing has happened.
    pub looks_when_idle: bool,
    pub outside: Trigger,
    next_scan: Instant,
    /// Absent while there are to be no looks.
    next_look: Option<Instant>,
    /// A look that is asked for waits until then.
    rested: Instant,
    /// Whether the last scan could not run. A request for a look then brings another scan.
    scan_failed: bool,
}

impl Triggers {
    /// The first scan is due at once.
    pub fn new(every: Duration, look_every: Duration) -> Self {
        let now = Instant::now();
        Self {
            every,
            look_every,
            looks_when_idle: false,
            outside: Trigger::default(),
            next_scan: now,
            next_look: None,
            rested: now,
            scan_failed: false,
        }
    }

    /// Takes the task that is due, if one is. `is_settled` says that the last report left nothing open.
    pub fn take_due(&mut self, is_settled: bool) -> Option<Task> {
        let now = Instant::now();
        let mut requests = lock(&self.outside.0);
        let Requests { scan, look, arrival, has_changed, is_following, has_moved } = *requests;
        let wants_look = look || arrival.is_some_and(|last| now >= last + QUIET);
        let is_idle = is_following && is_settled && !has_changed && !look && arrival.is_none();
        let may_serve = wants_look && now >= self.rested;

        let task = if scan || now >= self.next_scan || (self.scan_failed && may_serve) {
            Task::Scan
        } else if now < self.next_look? {
            may_serve.then_some(Task::Look)?
        } else if is_idle && !self.looks_when_idle {
            self.next_look = Some(now + jittered(self.look_every));
            return None;
        } else {
            Task::Look
        };
        *requests = Requests { is_following, has_moved, ..Requests::default() };
        Some(task)
    }

    /// When the timer goes off.
    pub fn alarm(&self) -> Instant {
        self.next_look.map_or(self.next_scan, |look| look.min(self.next_scan))
    }

    /// Sets the timer after a `task` that `took` so long.
    pub fn rearm(&mut self, task: Task, took: Duration, could_run: bool, can_look: bool) {
        let mut look_pause = jittered(self.look_every);
        if task == Task::Scan {
            let pause = if could_run { self.every } else { self.every.min(RETRY) };
            self.next_scan = Instant::now() + jittered(pause);
            self.scan_failed = !could_run;
        } else {
            look_pause = look_pause.max(took * PAUSE_PER_LOOK);
        }
        if task != Task::Scan || !could_run {
            self.rested = Instant::now() + LEAST_PAUSE.max(took * PAUSE_PER_LOOK);
        }
        // Looks must not cover up a full scan that cannot run.
        let may_look = can_look && (could_run || task == Task::Look);
        self.next_look = may_look.then(|| Instant::now() + look_pause);
    }
}

/// The jitter keeps the nodes of a fleet from reading their disks in step.
fn jittered(pause: Duration) -> Duration {
    // A longer pause could overflow the clock.
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    pause.min(CENTURY).mul_f64(0.9 + fastrand::f64() / 5.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// After its first scan, with events arriving.
    fn following(look_every: Duration) -> Triggers {
        let mut triggers = Triggers::new(HOUR, look_every);
        triggers.outside.set_following(true);
        assert_eq!(triggers.take_due(false), Some(Task::Scan));
        triggers.rearm(Task::Scan, Duration::ZERO, true, true);
        triggers
    }

    #[test]
    fn the_timer_passes_over_an_idle_node() {
        let mut triggers = following(Duration::ZERO);
        assert_eq!(triggers.take_due(true), None);
        assert_eq!(triggers.take_due(false), Some(Task::Look));
        triggers.outside.note_change();
        assert_eq!(triggers.take_due(true), Some(Task::Look));
        assert_eq!(triggers.take_due(true), None);
        triggers.outside.set_following(false);
        assert_eq!(triggers.take_due(true), Some(Task::Look));

        let mut triggers = following(Duration::ZERO);
        triggers.looks_when_idle = true;
        assert_eq!(triggers.take_due(true), Some(Task::Look));
    }

    #[test]
    fn news_of_the_daemon_ends_the_wait_after_a_failed_scan() {
        let mut triggers = following(HOUR);
        triggers.rearm(Task::Scan, HOUR, false, true);
        triggers.outside.look();
        assert_eq!(triggers.take_due(false), None);
        triggers.rested = Instant::now();
        assert_eq!(triggers.take_due(false), Some(Task::Scan));
        assert_eq!(triggers.take_due(false), None);
    }

    #[test]
    fn a_request_waits_for_the_pause_after_a_look_and_is_not_lost() {
        let mut triggers = following(HOUR);
        triggers.outside.look();
        assert_eq!(triggers.take_due(true), Some(Task::Look));
        triggers.rearm(Task::Look, HOUR, true, true);
        triggers.outside.look();
        assert_eq!(triggers.take_due(true), None);
        triggers.rested = Instant::now();
        assert_eq!(triggers.take_due(true), Some(Task::Look));
        assert_eq!(triggers.take_due(true), None);
    }
}
