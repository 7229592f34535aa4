//! Verifies the blobs and snapshots that an import would take over as they are. containerd reads
//! neither again, so no import heals them.
//!
//! Each incoming image is cut down to what the node has of it. The usual checks then run on those.

use std::collections::HashSet;

use imgverify_engine::{
    Digest, Result, Run,
    oci::image::{self, Blob},
    report::collector::Collector,
    source::{Incoming, IncomingImage},
};

use super::{Site, estimate};
use crate::{
    checks::{
        self,
        problem::{Kind, Problem, Subject},
        starts::{findings::StartProblem, read::lockout_on_layers},
    },
    containerd::{Containerd, content, inventory},
    evidence::{self, Context, Evidence, batches::Batches},
    inventory::{BlobFault, Image, Inventory, Table, link, records::BlobRecord},
    invocation::Invocation,
    scan::{confirm::RecordChanges, report},
    settings::Settings,
};

pub(super) fn check(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    site: Site,
    incoming: &Incoming,
    collector: &mut Collector,
) -> Result<()> {
    let inventory = narrow(containerd, settings, site, incoming);
    let context = Context { containerd, settings, run, inventory: &inventory };
    let evidence = evidence::gather(&context, &mut Batches::to_the_end(), &|_| {})?;
    let mut problems = checks::run_on_stored(&inventory, &evidence);
    // An import writes a blob that has no file.
    problems.retain(|own| !matches!(&own.kind, Kind::Blob(blob) if blob.fault == BlobFault::Gone));
    confirm(containerd, &inventory, &mut problems)?;
    problems.extend(lockouts(&inventory, &evidence, incoming));

    collector.totals.snapshots = Some(inventory.snapshots.values().len() as u64);
    for problem in &problems {
        report::add_problem(collector, &inventory, &RecordChanges::default(), problem);
    }
    Ok(())
}

/// The node, with one image for each incoming one in place of its own.
fn narrow(
    containerd: &Containerd,
    settings: &Settings,
    site: Site,
    incoming: &Incoming,
) -> Inventory {
    let files: HashSet<_> = content::files(&containerd.root).into_iter().collect();
    let reused = |own| reused(&site, incoming, own, &files);
    let images: Vec<_> = incoming.images.iter().map(reused).collect();

    let Inventory { mut scope, mut runtime, read_at, mut records, snapshotters, .. } =
        site.inventory;
    // containerd takes over a file that is in place, also one that this namespace has no record of.
    let recorded = &mut records.namespaces.entry(site.namespace).or_default().content;
    for blob in images.iter().flat_map(|image| image.content.blobs()) {
        if files.contains(&blob.digest) {
            recorded.entry(blob.digest).or_insert(BlobRecord { size: blob.size, diff_id: None });
        }
    }
    scope.some_images = true;
    scope.snapshotter = None;
    scope.sources = settings.against.iter().map(|source| source.describe()).collect();
    runtime.invocation = Invocation::of(settings);
    let mut inventory =
        Inventory { scope, runtime, read_at, records, snapshotters, ..Inventory::default() };
    link::add_images(&mut inventory, images);
    inventory
}

/// The layers of `own` that have a snapshot, and its other blobs that are among `files`.
fn reused(site: &Site, incoming: &Incoming, own: &IncomingImage, files: &HashSet<Digest>) -> Image {
    let whole = &own.image;
    let unpacked =
        whole.layers.iter().take_while(|layer| site.has_snapshot(layer.chain_id)).count();
    let mut opaque: Vec<Blob> = whole.documents.clone();
    opaque.extend(whole.blobs().skip(unpacked));
    opaque.extend(whole.blobs().filter_map(|blob| estimate::substitute(site, incoming, own, blob)));
    opaque.retain(|blob| files.contains(&blob.digest));
    let content = image::Image {
        config: None,
        layers: whole.layers[..unpacked].to_vec(),
        opaque,
        documents: Vec::new(),
        ..whole.clone()
    };
    Image {
        namespace: site.namespace.clone(),
        records: Vec::new(),
        content,
        bad_documents: Vec::new(),
        chains: Table::default(),
        containers: Vec::new(),
    }
}

/// Withdraws the problems of the snapshots that containerd has removed meanwhile.
fn confirm(
    containerd: &Containerd,
    inventory: &Inventory,
    problems: &mut Vec<Problem>,
) -> Result<()> {
    if problems.is_empty() || inventory.is_inferred() {
        return Ok(());
    }
    let now = inventory::fresh_records(containerd, inventory)?;
    problems.retain(|problem| {
        let Subject::Snapshot(id) = problem.subject else { return true };
        let (snapshot, name) = (&inventory.snapshots[id], &inventory.snapshotter_of(id).name);
        let namespace = now.namespaces.get(&snapshot.namespace);
        let record = namespace.and_then(|own| own.snapshot(name, &snapshot.chain_id.to_string()));
        record == Some(&snapshot.record)
    });
    Ok(())
}

/// The images whose users could not enter the `/` that this node gives a new container.
fn lockouts(inventory: &Inventory, evidence: &Evidence, incoming: &Incoming) -> Vec<Problem> {
    let Some(Some(root)) = evidence.next_roots.values().first() else { return Vec::new() };
    let mut problems = Vec::new();
    if root.locks_others_out() {
        problems.push(Problem::of_node(Kind::Start(StartProblem::WouldLockOut(root.clone()))));
    }
    for (id, own) in inventory.images.ids().zip(&incoming.images) {
        if let (Some(config), Some(tree)) = (&own.image.config, &own.tree)
            && !own.names.iter().any(|name| checks::starts::locks::is_sandbox_name(inventory, name))
            && let Some(lockout) = lockout_on_layers(config, tree, root)
        {
            problems.push(Problem::of_image(id, checks::starts::locks::locked_out(&lockout)));
        }
    }
    problems
}
