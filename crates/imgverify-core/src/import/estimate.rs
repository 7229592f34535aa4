//! The space that an import and its unpacking take on each filesystem.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
};

use imgverify_engine::{
    Digest, Result, Run,
    oci::image::{Blob, BlobType},
    report::ImportSpace,
    source::{Incoming, IncomingImage},
};

use super::{
    Site,
    filesystem::{Cost, Filesystem},
};
use crate::{
    containerd::{Containerd, content},
    host::{process::same_file, space::Amount},
    snapshotter::Storage,
};

/// What the records of a blob or a snapshot add to the databases.
const RECORD: Cost = Cost { bytes: 2048, inodes: 0 };

pub(super) struct Estimate {
    /// One for each filesystem. That of the snapshots is the first.
    pub(super) needs: Vec<Need>,
    /// The id of each name's image, and the bytes that it adds.
    pub(super) by_name: BTreeMap<String, (Digest, u64)>,
    /// Whether an archive takes the place of one in the images folder.
    pub(super) replaces_archive: bool,
}

/// What one filesystem gets.
pub(super) struct Need {
    pub(super) filesystem: Filesystem,
    is_of_store: bool,
    blobs: Cost,
    snapshots: Cost,
    archives: Cost,
    /// What is held until the import ends: discarded layers, unused members, replaced archives.
    temporary: Cost,
    /// containerd writes each member out before it sees that it has that blob. This is the largest such.
    duplicate: u64,
}

impl Need {
    fn new(filesystem: Filesystem, is_of_store: bool) -> Self {
        let [blobs, snapshots, archives, temporary] = [Cost::default(); 4];
        Self { filesystem, is_of_store, blobs, snapshots, archives, temporary, duplicate: 0 }
    }

    pub(super) fn lasting(&self) -> Cost {
        self.blobs + self.snapshots + self.archives
    }

    /// Unpacking begins when the last member has been read.
    pub(super) fn peak(&self) -> Cost {
        let last = Cost { bytes: self.snapshots.bytes.max(self.duplicate), ..self.snapshots };
        self.blobs + self.archives + self.temporary + last
    }

    pub(super) fn report(&self) -> ImportSpace {
        let free = |amount: Amount| (amount.all > 0).then_some(amount.free);
        let mut space = ImportSpace::default();
        space.location = self.filesystem.folder.display().to_string();
        space.bytes_needed = self.lasting().bytes;
        space.bytes_of_archives = self.archives.bytes;
        space.bytes_at_peak = self.peak().bytes;
        space.bytes_free = free(self.filesystem.space.bytes);
        space.inodes_needed = self.peak().inodes;
        space.inodes_free = free(self.filesystem.space.inodes);
        space
    }
}

impl Estimate {
    pub(super) fn of(
        containerd: &Containerd,
        site: &Site,
        incoming: &Incoming,
        run: &Run,
    ) -> Result<Self> {
        let snapshots = site.snapshotter().root.as_ref().unwrap_or(&containerd.root);
        let mut estimate = Self {
            needs: vec![Need::new(Filesystem::of(snapshots)?, true)],
            by_name: BTreeMap::new(),
            replaces_archive: false,
        };
        let content = estimate.position_of(&containerd.root.join(content::FOLDER), true)?;
        // The root says more than the name of one of its folders.
        let root = Filesystem::of(&containerd.root)?;
        for need in estimate.needs.iter_mut().filter(|own| own.filesystem.device == root.device) {
            need.filesystem = root.clone();
        }

        let mut stored: HashSet<_> = content::files(&containerd.root).into_iter().collect();
        let mut members = HashMap::new();
        for archive in &incoming.archives {
            for (digest, size) in archive.files.iter().copied() {
                let is_new = !stored.contains(&digest) && !members.contains_key(&digest);
                if is_new {
                    members.insert(digest, (size, archive.keeps_all_platforms));
                } else {
                    estimate.needs[content].duplicate = estimate.needs[content].duplicate.max(size);
                }
            }
        }

        let mut images: Vec<_> = incoming.images.iter().collect();
        images.sort_by_key(|own| own.names.iter().min());
        let mut unpacked = HashSet::new();
        for own in images.into_iter().filter(|own| !own.names.is_empty()) {
            let mut bytes = 0u64;
            for blob in own.image.documents.iter().chain(own.image.blobs()) {
                let is_kept = !(incoming.discards_layers && blob.kind == BlobType::Layer)
                    && substitute(site, incoming, own, blob).is_none();
                if is_kept && stored.insert(blob.digest) {
                    let cost = estimate.needs[content].filesystem.file(blob.size) + RECORD;
                    estimate.needs[content].blobs += cost;
                    bytes = bytes.saturating_add(cost.bytes);
                }
            }
            let cost = unpack(site, &estimate.needs[0].filesystem, own, &mut unpacked, run)?;
            estimate.needs[0].snapshots += cost;
            estimate.add_names(own, bytes.saturating_add(cost.bytes));
        }

        let need = &mut estimate.needs[content];
        let of_images = incoming.images.iter().flat_map(|own| own.image.blobs());
        let of_images: HashSet<_> = of_images.map(|blob| blob.digest).collect();
        for (digest, (size, keeps_all)) in
            members.into_iter().filter(|own| !stored.contains(&own.0))
        {
            let cost = need.filesystem.file(size);
            if keeps_all && !of_images.contains(&digest) {
                need.blobs += cost;
            } else {
                need.temporary += cost;
            }
        }
        estimate.add_archives(containerd, incoming)?;
        Ok(estimate)
    }

