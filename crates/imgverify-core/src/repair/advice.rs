//! The steps for what a repair does not mend itself. A step that can lose data says so.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use super::{dependents::Dependents, outcome::Advice, work::SnapshotJob};
use crate::{
    Digest, Severity,
    command::Command,
    image::Blob,
    node::{
        containerd::{Containerd, ctr::docker},
        evidence::files::Files,
        inventory::{ImageId, Inventory, SnapshotId},
        problem::{Kind, SnapshotProblem, StartProblem, StoreProblem},
        scan::Scan,
    },
    report::{Container, Draft},
    text,
};

/// How many images or containers a sentence names. A command names them all.
const NAMED: usize = 20;

pub(super) fn without_repeats(mut advice: Vec<Advice>) -> Vec<Advice> {
    let mut seen = HashSet::new();
    advice.retain(|advice| seen.insert(advice.clone()));
    advice
}

pub(super) fn in_use(job: &SnapshotJob, running: &[Container]) -> Advice {
    let problem = format!(
        "the snapshot of layer {} is left alone, because it is under {}",
        job.layer.short(),
        text::some_of(running, NAMED)
    );
    if job.name.namespace != docker::NAMESPACE {
        let step = "stop those containers and repair again; or repair with --force, and then create them again";
        return Advice { problem, steps: vec![step.into()] };
    }
    let names: Vec<_> =
        running.iter().filter_map(|own| own.name.as_ref().or(own.id.as_ref())).collect();
    let steps = vec![
        format!(
            "a container that was run with --rm loses its own files when it stops: {}",
            Command::new("docker stop").args(&names)
        ),
        "imgverify repair --apply".into(),
        Command::new("docker start").args(&names).to_string(),
    ];
    Advice { problem, steps }
}

pub(super) fn not_permitted(locations: &[String]) -> Advice {
    Advice {
        problem: format!(
            "{} could not be changed: the operation is not permitted",
            text::some_of(locations, NAMED)
        ),
        steps: vec![
            "if lsattr shows i or a on it or on its folder, clear that with chattr; otherwise become root".into(),
            "imgverify repair --apply".into(),
        ],
    }
}

pub(super) fn unknown_owners(layer: Digest) -> Advice {
    Advice {
        problem: format!(
            "the snapshot of layer {} has owners whose ids outside the daemon's user namespace are not known",
            layer.short()
        ),
        steps: vec![
            "start the daemon and repair again, or run the repair under rootlesskit as its user"
                .into(),
        ],
    }
}

/// Gives the advice that depends on the node.
pub(super) struct Advisor<'a> {
    scan: &'a Scan,
    inventory: &'a Inventory,
    dependents: &'a Dependents<'a>,
    /// k3s's or rke2's list of the archives that it has imported, as the host sees it, if there is one.
    import_cache: Option<PathBuf>,
}

impl<'a> Advisor<'a> {
    pub(super) fn new(
        containerd: &Containerd,
        scan: &'a Scan,
        dependents: &'a Dependents<'a>,
    ) -> Self {
        Self {
            scan,
            inventory: &scan.inventory,
            dependents,
            import_cache: import_cache(containerd),
        }
    }

    pub(super) fn no_blob(&self, blob: &Blob, images: &[ImageId]) -> Advice {
        let mut advice = self.no_source(&format!("{} {}", blob.noun, blob.digest.short()), images);
        if let Some(image) = images.first().map(|id| &self.inventory.images[*id])
            && image.namespace != docker::NAMESPACE
        {
            let ctr = self.inventory.runtime.ctr.namespace(&image.namespace);
            let remove = ctr.literal("content rm").arg(blob.digest.to_string());
            let tags = self.tags(images);
            advice
                .steps
                .push(format!("or, with a registry in reach: {remove}, and pull {tags} again"));
        }
        advice
    }

    pub(super) fn no_layers(&self, layers: &[Digest], images: &[ImageId]) -> Advice {
        let names = text::some_of(layers.iter().map(|layer| layer.short()), 3);
        self.no_source(&format!("the snapshot of layer {names}"), images)
    }

