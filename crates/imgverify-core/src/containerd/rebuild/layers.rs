//! Finds the directories of layers that no record places, by the layers' file lists.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::Read,
    sync::Arc,
};

use imgverify_engine::{
    Digest, Result,
    layer::{
        Listing, Pass,
        cached::{CachedLayer, FileHasher},
    },
    rootfs::{Rules, Tree},
    source::{BlobKind, Delivery, Need, Received},
};

use super::{
    documents::Layer,
    schema::Name,
    snapshots::{Chains, Snapshots},
    store::Store,
};
use crate::{
    containerd::Containerd,
    diff::identify::{self, Candidate, Wanted},
    evidence::blobs::{self, BlobCopy, Blobs},
};

/// The file lists of layers, from the cache, the node's blobs or a layer source.
pub(super) struct Lists<'a> {
    pub(super) store: &'a Store,
    pub(super) blobs: Blobs<'a>,
    /// Whether a layer may be read. A quick scan takes only what the cache has.
    pub(super) may_read: bool,
    /// By chain ID, the names of the images that have that layer, for a registry.
    pub(super) image_names: HashMap<Digest, Vec<String>>,
    /// By diff ID.
    pub(super) known: HashMap<Digest, CachedLayer>,
    /// The node's blobs that were read, and hash right.
    pub(super) sound_blobs: BTreeSet<Digest>,
}

impl Lists<'_> {
    fn load(&mut self, layers: &[&Layer]) -> Result<()> {
        let mut lacking: BTreeMap<Digest, Vec<&Layer>> = BTreeMap::new();
        for layer in layers.iter().filter(|layer| !self.known.contains_key(&layer.diff_id)) {
            lacking.entry(layer.diff_id).or_default().push(layer);
        }
        if let Some(cache) = self.blobs.run.cache() {
            for diff_id in lacking.keys().copied() {
                self.known
                    .extend(CachedLayer::load(cache, diff_id).found().map(|own| (diff_id, own)));
            }
        }
        if !self.may_read {
            return Ok(());
        }

        lacking.retain(|diff_id, _| !self.known.contains_key(diff_id));
        let is_on_node = |layer: &&&Layer| self.store.blobs.contains(&layer.blob);
        let own: Vec<_> =
            lacking.values().filter_map(|layers| layers.iter().find(is_on_node)).collect();
        let copies: Vec<_> = own
            .iter()
            .map(|layer| BlobCopy::Node { digest: layer.blob, size: layer.size })
            .collect();
        let read = self
            .blobs
            .read_each(&copies, |position, pass, bytes| list(pass, bytes, own[position].diff_id))?;
        for (layer, read) in own.iter().zip(read) {
            if let Ok((digest, list)) = read {
                self.known.insert(layer.diff_id, list);
                if digest == layer.blob {
                    self.sound_blobs.insert(digest);
                }
            }
        }

        lacking.retain(|diff_id, _| !self.known.contains_key(diff_id));
        let needs: Vec<_> = lacking.values().map(|layers| self.need(layers[0])).collect();
        let diff_ids: Vec<_> = lacking.into_keys().collect();
        let fetched = self
            .blobs
            .fetch(&needs, |position, pass, bytes| list(pass, bytes, diff_ids[position]))?;
        for (diff_id, delivery) in diff_ids.into_iter().zip(fetched) {
            if let Delivery::From(_, (_, list)) = delivery {
                self.known.insert(diff_id, list);
            }
        }
        Ok(())
    }

    fn need(&self, layer: &Layer) -> Need {
        Need {
            diff_id: Some(layer.diff_id),
            image_names: self.image_names.get(&layer.chain_id).cloned().unwrap_or_default(),
            ..Need::blob(BlobKind::Layer, layer.blob, layer.size)
        }
    }
}

