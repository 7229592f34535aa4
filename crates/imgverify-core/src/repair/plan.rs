//! Turns a scan into work: what to write where, and from which bytes.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
    path::PathBuf,
    sync::Arc,
};

use super::{
    advice::{self, Dependents},
    outcome::{Action, Advice, Step},
    running,
};
use crate::{
    Digest, Result, Run,
    idmap::IdMap,
    image::Blob,
    layer::meta::Kind,
    node::{
        blobs::{self, BlobCopy, Blobs},
        containerd::{Containerd, content},
        disk::Folder,
        evidence::files::Loss,
        inventory::{ImageId, SnapshotId},
        problem,
        scan::Scan,
        settings::Settings,
        snapshot::{
            compare::Comparison,
            difference::{Difference, Remedy},
        },
        snapshotter::Format,
    },
    path,
    report::{Container, ImagePath},
    rootfs::{
        Tree,
        tree::{EntryId, Node},
    },
    source::{BlobKind, Delivery, Need},
};

pub(super) struct Planned {
    pub(super) work: Work,
    pub(super) steps: Vec<Step>,
    pub(super) advice: Vec<Advice>,
}

#[derive(Default)]
pub(super) struct Work {
    /// The folders of the content store and of the snapshotters, where staging folders go.
    pub(super) homes: Vec<PathBuf>,
    pub(super) blobs: Vec<BlobJob>,
    pub(super) snapshots: Vec<SnapshotJob>,
}

pub(super) struct BlobJob {
    pub(super) digest: Digest,
    pub(super) source: BlobSource,
}

pub(super) enum BlobSource {
    Document(Arc<[u8]>),
    Copy(BlobCopy),
    /// The wanted blob is a plain layer, and this one is the same layer compressed.
    Decompress(BlobCopy),
}

pub(super) struct SnapshotJob {
    /// The snapshotter's own folder, which is on the snapshot's filesystem and outside `snapshots`.
    pub(super) home: PathBuf,
    pub(super) id: u64,
    pub(super) folder: Folder,
    pub(super) format: &'static Format,
    pub(super) rootless: bool,
    pub(super) idmap: IdMap,
    pub(super) tree: Arc<Tree>,
    pub(super) layer: Digest,
    /// By position in the chain, where each layer's bytes are.
    pub(super) copies: Vec<Option<BlobCopy>>,
    /// Whether the whole directory is gone.
    pub(super) rebuild: bool,
    /// Parents come before their children.
    pub(super) changes: Vec<(Vec<u8>, Remedy)>,
    /// The containers that have it below them, each with its containerd namespace.
    pub(super) containers: Vec<(String, Container)>,
    /// Its steps in the plan.
    pub(super) steps: Range<usize>,
}

impl SnapshotJob {
    /// The layer entry that holds the bytes to restore at `path`, if that is a regular file.
    pub(super) fn body(&self, path: &[u8]) -> Option<EntryId> {
        match self.tree.node(path)? {
            ref node @ Node::Leaf { inode, .. } if self.tree.kind(node) == Kind::File => {
                Some(inode)
            }
            _ => None,
        }
    }
}

struct Planner<'a> {
    scan: &'a Scan,
    run: &'a Run,
    dependents: Dependents<'a>,
    planned: Planned,
    /// The snapshots that are to be unpacked again by hand.
    unpacked_again: HashSet<SnapshotId>,
}

/// A blob whose file is gone or wrong.
struct DamagedBlob {
    blob: Blob,
    images: Vec<ImageId>,
}

