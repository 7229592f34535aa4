//! Mends a node's blobs and snapshots. This is the only code that writes to a store.
//!
//! It never edits a container's own layer or a host setting. containerd keeps no record of a
//! snapshot's files, so writing the right bytes mends those. `records` replaces faulty databases.

mod apply;
mod export;
mod node;
mod plan;
mod quarantine;
mod reclaim;
mod records;
mod staging;

use std::{fmt, sync::Arc, time::SystemTime};

use imgverify_core::{
    containerd::Containerd, evidence::batches::Batches, invocation::Invocation, scan,
    settings::Settings,
};
use imgverify_engine::{
    Options, Report, Result, Run,
    report::repair::{self, Advice, Changes, Repair, Space, Step},
};
use serde::{Serialize, Serializer};

use self::{
    apply::{lock::Lock, repairer::Repairer},
    plan::{ingest::Ingests, other_copy::OtherCopy, steps, work::Work},
};

pub use self::{
    export::{Export, LeftOut, NewDigest},
    node::{
        Node,
        import::{check_import, destination},
        pull_config, settings,
    },
    quarantine::unattended::Unattended,
};

/// What a repair would do. Making it has changed nothing.
///
/// With serde it is its [report](Self::report), and reads back as that: [`Report::plan`] has the
/// steps. What was read back cannot be applied.
pub struct Plan {
    node: Node,
    options: Options,
    /// The node's, with the layer sources that `work` refers to.
    settings: Settings,
    /// When its scan began.
    began: SystemTime,
    /// Whether that scan has left snapshots for a later one.
    ended_early: bool,
    work: Work,
    /// It carries the steps.
    report: Report,
}

impl Node {
    /// Verifies the node in full, and works out how to mend it. It changes nothing.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub fn plan_repair(&self, options: &Options) -> Result<Plan> {
        self.with_containerd(options, |containerd, run| {
            self.plan(containerd, run, options, None, &mut Batches::to_the_end())
        })
    }

    /// Plans a repair and carries it out, with no other repair running from start to end.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify) and [`Plan::apply`].
    pub fn repair(&self, options: &Options) -> Result<Repair> {
        self.with_containerd(options, |containerd, run| {
            let lock = Lock::take(&containerd.root)?;
            Repairer::new(containerd, &lock, None).mend_all(self, run, options)
        })
    }

    /// Like [`repair`](Self::repair), for when nobody is watching. The quarantine is bounded, and
    /// a snapshot or blob is left alone if what such a repair has mended in it is damaged again.
    /// [`Repair::halted`] says when either has left damage. It never uses [`force`](Self::force).
    ///
    /// It takes the newest snapshots first and mends as it goes, so a run that is stopped has
    /// mended what it got through.
    ///
    /// # Errors
    /// As for [`repair`](Self::repair).
    pub fn repair_unattended(&self, options: &Options, unattended: &Unattended) -> Result<Repair> {
        let node = self.clone().force(false);
        node.with_containerd(options, |containerd, run| {
            let lock = Lock::take(&containerd.root)?;
            Repairer::new(containerd, &lock, Some(unattended)).mend_as_it_goes(&node, run, options)
        })
    }

    fn plan(
        &self,
        containerd: &Containerd,
        run: &Run,
        options: &Options,
        unattended: Option<&Unattended>,
        batches: &mut Batches,
    ) -> Result<Plan> {
        let began = SystemTime::now();
        let mut settings = self.clone().quick(false).settings;
        settings.is_repair = true;
        // Waste may be the good copy of a damaged layer that would be skipped.
        settings.only_new &= !settings.reclaim;
        if let Some(ingests) = Ingests::of(&containerd.root) {
            settings.against.insert(0, Arc::new(ingests));
        }
        let mut scan = scan::scan(containerd, &settings, run, batches)?;
        if run.reading().has_diverged() && scan.has_bad_blob() && !scan.evidence.ended_early {
            settings.against.insert(0, Arc::new(OtherCopy { root: containerd.root.clone() }));
            scan = scan::scan(containerd, &settings, run, batches)?;
        }
        let (mut work, mut advice) = plan::plan(containerd, &settings, run, &mut scan, unattended)?;
        advice.extend(work.halts.iter().map(|(_, advice)| advice.clone()));
        let (reclaim, left) = reclaim::plan(containerd, &settings, run, &scan)?;
        advice.extend(left);
        let mut changes = Changes::default();
        changes.steps = records::planned(&scan.inventory, run);
        changes.steps.extend(reclaim.steps());
        let ended_early = scan.evidence.ended_early;
        // The scan goes first, so that the steps can have its memory.
        let report = scan.into_report(run);
        changes.steps.extend(steps::planned(&work));
        work.reclaim = reclaim;
        changes.advice = advice;
        changes.space = std::mem::take(&mut work.space);
        changes.needed_images = std::mem::take(&mut work.needed_images);
        changes.command = Some(Invocation::of(&settings).apply().to_string());
        Ok(Plan {
            node: self.clone(),
            options: options.clone(),
            settings,
            began,
            ended_early,
            report: repair::planned(report, changes),
            work,
        })
    }
}

impl Plan {
    /// The node as it was when the plan was made, with the plan. Render this to show the plan.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The changes that [`apply`](Self::apply) would make.
    pub fn steps(&self) -> &[Step] {
        self.report.plan().map_or(&[], |plan| &plan.steps)
    }

    /// What it would leave to be done by hand.
    pub fn advice(&self) -> &[Advice] {
        self.report.plan().map_or(&[], |plan| &plan.advice)
    }

    /// The space that mending takes on each filesystem. Steps that do not fit are left out.
    pub fn space(&self) -> &[Space] {
        self.report.plan().map_or(&[], |plan| &plan.space)
    }

    /// Carries the plan out, and verifies the node again. If another repair has changed the node
    /// since, the plan is made again first.
    ///
    /// All bytes are checked against their digest before anything is replaced, and each
    /// replacement is atomic. If it fails or is killed, the node is no worse, and a new plan finishes the job.
    ///
    /// # Errors
    /// If another repair is running, a source has changed, or something cannot be written.
    /// Once the node has been changed, every error is an
    /// [`Error::Unfinished`](imgverify_engine::Error::Unfinished) that says how.
    pub fn apply(self) -> Result<Repair> {
        let (node, options) = (self.node.clone(), self.options.clone());
        node.with_containerd(&options, |containerd, run| {
            let lock = Lock::take(&containerd.root)?;
            let repairer = Repairer::new(containerd, &lock, None);
            // An empty plan does not verify again, so its report must not be an old one.
            if !lock.changed_since(self.began)
                && !self.steps().is_empty()
                && !self.work.needs_records
            {
                return repairer.finish(self);
            }
            repairer.mend_all(&node, run, &options)
        })
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.report.serialize(serializer)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("steps", &self.steps())
            .field("advice", &self.advice())
            .finish_non_exhaustive()
    }
}
