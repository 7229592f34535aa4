//! Turns a scan into work: what to write where, and from which bytes.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
    path::PathBuf,
    sync::Arc,
};

use super::{Action, Advice, Plan, Step, advice, running};
use crate::{
    Digest, Options, Result,
    idmap::IdMap,
    image::{Blob, Layer},
    layer::meta::Kind,
    node::{
        containerd::content,
        disk::Folder,
        scan::{Loss, Origin, Scan, Snapshot},
        snapshot::difference::{Difference, Remedy},
        snapshotter::Format,
    },
    path,
    report::{Container, ImagePath},
    rootfs::{
        Tree,
        tree::{EntryId, Node},
    },
};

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
    Copy(Origin),
    /// The wanted blob is a plain layer, and this one is the same layer compressed.
    Decompress(Origin),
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
    pub(super) origins: Vec<Option<Origin>>,
    /// Whether the whole directory is gone.
    pub(super) rebuild: bool,
    /// Parents come before their children.
    pub(super) changes: Vec<(Vec<u8>, Remedy)>,
    /// The containers that have it below them, each with its containerd namespace.
    pub(super) tenants: Vec<(String, Container)>,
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
    scan: &'a Scan<'a>,
    work: Work,
    steps: Vec<Step>,
    advice: Vec<Advice>,
    /// The snapshotter, namespace and chain ID of each snapshot that is to be unpacked again by hand.
    unpacked_again: HashSet<(usize, String, Digest)>,
}

impl Plan {
    pub(crate) fn new(scan: Scan<'_>, options: &Options) -> Result<Self> {
        let homes = scan.snapshotters.iter().filter_map(|snapshotter| snapshotter.root.clone());
        let work = Work {
            homes: homes.chain([scan.containerd.root.join(content::FOLDER)]).collect(),
            ..Work::default()
        };
        // These come first, because an import that other advice asks for depends on them.
        let advice = advice::for_the_rest(&scan);
        let (steps, unpacked_again) = Default::default();
        let mut planner = Planner { scan: &scan, work, steps, advice, unpacked_again };
        for blob in scan.damaged_blobs.iter().collect::<BTreeMap<_, _>>().into_values() {
            planner.plan_blob(blob);
        }
        scan.spare.check()?;
        let mut jobs = Vec::new();
        for snapshot in scan
            .snapshots
            .iter()
            .filter(|snapshot| snapshot.users.iter().any(|index| !scan.instances[*index].gone))
        {
            jobs.extend(planner.job(snapshot)?.map(|job| (snapshot, job)));
        }
        let running =
            running::among(scan.containerd, jobs.iter().flat_map(|(_, job)| &job.tenants))?;
        for (snapshot, job) in jobs {
            match running.of(&job.tenants) {
                users if users.is_empty() || scan.settings.force => planner.add(snapshot, job),
                users => planner.advice.push(advice::in_use(job.layer, &users)),
            }
        }
        let Planner { work, steps, mut advice, .. } = planner;
        let mut seen = HashSet::new();
        advice.retain(|advice| seen.insert((advice.problem.clone(), advice.steps.clone())));
        Ok(Self {
            node: crate::node::Node { settings: scan.settings.clone() },
            options: options.clone(),
            work,
            steps,
            advice,
            report: scan.report(),
        })
    }
}