    /// Of the store's filesystems, the one with the least room to spare.
    pub(super) fn tightest_of_store(&self) -> &Need {
        let spare = |need: &&Need| {
            i128::from(need.filesystem.space.bytes.free) - i128::from(need.peak().bytes)
        };
        self.needs
            .iter()
            .filter(|need| need.is_of_store)
            .min_by_key(spare)
            .unwrap_or(&self.needs[0])
    }

    fn position_of(&mut self, folder: &Path, is_of_store: bool) -> Result<usize> {
        let filesystem = Filesystem::of(folder)?;
        let known = self.needs.iter().position(|own| own.filesystem.device == filesystem.device);
        Ok(known.unwrap_or_else(|| {
            self.needs.push(Need::new(filesystem, is_of_store));
            self.needs.len() - 1
        }))
    }

    /// The first name gets the bytes.
    fn add_names(&mut self, image: &IncomingImage, mut bytes: u64) {
        let mut names: Vec<_> = image.names.iter().collect();
        names.sort();
        for name in names {
            let (_, sum) = self.by_name.entry(name.clone()).or_insert((image.image.id, 0));
            *sum = sum.saturating_add(std::mem::take(&mut bytes));
        }
    }

    /// Counts the archives that are yet to be copied to the images folder.
    fn add_archives(&mut self, containerd: &Containerd, incoming: &Incoming) -> Result<()> {
        let folder = containerd.layout.and_then(|layout| layout.images_folder(&containerd.root));
        for archive in incoming.archives.iter().filter(|own| own.goes_to_folder) {
            let mut replaced = 0;
            if let (Some(folder), Some(path)) = (&folder, &archive.path) {
                let real = path.canonicalize().unwrap_or(path.clone());
                let copy = folder.join(path.file_name().unwrap_or_default());
                if same_file(&copy, path) || real.ancestors().any(|own| same_file(own, folder)) {
                    continue;
                }
                replaced = copy.symlink_metadata().map_or(0, |old| old.len());
            }
            self.replaces_archive |= replaced > 0;
            let position = self.position_of(folder.as_ref().unwrap_or(&containerd.root), false)?;
            let need = &mut self.needs[position];
            need.archives += need.filesystem.file(archive.size.saturating_sub(replaced));
            need.temporary += Cost { bytes: archive.size.min(replaced), inodes: 0 };
        }
        Ok(())
    }
}

/// The blob of the node that containerd puts in the manifest of a docker-save archive, in place of
/// the plain layer `blob`.
pub(super) fn substitute(
    site: &Site,
    incoming: &Incoming,
    image: &IncomingImage,
    blob: &Blob,
) -> Option<Blob> {
    let is_made = |manifest: &Blob| {
        incoming.archives.iter().any(|archive| archive.made_manifests.contains(&manifest.digest))
    };
    if !image.image.documents.iter().any(is_made) {
        return None;
    }
    let records = site.records().content.iter();
    let others =
        records.filter(|(own, record)| **own != blob.digest && record.diff_id == Some(blob.digest));
    let (digest, record) = others.max_by_key(|(digest, _)| **digest)?;
    Some(Blob { digest: *digest, size: record.size, kind: BlobType::Layer })
}

/// The snapshots of `image` that the node lacks, and that are not in `unpacked` yet.
fn unpack(
    site: &Site,
    filesystem: &Filesystem,
    image: &IncomingImage,
    unpacked: &mut HashSet<Digest>,
    run: &Run,
) -> Result<Cost> {
    let mut cost = Cost::default();
    let Some(top) = image.tree.as_ref().filter(|tree| !tree.layers.is_empty()) else {
        return Ok(cost);
    };
    let is_full_copy = site.snapshotter().format.storage == Storage::FullCopy;
    for (layer, tree) in image.image.layers.iter().rev().zip(top.history()) {
        run.proceed()?;
        if site.has_snapshot(layer.chain_id) || !unpacked.insert(layer.chain_id) {
            continue;
        }
        cost += filesystem.snapshot(tree, is_full_copy) + RECORD;
        // An overlay's snapshot has a directory around its files, and a work directory.
        if !is_full_copy {
            cost += filesystem.directory(0) + filesystem.directory(0);
        }
    }
    Ok(cost)
}
