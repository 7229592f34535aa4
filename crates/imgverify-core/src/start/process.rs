//! A process that is about to execute a command, and how it may end.

use std::rc::Rc;

use super::{
    access::Credentials, changes::Changes, environment::Environment, failure::Failed, text::Text,
};
use crate::report::Reach;

/// All that a command inherits.
#[derive(Clone, PartialEq)]
pub(super) struct Process {
    pub(super) environment: Environment,
    pub(super) credentials: Credentials,
    /// The resolved working directory, if it is known.
    pub(super) cwd: Option<Vec<u8>>,
    pub(super) changes: Changes,
}

impl Process {
    /// The cost, in bytes, of copying it.
    pub(super) fn weight(&self) -> usize {
        let groups = self.credentials.identity.groups.len();
        let changes = self.changes.weight() * self.changes.count() / 4;
        self.environment.weight() + (groups + self.cwd.as_ref().map_or(0, Vec::len)) / 8 + changes
    }
}

/// What is known of an exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Success,
    /// Not 0, and this number if it is known.
    Failure(Option<u8>),
    /// It may succeed, fail or never end.
    Unknown,
}

impl Status {
    /// The status of a test.
    pub(super) fn of(truth: Option<bool>) -> Self {
        match truth {
            Some(true) => Self::Success,
            Some(false) => Self::Failure(Some(1)),
            None => Self::Unknown,
        }
    }

    pub(super) fn is_failure(self) -> bool {
        matches!(self, Self::Failure(_))
    }

    pub(super) fn join(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Failure(_), Self::Failure(_)) => Self::Failure(None),
            _ => Self::Unknown,
        }
    }
}

/// What all the ways through a command have in common.
#[derive(Clone)]
pub(super) struct Ending {
    pub(super) status: Status,
    /// The reason for a failure, if it is that something could not be started.
    pub(super) fault: Option<Rc<Failed>>,
    pub(super) changes: Changes,
    /// The changes up to the point where the process becomes its last program.
    pub(super) preparations: Changes,
    /// What it writes to standard output.
    pub(super) output: Text,
    pub(super) reach: Reach,
    /// Whether it may be the container's real program, which runs until it is stopped.
    pub(super) may_block: bool,
    /// Whether a script may exit with an error by its own decision.
    pub(super) gives_up: bool,
}

impl Ending {
    pub(super) fn new(status: Status, changes: Changes, reach: Reach) -> Self {
        Self {
            status,
            fault: None,
            preparations: changes.clone(),
            changes,
            output: Text::unknown(),
            reach,
            may_block: false,
            gives_up: false,
        }
    }

    pub(super) fn join(mut self, other: Self) -> Self {
        self.status = self.status.join(other.status);
        self.fault =
            if self.status.is_failure() { join_faults(self.fault, other.fault) } else { None };
        self.changes.merge(&other.changes);
        self.preparations.merge(&other.preparations);
        self.output = self.output.join(&other.output);
        if other.reach.end > self.reach.end {
            self.reach = other.reach;
        }
        self.may_block |= other.may_block;
        self.gives_up |= other.gives_up;
        self
    }
}

/// The fault to report for two ways that both fail: the less certain one, or else the first.
pub(super) fn join_faults(
    first: Option<Rc<Failed>>,
    second: Option<Rc<Failed>>,
) -> Option<Rc<Failed>> {
    match (first, second) {
        (Some(first), Some(second)) if first.certain && !second.certain => Some(second),
        (first, second) => first.or(second),
    }
}
