//! The steps for what a repair does not mend itself.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use super::outcome::Advice;
use crate::{
    Digest, Severity,
    node::{
        containerd::{container, records::ContainerRecord},
        inventory::{ImageId, Inventory, SnapshotId},
        problem::{Kind, SnapshotProblem, StartProblem, StoreProblem},
        scan::Scan,
    },
    report::{Container, Draft},
    text,
};

fn words(items: impl IntoIterator<Item = impl ToString>) -> String {
    items
        .into_iter()
        .map(text::shell)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect::<Vec<_>>()
        .join(" ")
}

fn tags(inventory: &Inventory, images: &[ImageId]) -> String {
    let mut names: BTreeSet<_> =
        images.iter().flat_map(|id| inventory.images[*id].names()).collect();
    if names.iter().any(|name| !name.contains("sha256:")) {
        names.retain(|name| !name.contains("sha256:"));
    }
    text::some_of(names, usize::MAX)
}

/// What holds each snapshot besides images, whichever images or pods were asked for.
pub(super) struct Dependents<'a> {
    inventory: &'a Inventory,
    containers: HashMap<SnapshotId, Vec<&'a ContainerRecord>>,
    leases: HashMap<SnapshotId, Vec<&'a str>>,
}

impl<'a> Dependents<'a> {
    pub(super) fn new(inventory: &'a Inventory) -> Self {
        let mut ids = HashMap::new();
        for (id, snapshot) in inventory.snapshots.iter() {
            let snapshotter = &*inventory.snapshotter_of(id).name;
            ids.insert((&*snapshot.namespace, snapshotter, snapshot.chain_id), id);
        }
        let mut dependents = Self { inventory, containers: HashMap::new(), leases: HashMap::new() };
        for (name, namespace) in &inventory.records.namespaces {
            let at_or_below = |snapshotter: &'a str, key: &'a str| {
                let chain = namespace.ancestry(snapshotter, key);
                let id = |(key, _): (&str, _)| ids.get(&(&**name, snapshotter, key.parse().ok()?));
                chain.filter_map(id).copied().collect::<Vec<_>>()
            };
            for record in &namespace.containers {
                let Some((snapshotter, key)) = namespace.snapshot_of(record) else { continue };
                for id in at_or_below(snapshotter, key) {
                    dependents.containers.entry(id).or_default().push(record);
                }
            }
            for [lease, snapshotter, key] in &namespace.leases {
                for id in at_or_below(snapshotter, key) {
                    dependents.leases.entry(id).or_default().push(lease);
                }
            }
        }
        dependents
    }

    /// Every container that has the snapshot below it, with its containerd namespace.
    pub(super) fn containers(&self, id: SnapshotId) -> Vec<(String, Container)> {
        let namespace = &self.inventory.snapshots[id].namespace;
        let records = self.containers.get(&id).into_iter().flatten();
        records.map(|record| (namespace.clone(), container::label(namespace, record))).collect()
    }
}

pub(super) fn in_use(layer: Digest, running: &[Container]) -> Advice {
    Advice {
        problem: format!("the snapshot of layer {} is left alone, because it is under {}", layer.short(), text::some_of(running, usize::MAX)),
        steps: vec!["stop those containers and repair again; or repair with --force, and then create them again".into()],
    }
}

