//! What the repairs at boot have done. Nobody sees their reports, so later reports carry this.

use std::{collections::BTreeSet, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    repair::{Action, Step},
    system_time,
    text::{self, count},
};

/// How many repairs are kept one by one. Every report repeats them.
const KEPT: usize = 5;
/// An error can list any number of containers.
const ERROR_BYTES: usize = 300;

/// The repairs at boot that changed a store, or that failed. One with nothing to do is not counted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct BootRepairs {
    /// How many have mended the node.
    pub done: u64,
    /// How many have ended with an error, or left damage.
    pub failed: u64,
    /// The steps of them all.
    pub steps: u64,
    /// The bytes of the files and blobs that they all put back.
    pub bytes: u64,
    /// The last five, newest first.
    pub recent: Vec<BootRepair>,
}

/// One repair at boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct BootRepair {
    /// When it ended, in RFC 3339.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub(crate) finished: jiff::Timestamp,
    /// How many steps it carried out.
    pub steps: u64,
    /// The bytes of the files and blobs that it put back.
    pub bytes: u64,
    /// The kinds of its steps.
    pub actions: BTreeSet<Action>,
    /// Why it failed, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl BootRepairs {
    /// Adds a repair that has just ended.
    pub(crate) fn add(&mut self, steps: &[Step], mut error: Option<String>) {
        match &mut error {
            Some(error) => {
                error.truncate(error.floor_char_boundary(ERROR_BYTES));
                self.failed = self.failed.saturating_add(1);
            }
            None => self.done = self.done.saturating_add(1),
        }
        let repair = BootRepair {
            finished: jiff::Timestamp::now(),
            steps: Step::count(steps),
            bytes: Step::total_bytes(steps),
            actions: steps.iter().map(|step| step.action).collect(),
            error,
        };
        self.steps = self.steps.saturating_add(repair.steps);
        self.bytes = self.bytes.saturating_add(repair.bytes);
        self.recent.insert(0, repair);
        self.recent.truncate(KEPT);
    }
}

impl BootRepair {
    /// When it ended.
    pub fn finished(&self) -> SystemTime {
        system_time(self.finished)
    }

    /// What it did, in words: `2 steps (restore), 1.5 MiB`.
    pub fn describe(&self) -> String {
        let mut words = count(self.steps, "step");
        if !self.actions.is_empty() {
            words += &format!(" ({})", text::some_of(&self.actions, usize::MAX));
        }
        if self.bytes > 0 {
            words += &format!(", {}", text::size(self.bytes));
        }
        match &self.error {
            Some(error) => format!("failed after {words}: {error}"),
            None => words,
        }
    }
}