pub(super) fn plan(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    scan: &Scan,
) -> Result<Planned> {
    let snapshotters = scan.inventory.snapshotters.values();
    let mut homes: Vec<_> = snapshotters.iter().filter_map(|own| own.root.clone()).collect();
    homes.push(containerd.root.join(content::FOLDER));
    // These come first, because an import that other advice asks for depends on them.
    let advice = advice::for_the_rest(scan);
    let mut planner = Planner {
        scan,
        run,
        dependents: Dependents::new(&scan.inventory),
        planned: Planned { work: Work { homes, ..Work::default() }, steps: Vec::new(), advice },
        unpacked_again: HashSet::new(),
    };
    planner.plan_blobs(Blobs { root: &containerd.root, sources: &settings.against, run })?;

    let mut jobs = Vec::new();
    for id in scan.inventory.snapshots.ids() {
        if !scan.changes.removed_snapshots.contains(&id) {
            jobs.extend(planner.job(id)?.map(|job| (id, job)));
        }
    }
    let running = running::among(containerd, jobs.iter().flat_map(|(_, job)| &job.containers))?;
    for (id, job) in jobs {
        let users = running.of(&job.containers);
        if users.is_empty() || settings.force {
            planner.add(id, job);
        } else {
            planner.planned.advice.push(advice::in_use(job.layer, &users));
        }
    }
    let mut planned = planner.planned;
    let mut seen = HashSet::new();
    planned.advice.retain(|advice| seen.insert(advice.clone()));
    Ok(planned)
}

