//! Whether a container will start, worked out with nothing executed.
//!
//! The check takes the steps of containerd and `runc`, of the `kernel` and of the `loader`, for one
//! `workload` in one `container`. `follow` then goes on through wrappers, interpreters and `shell`
//! scripts, until it comes to a program whose behaviour is not known.

#![allow(missing_docs, reason = "`imgverify` exports nothing of this crate")]

mod budget;
mod container;
mod failure;
mod follow;
pub mod fuzz;
mod kernel;
pub mod label;
mod loader;
mod memo;
mod runc;
mod shell;
mod workload;

use std::{collections::BTreeSet, rc::Rc};

use imgverify_engine::{
    Code, Run, Severity,
    fs::idmap::IdMap,
    layer::{Reread, Wanted},
    oci::image::Config,
    report::{Draft, End, Origin, Reach},
    rootfs::{Tree, tree::TreeView, view::View},
    run::limit,
};

pub(crate) use self::failure::Step;
pub use self::{
    budget::{Budget, Meter},
    failure::{Failure, Reason},
    kernel::{
        capabilities::Capabilities,
        machine::{Handler, Machine},
    },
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
    runc::{lookup::Caller, user},
    workload::arguments,
};

/// What came of checking one workload.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it does not start, or could not be checked. `None` if it starts.
    pub problem: Option<Draft>,
    /// What else is wrong with a pod: its probes and hooks, and volumes that may be in the way.
    pub others: Vec<Draft>,
    /// How far the check got, if it began.
    pub reach: Option<Reach>,
    /// Who would run it, if that could be worked out.
    pub identity: Option<Identity>,
    /// Every path that was looked at, sorted.
    pub touched: Vec<Vec<u8>>,
    /// Present if it is known not to start.
    pub failure: Option<Failure>,
    /// The way from the command to the failure.
    pub way: Vec<Step>,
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
const UNPACKED_STEP: u64 = 1024;

impl Outcome {
    /// That of a check that has spent its budget.
    pub fn out_of_budget() -> Self {
        let draft = Draft::new(
            Code::Unverified,
            "the start could not be checked: it is past the work limit",
        )
        .cause("its scripts, arguments, variables or libraries take too many steps to follow")
        .fix(
            "start the container once to see that it runs, and accept this with --allow unverified",
        );
        Self {
            problem: Some(draft),
            reach: Some(Reach::new(End::Limit)),
            ran_out: true,
            ..Self::default()
        }
    }

    /// Whether the workload is known not to start.
    pub fn fails(&self) -> bool {
        self.failure.is_some()
    }

    /// The finding, if the process has a user that `idmap` cannot hold.
    pub fn unmapped_user(&self, idmap: &IdMap) -> Option<Draft> {
        let user = self.identity.as_ref()?;
        Some(idmap.check_user(user.uid, user.gid)?.word())
    }

    /// Blames the pod's spec for a failure that the image's own command, with `own`, does not have.
    pub fn blame_workload_unless(&mut self, own: &Outcome) {
        if self.fails()
            && self.failure != own.failure
            && let Some(Draft(problem)) = &mut self.problem
        {
            problem.origin = Some(Origin::Workload);
        }
    }

    fn add_halt(&mut self, halt: Halt) {
        match halt {
            Halt::Fails(failed) if failed.certain => {
                self.problem = Some(failed.draft);
                self.failure = Some(failed.failure);
                self.way = failed.way;
            }
            Halt::Fails(failed) => {
                let mut draft = failed.draft.severity(Severity::Warning);
                draft.0.message.insert_str(0, "if the program before it ends, ");
                self.problem = Some(draft);
            }
            Halt::Undecided(_) => {}
            Halt::Unreadable(unreadable) => {
                let message = format!("the start could not be checked: {}", unreadable.why);
                self.problem = Some(Draft::new(Code::Unverified, message));
            }
        }
    }
}

/// Checks `workload` on the tree that an image's layers give, with a budget of its own.
pub fn check(tree: &Tree, reread: &Reread, workload: &Workload, machine: &Machine) -> Outcome {
    check_view(&TreeView { tree, reread }, workload, machine)
}

