//! The steps for what a repair does not mend itself. A step that can lose data says so.

use std::collections::{BTreeSet, HashSet};

use imgverify_core::{
    checks::{
        databases::findings::StoreProblem, problem::Kind, snapshots::findings::SnapshotProblem,
        starts::findings::StartProblem,
    },
    containerd::{Containerd, commands},
    evidence::files::{Files, Loss},
    inventory::{ImageId, Inventory, SnapshotId},
    invocation::Invocation,
    scan::Scan,
    settings::Settings,
};
use imgverify_engine::{
    Digest,
    oci::image::Blob,
    report::{Container, repair::Advice, text},
};

use super::{accepted::Accepted, by_hand, dependents::Dependents, work::SnapshotJob};
use crate::apply::in_use;

/// How many images or containers a sentence names. A command names them all.
const NAMED: usize = 20;

pub(crate) fn without_repeats(mut advice: Vec<Advice>) -> Vec<Advice> {
    let mut seen = HashSet::new();
    advice.retain(|advice| seen.insert(advice.clone()));
    advice
}

pub(crate) fn in_use(settings: &Settings, job: &SnapshotJob, running: &[Container]) -> Advice {
    let problem = format!(
        "the snapshot of layer {} is left alone, because it is under {}",
        job.layer.short(),
        text::some_of(running, NAMED)
    );
    let apply = Invocation::of(settings).apply();
    let steps = commands::while_stopped(&job.site.namespace, running, &apply).unwrap_or_else(|| {
        vec![format!("stop those containers first; or add --force, and create them again afterwards: {apply}")]
    });
    Advice::new(problem, steps)
}

pub(crate) fn not_permitted(settings: &Settings, locations: &[String]) -> Advice {
    Advice::new(format!(
            "{} could not be changed: the operation is not permitted",
            text::some_of(locations, NAMED)
        ), vec![
            "if lsattr shows i or a on it or on its folder, clear that with chattr; otherwise become root".into(),
            Invocation::of(settings).apply().to_string(),
        ])
}

pub(crate) fn unknown_owners(layer: Digest) -> Advice {
    Advice::new(
        format!(
            "the snapshot of layer {} has owners whose ids outside the daemon's user namespace are not known",
            layer.short()
        ),
        vec![
            "start the daemon and repair again, or run the repair under rootlesskit as its user"
                .into(),
        ],
    )
}

/// Gives the advice that depends on the node.
pub(crate) struct Advisor<'a> {
    containerd: &'a Containerd,
    scan: &'a Scan,
    inventory: &'a Inventory,
    dependents: &'a Dependents<'a>,
}

impl<'a> Advisor<'a> {
    pub(crate) fn new(
        containerd: &'a Containerd,
        scan: &'a Scan,
        dependents: &'a Dependents<'a>,
    ) -> Self {
        Self { containerd, scan, inventory: &scan.inventory, dependents }
    }

    pub(crate) fn no_blob(&self, blob: &Blob, images: &[ImageId]) -> Advice {
        self.no_source(&blob.to_string(), images)
    }

    pub(crate) fn no_layers(&self, layers: &[Digest], images: &[ImageId]) -> Advice {
        let names = text::some_of(layers.iter().map(|layer| layer.short()), 3);
        self.no_source(&format!("the snapshot of layer {names}"), images)
    }

    fn no_source(&self, what: &str, images: &[ImageId]) -> Advice {
        let mut problem =
            format!("{what} cannot be mended: there is no good copy of its bytes on this node");
        for source in &self.inventory.scope.sources {
            problem += &format!(" or in {source}");
        }
        let (tags, invocation) = (self.tags(images), &self.inventory.runtime.invocation);
        let steps = vec![
            format!(
                "get the archive that {tags} came from, or pull and save that on another machine"
            ),
            invocation.with_source(Invocation::apply),
        ];
        Advice::new(problem, steps)
    }