impl Planner<'_> {
    fn describe(&self, copy: &BlobCopy) -> String {
        copy.describe(&self.scan.inventory.scope.sources)
    }

    fn image_ids(&self, images: &[ImageId]) -> Vec<Digest> {
        let mut ids: Vec<_> =
            images.iter().map(|id| self.scan.inventory.images[*id].content.id).collect();
        ids.sort();
        ids.dedup();
        ids
    }

    fn damaged_blobs(&self) -> Vec<DamagedBlob> {
        let mut damaged = BTreeMap::new();
        for problem in &self.scan.problems {
            if let problem::Kind::Blob(own) = &problem.kind
                && own.fault.is_file_damage()
            {
                let new = || DamagedBlob { blob: own.blob, images: Vec::new() };
                let images = problem.images(&self.scan.inventory);
                damaged.entry(own.blob.digest).or_insert_with(new).images.extend(images);
            }
        }
        damaged.into_values().collect()
    }

    fn plan_blobs(&mut self, blobs: Blobs<'_>) -> Result<()> {
        let mut sources: HashMap<Digest, (BlobSource, String)> = HashMap::new();
        let damaged = self.damaged_blobs();
        let mut needs = Vec::new();
        for own in &damaged {
            match self.known_source(own) {
                Some(source) => {
                    sources.insert(own.blob.digest, source);
                }
                None => needs.push(self.need(own)),
            }
        }
        let deliveries = blobs.fetch(&needs, |position, pass, bytes| {
            Ok(blobs::accept_for(&needs[position], pass.scan(bytes, None)?).map(drop))
        })?;
        for (need, delivery) in needs.into_iter().zip(deliveries) {
            if let Delivery::From(source, ()) = delivery {
                let digest = need.digest;
                let copy = BlobCopy::Source { source, need: need.into() };
                let description = self.describe(&copy);
                sources.insert(digest, (BlobSource::Copy(copy), description));
            }
        }

        for DamagedBlob { blob, images } in damaged {
            let digest = blob.digest;
            let Some((source, description)) = sources.remove(&digest) else {
                let what = format!("{} {}", blob.noun, digest.short());
                let advice = advice::no_source(&self.scan.inventory, &what, &images, Some(digest));
                self.planned.advice.push(advice);
                continue;
            };
            self.planned.steps.push(Step {
                action: Action::ReplaceBlob,
                location: content::blob_path(blobs.root, digest).display().to_string(),
                path: None,
                layer: None,
                source: Some(description),
                images: self.image_ids(&images),
                containers: Vec::new(),
            });
            self.planned.work.blobs.push(BlobJob { digest, source });
        }
        Ok(())
    }

    /// A good copy that the scan has already read, with its description.
    fn known_source(&self, damaged: &DamagedBlob) -> Option<(BlobSource, String)> {
        let Scan { inventory, evidence, .. } = self.scan;
        let digest = damaged.blob.digest;
        if let Some(document) = inventory.fetched_documents.get(&digest) {
            let description = inventory.scope.sources[document.source].clone();
            return Some((BlobSource::Document(document.bytes.clone()), description));
        }
        // The digest of a plain layer is its diff ID, so any copy of the layer gives it.
        if let Some(layer) = evidence.layers.good.get(&digest) {
            return Some((BlobSource::Decompress(layer.copy.clone()), self.describe(&layer.copy)));
        }
        let layers = &inventory.images[*damaged.images.first()?].content.layers;
        let diff_id = layers.iter().find(|layer| layer.blob.digest == digest)?.diff_id;
        let layer = evidence.layers.good.get(&diff_id)?;
        match layer.copy {
            BlobCopy::Source { source, .. } if layer.digest == digest => {
                let copy = BlobCopy::Source { source, need: self.need(damaged).into() };
                Some((BlobSource::Copy(copy), self.describe(&layer.copy)))
            }
            _ => None,
        }
    }

    fn need(&self, damaged: &DamagedBlob) -> Need {
        let images = damaged.images.iter().map(|id| &self.scan.inventory.images[*id]);
        Need {
            image_names: images.flat_map(|image| image.names()).collect(),
            ..Need::blob(BlobKind::Layer, damaged.blob.digest, damaged.blob.size)
        }
    }

    /// The work that would mend a snapshot, if it is damaged and can be mended.
    fn job(&mut self, id: SnapshotId) -> Result<Option<SnapshotJob>> {
        let Scan { inventory, evidence, .. } = self.scan;
        let (snapshot, snapshotter) = (&inventory.snapshots[id], inventory.snapshotter_of(id));
        let loss = evidence.files[id].loss();
        let differences = evidence.contents[id].differences();
        if loss.is_none() && !differences.iter().any(Difference::is_damage) {
            return Ok(None);
        }

        let rebuild = matches!(loss, Some(Loss::Directory { .. }));
        let is_writable = snapshotter.format.writable && (loss.is_none() || rebuild);
        let folder = snapshot.backend.as_ref().and_then(|backend| snapshotter.folder(backend));
        let (true, Some(home), Some(backend), Some(folder)) =
            (is_writable, &snapshotter.root, &snapshot.backend, folder)
        else {
            // The steps for a lower layer remove all that holds this one too.
            if !inventory.ancestry(id).any(|lower| self.unpacked_again.contains(&lower)) {
                self.unpacked_again.insert(id);
                self.planned.advice.push(advice::unpack_again(self.scan, &self.dependents, id));
            }
            return Ok(None);
        };

        let mut copies = Vec::new();
        for diff_id in inventory.diff_ids(id) {
            copies.push(evidence.layers.good.get(&diff_id).map(|layer| layer.copy.clone()));
        }
        let has_layer: Vec<_> = copies.iter().map(Option::is_some).collect();
        // A full copy is rebuilt from every layer of its chain.
        let has_bytes = if rebuild && !snapshotter.format.is_layered() {
            !has_layer.contains(&false)
        } else {
            has_layer.last() == Some(&true)
        };
        let (true, Some(tree)) = (has_bytes, &evidence.trees.snapshots[id]) else {
            self.advise_no_source(id);
            return Ok(None);
        };

        let changes = if rebuild {
            let comparison = Comparison {
                reader: inventory.reader(snapshot.snapshotter, &evidence.idmap),
                folder: None,
                tree,
                has_layer: &has_layer,
                bodies: &|_| None,
                marks_hidden: false,
            };
            remedies(&comparison.run(self.run)?.differences)
        } else {
            remedies(differences)
        };
        let mut job = SnapshotJob {
            home: home.clone(),
            id: backend.id,
            folder,
            format: snapshotter.format,
            rootless: inventory.runtime.is_rootless,
            idmap: evidence.idmap.clone(),
            tree: tree.clone(),
            layer: snapshot.diff_id,
            copies,
            rebuild,
            changes,
            containers: self.dependents.containers(id),
            steps: 0..0,
        };
        add_other_names(&mut job);
        job.changes.sort_by(|(one, first), (other, second)| {
            path::names(one).cmp(path::names(other)).then((*first as u8).cmp(&(*second as u8)))
        });
        job.changes.dedup();
        Ok(self.can_be_done(id, &job).then_some(job))
    }

    /// Gives the advice for a job that cannot.
    fn can_be_done(&mut self, id: SnapshotId, job: &SnapshotJob) -> bool {
        for (path, remedy) in &job.changes {
            if *remedy == Remedy::Restore
                && job.body(path).is_some_and(|body| job.copies[usize::from(body.layer)].is_none())
            {
                self.advise_no_source(id);
                return false;
            }
        }
        for (path, remedy) in &job.changes {
            if matches!(remedy, Remedy::Restore | Remedy::SetMetadata)
                && let Some(node) = job.tree.node(path)
                && job.idmap.outward(job.tree.meta(&node)).is_none()
            {
                self.planned.advice.push(advice::unknown_owners(job.layer));
                return false;
            }
        }
        true
    }

    fn advise_no_source(&mut self, id: SnapshotId) {
        let inventory = &self.scan.inventory;
        let snapshot = &inventory.snapshots[id];
        let what = format!("the snapshot of layer {}", snapshot.diff_id.short());
        self.planned.advice.push(advice::no_source(inventory, &what, &snapshot.images, None));
    }

    fn add(&mut self, id: SnapshotId, mut job: SnapshotJob) {
        let images = self.image_ids(&self.scan.inventory.snapshots[id].images);
        let source = |layer: usize| job.copies[layer].as_ref().map(|copy| self.describe(copy));
        let top = job.copies.len() - 1;
        let step = |action, path: Option<&[u8]>, source| Step {
            action,
            location: job.folder.locate(path.unwrap_or_default()).unwrap_or_default(),
            path: path.map(ImagePath::new),
            layer: Some(job.layer),
            source,
            images: images.clone(),
            containers: job.containers.iter().map(|(_, container)| container.clone()).collect(),
        };
        let change = |(path, remedy): &(Vec<u8>, Remedy)| match remedy {
            Remedy::Restore => {
                let layer = job.body(path).map_or(top, |body| body.layer.into());
                step(Action::Restore, Some(path), source(layer))
            }
            Remedy::Remove => step(Action::Remove, Some(path), None),
            Remedy::SetMetadata => step(Action::SetMetadata, Some(path), None),
            Remedy::Hide | Remedy::SetOpaque | Remedy::ClearOpaque => {
                step(Action::SetWhiteout, Some(path), None)
            }
        };
        let steps: Vec<_> = if job.rebuild {
            vec![step(Action::RebuildSnapshot, None, source(top))]
        } else {
            job.changes.iter().map(change).collect()
        };
        let Planned { work, steps: all, .. } = &mut self.planned;
        job.steps = all.len()..all.len() + steps.len();
        all.extend(steps);
        work.snapshots.push(job);
    }
}

