//! Reads each layer once, and compares its bodies with every snapshot that should hold them.
//!
//! A layer is taken from the cache, else from the blob that its manifest names, else from another
//! blob of the node with the same diff ID, else from a layer source.

mod elsewhere;
mod needed;
mod own_blobs;
mod queue;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    io::{self, Read},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use imgverify_engine::{
    Digest, Result,
    cache::{Key, Lookup},
    fs::disk::Folder,
    layer::{
        Listing, Pass, Scan, Wanted,
        cached::{CachedLayer, FileHash, FileHashes},
        headers::Headers,
    },
    oci::image::Blob,
    run::parallel,
    source::{Delivery, Received},
};

use self::needed::Needed;
use super::{
    blobs::{self, BlobCopy, Unread},
    context::Context,
    files::Files,
    history::Skipped,
};
use crate::{
    diff::bodies::{Compared, Comparer},
    inventory::{BlobFault, ImageId, Inventory, SnapshotId, Table},
};

pub(crate) use self::queue::LayerQueue;

/// How long a scan waits for a watch to record the layers that have just come.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Layers {
    /// By diff ID, the layers whose bytes have proved good.
    pub good: HashMap<Digest, GoodLayer>,
    /// Blobs other than documents that containerd has a record of, and that are of no use.
    pub bad_blobs: BTreeMap<Digest, BadBlob>,
    /// The blobs that have their digests, and unpack to their layers.
    pub(crate) sound_blobs: HashSet<Digest>,
    /// Blobs that do not unpack to their layers, or are not as their descriptors say.
    pub(crate) invalid: Vec<(ImageId, imgverify_engine::oci::image::Problem)>,
    /// By diff ID, the reasons that layer sources gave for not supplying a layer.
    pub(crate) unfetched: HashMap<Digest, Vec<String>>,
    /// By diff ID, the layers that were asked for and that no layer source has.
    pub(crate) absent: HashSet<Digest>,
    /// By diff ID, the files of the cache that were damaged.
    pub(crate) damaged_entries: HashMap<Digest, PathBuf>,
}

impl Layers {
    /// Where the bytes of a layer can be read.
    pub fn copy_of(&self, diff_id: Digest) -> Option<&BlobCopy> {
        self.good.get(&diff_id)?.copy.as_ref()
    }

    /// Once the snapshots are compared, they only serve to find single files in another store.
    pub(crate) fn drop_hashes(&mut self) {
        for hashes in self.good.values_mut().filter_map(|layer| layer.hashes.as_mut()) {
            *hashes = FileHashes::default();
        }
    }

    /// The hash of one file of a layer that came from the cache.
    pub fn hash_of(&self, diff_id: Digest, entry: u32) -> Option<FileHash> {
        self.good.get(&diff_id)?.hashes.as_ref()?.get(entry).copied()
    }
}

pub struct GoodLayer {
    pub(crate) listing: Arc<Listing>,
    /// Present if it came from the cache, so that no snapshot has been compared with its bodies.
    pub(crate) hashes: Option<FileHashes>,
    /// Where it can be read again. For one from the cache, that may be nowhere.
    pub copy: Option<BlobCopy>,
    /// The digest of that copy as it is stored.
    pub digest: Digest,
    pub(crate) unpacked_size: u64,
}

pub struct BadBlob {
    pub(crate) blob: Blob,
    pub(crate) fault: BlobFault,
    /// Empty if meta.db is damaged, and no image was found that has it.
    pub(crate) images: Vec<ImageId>,
}

/// By snapshot and diff ID, what came of comparing that layer's bodies with the snapshot's files.
pub(crate) type Bodies = HashMap<(SnapshotId, Digest), Compared>;

/// One pass over a blob, and what its bodies showed of each snapshot that should hold its layer.
type Reading = (Scan, Vec<Compared>);

struct LayerReader<'a> {
    context: &'a Context<'a>,
    /// By diff ID, the snapshots to compare that layer's bodies with.
    holders: HashMap<Digest, Vec<(SnapshotId, &'a Folder)>>,
    /// See [`needed::started`].
    started: HashSet<Digest>,
    layers: Layers,
    bodies: Bodies,
}

/// Looks for the bytes of those of `diff_ids` that are only known from the cache.
pub(crate) fn find_copies(
    context: &Context<'_>,
    layers: &mut Layers,
    mut diff_ids: BTreeSet<Digest>,
) -> Result<()> {
    diff_ids.retain(|diff_id| layers.good.get(diff_id).is_some_and(|own| own.copy.is_none()));
    let mut reader = LayerReader {
        context,
        holders: HashMap::new(),
        started: HashSet::new(),
        layers: std::mem::take(layers),
        bodies: Bodies::new(),
    };
    let found = reader.read_elsewhere(diff_ids, &[], &HashSet::new());
    *layers = reader.layers;
    found
}