pub(super) fn not_permitted(location: &Path) -> Advice {
    Advice {
        problem: format!("{} could not be changed: the operation is not permitted", location.display()),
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

/// `blob` is given if it is the blob itself that has no good copy.
pub(super) fn no_source(
    inventory: &Inventory,
    what: &str,
    users: &[ImageId],
    blob: Option<Digest>,
) -> Advice {
    let images = tags(inventory, users);
    let tried: String = inventory.scope.sources.iter().map(|own| format!(" or in {own}")).collect();
    let mut steps = vec![
        format!(
            "get the archive that {images} came from, or pull and save that on another machine"
        ),
        "imgverify repair --against ARCHIVE --apply".into(),
    ];
    if let Some((digest, user)) = blob.zip(users.first()) {
        steps.push(format!(
            "or, with a registry in reach: {} content rm {digest}, and pull {images} again",
            inventory.runtime.ctr.namespace(&inventory.images[*user].namespace)
        ));
    }
    Advice {
        problem: format!(
            "{what} cannot be mended: there is no good copy of its bytes on this node{tried}"
        ),
        steps,
    }
}

/// containerd unpacks a layer again only once nothing holds its snapshot.
pub(super) fn unpack_again(scan: &Scan, dependents: &Dependents<'_>, id: SnapshotId) -> Advice {
    let inventory = &scan.inventory;
    let (snapshot, snapshotter) = (&inventory.snapshots[id], &inventory.snapshotter_of(id).name);
    let ctr = inventory.runtime.ctr.namespace(&snapshot.namespace);
    let containers: Vec<_> =
        dependents.containers(id).into_iter().map(|(_, container)| container).collect();
    let (pods, others): (Vec<_>, Vec<_>) =
        containers.iter().partition(|container| container.pod.is_some());
    let leases = dependents.leases.get(&id).cloned().unwrap_or_default();

    let mut steps = Vec::new();
    if !pods.is_empty() {
        steps.push(format!(
            "keep these off the node until `{ctr} containers ls` drops them: {}",
            text::some_of(pods, usize::MAX)
        ));
    }
    if !others.is_empty() {
        steps.push(format!(
            "stop these, then: {ctr} containers rm {}",
            words(others.iter().filter_map(|container| container.id.as_ref()))
        ));
    }
    if !leases.is_empty() {
        steps.push(format!("{ctr} leases rm {}", words(leases)));
    }
    steps.push(format!(
        "{ctr} images rm --sync {}",
        words(snapshot.images.iter().flat_map(|id| inventory.images[*id].names()))
    ));
    if inventory.scope.some_images {
        steps.push("only the named images were looked at: run imgverify repair with no name to list all that hold the layer".into());
    }
    steps.push(format!("import or pull again: {}", tags(inventory, &snapshot.images)));
    let why = if scan.evidence.files[id].loss().is_some() {
        "only containerd can write its records"
    } else {
        "it is read-only"
    };
    let layer = snapshot.diff_id.short();
    Advice {
        problem: format!(
            "the {snapshotter} snapshot of layer {layer} must be unpacked again, because {why}"
        ),
        steps,
    }
}

/// Advice for each error that is neither in a blob's file nor in an image's snapshot.
pub(super) fn for_the_rest(scan: &Scan) -> Vec<Advice> {
    let mut advice = Vec::new();
    for problem in scan.problems.iter().filter(|problem| !is_planned(&problem.kind)) {
        let Some(Draft(finding)) = problem.kind.word(&scan.inventory) else { continue };
        if finding.severity != Severity::Error {
            continue;
        }
        let steps = match problem.kind {
            Kind::Store(StoreProblem::Database(_)) => start_afresh(&scan.inventory),
            _ => finding.fix.into_iter().collect(),
        };
        let cause = finding.cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
        advice.push(Advice { problem: format!("{}{cause}", finding.message), steps });
    }
    advice
}

/// Whether the plan has steps or advice of its own for it.
fn is_planned(kind: &Kind) -> bool {
    match kind {
        Kind::Blob(problem) => problem.fault.is_file_damage(),
        Kind::Snapshot(_, SnapshotProblem::Lost(_))
        | Kind::Differences(..)
        | Kind::Start(StartProblem::Damage { .. }) => true,
        _ => false,
    }
}

fn start_afresh(inventory: &Inventory) -> Vec<String> {
    let root = &inventory.runtime.root;
    let outside = inventory
        .snapshotters
        .values()
        .iter()
        .filter_map(|snapshotter| snapshotter.root.as_ref())
        .filter(|folder| !folder.starts_with(root));
    let mut steps =
        vec!["stop containerd and every container; all of them will be created again".to_owned()];
    steps.extend([root].into_iter().chain(outside).map(|folder| {
        format!(
            "mv {0} {0}.damaged",
            text::shell(folder.display().to_string().trim_end_matches('/'))
        )
    }));
    steps.push("start containerd".into());
    let images = tags(inventory, &Vec::from_iter(inventory.images.ids()));
    steps.push(format!(
        "import or pull every image again{}",
        if images.is_empty() { images } else { format!(", among them {images}") }
    ));
    steps
}
