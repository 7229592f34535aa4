//! Mends a node's blobs and snapshots. This is the only code that writes to a store.
//!
//! It never edits a database, a container's own layer or a host setting: containerd keeps no
//! record of a snapshot's files, so writing the right bytes is all that a repair takes.

mod advice;
mod apply;
mod boot;
mod dependents;
mod folders;
mod in_use;
mod ingest;
mod lock;
mod mend;
mod other_copy;
mod outcome;
mod plan;
mod prepare;
mod quarantine;
mod stage;
mod staging;
mod steps;
mod unattended;
mod work;
mod write;

use std::{fmt, sync::Arc, time::SystemTime};

use serde::Serialize;

use self::{
    apply::Progress, ingest::Ingests, lock::Lock, mend::Status, other_copy::OtherCopy,
    staging::Staging, work::Work,
};
pub use self::{
    outcome::{Action, Advice, Halt, Repair, Space, Step, Unfinished},
    unattended::Unattended,
};
use crate::{
    Error, Options, Report, Result, Run,
    node::{Node, containerd::Containerd, evidence::batches::Batches, scan, settings::Settings},
};

/// What a repair would do. Making it has changed nothing.
#[derive(Serialize)]
pub struct Plan {
    #[serde(skip)]
    node: Node,
    #[serde(skip)]
    options: Options,
    /// The node's, with the layer sources that `work` refers to.
    #[serde(skip)]
    settings: Settings,
    /// When its scan began.
    #[serde(skip)]
    began: SystemTime,
    #[serde(skip)]
    work: Work,
    #[serde(skip)]
    report: Report,
    steps: Vec<Step>,
    advice: Vec<Advice>,
    space: Vec<Space>,
}

impl Node {
    /// Verifies the node in full, and works out how to mend it. It changes nothing.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub fn plan_repair(&self, options: &Options) -> Result<Plan> {
        self.with_containerd(options, |containerd, run| self.plan(containerd, run, options, None))
    }

    /// Plans a repair and carries it out, with no other repair running from start to end.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify) and [`Plan::apply`].
    pub fn repair(&self, options: &Options) -> Result<Repair> {
        self.plan_and_apply(options, None)
    }

    /// Like [`repair`](Self::repair), for when nobody is watching. The quarantine is bounded, and
    /// a snapshot or blob is left alone if what such a repair has mended in it is damaged again.
    /// [`Repair::halted`] says when either has left damage. It never uses [`force`](Self::force).
    ///
    /// # Errors
    /// As for [`repair`](Self::repair).
    pub fn repair_unattended(&self, options: &Options, unattended: &Unattended) -> Result<Repair> {
        self.clone().force(false).plan_and_apply(options, Some(unattended))
    }

    fn plan_and_apply(&self, options: &Options, unattended: Option<&Unattended>) -> Result<Repair> {
        self.with_containerd(options, |containerd, run| {
            let lock = Lock::take(&containerd.root)?;
            self.plan(containerd, run, options, unattended)?
                .carry_out(containerd, &lock, unattended)
        })
    }

    fn plan(
        &self,
        containerd: &Containerd,
        run: &Run,
        options: &Options,
        unattended: Option<&Unattended>,
    ) -> Result<Plan> {
        let began = SystemTime::now();
        let mut settings = self.clone().quick(false).settings;
        if let Some(ingests) = Ingests::of(&containerd.root) {
            settings.against.insert(0, Arc::new(ingests));
        }
        let mut scan = scan::scan(containerd, &settings, run, &mut Batches::to_the_end())?;
        if run.reading().has_diverged() && scan.has_bad_blob() {
            settings.against.insert(0, Arc::new(OtherCopy { root: containerd.root.clone() }));
            scan = scan::scan(containerd, &settings, run, &mut Batches::to_the_end())?;
        }
        let (mut work, mut advice) = plan::plan(containerd, &settings, run, &mut scan, unattended)?;
        advice.extend(work.halts.iter().map(|(_, advice)| advice.clone()));
        Ok(Plan {
            node: self.clone(),
            options: options.clone(),
            settings,
            began,
            report: scan.into_report(run),
            steps: steps::planned(&work),
            space: std::mem::take(&mut work.space),
            work,
            advice,
        })
    }
}

