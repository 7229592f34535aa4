//! The one rule for who is at fault for a start that fails, and how much that matters. Archives,
//! registries and nodes all use it. Only a node can go on to blame its own copy of the image.

use imgverify_engine::{Code, Severity, report::Origin};

use crate::{
    Failure, Outcome, Problem,
    problem::{Fault, Objection},
};

/// Whose start was checked.
#[derive(Clone, Copy)]
pub enum Starter<'a> {
    /// An image's own command. It is `in_use` if some container is known to start from the image.
    Image { in_use: bool },
    /// A container, with the ways in which its image's own command fails.
    Container { own: &'a [&'a Failure] },
}

impl Outcome {
    /// Its problem, with the origin and the severity settled.
    pub fn blame(&self, starter: Starter<'_>) -> Option<Problem> {
        let mut problem = self.problem.clone()?;
        match starter {
            // Its containers have commands of their own.
            Starter::Image { in_use: true } => {
                problem.severity = problem.severity.min(Severity::Warning)
            }
            Starter::Container { .. } if problem.fault == Fault::NoCommand => {
                problem.fault = Fault::NoCommandInContainer;
                problem.severity = Severity::Error;
            }
            _ => {}
        }
        if let Some(failure) = &self.failure {
            problem.origin = Some(match starter {
                Starter::Image { .. } => Origin::Image,
                Starter::Container { .. } if is_of_spec(&problem) => Origin::Workload,
                // A program that is there and cannot run is the image's, whoever asks for it.
                Starter::Container { own } if cannot_run(&problem) || own.contains(&failure) => {
                    Origin::Image
                }
                Starter::Container { .. } => Origin::Workload,
            });
        }
        Some(problem)
    }

    /// Whether it fails for what the image's files are, so that a damaged copy may be the cause.
    pub fn fails_on_files(&self) -> bool {
        self.fails() && self.problem.as_ref().is_some_and(|problem| !is_of_spec(problem))
    }
}

/// The check itself blames the workload for its mounts, its ids and what lies in its volumes.
fn is_of_spec(problem: &Problem) -> bool {
    problem.origin == Some(Origin::Workload) || problem.fault.code() == Code::CommandUnset
}

fn cannot_run(problem: &Problem) -> bool {
    // These may lie in the container's own arguments, such as the script of `sh -c`.
    if matches!(
        (&problem.fault, &problem.path),
        (Fault::TooLarge { .. }, _)
            | (Fault::Refused(_, Objection::NotAScript), _)
            | (Fault::Refused(..), None)
    ) {
        return false;
    }
    matches!(
        problem.fault.code(),
        Code::EntrypointFormat
            | Code::InterpreterMissing
            | Code::LibraryMissing
            | Code::CpuUnsupported
    )
}
