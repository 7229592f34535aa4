//! One scan of a node: inventory, evidence, checks, confirmation, report.

pub(crate) mod confirm;
pub(crate) mod header;
mod remember;
pub(crate) mod report;

use std::collections::BTreeSet;

use imgverify_engine::{
    Digest, Report, Result, Run,
    report::{DiskUse, collector::Collector},
    run::memory,
};

use self::{
    confirm::RecordChanges,
    remember::{remember, remember_so_far},
};
use crate::{
    checks::{
        self,
        host::findings::HostProblem,
        problem::{Kind, Problem},
    },
    containerd::{Containerd, holdings, inventory, rebuild::Survey},
    evidence::{self, Context, Evidence, batches::Batches, layers},
    inventory::Inventory,
    settings::Settings,
};

/// Scans of a node on which an image that seems damaged keeps changing.
const ATTEMPTS: usize = 3;

/// All that a scan found. A repair is planned from it.
pub struct Scan {
    pub inventory: Inventory,
    /// Without the starts, which are in the problems and the report, and what only the cache needed.
    pub evidence: Evidence,
    /// Those that still stood when the records were read again.
    pub problems: Vec<Problem>,
    pub changes: RecordChanges,
    /// It has the head of the report, its images, and the time at which the scan began.
    collector: Collector,
}

pub fn scan(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    batches: &mut Batches,
) -> Result<Scan> {
    let mut collector = Collector::default();
    let mut attempts = 0;
    loop {
        attempts += 1;
        let survey = Survey::take(containerd, settings, run)?;
        collector.disk = disk(containerd, &survey, settings, run)?;
        let inventory = inventory::read(containerd, settings, run, survey)?;
        let context = Context { containerd, settings, run, inventory: &inventory };
        let mut evidence =
            evidence::gather(&context, batches, &|so_far| remember_so_far(&context, so_far))?;
        let problems = checks::run(&inventory, &evidence);
        // Of the containers' starts, only the failures are remembered.
        evidence.starts.containers.retain(|start| start.dry_run.outcome().fails());
        let changes = confirm::changes(containerd, &inventory, &problems)?;
        if !changes.changed_images.is_empty() && attempts < ATTEMPTS && !batches.were_interrupted()
        {
            continue;
        }
        remember(&context, &evidence, &problems);
        let problems = changes.confirm(&inventory, problems);
        collector.node = Some(header::node_name(containerd, settings));
        collector.boot_repairs = run.cache().and_then(|cache| cache.boot_repairs(&containerd.root));
        collector.sources = header::sources(containerd, &inventory);
        report::add_images(&mut collector, &inventory, &changes);
        let starts = std::mem::take(&mut evidence.starts);
        report::add_starts(&mut collector, &inventory, &changes, starts);
        evidence.history.keep_only_skipped();
        memory::release_freed();
        return Ok(Scan { inventory, evidence, problems, changes, collector });
    }
}

/// It walks the files of every container, so a scan that is meant to be cheap counts only when
/// space is low. Faulty databases cannot say who holds what.
fn disk(
    containerd: &Containerd,
    survey: &Survey,
    settings: &Settings,
    run: &Run,
) -> Result<Vec<DiskUse>> {
    let is_cheap = settings.only_new || !settings.images.is_empty() || !settings.pods.is_empty();
    if !survey.is_sound() || (is_cheap && checks::host::disk_low(&containerd.root).is_none()) {
        return Ok(Vec::new());
    }
    Ok(holdings::by_holder(&holdings::read(containerd, survey, settings, run)?))
}

impl Scan {
    /// Whether some of the node's images or snapshots were left out.
    pub fn is_partial(&self) -> bool {
        report::scope(&self.inventory).is_partial()
    }

    pub fn is_disk_low(&self) -> bool {
        let mut kinds = self.problems.iter().map(|problem| &problem.kind);
        kinds.any(|kind| matches!(kind, Kind::Host(HostProblem::DiskLow { .. })))
    }

    pub fn has_bad_blob(&self) -> bool {
        self.problems.iter().any(|problem| matches!(problem.kind, Kind::Blob(_)))
    }

    /// Looks for the bytes of those of `diff_ids` that were only compared with the cache. A repair
    /// needs them.
    pub fn find_copies(
        &mut self,
        containerd: &Containerd,
        settings: &Settings,
        run: &Run,
        diff_ids: BTreeSet<Digest>,
    ) -> Result<()> {
        let context = Context { containerd, settings, run, inventory: &self.inventory };
        layers::find_copies(&context, &mut self.evidence.layers, diff_ids)
    }

    pub fn into_report(mut self, run: &Run) -> Report {
        let mut collector = std::mem::take(&mut self.collector);
        report::add_totals(&mut collector, &self);
        let Self { inventory, evidence, problems, changes, .. } = self;
        drop(evidence);
        memory::release_freed();
        for problem in problems {
            report::add_problem(&mut collector, &inventory, &changes, &problem);
        }
        drop(inventory);
        memory::release_freed();
        collector.finish(run)
    }
}
