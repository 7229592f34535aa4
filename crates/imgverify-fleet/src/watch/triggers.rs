//! What a watch waits on: its timer, and any other source of news about the node.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use super::task::Task;

/// The wait after a scan that could not run, as when containerd is still starting.
const RETRY: Duration = Duration::from_secs(60);
/// A look reads every damaged layer again. After a long one, the pause is this many times as long.
const PAUSE_PER_LOOK: u32 = 2;

/// Wakes a [`Watch`](super::Watch) before its timer does, from any thread.
/// Requests that come while it is busy count as one, and are served next.
#[derive(Clone, Debug, Default)]
pub struct Trigger {
    scan: Arc<AtomicBool>,
    look: Arc<AtomicBool>,
}

impl Trigger {
    /// Asks for a scan of everything.
    pub fn scan(&self) {
        self.scan.store(true, Ordering::Relaxed);
    }

    /// Asks for a look at what is new. With no cache to look by, that waits for the next scan.
    pub fn look(&self) {
        self.look.store(true, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub struct Triggers {
    pub every: Duration,
    pub look_every: Duration,
    pub outside: Trigger,
    next_scan: Instant,
    /// Absent while there are to be no looks.
    next_look: Option<Instant>,
}

impl Triggers {
    /// The first scan is due at once.
    pub fn new(every: Duration, look_every: Duration) -> Self {
        let outside = Trigger::default();
        Self { every, look_every, outside, next_scan: Instant::now(), next_look: None }
    }

    /// Takes the task that is due, if one is.
    pub fn take_due(&mut self) -> Option<Task> {
        let now = Instant::now();
        let wants_scan = self.outside.scan.swap(false, Ordering::Relaxed);
        let wants_look = self.outside.look.swap(false, Ordering::Relaxed);
        if wants_scan || now >= self.next_scan {
            Some(Task::Scan)
        } else if self.next_look.is_some_and(|due| wants_look || now >= due) {
            Some(Task::Look)
        } else {
            None
        }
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
        } else {
            look_pause = look_pause.max(took * PAUSE_PER_LOOK);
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