impl Planner<'_> {
    fn describe(&self, origin: Origin) -> String {
        match (origin.place, self.scan.spare.supply) {
            (Some(_), Some(supply)) => supply.describe(),
            _ => format!("this node's blob {}", origin.digest.short()),
        }
    }

    fn plan_blob(&mut self, blob: &Blob) {
        let (scan, digest) = (self.scan, blob.digest);
        let needs = |instance: &&crate::node::scan::Instance| {
            !instance.gone
                && instance
                    .image
                    .blobs()
                    .chain(&instance.image.documents)
                    .any(|own| own.digest == digest)
        };
        let users: Vec<_> = scan.instances.iter().filter(needs).collect();
        if users.is_empty() && scan.records.health.is_whole() {
            return;
        }
        let own_twin = scan
            .references
            .get(&digest)
            .map(|reference| reference.origin)
            .filter(|origin| origin.digest != digest);
        let source = own_twin
            .map(BlobSource::Decompress)
            .or_else(|| scan.spare.find(|held| held.digest == digest).map(BlobSource::Copy));
        let Some(source) =
            source.or_else(|| Some(BlobSource::Document(scan.spare.document(digest)?.into())))
        else {
            self.advice.push(advice::no_source(
                scan,
                &format!("{} {}", blob.noun, digest.short()),
                &users,
                Some(digest),
            ));
            return;
        };
        self.steps.push(Step {
            action: Action::ReplaceBlob,
            location: content::blob_path(&scan.containerd.root, digest).display().to_string(),
            path: None,
            layer: None,
            source: match source {
                BlobSource::Copy(origin) | BlobSource::Decompress(origin) => {
                    Some(self.describe(origin))
                }
                BlobSource::Document(_) => scan.spare.supply.map(|supply| supply.describe()),
            },
            images: users.iter().map(|instance| instance.image.id).collect(),
            containers: Vec::new(),
        });
        self.work.blobs.push(BlobJob { digest, source });
    }

    /// The work that would mend `snapshot`, if it is damaged and can be mended.
    fn job(&mut self, snapshot: &Snapshot) -> Result<Option<SnapshotJob>> {
        let scan = self.scan;
        let snapshotter = &scan.snapshotters[snapshot.snapshotter];
        let mendable =
            |difference: &Difference| difference.what.as_ref().is_some_and(|what| !what.is_gap());
        let Some(layer) = snapshot
            .layers
            .last()
            .filter(|_| snapshot.lost.is_some() || snapshot.differences.iter().any(mendable))
        else {
            return Ok(None);
        };
        let writable = snapshotter.format.writable && snapshot.lost != Some(Loss::Record);
        let place = snapshot.backend.as_ref().filter(|_| writable).and_then(|backend| {
            Some((snapshotter.root.clone()?, backend.id, snapshotter.folder(backend)?))
        });
        let Some((home, id, folder)) = place else {
            // The steps for a lower layer remove all that holds this one too.
            let own =
                |layer: &Layer| (snapshot.snapshotter, snapshot.namespace.clone(), layer.chain_id);
            if !snapshot.layers.iter().any(|lower| self.unpacked_again.contains(&own(lower))) {
                self.unpacked_again.insert(own(layer));
                self.advice.push(advice::unpack_again(scan, snapshot));
            }
            return Ok(None);
        };

        let rebuild = snapshot.lost.is_some();
        let origins: Vec<_> = snapshot
            .layers
            .iter()
            .map(|layer| scan.references.get(&layer.diff_id).map(|reference| reference.origin))
            .collect();
        // A full copy is rebuilt from every layer of its chain.
        let needed = if rebuild && !snapshotter.format.is_layered() {
            &origins[..]
        } else {
            &origins[origins.len() - 1..]
        };
        let users: Vec<_> = snapshot.users.iter().map(|index| &scan.instances[*index]).collect();
        let no_source = || {
            advice::no_source(
                scan,
                &format!("the snapshot of layer {}", layer.diff_id.short()),
                &users,
                None,
            )
        };
        let Some(tree) = snapshot.tree.clone().filter(|_| needed.iter().all(Option::is_some))
        else {
            self.advice.push(no_source());
            return Ok(None);
        };
        let rebuilt = if rebuild { scan.compare(snapshot, false)?.differences } else { Vec::new() };
        let differences = if rebuild { &rebuilt } else { &snapshot.differences };
        let remedies = differences
            .iter()
            .filter(|difference| difference.what.is_none() || mendable(difference));
        let changes = remedies
            .filter_map(|difference| Some((difference.path.clone(), difference.remedy?)))
            .collect();

        let (rootless, idmap, tenants) =
            (scan.containerd.idmap.is_some(), scan.idmap.clone(), advice::tenants(scan, snapshot));
        let mut job = SnapshotJob {
            home,
            id,
            folder,
            format: snapshotter.format,
            rootless,
            idmap,
            tree,
            layer: layer.diff_id,
            origins,
            rebuild,
            changes,
            tenants,
            steps: 0..0,
        };
        add_other_names(&mut job);
        job.changes.sort_by(|(one, first), (other, second)| {
            path::names(one).cmp(path::names(other)).then((*first as u8).cmp(&(*second as u8)))
        });
        job.changes.dedup();

        let written = || {
            job.changes
                .iter()
                .filter(|(_, remedy)| matches!(remedy, Remedy::Restore | Remedy::SetMetadata))
        };
        let mut bodies = written()
            .filter(|(_, remedy)| *remedy == Remedy::Restore)
            .filter_map(|(path, _)| job.body(path));
        if bodies.any(|body| job.origins[usize::from(body.layer)].is_none()) {
            self.advice.push(no_source());
        } else if written()
            .filter_map(|(path, _)| job.tree.node(path))
            .any(|node| job.idmap.outward(job.tree.meta(&node)).is_none())
        {
            self.advice.push(advice::unknown_owners(job.layer));
        } else {
            return Ok(Some(job));
        }
        Ok(None)
    }

    fn add(&mut self, snapshot: &Snapshot, mut job: SnapshotJob) {
        let mut images: Vec<_> =
            snapshot.users.iter().map(|index| self.scan.instances[*index].image.id).collect();
        images.sort();
        images.dedup();
        let source = |layer: usize| job.origins[layer].map(|origin| self.describe(origin));
        let step = |action, path: Option<&[u8]>, source| Step {
            action,
            location: job.folder.locate(path.unwrap_or_default()).unwrap_or_default(),
            path: path.map(ImagePath::new),
            layer: Some(job.layer),
            source,
            images: images.clone(),
            containers: job.tenants.iter().map(|(_, container)| container.clone()).collect(),
        };
        let change = |(path, remedy): &(Vec<u8>, Remedy)| match remedy {
            Remedy::Restore => step(
                Action::Restore,
                Some(path),
                source(job.body(path).map_or(job.origins.len() - 1, |body| body.layer.into())),
            ),
            Remedy::Remove => step(Action::Remove, Some(path), None),
            Remedy::SetMetadata => step(Action::SetMetadata, Some(path), None),
            Remedy::Hide | Remedy::SetOpaque | Remedy::ClearOpaque => {
                step(Action::SetWhiteout, Some(path), None)
            }
        };
        let steps: Vec<_> = match job.rebuild {
            true => vec![step(Action::RebuildSnapshot, None, source(job.origins.len() - 1))],
            false => job.changes.iter().map(change).collect(),
        };
        job.steps = self.steps.len()..self.steps.len() + steps.len();
        self.steps.extend(steps);
        self.work.snapshots.push(job);
    }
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
