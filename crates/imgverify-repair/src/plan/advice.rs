//! The steps for what a repair does not mend itself. A step that can lose data says so.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::PathBuf,
};

use imgverify_core::{
    checks::{
        databases::findings::StoreProblem, problem::Kind, snapshots::findings::SnapshotProblem,
        starts::findings::StartProblem,
    },
    containerd::{Containerd, ctr::docker},
    evidence::files::{Files, Loss},
    inventory::{ImageId, Inventory, SnapshotId},
    invocation::Invocation,
    scan::Scan,
    settings::Settings,
};
use imgverify_engine::{
    Digest, Severity,
    oci::image::Blob,
    report::{Container, Draft, command::Command, repair::Advice, text},
};

use super::{by_hand, dependents::Dependents, work::SnapshotJob};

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
    if job.name.namespace != docker::NAMESPACE {
        let step = format!(
            "stop those containers first; or add --force, and create them again afterwards: {}",
            Invocation::of(settings).apply()
        );
        return Advice::new(problem, vec![step]);
    }
    let names: Vec<_> =
        running.iter().filter_map(|own| own.name.as_ref().or(own.id.as_ref())).collect();
    let steps = vec![
        format!(
            "a container that was run with --rm loses its own files when it stops: {}",
            Command::new("docker stop").args(&names)
        ),
        Invocation::of(settings).apply().to_string(),
        Command::new("docker start").args(&names).to_string(),
    ];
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
    /// k3s's or rke2's list of the archives that it has imported, as the host sees it, if there is one.
    import_cache: Option<PathBuf>,
}