/// What this process only could not read is left alone.
fn remedies(differences: &[Difference]) -> Vec<(Vec<u8>, Remedy)> {
    let mut changes = Vec::new();
    for difference in differences {
        if let Some(remedy) = difference.remedy
            && (difference.fault.is_none() || difference.is_damage())
        {
            changes.push((difference.path.clone(), remedy));
        }
    }
    changes
}

/// A new file has a new inode, so every other name of a file that is restored is linked again too.
fn add_other_names(job: &mut SnapshotJob) {
    let restored = job.changes.iter().filter(|(_, remedy)| *remedy == Remedy::Restore);
    let mut names: HashMap<EntryId, Vec<Vec<u8>>> =
        restored.filter_map(|(path, _)| Some((job.body(path)?, Vec::new()))).collect();
    let top = job.tree.layers.len().saturating_sub(1);
    job.tree.walk(|parent, name, node| {
        if let Node::Leaf { inode, placed } = node
            && (usize::from(*placed) == top || !job.format.is_layered())
            && let Some(names) = names.get_mut(inode)
        {
            names.push(path::join(parent, name));
        }
    });
    let names: HashSet<_> = names.into_values().flatten().collect();
    job.changes.retain(|(path, remedy)| *remedy != Remedy::SetMetadata || !names.contains(path));
    job.changes.extend(names.into_iter().map(|path| (path, Remedy::Restore)));
}
