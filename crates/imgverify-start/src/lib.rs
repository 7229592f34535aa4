//! Whether a container will start, worked out with nothing executed.
//!
//! The check takes the steps of containerd and `runc`, of the `kernel` and of the `loader`, for one
//! `workload` in one `container`. `follow` then goes on through wrappers, interpreters and `shell`
//! scripts, until it comes to a program whose behaviour is not known.
//!
//! [`check`] gives an [`Outcome`], [`Outcome::blame`] says whose fault its problem is, and
//! [`Problem::word`] makes the finding.

#![allow(missing_docs, reason = "`imgverify` exports nothing of this crate")]

mod blame;
mod budget;
mod container;
mod failure;
mod findings;
mod follow;
pub mod fuzz;
mod kernel;
mod loader;
mod memo;
pub mod platform;
mod problem;
mod regex;
mod runc;
mod shell;
#[cfg(test)]
mod tests;
mod workload;

use std::{collections::BTreeSet, rc::Rc};

use imgverify_engine::{
    Run, Severity,
    fs::idmap::{IdMap, Unmapped},
    layer::Wanted,
    oci::image::Config,
    report::{End, Reach},
    rootfs::view::View,
    run::limit,
};

pub use self::{
    blame::Starter,
    budget::{Budget, Meter},
    failure::{Failure, Reason, Step},
    kernel::{
        capabilities::Capabilities,
        machine::{Handler, Machine},
    },
    problem::Problem,
    workload::{
        Identity, Occasion, Overrides, Probe, User, Workload,
        arguments::visible_command,
        environment::{Environment, Unlisted},
        text::{Text, Traced, concatenate},
        volume::{Mount, Purpose, Source, Volume, VolumeFile},
    },
};
use self::{
    container::{Container, files::Files, process::Ending},
    failure::Halt,
    kernel::access::Credentials,
    memo::Inputs,
    problem::{Condition, Fault},
    runc::{lookup::Caller, user},
    workload::arguments,
};

/// What came of checking one workload.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it does not start, or could not be checked. `None` if it starts.
    pub problem: Option<Problem>,
    /// What else is wrong with a pod: its probes and hooks, and volumes that may be in the way.
    pub others: Vec<Problem>,
    /// How far the check got, if it began.
    pub reach: Option<Reach>,
    /// Who would run it, if that could be worked out.
    pub identity: Option<Identity>,
    /// Every path that was looked at, sorted.
    pub touched: Vec<Vec<u8>>,
    /// Present if it is known not to start.
    pub failure: Option<Failure>,
    /// When a file that the start depends on last changed on disk, if the workload asks for that.
    pub last_change: Option<i128>,
    /// Whether a script may exit with an error by its own decision.
    pub gives_up: bool,
    /// Whether the check stopped because its budget was spent.
    pub ran_out: bool,
    /// What the check lacked, and another pass over a layer would give.
    pub wanted: Wanted,
}

/// What a step counts against the expansion limit.
const COST_OF_STEP: u64 = 1024;

impl Outcome {
    /// That of a check that has spent its budget.
    fn out_of_budget() -> Self {
        Self {
            problem: Some(Problem::out_of_budget()),
            reach: Some(Reach::new(End::Limit)),
            ran_out: true,
            ..Self::default()
        }
    }

    /// Whether the workload is known not to start.
    pub fn fails(&self) -> bool {
        self.failure.is_some()
    }

    /// The problem, if the process has a user that `idmap` cannot hold.
    pub fn unmapped_user(&self, idmap: &IdMap) -> Option<Unmapped> {
        let user = self.identity.as_ref()?;
        idmap.check_user(user.uid, user.gid)
    }

    fn add_halt(&mut self, halt: Halt) {
        match halt {
            Halt::Fails(failed) if failed.certain => {
                self.problem = Some(failed.problem);
                self.failure = Some(failed.failure);
            }
            Halt::Fails(failed) => {
                let condition = Some(Condition::AfterProgram);
                self.problem =
                    Some(Problem { condition, severity: Severity::Warning, ..failed.problem });
            }
            Halt::Undecided(_) => {}
            Halt::Unreadable(unreadable) => {
                self.problem = Some(Fault::Unreadable(unreadable.why).into_problem())
            }
        }
    }
}

/// Counts what `meter` has measured against the expansion limit of `run`, which bounds the work
/// for an archive of very many images. Past that limit, [`Run::proceed`] fails.
pub fn charge_run(run: &Run, meter: &Meter<'_>) {
    let _ = run
        .charge(COST_OF_STEP * meter.spent() as u64 + limit::READ_BYTE * meter.read.get() as u64);
}

/// Checks whether `workload` starts on `machine`, with the files of `view`.
pub fn check(view: &dyn View, workload: &Workload, machine: &Machine) -> Outcome {
    check_within(view, workload, machine, &Budget::default().meter(()))
}

/// [`check`], as one of many that share a [`Budget`].
pub fn check_within(
    view: &dyn View,
    workload: &Workload,
    machine: &Machine,
    meter: &Meter<'_>,
) -> Outcome {
    if !meter.spend_bytes(workload.weight()) {
        return Outcome::out_of_budget();
    }
    let oversize = machine.oversize(&workload.arguments, &workload.environment);
    let workload = &arguments::trace(workload, meter);
    if meter.is_spent() {
        return Outcome::out_of_budget();
    }
    let mut files = vec![Files::new(view, meter)];
    for mount in &workload.mounts {
        // Nothing is asked about a mount of unknown contents.
        let volume = if let Source::Known(volume) = &mount.source { volume.view() } else { view };
        files.push(Files::new(volume, meter));
    }
    let inputs = Inputs { workload, machine, oversize: oversize.as_ref(), files: &files, meter };
    let (memo, key) = (&meter.budget.memo, inputs.key());
    if let Some(outcome) = memo.recall(key, &inputs) {
        return outcome;
    }
    let (outcome, variables) = work_out(&inputs);
    memo.keep(key, &inputs, variables, &outcome);
    outcome
}

