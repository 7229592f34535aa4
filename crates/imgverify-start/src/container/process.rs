//! A process that is about to execute a command, and how it may end.

use std::rc::Rc;

use imgverify_engine::report::Reach;

use super::changes::FileChanges;
use crate::{
    failure::Failed,
    kernel::access::Credentials,
    workload::{environment::Environment, text::Text},
};

/// All that a command inherits.
#[derive(Clone, PartialEq)]
pub(crate) struct Process {
    pub(crate) environment: Environment,
    pub(crate) credentials: Credentials,
    /// The resolved working directory, if it is known.
    pub(crate) cwd: Option<Vec<u8>>,
    pub(crate) changes: FileChanges,
}

impl Process {
    /// The cost, in bytes, of copying it.
    pub(crate) fn weight(&self) -> usize {
        let groups = self.credentials.identity.groups.len();
        let changes = self.changes.weight() * self.changes.count() / 4;
        self.environment.weight() + (groups + self.cwd.as_ref().map_or(0, Vec::len)) / 8 + changes
    }
}

/// What is known of an exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Success,
    /// Not 0, and this number if it is known.
    Failure(Option<u8>),
    /// It may succeed, fail or never end.
    Unknown,
}

impl Status {
    /// The status of a test.
    pub(crate) fn of(truth: Option<bool>) -> Self {
        match truth {
            Some(true) => Self::Success,
            Some(false) => Self::Failure(Some(1)),
            None => Self::Unknown,
        }
    }

    pub(crate) fn is_failure(self) -> bool {
        matches!(self, Self::Failure(_))
    }

    pub(crate) fn join(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Failure(_), Self::Failure(_)) => Self::Failure(None),
            _ => Self::Unknown,
        }
    }
}

/// What all the branches through a command have in common.
#[derive(Clone)]
pub(crate) struct Ending {
    pub(crate) status: Status,
    /// The reason for a failure, if it is that something could not be started.
    pub(crate) fault: Option<Rc<Failed>>,
    pub(crate) changes: FileChanges,
    /// The changes up to the point where the process becomes its last program.
    pub(crate) preparations: FileChanges,
    /// What it writes to standard output.
    pub(crate) output: Text,
    pub(crate) reach: Reach,
    /// Whether it may be the container's real program, which runs until it is stopped.
    pub(crate) may_block: bool,
    /// Whether it looks like that program, so that what follows it raises nothing.
    pub(crate) stays: bool,
    /// Whether a script may exit with an error by its own decision.
    pub(crate) gives_up: bool,
}

impl Ending {
    pub(crate) fn new(status: Status, changes: FileChanges, reach: Reach) -> Self {
        Self {
            status,
            fault: None,
            preparations: changes.clone(),
            changes,
            output: Text::unknown(),
            reach,
            may_block: false,
            stays: false,
            gives_up: false,
        }
    }

    pub(crate) fn join(mut self, other: Self) -> Self {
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
        self.stays |= other.stays;
        self.gives_up |= other.gives_up;
        self
    }
}

/// The fault to report for two branches that both fail: the less certain one, or else the first.
pub(crate) fn join_faults(
    first: Option<Rc<Failed>>,
    second: Option<Rc<Failed>>,
) -> Option<Rc<Failed>> {
    match (first, second) {
        (Some(first), Some(second)) if first.certain && !second.certain => Some(second),
        (first, second) => first.or(second),
    }
}
