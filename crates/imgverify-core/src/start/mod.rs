//! Whether a container will start, worked out with nothing executed.

mod access;
mod container;
mod exec;
mod failure;
pub(crate) mod ldcache;
mod libraries;
mod lookup;
mod machine;
mod user;
mod workload;

pub(crate) use self::{
    access::UNKNOWN_ID,
    failure::{Failure, Reason, Step},
    machine::Handler,
};
use self::{container::Container, failure::Halt};
pub use self::{
    machine::Machine,
    workload::{Capabilities, Identity, Mount, Overrides, User, Workload},
};
use crate::{
    Code, Severity,
    image::Config,
    layer::{Reread, Wanted},
    report::Draft,
    rootfs::{Tree, tree::TreeView, view::View},
};

/// What came of checking one workload.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it does not start, or could not be checked. `None` if it starts.
    pub problem: Option<Draft>,
    /// Who would run it, if that could be worked out.
    pub(crate) identity: Option<Identity>,
    /// Every path that was looked at, sorted.
    pub(crate) touched: Vec<Vec<u8>>,
    /// Present if it is known not to start.
    pub(crate) failure: Option<Failure>,
    /// The way from the command to the failure.
    pub(crate) way: Vec<Step>,
    /// What the check lacked, and another pass over a layer would give.
    pub wanted: Wanted,
}

impl Outcome {
    /// Whether the workload is known not to start.
    pub(crate) fn fails(&self) -> bool {
        self.failure.is_some()
    }
}

/// Checks `workload` on the tree that an image's layers give.
pub fn check(tree: &Tree, reread: &Reread, workload: &Workload, machine: &Machine) -> Outcome {
    check_view(&TreeView { tree, reread }, workload, machine)
}

pub(crate) fn check_view(view: &dyn View, workload: &Workload, machine: &Machine) -> Outcome {
    let mut container = Container::new(view, workload, machine);
    let identity = user::resolve(view, &workload.user, &mut container.touched);
    let result = identity.clone().and_then(|identity| {
        let command = workload.command.as_deref().ok_or_else(|| {
            let draft = Draft::new(
                Code::CommandUnset,
                "the image has no command, so its start was not checked",
            )
            .symptom("no command specified")
            .fix("give a command in each pod that uses it");
            Halt::early(Reason::CommandUnset.of(""), draft)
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
    let mut outcome = Outcome { identity: identity.ok(), touched, ..Outcome::default() };
    match result {
        Ok(()) | Err(Halt::Volume) => {}
        Err(Halt::Fails(failed)) => {
            outcome.problem = Some(failed.draft);
            outcome.failure = Some(failed.failure);
            outcome.way = failed.way;
        }
        Err(Halt::Unreadable(unreadable)) => {
            let message = format!("the start could not be checked: {}", unreadable.why);
            outcome.problem = Some(Draft::new(Code::Unverified, message));
            if let Some(request) = &unreadable.request {
                outcome.wanted.add(request);
            }
        }
    }
    outcome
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
    let wanted = outcome.wanted;
    let mut outcome = check(&workload.with_capabilities(Capabilities::default()));
    outcome.wanted.merge(&wanted);
    let file_capability =
        outcome.failure.as_ref().is_some_and(|failure| failure.reason == Reason::FileCapability);
    if let Some(Draft(problem)) = &mut outcome.problem {
        problem.severity = if file_capability { Severity::Note } else { Severity::Warning };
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
