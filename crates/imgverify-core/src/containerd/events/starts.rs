//! Tells from a container's events that it has failed to start.
//!
//! A start that the runtime refuses has no event of its own. CRI writes it to the container's
//! status file, and other clients delete the container or leave it as it was created.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, Instant},
};

use super::MOST_TRACKED;
use crate::{
    containerd::{api::Step, container},
    inventory::details::Exit,
};

/// The time that a container gets to start, if it has no status file.
const USUAL_START: Duration = Duration::from_secs(3);
/// The kubelet gives a start up after this long.
const LONGEST_START: Duration = Duration::from_secs(120);
/// An emptied script exits with 0, within this time.
const BRIEF_RUN: Duration = Duration::from_secs(1);
/// The statuses of a process that SIGINT, SIGKILL or SIGTERM has stopped.
const STOPPED: [u32; 3] = [130, 137, 143];

enum Phase {
    Created(Instant),
    Started(Instant),
}

pub(super) struct Starts<'a> {
    root: &'a Path,
    /// By the container's id.
    under_way: HashMap<String, Phase>,
}

impl<'a> Starts<'a> {
    pub(super) fn new(root: &'a Path) -> Self {
        Self { root, under_way: HashMap::new() }
    }

    /// Says whether `step` shows that the container `id` has failed.
    pub(super) fn advance(&mut self, id: String, step: Step, now: Instant) -> bool {
        let before = self.under_way.remove(&id);
        let phase = match step {
            Step::Created => Phase::Created(now),
            Step::Started => Phase::Started(now),
            Step::Exited(0) => return before.is_some(),
            Step::Exited(status) => return !STOPPED.contains(&status),
            Step::Deleted => return matches!(before, Some(Phase::Created(_))),
        };
        // The timer covers those that find no room.
        if self.under_way.len() < MOST_TRACKED {
            self.under_way.insert(id, phase);
        }
        false
    }

    /// Says whether a container that was created has failed to start by `now`.
    pub(super) fn tick(&mut self, now: Instant) -> bool {
        let mut any_failed = false;
        self.under_way.retain(|id, phase| match *phase {
            Phase::Started(when) => now < when + BRIEF_RUN,
            Phase::Created(when) => {
                let status = container::status(self.root, id);
                let patience = if status.is_null() { USUAL_START } else { LONGEST_START };
                let failed = container::exit(&status) == Exit::Failed || now >= when + patience;
                any_failed |= failed;
                !failed
            }
        });
        any_failed
    }
}

#[cfg(test)]
mod tests {
    use super::{Step::*, *};

    #[test]
    fn only_a_failure_counts() {
        const REFUSED: &str = r#"{"Reason": "StartError"}"#;
        // The status file, each step with the seconds that pass after it, and whether it has failed.
        type Case = (Option<&'static str>, &'static [(Step, u64)], bool);
        let cases: [Case; 11] = [
            (None, &[(Created, 1), (Started, 9), (Exited(0), 0), (Deleted, 0)], false),
            (None, &[(Created, 0), (Started, 0), (Exited(143), 0), (Deleted, 0)], false),
            (None, &[(Exited(137), 0), (Deleted, 9)], false),
            (Some("{}"), &[(Created, 60), (Started, 200)], false),
            (Some(REFUSED), &[(Created, 0)], true),
            (Some("{}"), &[(Created, 120)], true),
            (None, &[(Created, 3)], true),
            (None, &[(Created, 0), (Deleted, 0)], true),
            (None, &[(Created, 0), (Started, 0), (Exited(0), 0)], true),
            (None, &[(Started, 9), (Exited(1), 0)], true),
            (None, &[(Exited(139), 0)], true),
        ];
        for (status, steps, expected) in cases {
            let root = tempfile::tempdir().unwrap();
            if let Some(status) = status {
                let folder = container::cri_folder(root.path(), "id").unwrap();
                testkit::archive::save(folder, "status", status);
            }
            let (mut starts, mut now) = (Starts::new(root.path()), Instant::now());
            let mut failed = false;
            for (step, seconds) in steps {
                failed |= starts.advance("id".into(), *step, now);
                now += Duration::from_secs(*seconds);
                failed |= starts.tick(now);
            }
            assert_eq!(failed, expected, "{status:?} {steps:?}");
            assert!(starts.under_way.is_empty(), "{status:?} {steps:?}");
        }
    }
}
