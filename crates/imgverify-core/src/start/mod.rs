//! Whether a container will start, worked out with nothing executed.

mod access;
mod container;
mod exec;
pub(crate) mod ldcache;
mod libraries;
mod lookup;
mod machine;
mod user;
mod workload;

use self::container::Container;
pub(crate) use self::{access::UNKNOWN_ID, machine::Handler};
pub use self::{
    machine::Machine,
    workload::{Capabilities, Identity, Mount, Overrides, User, Workload},
};
use crate::{
    Code, Severity,
    image::Config,
    report::Draft,
    rootfs::{
        Tree,
        view::{Blind, View},
    },
};

/// The most passes over a layer, in the rare case that the first did not keep all that a check needs.
pub const PASSES: usize = 6;

/// Why a check stopped before the program ran.
#[derive(Clone, Debug)]
pub(crate) enum Halt {
    Fails(Box<Draft>),
    /// Fails only because the program has a capability that the container lacks.
    FileCapability(Box<Draft>),
    /// A volume may supply what is needed.
    Volume,
    /// Something could not be read, for this reason.
    Blind(String),
}

impl Halt {
    /// The failure, if it has no cause yet.
    fn unexplained(&mut self) -> Option<&mut Draft> {
        match self {
            Self::Fails(draft) if draft.0.cause.is_none() => Some(draft),
            _ => None,
        }
    }

    fn or_cause(mut self, cause: impl FnOnce() -> Option<String>) -> Self {
        if let Some(draft) = self.unexplained() {
            draft.0.cause = cause();
        }
        self
    }

    fn or_explain(mut self, cause: String, fix: String) -> Self {
        if let Some(draft) = self.unexplained() {
            (draft.0.cause, draft.0.fix) = (Some(cause), Some(fix));
        }
        self
    }

    fn or_unsplit(self, command: &str) -> Self {
        let cause = "the command and its arguments are one string, which nothing splits";
        match command.contains(' ') {
            true => {
                self.or_explain(cause.into(), "write each word as its own item of the list".into())
            }
            false => self,
        }
    }
}

impl From<Draft> for Halt {
    fn from(draft: Draft) -> Self {
        Self::Fails(draft.into())
    }
}

impl From<Blind> for Halt {
    fn from(Blind(why): Blind) -> Self {
        Self::Blind(why)
    }
}

/// What came of checking one workload.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it does not start, or could not be checked. `None` if it starts.
    pub problem: Option<Draft>,
    /// Who would run it, if that could be worked out.
    pub(crate) identity: Option<Identity>,
    /// Every path that was looked at, sorted.
    pub(crate) touched: Vec<Vec<u8>>,
    pub(crate) file_capability: bool,
}

impl Outcome {
    /// Whether the workload is known not to start.
    pub(crate) fn fails(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.0.code != Code::Unverified)
    }
}

/// Checks `workload` on the tree that an image's layers give.
pub fn check(tree: &Tree, workload: &Workload, machine: &Machine) -> Outcome {
    check_view(tree, workload, machine)
}

pub(crate) fn check_view(view: &dyn View, workload: &Workload, machine: &Machine) -> Outcome {
    let mut container = Container::new(view, workload, machine);
    let identity = user::resolve(view, &workload.user, &mut container.touched);
    let result = identity.clone().and_then(|identity| {
        let command = workload.command.as_deref().ok_or_else(|| {
            Draft::new(Code::CommandUnset, "the image has no command, so its start was not checked")
                .symptom("no command specified")
                .fix("give a command in each pod that uses it")
        })?;
        container.credentials.capabilities = Capabilities::ALL;
        container.enter_working_dir()?;
        container.credentials = access::Credentials { identity, capabilities: workload.effective };
        let program = container.look_path(command)?;
        container.start(program)
    });
    let mut touched = container.touched;
    touched.sort();
    touched.dedup();
    let file_capability = matches!(result, Err(Halt::FileCapability(_)));
    let problem = match result {
        Ok(()) | Err(Halt::Volume) => None,
        Err(Halt::Fails(draft) | Halt::FileCapability(draft)) => Some(*draft),
        Err(Halt::Blind(why)) => {
            Some(Draft::new(Code::Unverified, format!("the start could not be checked: {why}")))
        }
    };
    Outcome { problem, identity: identity.ok(), touched, file_capability }
}

/// Checks an image's own command through `check`, and gives the problem its severity.
/// `in_use` says that some known workload starts from this image.
pub fn judge_image(
    config: &Config,
    in_use: bool,
    mut check: impl FnMut(&Workload) -> Outcome,
) -> Outcome {
    if !config.platform.is_linux() {
        let message = format!("the start of a {} image cannot be checked", config.platform.os);
        return Outcome {
            problem: Some(Draft::new(Code::Unverified, message)),
            ..Outcome::default()
        };
    }
    let workload = Workload::new(&config.process, &Overrides::default());
    let mut outcome = check(&workload);
    if let Some(Draft(problem)) = &mut outcome.problem {
        if in_use {
            problem.severity = problem.severity.min(Severity::Warning);
        }
        return outcome;
    }
    let mut outcome = check(&workload.with_capabilities(Capabilities::default()));
    if let Some(Draft(problem)) = &mut outcome.problem {
        problem.severity = if outcome.file_capability { Severity::Note } else { Severity::Warning };
        problem.message.insert_str(0, "with all capabilities dropped, ");
    }
    outcome
}

/// Gives the problem of a known workload its severity: any failure is an error.
pub fn judge_workload(mut outcome: Outcome) -> Outcome {
    if let Some(Draft(problem)) =
        outcome.problem.as_mut().filter(|problem| problem.0.code == Code::CommandUnset)
    {
        problem.severity = Severity::Error;
        problem.message = "neither the container nor its image has a command".into();
    }
    outcome
}
