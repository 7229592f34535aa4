//! Carries out the plans of one repair, and adds up what they did.

use std::collections::BTreeSet;

use imgverify_core::{containerd::Containerd, evidence::batches::Batches};
use imgverify_engine::{
    Error, Options, Report, Result, Run,
    report::{
        Container,
        collector::Collector,
        repair::{self, Action, Advice, Changes, Halt, Repair, Step},
    },
    run::error,
};

use super::{Keeping, Progress, folders, lock::Lock, mend::Status};
use crate::{
    Plan, apply,
    node::Node,
    plan::{advice, steps},
    quarantine::unattended::Unattended,
    reclaim::{
        self,
        free::{self, Freed},
    },
    records,
    staging::Staging,
};

pub(crate) struct Repairer<'a> {
    containerd: &'a Containerd,
    lock: &'a Lock,
    unattended: Option<&'a Unattended>,
    /// It is opened for the first plan that has steps.
    keeping: Option<Keeping>,
    steps: Vec<Step>,
    advice: Vec<Advice>,
    recreate: BTreeSet<Container>,
}

impl<'a> Repairer<'a> {
    pub(crate) fn new(
        containerd: &'a Containerd,
        lock: &'a Lock,
        unattended: Option<&'a Unattended>,
    ) -> Self {
        Self {
            containerd,
            lock,
            unattended,
            keeping: None,
            steps: Vec::new(),
            advice: Vec::new(),
            recreate: BTreeSet::new(),
        }
    }

    /// Mends all that one scan finds.
    pub(crate) fn mend_all(mut self, node: &Node, run: &Run, options: &Options) -> Result<Repair> {
        match self.first_plan(node, run, options, &mut Batches::to_the_end()) {
            Ok(plan) => self.finish(plan),
            Err(cause) => Err(self.fail_unplanned(cause, run)),
        }
    }

    /// The databases are mended before any snapshot is compared, since containerd may start at any time.
    fn first_plan(
        &mut self,
        node: &Node,
        run: &Run,
        options: &Options,
        batches: &mut Batches,
    ) -> Result<Plan> {
        let (containerd, unattended) = (self.containerd, self.unattended);
        // A blob with wrong bytes gets no record, and a document hides all that it names. So
        // these are replaced first: an index, then a manifest, then a config and layers.
        let mut rounds = 3;
        while self.mend_records(node, run, rounds > 0)? {
            let mut plan =
                node.plan(containerd, run, options, unattended, &mut Batches::to_the_end())?;
            plan.work.snapshots.clear();
            plan.work.needs_records = false;
            self.apply(&plan)?;
            rounds = if plan.work.blobs.is_empty() { 0 } else { rounds - 1 };
        }
        node.plan(containerd, run, options, unattended, batches)
    }

    /// Says whether the rebuild waits for blobs.
    fn mend_records(&mut self, node: &Node, run: &Run, may_wait: bool) -> Result<bool> {
        let (settings, is_unattended) =
            (node.clone().quick(false).settings, self.unattended.is_some());
        let mut done = records::Done::default();
        let mended = records::mend(
            self.containerd,
            &settings,
            run,
            is_unattended,
            may_wait,
            &mut self.keeping,
            &mut done,
        );
        if !done.steps.is_empty() {
            self.lock.mark_changed();
        }
        self.steps.extend(done.steps);
        self.advice.extend(done.advice);
        mended.map(|()| done.waits_for_blobs)
    }

    /// Mends each batch of snapshots before it reads on, since a deadline may come at any time.
    pub(crate) fn mend_as_it_goes(
        mut self,
        node: &Node,
        run: &Run,
        options: &Options,
    ) -> Result<Repair> {
        let (containerd, unattended) = (self.containerd, self.unattended);
        let mut batches = Batches::until_damage();
        let mut part = match self.first_plan(node, run, options, &mut batches) {
            Ok(plan) => plan,
            Err(cause) => return Err(self.fail_unplanned(cause, run)),
        };
        if !batches.were_interrupted() {
            return self.finish(part);
        }
        loop {
            let is_last = !part.ended_early;
            let next = self.apply(&part).and_then(|_| {
                if is_last {
                    // Only a plan for the whole node can say what is left.
                    self.plan_again(&part)
                } else {
                    node.plan(containerd, run, options, unattended, &mut batches)
                }
            });
            match next {
                Ok(whole) if is_last => return self.finish(whole),
                Ok(next) => part = next,
                Err(cause) => return Err(self.fail(cause, part)),
            }
        }
    }