/// The digest of a blob and its file list, if it is the layer `diff_id`.
fn list(
    pass: Pass<'_>,
    bytes: &mut dyn Read,
    diff_id: Digest,
) -> Result<Received<(Digest, CachedLayer)>> {
    let mut hasher = FileHasher::default();
    let scan = pass.scan(bytes, Some(&mut hasher))?;
    Ok(match blobs::accept_if(scan, |scan| scan.diff_id == Some(diff_id)) {
        Received::Accepted(scan) => match scan.listing {
            Ok(listing) => {
                let (hashes, unpacked_size) = (hasher.finish(), scan.unpacked_size);
                Received::Accepted((scan.digest, CachedLayer { listing, hashes, unpacked_size }))
            }
            Err(_) => Received::Wrong,
        },
        Received::Wrong => Received::Wrong,
        Received::Broken(error) => Received::Broken(error),
    })
}

/// Places those of `chains` that have no directory. Unless `may_add`, only those that are on
/// record. Returns the diff IDs of the layers whose file lists could not be had.
pub(super) fn place(
    snapshots: &mut Snapshots<'_>,
    chains: &Chains,
    may_add: bool,
    lists: &mut Lists<'_>,
    containerd: &Containerd,
) -> Result<BTreeSet<Digest>> {
    let mut open: Vec<&Name> = chains.keys().collect();
    open.retain(|name| snapshots.directory_of(name).is_none() && (may_add || snapshots.has(name)));
    if open.is_empty() || snapshots.free.is_empty() {
        return Ok(BTreeSet::new());
    }
    // A layer that is on record comes before one that may never have been unpacked here.
    open.sort_by_cached_key(|name| (!snapshots.has(name), chain_of(chains, name).len()));
    let layers: Vec<_> = open.iter().flat_map(|name| chain_of(chains, name)).collect();
    lists.load(&layers)?;

    let snapshotter = &snapshots.backend.snapshotter;
    let rules = snapshotter.format.rules(containerd.idmap.is_some());
    let mut trees = HashMap::new();
    let (mut names, mut wanted, mut unlisted) = (Vec::new(), Vec::new(), BTreeSet::new());
    for name in open {
        let chain = chain_of(chains, name);
        let lists: Vec<_> = chain.iter().map(|layer| lists.known.get(&layer.diff_id)).collect();
        // A full copy holds the files of every layer below it too.
        let needed = if snapshotter.format.is_layered() { chain.len() - 1 } else { 0 };
        if lists[needed..].iter().any(Option::is_none) {
            unlisted.insert(chains[name].diff_id);
            continue;
        }
        let mut tree = None;
        for (layer, list) in chain.iter().zip(&lists) {
            let apply = || apply(tree.clone(), list.map(|own| own.listing.clone()), rules);
            tree = trees.entry(layer.chain_id).or_insert_with(apply).clone();
            if tree.is_none() {
                break;
            }
        }
        if let Some(tree) = tree {
            let hashes = lists.iter().map(|list| list.map(|own| &own.hashes)).collect();
            wanted.push(Wanted { tree, hashes });
            names.push(name);
        }
    }

    let mut candidates = Vec::new();
    for id in snapshots.free.iter().copied() {
        candidates.extend(snapshotter.folder_of(id).map(|folder| Candidate { id, folder }));
    }
    let found =
        identify::identify(containerd, snapshotter.format, lists.blobs.run, &wanted, &candidates)?;
    for (name, id) in names.into_iter().zip(found) {
        if let Some(id) = id {
            snapshots.place(name, &chains[name], id);
        }
    }
    Ok(unlisted)
}

/// A lower layer with no file list is taken to be empty.
fn apply(
    parent: Option<Arc<Tree>>,
    listing: Option<Arc<Listing>>,
    rules: Rules,
) -> Option<Arc<Tree>> {
    let listing = listing.unwrap_or_default();
    let apply = |rules| Tree::apply(parent.clone(), listing.clone(), rules).ok();
    apply(rules).or_else(|| apply(Rules::Mounted)).map(Arc::new)
}

/// The layers of the snapshot `name`, from the lowest to its own.
fn chain_of<'a>(chains: &'a Chains, name: &Name) -> Vec<&'a Layer> {
    let below = |layer: &&Layer| chains.get(&Name::new(&name.namespace, layer.parent?));
    let mut chain: Vec<_> = std::iter::successors(chains.get(name), below).collect();
    chain.reverse();
    chain
}