impl Plan {
    /// The node as it was when the plan was made.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The changes that [`apply`](Self::apply) would make.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// What it would leave to be done by hand.
    pub fn advice(&self) -> &[Advice] {
        &self.advice
    }

    /// The space that mending takes on each filesystem. Steps that do not fit are left out.
    pub fn space(&self) -> &[Space] {
        &self.space
    }

    /// Carries the plan out, and verifies the node again. If another repair has changed the node
    /// since, the plan is made again first.
    ///
    /// All bytes are checked against their digest before anything is replaced, and each
    /// replacement is atomic. If it fails or is killed, the node is no worse, and a new plan finishes the job.
    ///
    /// # Errors
    /// If another repair is running, a source has changed, or something cannot be written.
    /// Once the node has been changed, every error is an [`Error::Unfinished`] that says how.
    pub fn apply(self) -> Result<Repair> {
        let (node, options) = (self.node.clone(), self.options.clone());
        node.with_containerd(&options, |containerd, run| {
            let lock = Lock::take(&containerd.root)?;
            // An empty plan does not verify again, so its report must not be an old one.
            if !lock.changed_since(self.began) && !self.steps.is_empty() {
                return self.carry_out(containerd, &lock, None);
            }
            node.plan(containerd, run, &options, None)?.carry_out(containerd, &lock, None)
        })
    }

    fn carry_out(
        self,
        containerd: &Containerd,
        lock: &Lock,
        unattended: Option<&Unattended>,
    ) -> Result<Repair> {
        let Self { node, options, settings, mut work, report, steps, advice, .. } = self;
        let mut removed_leftovers = false;
        for home in &work.homes {
            folders::require_daemon_owns(containerd, home)?;
            removed_leftovers |= Staging::remove_leftover(home)?;
        }
        let mut progress = Progress::new(&work);
        let mut applied = Ok(());
        if !steps.is_empty() {
            let run = settings.run(&options)?;
            applied = apply::apply(
                containerd,
                &settings,
                &run,
                &work,
                unattended.is_some(),
                &mut progress,
            );
        }
        let mut done = Repair {
            steps: steps::list(
                &work,
                |blob| progress.blobs[blob] == Status::Done,
                |snapshot, change| progress.snapshots[snapshot][change] == Status::Done,
            ),
            advice: progress.advice,
            quarantine: progress.quarantine,
            recreate: progress.recreate.into_iter().collect(),
            halted: work.halts.first().map(|(halt, _)| *halt),
            report,
        };
        let halts = std::mem::take(&mut work.halts);
        drop(work);

        let changed = !done.steps.is_empty() || done.quarantine.is_some();
        if changed {
            lock.mark_changed();
        }
        let mut remaining = advice;
        if applied.is_ok() && (changed || removed_leftovers) {
            let plan_again = |run| node.plan(containerd, &run, &options, unattended);
            match settings.run(&options).and_then(plan_again) {
                Ok(after) => {
                    (done.report, remaining) = (after.report, after.advice);
                    // What was left out may fit by now, and then only the first plan says why it is left.
                    if after.work.halts.is_empty() {
                        remaining.extend(halts.into_iter().map(|(_, advice)| advice));
                    }
                }
                Err(error) => applied = Err(error),
            }
        }
        remaining.append(&mut done.advice);
        done.advice = advice::without_repeats(remaining);
        match applied {
            Ok(()) => Ok(done),
            Err(cause) if changed => Err(Error::Unfinished(Box::new(Unfinished { cause, done }))),
            Err(cause) => Err(cause),
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("steps", &self.steps)
            .field("advice", &self.advice)
            .finish_non_exhaustive()
    }
}