    /// Carries out a plan for the whole node, and verifies again if that changes anything.
    pub(crate) fn finish(mut self, mut plan: Plan) -> Result<Repair> {
        // What is reclaimed can make room for more steps, and what is mended can let more be reclaimed.
        if plan.settings.reclaim && !plan.steps().is_empty() {
            plan = match self.apply(&plan).and_then(|_| self.plan_again(&plan)) {
                Ok(next) => next,
                Err(cause) => return Err(self.fail(cause, plan)),
            };
        }
        let applied = self.apply(&plan);
        // The work can be large, and is no longer needed.
        let halts = std::mem::take(&mut plan.work).halts;
        let halted = halts.first().map(|(halt, _)| *halt);
        let after = match applied {
            Ok(false) => return Ok(self.into_repair(plan, Vec::new(), halted)),
            Ok(true) => self.plan_again(&plan),
            Err(cause) => Err(cause),
        };
        match after {
            Ok(after) => {
                // What was left out may fit by now, and then only the first plan says why it is left.
                let mut left = Vec::new();
                if after.work.halts.is_empty() {
                    left.extend(halts.into_iter().map(|(_, advice)| advice));
                }
                Ok(self.into_repair(after, left, halted))
            }
            Err(cause) => {
                plan.work.halts = halts;
                Err(self.fail(cause, plan))
            }
        }
    }

    fn plan_again(&self, Plan { node, options, settings, .. }: &Plan) -> Result<Plan> {
        let run = settings.run(options)?;
        node.plan(self.containerd, &run, options, self.unattended, &mut Batches::to_the_end())
    }

    /// Says whether the node may now differ from the plan's report.
    fn apply(&mut self, plan: &Plan) -> Result<bool> {
        let Plan { options, settings, work, .. } = plan;
        let mut removed_leftovers = self.reclaim(plan)?;
        for home in &work.homes {
            folders::require_daemon_owns(self.containerd, home)?;
            removed_leftovers |= Staging::remove_leftover(home)?;
        }
        if plan.steps().iter().all(|step| step.action == Action::Reclaim) || work.needs_records {
            return Ok(removed_leftovers);
        }
        let run = settings.run(options)?;
        let is_unattended = self.unattended.is_some();
        let keeping = Keeping::open(
            &mut self.keeping,
            self.containerd,
            settings,
            &work.homes,
            is_unattended,
        )?;
        let had_folder = keeping.folder().is_some();
        let mut progress = Progress::new(work);
        let applied = apply::apply(self.containerd, settings, &run, work, keeping, &mut progress);

        let done = steps::list(
            work,
            progress.removals,
            |blob| progress.blobs[blob] == Status::Done,
            |snapshot, change| progress.snapshots[snapshot][change] == Status::Done,
        );
        let changed = !done.is_empty() || keeping.folder().is_some() != had_folder;
        if changed {
            self.lock.mark_changed();
        }
        self.steps.extend(done);
        self.advice.extend(progress.advice);
        self.recreate.extend(progress.recreate);
        applied.map(|()| changed || removed_leftovers)
    }

    /// Says whether anything was freed.
    fn reclaim(&mut self, Plan { options, settings, work, .. }: &Plan) -> Result<bool> {
        if work.reclaim.is_empty() {
            return Ok(false);
        }
        if self.steps.iter().any(|step| step.action == Action::RebuildRecords) {
            self.advice.push(reclaim::after_rebuild(settings));
            return Ok(false);
        }
        let (run, mut freed) = (settings.run(options)?, Freed::default());
        let ended = free::free(self.containerd, settings, &run, &work.reclaim, &mut freed);
        let changed = !freed.steps.is_empty();
        if changed {
            self.lock.mark_changed();
        }
        self.steps.extend(freed.steps);
        self.advice.extend(freed.advice);
        ended.map(|()| changed)
    }

    /// The error for `cause`, with what has been done if that is anything.
    fn fail(self, cause: Error, plan: Plan) -> Error {
        let halted = plan.work.halts.first().map(|(halt, _)| *halt);
        unfinished(cause, self.into_repair(plan, Vec::new(), halted))
    }

    /// No scan has ended, so the report has no image, and is incomplete.
    fn fail_unplanned(self, cause: Error, run: &Run) -> Error {
        unfinished(cause, self.with_report(Collector::default().finish(run), Vec::new(), None))
    }

    /// The `last` plan says how the node is now. `more` adds to its advice.
    fn into_repair(self, last: Plan, more: Vec<Advice>, halted: Option<Halt>) -> Repair {
        let advice = [last.advice(), &more].concat();
        self.with_report(last.report, advice, halted)
    }

    fn with_report(self, report: Report, advice: Vec<Advice>, halted: Option<Halt>) -> Repair {
        let mut done = Changes::default();
        done.steps = self.steps;
        done.advice = advice::without_repeats([advice, self.advice].concat());
        done.quarantine = self.keeping.and_then(|keeping| keeping.folder());
        done.recreate = self.recreate.into_iter().collect();
        done.halted = halted;
        repair::finished(report, done)
    }
}

/// The error for `cause`, with `done` if that is anything.
fn unfinished(cause: Error, done: Repair) -> Error {
    if done.steps.is_empty() && done.quarantine.is_none() {
        return cause;
    }
    error::unfinished(cause, done)
}
