//! The limit on how fast a run reads, which all its threads share.

use std::{
    num::NonZero,
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::run::parallel::lock;

/// Time that went unused counts for this long, which makes up for sleeps that end late.
const CREDIT: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct RateLimit {
    bytes_a_second: NonZero<u64>,
    /// The time by which all that was read so far is within the limit.
    due: Mutex<Instant>,
}

impl RateLimit {
    pub(crate) fn new(bytes_a_second: NonZero<u64>, now: Instant) -> Self {
        Self { bytes_a_second, due: Mutex::new(now) }
    }

    /// Counts `bytes` that were just read, and says when their reader may go on.
    pub(crate) fn charge(&self, bytes: u64, now: Instant) -> Instant {
        let nanoseconds = u128::from(bytes) * 1_000_000_000 / u128::from(self.bytes_a_second.get());
        let cost = Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX));
        let mut due = lock(&self.due);
        let start = now.checked_sub(CREDIT).unwrap_or(now).max(*due);
        *due = start.checked_add(cost).unwrap_or(start);
        *due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_add_up_and_a_pause_earns_no_burst() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let limit = RateLimit::new(NonZero::new(1000).unwrap(), start);
        assert_eq!(limit.charge(500, at(0)), at(500));
        assert_eq!(limit.charge(250, at(0)), at(750));
        assert_eq!(limit.charge(100, at(760)), at(850));
        assert_eq!(limit.charge(1000, at(60_000)), at(60_950));
    }
}