impl<'a> Advisor<'a> {
    pub(crate) fn new(
        containerd: &'a Containerd,
        scan: &'a Scan,
        dependents: &'a Dependents<'a>,
    ) -> Self {
        Self {
            containerd,
            scan,
            inventory: &scan.inventory,
            dependents,
            import_cache: import_cache(containerd),
        }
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
            invocation.with_source(&invocation.apply()),
        ];
        Advice::new(problem, steps)
    }

    /// containerd unpacks a layer again only once nothing holds its snapshot.
    pub(crate) fn unpack_again(&self, id: SnapshotId) -> Advice {
        let is_of_records =
            matches!(self.scan.evidence.files[id].loss(), Some(Loss::Record | Loss::Parent));
        if is_of_records || self.inventory.has_lost_records() {
            return self.lost_records();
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
        let is_of_docker = snapshot.namespace == docker::NAMESPACE;
        let mut steps =
            if is_of_docker { self.release_with_docker(id) } else { self.release_with_ctr(id) };
        if snapshot.images.is_empty() {
            return steps;
        }
        let remove = if is_of_docker {
            let names = by_hand::docker_names(self.inventory, &snapshot.images);
            Command::new("docker image rm").args(names)
        } else {
            let ctr = self.inventory.runtime.ctr.namespace(&snapshot.namespace);
            ctr.literal("images rm --sync").args(self.names(&snapshot.images))
        };
        let label = format!("{}-{}", snapshot.namespace, &snapshot.chain_id.hex()[..12]);
        let saved = self.saved(&snapshot.images, &label);
        steps.push(saved.save.and(remove).and(saved.load).to_string());
        steps
    }

    fn saved(&self, images: &[ImageId], label: &str) -> by_hand::Saved {
        let root = self.containerd.on_host(&self.inventory.runtime.root);
        by_hand::saved(self.inventory, images, &root, label)
    }

    fn lost_records(&self) -> Advice {
        let problem = "the store has lost records, so any import, pull or removal can make containerd delete layers that are still needed; these steps start a new store, and delete nothing";
        Advice::new(problem.into(), self.start_afresh())
    }

    fn release_with_ctr(&self, id: SnapshotId) -> Vec<String> {
        let snapshot = &self.inventory.snapshots[id];
        let ctr = |verb| self.inventory.runtime.ctr.namespace(&snapshot.namespace).literal(verb);
        let (pods, others): (Vec<_>, Vec<_>) = self
            .dependents
            .containers(id)
            .into_iter()
            .partition(|container| container.pod.is_some());
        let mut steps = Vec::new();
        if !pods.is_empty() {
            steps.push(format!(
                "keep these off the node until `{}` drops them, which deletes their emptyDir volumes and what they wrote outside volumes: {}",
                ctr("containers ls"),
                text::some_of(pods, usize::MAX)
            ));
        }
        let others: BTreeSet<_> = others.into_iter().filter_map(|container| container.id).collect();
        if !others.is_empty() {
            steps.push(format!(
                "stop these, and copy what you need from them, as this deletes what they wrote outside volumes: {}",
                ctr("containers rm").args(others)
            ));
        }
        let leases = BTreeSet::from_iter(self.dependents.leases(id));
        if !leases.is_empty() {
            steps.push(format!(
                "this deletes whatever only these leases keep, such as a build's or a container's files: {}",
                ctr("leases rm").args(leases)
            ));
        }
        steps
    }

    /// A stopped container of Docker's has no record in containerd, only a lease with its id.
    fn release_with_docker(&self, id: SnapshotId) -> Vec<String> {
        // Each by its id, with the name that `docker ps` shows.
        let mut containers = BTreeMap::new();
        for container in self.dependents.containers(id) {
            if let Some(id) = container.id {
                containers.insert(id.clone(), container.name.unwrap_or(id));
            }
        }
        let mut has_other_leases = false;
        for lease in self.dependents.leases(id) {
            match docker::container_of(lease) {
                Some(container) => {
                    containers.entry(container.into()).or_insert_with(|| container.into());
                }
                None => has_other_leases = true,
            }
        }
        let mut steps = Vec::new();
        if !containers.is_empty() {
            steps.push(docker::removal(containers.values().map(String::as_str)));
        }
        if has_other_leases {
            steps.push("this deletes the build cache: docker builder prune --all --force".into());
        }
        steps
    }

    /// Advice for each error that is neither in a blob's file nor in an image's snapshot.
    pub(crate) fn for_the_rest(&self) -> Vec<Advice> {
        let mut advice = Vec::new();
        for problem in &self.scan.problems {
            if self.is_planned(&problem.kind) {
                continue;
            }
            let Some(Draft(finding)) = problem.kind.word(self.inventory) else { continue };
            if problem.kind.follows_from_lost_records(self.inventory) {
                if self.has_whole_databases() {
                    advice.push(self.lost_records());
                }
                continue;
            }
            if finding.severity != Severity::Error {
                continue;
            }
            let steps = match problem.kind {
                Kind::Store(StoreProblem::Database(_)) => self.start_afresh(),
                _ => finding.fix.into_iter().collect(),
            };
            let problem = match finding.cause {
                Some(cause) => format!("{} ({cause})", finding.message),
                None => finding.message,
            };
            advice.push(Advice::new(problem, steps));
        }
        advice
    }

    /// If not, the advice for the damaged one has the steps.
    fn has_whole_databases(&self) -> bool {
        let mut backends = self.inventory.records.backends.values();
        self.inventory.has_whole_records() && backends.all(|own| own.health.is_whole())
    }

    /// Whether the plan has steps or advice of its own for it.
    fn is_planned(&self, kind: &Kind) -> bool {
        match kind {
            Kind::Blob(problem) => problem.fault.is_file_damage(),
            Kind::Snapshot(id, SnapshotProblem::Unreadable { .. }) => {
                matches!(self.scan.evidence.files[*id], Files::Unreadable { .. })
            }
            Kind::Snapshot(_, SnapshotProblem::Lost(_))
            | Kind::Differences(..)
            | Kind::Start(StartProblem::Damage { .. }) => true,
            _ => false,
        }
    }

    fn start_afresh(&self) -> Vec<String> {
        let service = &self.inventory.runtime.service;
        let savable = by_hand::savable(self.scan);
        let saved: Vec<_> =
            savable.iter().map(|(namespace, images)| self.saved(images, namespace)).collect();
        let mut steps: Vec<_> = saved.iter().map(|saved| saved.save.to_string()).collect();
        steps.push(service.stop());
        let moves = by_hand::set_aside(self.inventory, |path| self.containerd.on_host(path));
        steps.extend(moves.iter().map(Command::to_string));
        steps.extend(self.forget_imports());
        if self.inventory.containers.values().iter().any(|container| container.is_running) {
            steps.push("end the containers that still run, as containerd will not know them; a reboot does that".into());
        }
        steps.push(service.start());
        steps.extend(saved.iter().map(|saved| saved.load.to_string()));

        let mut others = Vec::from_iter(self.inventory.images.ids());
        others.retain(|id| !savable.values().any(|images| images.contains(id)));
        let among = if others.is_empty() {
            String::new()
        } else {
            format!(", such as {}", self.tags(&others))
        };
        steps.push(format!(
            "import or pull each image that is still missing{among}; until then, keep each folder damaged.XXXXXX, which holds the old store"
        ));
        steps
    }

    fn forget_imports(&self) -> Option<String> {
        let empty = Command::new("truncate -s 0").path(self.import_cache.as_ref()?);
        Some(format!(
            "a restart does not import the archives that .cache.json lists, so empty it first: {empty}"
        ))
    }

    fn names(&self, images: &[ImageId]) -> BTreeSet<String> {
        images.iter().flat_map(|id| self.inventory.images[*id].names()).collect()
    }

    /// The names by which a person knows `images`.
    fn tags(&self, images: &[ImageId]) -> String {
        let mut names = self.names(images);
        if names.is_empty() {
            return "the image whose import was cut off".into();
        }
        if names.iter().any(|name| !name.contains("sha256:")) {
            names.retain(|name| !name.contains("sha256:"));
        }
        text::some_of(names, NAMED)
    }
}

fn import_cache(containerd: &Containerd) -> Option<PathBuf> {
    let file = containerd.layout?.images_folder(&containerd.root)?.join(".cache.json");
    file.symlink_metadata().ok()?;
    Some(containerd.on_host(&file))
}