    /// containerd unpacks a layer again only once nothing holds its snapshot.
    pub(crate) fn unpack_again(&self, id: SnapshotId) -> Advice {
        // The databases have changed since the scan found them in step.
        if matches!(self.scan.evidence.files[id].loss(), Some(Loss::Record | Loss::Parent)) {
            let again = self.inventory.runtime.invocation.plan().to_string();
            return Advice::new(
                "a snapshot has lost its record during this run".into(),
                vec![again],
            );
        }
        let (snapshot, runtime) = (&self.inventory.snapshots[id], &self.inventory.runtime);
        let problem = format!(
            "the {} snapshot of layer {} must be unpacked again, because it is read-only",
            self.inventory.snapshotter_of(id).name,
            snapshot.diff_id.short()
        );
        let (mut lacking, again) = (snapshot.images.clone(), runtime.invocation.plan());
        lacking.retain(|image| !by_hand::can_be_saved(self.scan, *image));
        let steps = if self.inventory.scope.some_images {
            vec![format!("other images may hold it too, so plan for all of them: {again}")]
        } else if !runtime.is_running {
            vec![runtime.service.start(), "plan again, with the daemon running".into()]
        } else if !lacking.is_empty() {
            let tags = self.tags(&lacking);
            vec![
                format!(
                    "this may be the last copy of {tags}, so remove nothing yet; first bring all the layers back with ctr content fetch, or with ctr images import --no-unpack"
                ),
                again.to_string(),
            ]
        } else {
            self.replace_images(id)
        };
        Advice::new(problem, steps)
    }

    /// Removes all that holds a snapshot, and brings its images back from a copy.
    fn replace_images(&self, id: SnapshotId) -> Vec<String> {
        let snapshot = &self.inventory.snapshots[id];
        let containers = in_use::copies(&self.dependents.containers(id));
        let leases = self.dependents.leases(id);
        let mut steps = commands::release(self.inventory, &snapshot.namespace, containers, leases);
        if snapshot.images.is_empty() {
            return steps;
        }
        let remove = commands::remove_images(self.inventory, &snapshot.namespace, &snapshot.images);
        let label = format!("{}-{}", snapshot.namespace, &snapshot.chain_id.hex()[..12]);
        let saved = self.saved(&snapshot.images, &label);
        steps.push(saved.save.and(remove).and(saved.load).to_string());
        steps
    }

    fn saved(&self, images: &[ImageId], label: &str) -> by_hand::Saved {
        let root = self.containerd.on_host(&self.inventory.runtime.root);
        by_hand::saved(self.inventory, images, &root, label)
    }

    /// Advice for each error that is neither in a blob's file nor in an image's snapshot.
    pub(super) fn for_the_rest(&self, accepted: &Accepted<'_>) -> Vec<Advice> {
        let mut advice = Vec::new();
        for problem in &self.scan.problems {
            if self.is_planned(&problem.kind) {
                continue;
            }
            let Some((code, own)) = problem.kind.advice(self.inventory) else { continue };
            if accepted.for_all(code, &problem.images(self.inventory)) {
                continue;
            }
            advice.push(own);
        }
        advice
    }

    /// Whether the plan has steps or advice of its own for it.
    fn is_planned(&self, kind: &Kind) -> bool {
        match kind {
            Kind::Blob(problem) => problem.fault.is_file_damage(),
            Kind::Snapshot(id, SnapshotProblem::Unreadable { .. }) => {
                matches!(self.scan.evidence.files[*id], Files::Unreadable { .. })
            }
            Kind::Snapshot(_, SnapshotProblem::Lost(_))
            | Kind::Store(StoreProblem::Faulty(_) | StoreProblem::BadState(_))
            | Kind::Differences(..)
            | Kind::Start(StartProblem::Damage { .. }) => true,
            _ => false,
        }
    }

    /// The names by which a person knows `images`.
    fn tags(&self, images: &[ImageId]) -> String {
        let mut names: BTreeSet<_> =
            images.iter().flat_map(|id| self.inventory.images[*id].names()).collect();
        if names.is_empty() {
            return "the image whose import was cut off".into();
        }
        if names.iter().any(|name| !name.contains("sha256:")) {
            names.retain(|name| !name.contains("sha256:"));
        }
        text::some_of(names, NAMED)
    }
}
