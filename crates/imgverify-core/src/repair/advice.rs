//! The steps for what a repair does not mend itself.

use std::{collections::BTreeSet, path::Path};

use super::Advice;
use crate::{
    Code, Digest, Severity,
    node::{
        containerd::{container, records::Namespace},
        scan::{Instance, Loss, Scan, Snapshot},
    },
    report::{Area, Container},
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

fn tags(users: &[&Instance]) -> String {
    let names: BTreeSet<_> = users.iter().flat_map(|instance| instance.names()).collect();
    let tagged = names.iter().any(|name| !name.contains("sha256:"));
    text::some_of(names.iter().filter(|name| !tagged || !name.contains("sha256:")), usize::MAX)
}

/// Whether the snapshot `key` is `snapshot`, or lies above it.
fn holds(
    scan: &Scan<'_>,
    namespace: &Namespace,
    snapshot: &Snapshot,
    snapshotter: &str,
    key: &str,
) -> bool {
    let wanted = snapshot.key();
    snapshotter == scan.snapshotters[snapshot.snapshotter].name
        && namespace.ancestry(snapshotter, key).any(|(key, _)| key == wanted)
}

/// Every container that has `snapshot` below it, whichever images were asked for.
pub(super) fn tenants(scan: &Scan<'_>, snapshot: &Snapshot) -> Vec<(String, Container)> {
    let namespace = &scan.records.namespaces[&snapshot.namespace];
    let above = namespace.containers.iter().filter(|record| {
        holds(scan, namespace, snapshot, &record.snapshotter, &record.snapshot_key)
    });
    above
        .map(|record| (snapshot.namespace.clone(), container::label(&snapshot.namespace, record)))
        .collect()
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
    scan: &Scan<'_>,
    what: &str,
    users: &[&Instance],
    blob: Option<Digest>,
) -> Advice {
    let (images, tried) = (
        tags(users),
        scan.spare.supply.map(|supply| format!(" or in {}", supply.describe())).unwrap_or_default(),
    );
    let mut steps = vec![
        format!(
            "get the archive that {images} came from, or pull and save that on another machine"
        ),
        "imgverify repair --against ARCHIVE --apply".into(),
    ];
    if let Some((digest, user)) = blob.zip(users.first()) {
        steps.push(format!(
            "or, with a registry in reach: {} content rm {digest}, and pull {images} again",
            scan.containerd.ctr().namespace(&user.namespace)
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
pub(super) fn unpack_again(scan: &Scan<'_>, snapshot: &Snapshot) -> Advice {
    let (namespace, snapshotter) = (
        &scan.records.namespaces[&snapshot.namespace],
        &scan.snapshotters[snapshot.snapshotter].name,
    );
    let ctr = scan.containerd.ctr().namespace(&snapshot.namespace);
    let users: Vec<_> = snapshot.users.iter().map(|index| &scan.instances[*index]).collect();
    let containers: Vec<_> =
        tenants(scan, snapshot).into_iter().map(|(_, container)| container).collect();
    let (pods, others): (Vec<_>, Vec<_>) =
        containers.iter().partition(|container| container.pod.is_some());
    let leases: Vec<_> = namespace
        .leases
        .iter()
        .filter(|[_, snapshotter, key]| holds(scan, namespace, snapshot, snapshotter, key))
        .map(|[lease, ..]| lease)
        .collect();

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
        words(users.iter().flat_map(|instance| instance.names()))
    ));
    if !scan.settings.images.is_empty() {
        steps.push("only the named images were looked at: run imgverify repair with no name to list all that hold the layer".into());
    }
    steps.push(format!("import or pull again: {}", tags(&users)));
    let why = if snapshot.lost == Some(Loss::Record) {
        "only containerd can write its records"
    } else {
        "it is read-only"
    };
    let layer = snapshot.layers.last().map(|layer| layer.diff_id.short()).unwrap_or_default();
    Advice {
        problem: format!(
            "the {snapshotter} snapshot of layer {layer} must be unpacked again, because {why}"
        ),
        steps,
    }
}

/// Advice for each error that is neither in a blob's file nor in an image's snapshot.
pub(super) fn for_the_rest(scan: &Scan<'_>) -> Vec<Advice> {
    let mut advice = Vec::new();
    for finding in scan
        .claims
        .iter()
        .map(|claim| &claim.draft.0)
        .filter(|finding| finding.severity == Severity::Error)
    {
        let planned = finding.blob.is_some_and(|blob| scan.damaged_blobs.contains_key(&blob))
            || (finding.layer.is_some() && finding.code.area() == Area::Snapshot);
        let steps = match finding.code {
            _ if planned => continue,
            Code::MetadataCorrupt => start_afresh(scan),
            _ => finding.fix.iter().cloned().collect(),
        };
        let cause = finding.cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
        advice.push(Advice { problem: format!("{}{cause}", finding.message), steps });
    }
    advice
}

fn start_afresh(scan: &Scan<'_>) -> Vec<String> {
    let root = &scan.containerd.root;
    let outside = scan
        .snapshotters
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
    let images = tags(&scan.instances.iter().collect::<Vec<_>>());
    steps.push(format!(
        "import or pull every image again{}",
        if images.is_empty() { images } else { format!(", among them {images}") }
    ));
    steps
}
