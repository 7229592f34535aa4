//! Reports as text, JSON, metrics, JUnit and SARIF.

pub mod explain;
mod findings;
mod images;
pub mod json;
pub mod junit;
mod page;
pub mod plan;
pub mod prometheus;
pub mod sarif;
pub mod style;
#[cfg(test)]
mod tests;
pub mod text;

use imgverify::{Plan, Repair, Report};

/// What a command has to show.
#[derive(Clone, Copy)]
pub enum Outcome<'a> {
    Report(&'a Report),
    Plan(&'a Plan),
    Repair(&'a Repair),
}

impl<'a> Outcome<'a> {
    pub fn report(self) -> &'a Report {
        match self {
            Self::Report(report) => report,
            Self::Plan(plan) => plan.report(),
            Self::Repair(repair) => &repair.report,
        }
    }
}
