//! Reads each layer once, and compares its bodies with every snapshot that should hold them.
//!
//! A layer is taken from the blob that its manifest names, else from another blob of the node with
//! the same diff ID, else from a layer source.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, Read},
    sync::Arc,
};

use super::{context::Context, files::Files};
use crate::{
    Digest, Result,
    image::Blob,
    layer::{Listing, Pass, Scan, Wanted},
    node::{
        blobs::{self, BlobCopy, Unread},
        containerd::content::{self, BlobFault},
        disk::ReadFailure,
        inventory::{ImageId, SnapshotId, Table},
        snapshot::bodies::{Compared, Comparer},
    },
    report::Draft,
    source::{BlobKind, Delivery, Need, Received},
};

#[derive(Default)]
pub(crate) struct Layers {
    /// By diff ID, the layers whose bytes have proved good.
    pub(crate) good: HashMap<Digest, GoodLayer>,
    /// Blobs other than documents that containerd has a record of, and that are of no use.
    pub(crate) bad_blobs: BTreeMap<Digest, BadBlob>,
    /// Intact blobs that do not unpack to their layers, each with its finding.
    pub(crate) invalid: Vec<(ImageId, Draft)>,
    /// By diff ID, the reasons that layer sources gave for not supplying a layer.
    pub(crate) unfetched: HashMap<Digest, Vec<String>>,
}

pub(crate) struct GoodLayer {
    pub(crate) listing: Arc<Listing>,
    /// Where it can be read again.
    pub(crate) copy: BlobCopy,
    /// The digest of that copy as it is stored.
    pub(crate) digest: Digest,
    pub(crate) unpacked_size: u64,
}

pub(crate) struct BadBlob {
    pub(crate) blob: Blob,
    pub(crate) fault: BlobFault,
    /// Empty if meta.db is damaged, and no image was found that has it.
    pub(crate) images: Vec<ImageId>,
}

/// By snapshot and diff ID, what came of comparing that layer's bodies with the snapshot's files.
pub(super) type Bodies = HashMap<(SnapshotId, Digest), Compared>;

/// A blob that containerd has a record of.
struct RecordedBlob {
    blob: Blob,
    images: Vec<ImageId>,
}

/// One pass over a blob, and what its bodies showed of each snapshot that should hold its layer.
type Reading = (Scan, Vec<Compared>);

struct LayerReader<'a> {
    context: &'a Context<'a>,
    files: &'a Table<SnapshotId, Files>,
    /// By diff ID, the readable snapshots that hold that layer's files.
    holders: HashMap<Digest, Vec<SnapshotId>>,
    layers: Layers,
    bodies: Bodies,
}

pub(super) fn read(
    context: &Context<'_>,
    files: &Table<SnapshotId, Files>,
) -> Result<(Layers, Bodies)> {
    let mut reader = LayerReader {
        context,
        files,
        holders: holders(context, files),
        layers: Layers::default(),
        bodies: Bodies::new(),
    };
    let mut blobs = recorded_blobs(context);
    blobs.retain(|_, recorded| reader.has_right_size(recorded));
    if !context.inventory.scope.quick {
        let intact = reader.read_own_blobs(&blobs)?;
        reader.check_against_manifests(&intact)?;
        reader.read_other_blobs(&intact)?;
        reader.fetch_the_rest()?;
        if !context.inventory.has_whole_records() {
            reader.hash_unreached_blobs(&blobs)?;
        }
    }
    Ok((reader.layers, reader.bodies))
}

/// Makes another pass over the layers that the start check needs more of.
pub(super) fn read_again(
    context: &Context<'_>,
    layers: &Layers,
    wanted: &Wanted,
) -> Result<Vec<Arc<Listing>>> {
    let (mut diff_ids, mut copies) = (Vec::new(), Vec::new());
    for diff_id in wanted.layers() {
        if let Some(layer) = layers.good.get(&diff_id) {
            diff_ids.push(diff_id);
            copies.push(layer.copy.clone());
        }
    }
    let scans = context.blobs().read_each(&copies, |position, pass, bytes| {
        let pass = Pass { requests: wanted.of(diff_ids[position]), ..pass };
        Ok(copies[position].accept(pass.scan(bytes, None)?))
    })?;
    Ok(scans.into_iter().filter_map(|scan| scan.ok()?.listing.ok()).collect())
}