/// Makes another pass over the layers that the start check needs more of.
pub(crate) fn read_again(
    context: &Context<'_>,
    layers: &Layers,
    wanted: &Wanted,
) -> Result<Vec<Arc<Listing>>> {
    let (mut diff_ids, mut copies) = (Vec::new(), Vec::new());
    let mut only_cached = BTreeSet::new();
    for diff_id in wanted.layers() {
        if let Some(copy) = layers.copy_of(diff_id) {
            diff_ids.push(diff_id);
            copies.push(copy.clone());
        } else if layers.good.contains_key(&diff_id) && !context.inventory.scope.only_new {
            // A scan with `--new` may come every minute, and must not fetch a damaged image's layers each time.
            only_cached.insert(diff_id);
        }
    }
    let scans = context.blobs().read_each(&copies, |position, pass, bytes| {
        let pass = Pass { requests: wanted.of(diff_ids[position]), ..pass };
        Ok(copies[position].accept(pass.scan(bytes, None)?))
    })?;
    let mut listings: Vec<_> =
        scans.into_iter().filter_map(|scan| scan.ok()?.listing.ok()).collect();

    let needs = elsewhere::needs(context.inventory, &only_cached);
    let deliveries = context.blobs().fetch(&needs, |position, pass, bytes| {
        let need = &needs[position];
        let pass = Pass { requests: need.diff_id.and_then(|diff_id| wanted.of(diff_id)), ..pass };
        Ok(blobs::accept_for(need, pass.scan(bytes, None)?))
    })?;
    for delivery in deliveries {
        if let Delivery::From(_, scan) = delivery {
            listings.extend(scan.listing);
        }
    }
    Ok(listings)
}

fn holders<'a>(
    inventory: &Inventory,
    files: &'a Table<SnapshotId, Files>,
    skipped: &Skipped,
) -> HashMap<Digest, Vec<(SnapshotId, &'a Folder)>> {
    let mut holders: HashMap<_, Vec<_>> = HashMap::new();
    for (id, snapshot) in inventory.snapshots.iter() {
        let Some(folder) = files[id].folder() else { continue };
        if skipped.snapshots.contains(&id) {
            continue;
        }
        let mut held = BTreeSet::from([snapshot.diff_id]);
        if !inventory.format_of(id).is_layered() {
            held.extend(inventory.diff_ids(id));
        }
        for diff_id in held {
            holders.entry(diff_id).or_insert_with(|| Vec::with_capacity(1)).push((id, folder));
        }
    }
    holders
}

impl LayerReader<'_> {
    fn load_cached(&mut self, needed: &Needed) -> Result<()> {
        let Some(cache) = self.context.run.cache() else { return Ok(()) };
        let mut diff_ids = Vec::from_iter(needed.listed.iter().copied());
        diff_ids.retain(|diff_id| !needed.read.contains(diff_id));
        let deadline = Instant::now() + LONGEST_WAIT;
        for diff_id in &diff_ids {
            cache.wait_for(*diff_id, deadline, self.context.run)?;
        }
        let load = |diff_id: &Digest| Ok(CachedLayer::load(cache, *diff_id));
        let lookups = parallel::map(self.context.run, &diff_ids, load)?;
        for (diff_id, lookup) in diff_ids.into_iter().zip(lookups) {
            match lookup {
                Lookup::Found(cached) => {
                    let layer = GoodLayer {
                        listing: cached.listing,
                        hashes: Some(cached.hashes),
                        copy: None,
                        digest: diff_id,
                        unpacked_size: cached.unpacked_size,
                    };
                    self.layers.good.insert(diff_id, layer);
                }
                Lookup::Damaged => {
                    self.layers.damaged_entries.insert(diff_id, cache.locate(Key::Layer(diff_id)));
                }
                Lookup::Absent => {}
            }
        }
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
            // The programs of all layers would take much memory. If a start fails on the disk,
            // the node's blobs can be read again.
            let keeps = diff_id.is_some_and(|diff_id| self.started.contains(&diff_id));
            Ok(match self.scan(diff_id, Pass { keeps, ..pass }, bytes)? {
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

    /// Whether the layer is worth decoding although its file list is in the cache.
    fn lacks_headers(&self, diff_id: Digest) -> bool {
        self.context.run.cache().is_some_and(|cache| Headers::are_lacking(cache, diff_id))
    }

    fn holders_of(&self, diff_id: Option<Digest>) -> &[(SnapshotId, &Folder)] {
        diff_id.and_then(|diff_id| self.holders.get(&diff_id)).map_or(&[], Vec::as_slice)
    }

    fn scan(
        &self,
        diff_id: Option<Digest>,
        pass: Pass<'_>,
        bytes: &mut dyn Read,
    ) -> Result<(io::Result<Scan>, Vec<Compared>)> {
        let folders = self.holders_of(diff_id).iter().map(|(_, folder)| *folder);
        let mut comparer = Comparer::new(self.context.run, folders, None);
        let scan = pass.scan(bytes, Some(&mut comparer))?;
        Ok((scan, comparer.finish()))
    }

    /// Keeps a reading of a copy that has proved to be the layer `diff_id`.
    fn accept(&mut self, diff_id: Digest, copy: BlobCopy, (scan, compared): Reading) {
        let Ok(listing) = scan.listing else { return };
        for ((holder, _), bodies) in self.holders.get(&diff_id).into_iter().flatten().zip(compared)
        {
            self.bodies.insert((*holder, diff_id), bodies);
        }
        let layer = GoodLayer {
            listing,
            hashes: None,
            copy: Some(copy),
            digest: scan.digest,
            unpacked_size: scan.unpacked_size,
        };
        self.layers.good.insert(diff_id, layer);
    }
}