/// The outcome, and the variables that scripts have read on the way.
fn work_out(inputs: &Inputs<'_>) -> (Outcome, BTreeSet<String>) {
    let Inputs { workload, meter, .. } = *inputs;
    let mut container = Container::new(inputs);
    let mut outcome = Outcome::default();
    let prepared = user::resolve(container.view, &workload.user, &mut container.touched, meter)
        .and_then(|identity| {
            outcome.identity = Some(identity.clone());
            prepare(&mut container, identity)
        });
    match prepared {
        Ok(()) => start(&mut container, &mut outcome),
        Err(halt) => {
            let end = container.end_for(&halt);
            if !workload.arguments.is_empty() {
                outcome.reach = Some(Reach::new(end));
            }
            outcome.add_halt(halt);
        }
    }
    outcome.others.append(&mut container.warnings);
    if meter.is_spent() {
        let stopped = Outcome::out_of_budget();
        let reach = outcome.reach.filter(|reach| reach.end == End::Limit).or(stopped.reach);
        outcome = Outcome { reach, identity: outcome.identity, others: outcome.others, ..stopped };
    }
    outcome.wanted = container.wanted;
    // They only serve to find the damage behind a failure.
    if !outcome.ran_out {
        outcome.touched = container.touched;
    }
    outcome.touched.sort();
    outcome.touched.dedup();
    outcome.touched.shrink_to_fit();
    (outcome, container.variables_read.take())
}

/// What runc does before it looks the command up.
fn prepare(container: &mut Container<'_>, identity: Identity) -> Result<(), Halt> {
    let workload = container.workload;
    if workload.arguments.is_empty() {
        let problem = Fault::NoCommand.printing("no command specified");
        return Err(Halt::early(Reason::CommandUnset.of(""), problem));
    }
    if workload.runs_webassembly() {
        return Err(Halt::Undecided(End::Runtime));
    }
    if let Some(highest) = workload.highest_id {
        user::check_mapped(&identity, highest)?;
    }
    container.mount_all()?;
    container.enter_working_dir()?;
    match workload.environment.get("HOME") {
        Some(Text::Any) => container.set_home(None),
        Some(home) if !home.is("") => {}
        _ => container.set_home(Some(identity.uid)),
    }
    container.process.credentials =
        Credentials { identity, capabilities: workload.effective, highest_id: workload.highest_id };
    Ok(())
}

/// Follows the command, and then the probes and hooks.
fn start(container: &mut Container<'_>, outcome: &mut Outcome) {
    let workload = container.workload;
    let process = container.process.clone();
    let mark = container.touched.len();

    let Ending { status, fault, preparations, reach, gives_up, .. } =
        container.run(process.clone(), &workload.arguments, Caller::Runc);
    if workload.asks_for_change_time {
        outcome.last_change = container.last_change(mark);
    }
    outcome.gives_up = gives_up;
    outcome.reach = Some(reach);
    if let Some(fault) = fault {
        outcome.add_halt(Halt::Fails(Box::new(Rc::unwrap_or_clone(fault))));
    } else if let Some(unreadable) = container.unreadable.take() {
        outcome.add_halt(unreadable.into());
    } else if !status.is_failure() && !workload.probes.is_empty() {
        container.process = process.clone();
        outcome.others = container.check_probes(&process, preparations);
    }
}

/// Checks an image's own command through `check`: as it is, and then with no capabilities.
pub fn check_image(config: &Config, mut check: impl FnMut(&Workload) -> Outcome) -> Outcome {
    if !config.platform.is_linux() {
        let problem = Fault::OtherOs(config.platform.os().into()).into_problem();
        return Outcome { problem: Some(problem), ..Outcome::default() };
    }
    let mut wanted = Wanted::default();
    let mut check = |workload: &Workload| {
        let mut outcome = check(workload);
        wanted.merge(&outcome.wanted);
        outcome.wanted = wanted.clone();
        outcome
    };
    let mut workload = Workload::new(&config.process, &Overrides::default());
    let mut outcome = check(&workload);
    // A script that gives up may be asking for a variable, such as a password, that pods will set.
    if outcome.gives_up && outcome.reach.as_ref().is_some_and(|reach| reach.end <= End::Failure) {
        workload.environment.allow_settings();
        outcome = check(&workload);
    }
    if let Some(problem) = &mut outcome.problem {
        // A pod with the right runtime class starts.
        if problem.fault == Fault::Format(problem::Format::WebAssembly) {
            problem.severity = Severity::Warning;
        }
        return outcome;
    }

    let mut dropped = check(&workload.with_capabilities(Capabilities::default()));
    if dropped.ran_out {
        return dropped;
    }
    // An image that asks for a capability in these ways does so on purpose.
    let severity = match dropped.failure.as_ref().map(|failure| failure.reason) {
        Some(Reason::SwitchDenied | Reason::Unwritable) | None => {
            return Outcome { wanted: dropped.wanted, ..outcome };
        }
        Some(Reason::FileCapability) => Severity::Note,
        Some(_) => Severity::Warning,
    };
    if let Some(problem) = &mut dropped.problem {
        problem.severity = severity;
        problem.condition = Some(Condition::NoCapabilities);
    }
    Outcome { reach: outcome.reach, ..dropped }
}