fn holders(
    context: &Context<'_>,
    files: &Table<SnapshotId, Files>,
) -> HashMap<Digest, Vec<SnapshotId>> {
    let inventory = context.inventory;
    let mut holders: HashMap<_, Vec<_>> = HashMap::new();
    for (id, snapshot) in inventory.snapshots.iter() {
        if files[id].folder().is_none() {
            continue;
        }
        let mut held = BTreeSet::from([snapshot.diff_id]);
        if !inventory.format_of(id).is_layered() {
            held.extend(inventory.diff_ids(id));
        }
        for diff_id in held {
            holders.entry(diff_id).or_default().push(id);
        }
    }
    holders
}

fn recorded_blobs(context: &Context<'_>) -> BTreeMap<Digest, RecordedBlob> {
    let inventory = context.inventory;
    let (root, whole) = (&inventory.runtime.root, inventory.has_whole_records());
    let mut blobs = BTreeMap::new();
    for (id, image) in inventory.images.iter() {
        let namespace = inventory.namespace(&image.namespace);
        for blob in image.content.blobs() {
            if content::is_recorded(root, namespace, whole, blob.digest) {
                let new = || RecordedBlob { blob: *blob, images: Vec::new() };
                blobs.entry(blob.digest).or_insert_with(new).images.push(id);
            }
        }
    }
    blobs
}