/// [`check`], as one of the checks of a run.
pub fn check_within(
    tree: &Tree,
    reread: &Reread,
    workload: &Workload,
    machine: &Machine,
    meter: &Meter<'_>,
) -> Outcome {
    check_view_within(&TreeView { tree, reread }, workload, machine, meter)
}

/// Counts what `meter` has measured against the expansion limit of `run`, which bounds the work
/// for an archive of very many images. Past that limit, [`Run::proceed`] fails.
pub fn count_as_unpacked(run: &Run, meter: &Meter<'_>) {
    let _ = run
        .unpack(UNPACKED_STEP * meter.spent() as u64 + limit::KEPT_BYTE * meter.read.get() as u64);
}

/// Checks `workload` on `view`, with a budget of its own.
pub(crate) fn check_view(view: &dyn View, workload: &Workload, machine: &Machine) -> Outcome {
    check_view_within(view, workload, machine, &Budget::default().meter(()))
}

pub fn check_view_within(
    view: &dyn View,
    workload: &Workload,
    machine: &Machine,
    meter: &Meter<'_>,
) -> Outcome {
    if !meter.spend_bytes(workload.weight()) {
        return Outcome::out_of_budget();
    }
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
    let inputs = Inputs { workload, machine, files: &files, meter };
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
        let draft = Draft::new(
            Code::CommandUnset,
            "the image has no command, so its start was not checked",
        )
        .symptom("no command specified")
        .fix("give a command in each pod or container that uses it");
        return Err(Halt::early(Reason::CommandUnset.of(""), draft));
    }
    if workload.runs_webassembly() {
        return Err(Halt::Undecided(End::Runtime));
    }
    if let Some(highest) = workload.highest_id {
        user::check_mapped(&identity, highest)?;
    }
    container.mount_all()?;
    container.enter_working_dir()?;
    let process = &mut container.process;
    process.credentials =
        Credentials { identity, capabilities: workload.effective, highest_id: workload.highest_id };
    if process.environment.listed("HOME").is_none() {
        process.environment.export("HOME", Text::unknown());
    }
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

/// Checks an image's own command through `check`, and gives the problem its severity.
/// `in_use` says that some known workload starts from this image.
pub fn judge_image(
    config: &Config,
    in_use: bool,
    mut check: impl FnMut(&Workload) -> Outcome,
) -> Outcome {
    if !config.platform.is_linux() {
        let message = format!("the start of a {} image cannot be checked", config.platform.os());
        return Outcome {
            problem: Some(Draft::new(Code::Unverified, message)),
            ..Outcome::default()
        };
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
        workload.environment.unlisted = Unlisted::Unknown;
        outcome = check(&workload);
    }
    let reason = |outcome: &Outcome| outcome.failure.as_ref().map(|failure| failure.reason);
    let needs_runtime_class = reason(&outcome) == Some(Reason::WebAssembly);
    if let Some(Draft(problem)) = &mut outcome.problem {
        if in_use || needs_runtime_class {
            problem.severity = problem.severity.min(Severity::Warning);
        }
        return outcome;
    }

    let mut dropped = check(&workload.with_capabilities(Capabilities::default()));
    if dropped.ran_out {
        return dropped;
    }
    // An image that asks for a capability in these ways does so on purpose.
    let severity = match reason(&dropped) {
        Some(Reason::SwitchDenied) | None => return Outcome { wanted: dropped.wanted, ..outcome },
        Some(Reason::FileCapability) => Severity::Note,
        Some(_) => Severity::Warning,
    };
    if let Some(Draft(problem)) = &mut dropped.problem {
        problem.severity = severity;
        problem.message.insert_str(0, "with all capabilities dropped, ");
    }
    Outcome { reach: outcome.reach, ..dropped }
}

/// Gives the problem of a known workload its severity: any failure is an error.
pub fn judge_workload(mut outcome: Outcome) -> Outcome {
    if let Some(Draft(problem)) = &mut outcome.problem
        && problem.code == Code::CommandUnset
    {
        problem.severity = Severity::Error;
        problem.message = "neither the container nor its image has a command".into();
    }
    outcome
}
