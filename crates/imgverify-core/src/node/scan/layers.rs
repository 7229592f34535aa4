//! Reads each layer blob once, and compares its bodies with every snapshot that should hold them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::{Origin, Reference, Scan, read_each};
use crate::{
    Code, Digest, Result,
    image::Blob,
    layer::{self, Listing, Pass, Wanted},
    node::{
        containerd::{content, records::CRI_NAMESPACE},
        snapshot::bodies::Comparer,
        snapshotter::Storage,
    },
    report::Draft,
};

/// A blob to read, and the diff ID that it may become the reference for.
type Job = (Origin, Option<Digest>);

impl Scan<'_> {
    pub(super) fn read_layers(&mut self) -> Result<()> {
        let mut blobs: BTreeMap<Digest, (Blob, Vec<usize>)> = BTreeMap::new();
        let mut wanted: BTreeMap<Digest, Vec<Digest>> = BTreeMap::new();
        for index in 0..self.instances.len() {
            for blob in self.recorded_blobs(index) {
                blobs.entry(blob.digest).or_insert((blob, Vec::new())).1.push(index);
            }
            for layer in &self.instances[index].image.layers {
                wanted.entry(layer.diff_id).or_default().push(layer.blob.digest);
            }
        }
        // A wrong size needs no hash to prove it.
        blobs.retain(|_, (blob, users)| {
            let problem = match content::open(&self.containerd.root, blob.digest) {
                Ok((_, size)) => content::mismatch(&self.containerd.root, blob, size, None),
                Err(error) => Some(content::unreadable(&self.containerd.root, blob, &error)),
            };
            problem.map(|problem| self.blob_problem(blob, problem, users)).is_none()
        });
        if self.settings.quick {
            return Ok(());
        }

        let first = |(diff_id, digests): (&Digest, &Vec<Digest>)| {
            Some((*digests.iter().find(|digest| blobs.contains_key(digest))?, *diff_id))
        };
        let firsts: HashMap<_, _> = wanted.iter().filter_map(first).collect();
        let job = |blob: &Blob| {
            (
                Origin { digest: blob.digest, size: blob.size, place: None },
                firsts.get(&blob.digest).copied(),
            )
        };
        let results =
            self.read_jobs(&blobs.values().map(|(blob, _)| job(blob)).collect::<Vec<_>>())?;
        let mut sound = HashMap::new();
        for ((blob, users), result) in blobs.values().zip(results) {
            match result.map(|scan| {
                (content::mismatch(&self.containerd.root, blob, scan.size, Some(scan.digest)), scan)
            }) {
                Ok((None, scan)) => drop(sound.insert(blob.digest, scan)),
                Ok((Some(problem), _)) => self.blob_problem(blob, problem, users),
                Err(error) => self.blob_problem(
                    blob,
                    content::unreadable(&self.containerd.root, blob, &error),
                    users,
                ),
            }
        }
        for index in 0..self.instances.len() {
            for layer in self.instances[index].image.layers.clone() {
                let Some(scan) = sound.get(&layer.blob.digest) else { continue };
                layer.check(scan)?.into_iter().for_each(|problem| self.claim(problem, [index]));
            }
        }
        self.find_other_references(wanted.into_keys().collect(), &sound)?;
        if !self.records.health.is_whole() {
            self.hash_all_blobs(&blobs.into_keys().collect())?;
        }
        Ok(())
    }

    fn blob_problem(&mut self, blob: &Blob, problem: Draft, users: &[usize]) {
        if problem.0.code != Code::Unverified {
            self.damaged_blobs.insert(blob.digest, *blob);
        }
        self.claim(problem, users.iter().copied());
    }

    /// The blobs of an instance that containerd has a record of. Any other was discarded, or is missing.
    fn recorded_blobs(&mut self, index: usize) -> Vec<Blob> {
        let (instance, whole) = (&self.instances[index], self.records.health.is_whole());
        let content = &self.records.namespaces[&instance.namespace].content;
        let recorded = |blob: &Blob| {
            content.contains_key(&blob.digest)
                || (!whole && content::blob_path(&self.containerd.root, blob.digest).exists())
        };
        // A pod uses CRI's snapshotter, whichever others have the layer.
        let for_pods = instance.namespace == CRI_NAMESPACE
            && self.containerd.config.cri_snapshotter().is_some();
        let usable = if for_pods {
            &instance.chains[..instance.chains.len().min(1)]
        } else {
            &instance.chains
        };
        let unpacked = usable.iter().map(Vec::len).max().unwrap_or(0);
        let lazy = self
            .snapshotters
            .first()
            .is_some_and(|snapshotter| snapshotter.format.storage == Storage::Remote);

        let needed =
            instance.image.blobs().skip(unpacked).filter(|blob| whole && !lazy && !recorded(blob));
        let missing: Vec<_> = needed.map(content::unrecorded).collect();
        let present = instance.image.blobs().filter(|blob| recorded(blob)).copied().collect();
        missing.into_iter().for_each(|draft| {
            self.claim(draft.cause("containerd has neither the blob nor a snapshot of it"), [index])
        });
        present
    }

    /// Reads blobs. One that proves to be its job's diff ID becomes the reference for that layer;
    /// until then, what its bodies showed is held back.
    fn read_jobs(&mut self, jobs: &[Job]) -> Result<Vec<std::io::Result<layer::Scan>>> {
        let mut targets: HashMap<Digest, Vec<usize>> = HashMap::new();
        for (index, snapshot) in
            self.snapshots.iter().enumerate().filter(|(_, snapshot)| snapshot.files.is_some())
        {
            let layered = self.snapshotters[snapshot.snapshotter].format.is_layered();
            let held = snapshot.layers.iter().rev().take(if layered { 1 } else { usize::MAX });
            for diff_id in held.map(|layer| layer.diff_id).collect::<BTreeSet<_>>() {
                targets.entry(diff_id).or_default().push(index);
            }
        }
        let targets = |position: usize| {
            jobs[position]
                .1
                .and_then(|diff_id| targets.get(&diff_id))
                .map_or(&[][..], Vec::as_slice)
        };
        let origins: Vec<_> = jobs.iter().map(|(origin, _)| *origin).collect();
        let results = read_each(
            &self.containerd.root,
            self.spare.supply,
            self.run,
            &origins,
            |position, pass, bytes| {
                let mut comparer = Comparer::new(
                    targets(position)
                        .iter()
                        .filter_map(|index| self.snapshots[*index].files.as_ref()),
                    None,
                );
                Ok(pass.scan(bytes, Some(&mut comparer))?.map(|scan| (scan, comparer.finish())))
            },
        )?;

        let mut scans = Vec::new();
        for (position, result) in results.into_iter().enumerate() {
            let (origin, wanted) = jobs[position];
            scans.push(result.map(|(scan, compared)| {
                if let (Ok(listing), Some(diff_id)) = (&scan.listing, wanted)
                    && (scan.digest, scan.diff_id) == (origin.digest, wanted)
                {
                    for (index, bodies) in targets(position).iter().zip(compared) {
                        self.snapshots[*index].bodies.insert(diff_id, bodies);
                    }
                    self.references.insert(
                        diff_id,
                        Reference {
                            listing: listing.clone(),
                            origin,
                            unpacked_size: scan.unpacked_size,
                        },
                    );
                }
                scan
            }));
        }
        Ok(scans)
    }

    /// For each layer with no good blob of its own, tries any other with its diff ID, and then the archive.
    fn find_other_references(
        &mut self,
        mut lacking: BTreeSet<Digest>,
        sound: &HashMap<Digest, layer::Scan>,
    ) -> Result<()> {
        lacking.retain(|diff_id| !self.references.contains_key(diff_id));
        let labelled = self
            .records
            .namespaces
            .values()
            .flat_map(|namespace| &namespace.content)
            .map(|(digest, diff_id)| (*digest, diff_id.unwrap_or(*digest)));
        let scanned = sound.values().filter_map(|scan| Some((scan.digest, scan.diff_id?)));
        let mut candidates: BTreeMap<Digest, BTreeSet<Origin>> = BTreeMap::new();
        for (digest, diff_id) in labelled.chain(scanned).filter(|(digest, diff_id)| {
            lacking.contains(diff_id) && !self.damaged_blobs.contains_key(digest)
        }) {
            let size = content::open(&self.containerd.root, digest).map(|(_, size)| size);
            candidates.entry(diff_id).or_default().extend(size.map(|size| Origin {
                digest,
                size,
                place: None,
            }));
        }
        loop {
            candidates.retain(|diff_id, _| !self.references.contains_key(diff_id));
            let jobs: Vec<Job> = candidates
                .iter_mut()
                .filter_map(|(diff_id, origins)| Some((origins.pop_first()?, Some(*diff_id))))
                .collect();
            if jobs.is_empty() {
                break;
            }
            self.read_jobs(&jobs)?;
        }
        lacking.retain(|diff_id| !self.references.contains_key(diff_id));
        let spare = |diff_id: Digest| {
            Some((self.spare.find(|held| held.diff_id == Some(diff_id))?, Some(diff_id)))
        };
        let jobs: Vec<Job> = lacking.into_iter().filter_map(spare).collect();
        self.spare.check()?;
        self.read_jobs(&jobs).map(drop)
    }

    /// With records out of reach, a blob's name is all that says what it should hold.
    fn hash_all_blobs(&mut self, done: &BTreeSet<Digest>) -> Result<()> {
        let root = &self.containerd.root;
        let files = content::files(root)
            .into_iter()
            .filter(|digest| !done.contains(digest) && !self.damaged_blobs.contains_key(digest));
        let origins: Vec<_> = files
            .filter_map(|digest| {
                Some(Origin { digest, size: content::open(root, digest).ok()?.1, place: None })
            })
            .collect();
        let results =
            read_each(root, None, self.run, &origins, |_, pass, bytes| pass.scan(bytes, None))?;
        for (origin, result) in origins.iter().zip(results) {
            let blob = Blob { digest: origin.digest, size: origin.size, noun: "blob" };
            let problem = result.map_or_else(
                |error| Some(content::unreadable(root, &blob, &error)),
                |scan| content::mismatch(root, &blob, scan.size, Some(scan.digest)),
            );
            problem.into_iter().for_each(|problem| self.blob_problem(&blob, problem, &[]));
        }
        Ok(())
    }

    /// Makes another pass over the layers that the start check needs more of.
    pub(super) fn read_again(&self, wanted: &Wanted) -> Result<Vec<Arc<Listing>>> {
        let (layers, origins): (Vec<_>, Vec<_>) = wanted
            .layers()
            .filter_map(|diff_id| Some((diff_id, self.references.get(&diff_id)?.origin)))
            .unzip();
        let scans = read_each(
            &self.containerd.root,
            self.spare.supply,
            self.run,
            &origins,
            |position, pass, bytes| {
                Pass { requests: wanted.of(layers[position]), ..pass }.scan(bytes, None)
            },
        )?;
        Ok(scans.into_iter().filter_map(|scan| scan.ok()?.listing.ok()).collect())
    }
}
