//! Signals that ask a long-running command to stop, so that it can clean up first.

use std::{
    ffi::c_int,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use imgverify::Cancel;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

/// How soon a signal is noticed.
pub const POLL: Duration = Duration::from_millis(25);

pub struct Stop(Arc<AtomicBool>);

impl Stop {
    pub fn on(signals: &[c_int]) -> io::Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in signals {
            signal_hook::flag::register(*signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub fn requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// A handle that a signal cancels.
    pub fn cancel(&self) -> Cancel {
        self.0.clone().into()
    }

    /// Sleeps for `duration`, or until a signal comes.
    pub fn sleep(&self, duration: Duration) {
        let started = Instant::now();
        while !self.requested() && started.elapsed() < duration {
            thread::sleep(duration.saturating_sub(started.elapsed()).min(POLL * 4));
        }
    }
}

/// Waits for `child` until `give_up` holds. Says whether it has ended.
pub fn wait(child: &duct::Handle, give_up: impl Fn() -> bool) -> io::Result<bool> {
    while child.try_wait()?.is_none() {
        if give_up() {
            return Ok(false);
        }
        thread::sleep(POLL);
    }
    Ok(true)
}

/// The first signal lets a repair stop and say what it has done. The second ends it at once.
pub fn cancel_on_signal() -> io::Result<Cancel> {
    let cancel = Cancel::default();
    let handle = cancel.clone();
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    thread::Builder::new().spawn(move || {
        let mut signals = signals.forever();
        signals.next();
        handle.cancel();
        if let Some(signal) = signals.next() {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    })?;
    Ok(cancel)
}