    fn no_source(&self, what: &str, images: &[ImageId]) -> Advice {
        let mut problem =
            format!("{what} cannot be mended: there is no good copy of its bytes on this node");
        for source in &self.inventory.scope.sources {
            problem += &format!(" or in {source}");
        }
        let tags = self.tags(images);
        let steps = vec![
            format!("get the archive that {tags} came from, or pull and save that on another machine"),
            "imgverify repair --against ARCHIVE --apply; or, if this node can pull it, imgverify repair --fetch --apply".into(),
        ];
        Advice { problem, steps }
    }

    /// containerd unpacks a layer again only once nothing holds its snapshot.
    pub(super) fn unpack_again(&self, id: SnapshotId) -> Advice {
        let snapshot = &self.inventory.snapshots[id];
        let mut steps = if snapshot.namespace == docker::NAMESPACE {
            self.release_with_docker(id)
        } else {
            self.release_with_ctr(id)
        };
        if self.inventory.scope.some_images {
            steps.push("only the named images were looked at: run imgverify repair with no name to list all that hold the layer".into());
        }
        steps.extend(self.forget_imports());
        if !snapshot.images.is_empty() {
            steps.push(format!("import or pull again: {}", self.tags(&snapshot.images)));
        }
        let why = match self.scan.evidence.files[id] {
            Files::Lost(_) => "only containerd can write its records",
            _ => "it is read-only",
        };
        let problem = format!(
            "the {} snapshot of layer {} must be unpacked again, because {why}; these steps delete its images, so be sure that they can be had again",
            self.inventory.snapshotter_of(id).name,
            snapshot.diff_id.short()
        );
        Advice { problem, steps }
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
                "stop these; removing them deletes what they wrote outside volumes: {}",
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
        let names = self.names(&snapshot.images);
        if !names.is_empty() {
            steps.push(ctr("images rm --sync").args(names).to_string());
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
        let mut images = BTreeSet::new();
        for image in &self.inventory.snapshots[id].images {
            for record in &self.inventory.images[*image].records {
                // Docker's name for an image with no tag is not one that its commands take.
                images.insert(record.name.strip_prefix("moby-dangling@").unwrap_or(&record.name));
            }
        }
        if !images.is_empty() {
            steps.push(Command::new("docker image rm").args(images).to_string());
        }
        steps
    }

    /// Advice for each error that is neither in a blob's file nor in an image's snapshot.
    pub(super) fn for_the_rest(&self) -> Vec<Advice> {
        let mut advice = Vec::new();
        for problem in &self.scan.problems {
            if self.is_planned(&problem.kind) {
                continue;
            }
            let Some(Draft(finding)) = problem.kind.word(self.inventory) else { continue };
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
            advice.push(Advice { problem, steps });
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
            | Kind::Differences(..)
            | Kind::Start(StartProblem::Damage { .. }) => true,
            _ => false,
        }
    }

    fn start_afresh(&self) -> Vec<String> {
        let root = &self.inventory.runtime.root;
        let mut folders = vec![root];
        for snapshotter in self.inventory.snapshotters.values() {
            folders.extend(snapshotter.root.iter().filter(|folder| !folder.starts_with(root)));
        }
        let mut steps = vec![
            "stop containerd and every container; all of them will be created again, without what they wrote outside volumes".to_owned(),
        ];
        for folder in folders {
            // This drops a slash at the end.
            let folder = folder.components().as_path();
            let mut aside = folder.as_os_str().to_owned();
            aside.push(".damaged");
            steps.push(Command::new("mv").path(folder).path(aside).to_string());
        }
        steps.extend(self.forget_imports());
        steps.push("start containerd".into());
        let images = Vec::from_iter(self.inventory.images.ids());
        if images.is_empty() {
            steps.push("import or pull every image again".into());
        } else {
            steps.push(format!(
                "import or pull every image again, among them {}",
                self.tags(&images)
            ));
        }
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
    match file.strip_prefix(&containerd.host.0) {
        Ok(inside) => Some(Path::new("/").join(inside)),
        Err(_) => Some(file),
    }
}
