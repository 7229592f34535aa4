//! Something that cannot be read: damage if the disk fails, and otherwise a gap.

use std::io;

use imgverify_engine::{
    Code,
    fs::disk::{ReadFailure, links::UserLink},
    report::Draft,
};

use super::fix::Fix;
use crate::inventory::Inventory;

pub(crate) fn code(failure: ReadFailure) -> Code {
    if failure.is_damage() { Code::ReadError } else { Code::Unverified }
}

/// `what` is the subject of the sentence.
pub(crate) fn word(inventory: &Inventory, what: &str, failure: ReadFailure) -> Draft {
    let gap = |errno, fix| {
        let message = format!("{what} cannot be read: {}", io::Error::from(errno));
        Draft::new(code(failure), message).fix(fix)
    };
    match failure {
        ReadFailure::Disk(errno) => Draft::new(code(failure), format!("{what} cannot be read"))
            .found(io::Error::from(errno))
            .fix(format!(
                "read the kernel log and check the filesystem, and then: {}",
                Fix::Repair.word(inventory)
            )),
        ReadFailure::Permission(errno) => gap(
            errno,
            "run as root, or with CAP_DAC_READ_SEARCH; for a stopped rootless daemon, under rootlesskit",
        ),
        ReadFailure::Resources(errno) => {
            gap(errno, "raise the limits on open files and memory, or lower --jobs")
        }
        ReadFailure::Other(Some(errno)) => gap(errno, "read the kernel log, and run it again"),
        ReadFailure::Other(None) => {
            Draft::new(code(failure), format!("{what} cannot be read")).fix("run it again")
        }
        ReadFailure::UserLink { user } => {
            let why = format!("root does not follow a symbolic link that user {user} controls");
            let message = format!("{what} cannot be read: {why}");
            Draft::new(code(failure), message).fix(UserLink::ADVICE)
        }
        ReadFailure::Changed => {
            let message =
                format!("{what} was not checked: it or its layer changed during the scan");
            Draft::new(code(failure), message).fix("run it again")
        }
    }
}