impl LayerReader<'_> {
    /// A wrong size needs no hash to prove it.
    fn has_right_size(&mut self, recorded: &RecordedBlob) -> bool {
        let fault = match content::open(&self.context.containerd.root, recorded.blob.digest) {
            Ok((_, size)) => BlobFault::of_file(&recorded.blob, size, None),
            Err(error) => Some(BlobFault::of_error(&error)),
        };
        let Some(fault) = fault else { return true };
        self.add_bad_blob(recorded, fault);
        false
    }

    fn add_bad_blob(&mut self, recorded: &RecordedBlob, fault: BlobFault) {
        let bad = BadBlob { blob: recorded.blob, fault, images: recorded.images.clone() };
        self.layers.bad_blobs.insert(recorded.blob.digest, bad);
    }

    /// Hashes `blobs`, and returns the scans of those that are intact.
    fn read_own_blobs(
        &mut self,
        blobs: &BTreeMap<Digest, RecordedBlob>,
    ) -> Result<HashMap<Digest, Scan>> {
        // Of several blobs with one diff ID, only the first is compared with the snapshots.
        let mut diff_ids = HashMap::new();
        let mut covered = BTreeSet::new();
        for image in self.context.inventory.images.values() {
            for layer in &image.content.layers {
                if blobs.contains_key(&layer.blob.digest) && covered.insert(layer.diff_id) {
                    diff_ids.insert(layer.blob.digest, layer.diff_id);
                }
            }
        }
        self.hash_blobs(&Vec::from_iter(blobs.values()), &diff_ids)
    }

    /// `diff_ids` says which layer a blob should prove to be.
    fn hash_blobs(
        &mut self,
        blobs: &[&RecordedBlob],
        diff_ids: &HashMap<Digest, Digest>,
    ) -> Result<HashMap<Digest, Scan>> {
        let mut jobs = Vec::new();
        for RecordedBlob { blob, .. } in blobs {
            jobs.push((blob.digest, blob.size, diff_ids.get(&blob.digest).copied()));
        }
        let mut intact = HashMap::new();
        for (recorded, scan) in blobs.iter().zip(self.read_files(&jobs)?) {
            match scan {
                Ok(scan) => {
                    match BlobFault::of_file(&recorded.blob, scan.size, Some(scan.digest)) {
                        Some(fault) => self.add_bad_blob(recorded, fault),
                        None => {
                            intact.insert(scan.digest, scan);
                        }
                    }
                }
                Err(Unread::Failed(error)) => {
                    self.add_bad_blob(recorded, BlobFault::of_error(&error));
                }
                Err(Unread::Changed) => {
                    self.add_bad_blob(recorded, BlobFault::Unreadable(ReadFailure::Changed));
                }
            }
        }
        Ok(intact)
    }

    fn check_against_manifests(&mut self, intact: &HashMap<Digest, Scan>) -> Result<()> {
        for (id, image) in self.context.inventory.images.iter() {
            for layer in &image.content.layers {
                if let Some(scan) = intact.get(&layer.blob.digest)
                    && let Some(finding) = layer.check(scan)?
                {
                    self.layers.invalid.push((id, finding));
                }
            }
        }
        Ok(())
    }

    /// The layers of the images and snapshots that have not proved good yet, each with the blob
    /// that a manifest names for it.
    fn lacking(&self) -> BTreeMap<Digest, Option<Blob>> {
        let inventory = self.context.inventory;
        let mut lacking = BTreeMap::new();
        for layer in inventory.images.values().iter().flat_map(|image| &image.content.layers) {
            lacking.entry(layer.diff_id).or_insert(Some(layer.blob));
        }
        for snapshot in inventory.snapshots.values() {
            lacking.entry(snapshot.diff_id).or_insert(snapshot.blob);
        }
        lacking.retain(|diff_id, _| !self.layers.good.contains_key(diff_id));
        lacking
    }

    /// For each lacking layer, tries the node's other blobs that may have its diff ID, one by one.
    fn read_other_blobs(&mut self, intact: &HashMap<Digest, Scan>) -> Result<()> {
        let lacking = self.lacking();
        let mut claims = Vec::new();
        for namespace in self.context.inventory.records.namespaces.values() {
            // The digest of a plain layer is its diff ID.
            let labels = namespace.content.iter();
            claims.extend(labels.map(|(digest, diff_id)| (*digest, diff_id.unwrap_or(*digest))));
        }
        claims.extend(intact.values().filter_map(|scan| Some((scan.digest, scan.diff_id?))));
        for snapshot in self.context.inventory.snapshots.values() {
            if let (Some(blob), []) = (snapshot.blob, &snapshot.images[..]) {
                claims.push((blob.digest, snapshot.diff_id));
            }
        }

        let mut candidates: BTreeMap<Digest, BTreeSet<(Digest, u64)>> = BTreeMap::new();
        for (digest, diff_id) in claims {
            if lacking.contains_key(&diff_id)
                && !self.layers.bad_blobs.contains_key(&digest)
                && let Ok((_, size)) = content::open(&self.context.containerd.root, digest)
            {
                candidates.entry(diff_id).or_default().insert((digest, size));
            }
        }
        while !candidates.is_empty() {
            let mut jobs = Vec::new();
            for (diff_id, blobs) in &mut candidates {
                jobs.extend(blobs.pop_first().map(|(digest, size)| (digest, size, Some(*diff_id))));
            }
            self.read_files(&jobs)?;
            let good = &self.layers.good;
            candidates.retain(|diff_id, blobs| !blobs.is_empty() && !good.contains_key(diff_id));
        }
        Ok(())
    }

    fn fetch_the_rest(&mut self) -> Result<()> {
        if self.context.settings.against.is_empty() {
            return Ok(());
        }
        let needs = self.needs();
        let deliveries = self.context.blobs().fetch(&needs, |position, pass, bytes| {
            let need = &needs[position];
            let (scan, compared) = self.scan(need.diff_id, pass, bytes)?;
            Ok(blobs::accept_for(need, scan).map(|scan| (scan, compared)))
        })?;
        for (need, delivery) in needs.into_iter().zip(deliveries) {
            let Some(diff_id) = need.diff_id else { continue };
            match delivery {
                Delivery::From(source, reading) => {
                    self.accept(diff_id, BlobCopy::Source { source, need: need.into() }, reading);
                }
                Delivery::Lacking(reasons) if reasons.is_empty() => {}
                Delivery::Lacking(reasons) => {
                    self.layers.unfetched.insert(diff_id, reasons);
                }
            }
        }
        Ok(())
    }

    fn needs(&self) -> Vec<Need> {
        let mut needs = BTreeMap::new();
        for (diff_id, blob) in self.lacking() {
            let need = Need {
                kind: BlobKind::Layer,
                digest: blob.map_or(diff_id, |blob| blob.digest),
                size: blob.map(|blob| blob.size),
                diff_id: Some(diff_id),
                image_names: Vec::new(),
            };
            needs.insert(diff_id, need);
        }
        for image in self.context.inventory.images.values() {
            for layer in &image.content.layers {
                if let Some(need) = needs.get_mut(&layer.diff_id) {
                    need.image_names.extend(image.names());
                }
            }
        }
        needs.into_values().collect()
    }

    /// With records out of reach, a blob's name is all that says what it should hold.
    fn hash_unreached_blobs(&mut self, reached: &BTreeMap<Digest, RecordedBlob>) -> Result<()> {
        let Context { containerd, inventory, .. } = self.context;
        let mut done: BTreeSet<_> = reached.keys().chain(self.layers.bad_blobs.keys()).collect();
        for image in inventory.images.values() {
            done.extend(image.content.documents.iter().map(|blob| &blob.digest));
        }
        let mut blobs = Vec::new();
        for digest in content::files(&containerd.root) {
            if !done.contains(&digest)
                && let Ok((_, size)) = content::open(&containerd.root, digest)
            {
                let blob = Blob { digest, size, noun: "blob" };
                blobs.push(RecordedBlob { blob, images: Vec::new() });
            }
        }
        self.hash_blobs(&Vec::from_iter(&blobs), &HashMap::new())?;
        Ok(())
    }

    /// Reads blobs of the node, each given by digest, size and the layer that it may be. What the
    /// bodies of one showed counts only once it has proved to be that layer.
    fn read_files(
        &mut self,
        jobs: &[(Digest, u64, Option<Digest>)],
    ) -> Result<Vec<Result<Scan, Unread>>> {
        let copies: Vec<_> =
            jobs.iter().map(|&(digest, size, _)| BlobCopy::Node { digest, size }).collect();
        let readings = self.context.blobs().read_each(&copies, |position, pass, bytes| {
            let (_, _, diff_id) = jobs[position];
            Ok(match self.scan(diff_id, pass, bytes)? {
                (Ok(scan), compared) => Received::Accepted((scan, compared)),
                (Err(error), _) => Received::Broken(error),
            })
        })?;

        let mut scans = Vec::new();
        for ((&(digest, _, diff_id), copy), reading) in jobs.iter().zip(copies).zip(readings) {
            scans.push(reading.map(|(scan, compared)| {
                if let Some(diff_id) = diff_id
                    && scan.digest == digest
                    && scan.diff_id == Some(diff_id)
                {
                    self.accept(diff_id, copy, (scan.clone(), compared));
                }
                scan
            }));
        }
        Ok(scans)
    }

    fn holders_of(&self, diff_id: Option<Digest>) -> &[SnapshotId] {
        diff_id.and_then(|diff_id| self.holders.get(&diff_id)).map_or(&[], Vec::as_slice)
    }

    fn scan(
        &self,
        diff_id: Option<Digest>,
        pass: Pass<'_>,
        bytes: &mut dyn Read,
    ) -> Result<(io::Result<Scan>, Vec<Compared>)> {
        let folders = self.holders_of(diff_id).iter().filter_map(|id| self.files[*id].folder());
        let mut comparer = Comparer::new(folders, None);
        let scan = pass.scan(bytes, Some(&mut comparer))?;
        Ok((scan, comparer.finish()))
    }

    /// Keeps a reading of a copy that has proved to be the layer `diff_id`.
    fn accept(&mut self, diff_id: Digest, copy: BlobCopy, (scan, compared): Reading) {
        let Ok(listing) = scan.listing else { return };
        for (holder, bodies) in self.holders_of(Some(diff_id)).to_vec().into_iter().zip(compared) {
            self.bodies.insert((holder, diff_id), bodies);
        }
        let layer =
            GoodLayer { listing, copy, digest: scan.digest, unpacked_size: scan.unpacked_size };
        self.layers.good.insert(diff_id, layer);
    }
}
