//! Tells which directory holds which layer, where no record says.
//!
//! Comparing each directory with each layer would take quadratic time. So both are first reduced
//! to sets of features, and a layer is compared only with the few directories that are most like it.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::fd::AsFd,
    sync::Arc,
};

use imgverify_engine::{
    Result, Run,
    fs::{
        disk::{self, Folder},
        idmap::IdMap,
        path,
    },
    layer::{
        cached::{FileHash, FileHashes},
        meta::Kind,
    },
    rootfs::{Tree, tree::Node},
    run::parallel,
};

use super::{
    compare::Comparison,
    difference::Fault,
    reader::{Reader, Slot},
};
use crate::{containerd::Containerd, evidence::contents::marks_are_hidden, snapshotter::Format};

/// How many directories are ranked for one layer, and how many of those are compared with it.
const RANKED: usize = 32;
const COMPARED: usize = 4;
/// Up to one path in this many may be wrong in a way that no power cut explains.
const TOLERATED_ONE_IN: usize = 10;

/// What a snapshot should hold.
pub(crate) struct Wanted<'a> {
    pub(crate) tree: Arc<Tree>,
    /// By position in the chain. Absent for a lower layer whose file list is not known.
    pub(crate) hashes: Vec<Option<&'a FileHashes>>,
}

/// A directory of a snapshotter. They are given in the order of their ids.
pub(crate) struct Candidate {
    pub(crate) id: u64,
    pub(crate) folder: Folder,
}

/// How well a directory fits a layer, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Exact,
    /// Files are empty, as a power cut leaves them.
    Emptied,
    Damaged,
    None,
}

/// The hash of one fact about one path.
type Feature = u64;

fn feature(fact: impl Hash) -> Feature {
    let mut hasher = DefaultHasher::new();
    fact.hash(&mut hasher);
    hasher.finish()
}

/// The features of a layer or of a directory.
#[derive(Default)]
struct Sketch {
    features: Vec<Feature>,
    paths: usize,
}

impl Sketch {
    fn add_whiteout(&mut self, path: &[u8]) {
        self.features.push(feature(path));
        self.paths += 1;
    }

    /// Returns the feature of its size.
    fn add(&mut self, path: &[u8], kind: Kind, mode: u32, owner: (u32, u32), size: u64) -> Feature {
        let sized = feature((path, size));
        self.features.extend([feature((path, kind as u8, mode)), feature((path, owner))]);
        if kind == Kind::File {
            self.features.push(sized);
        }
        self.paths += 1;
        sized
    }

    fn finish(mut self) -> Self {
        // An empty layer has no other feature.
        self.features.push(feature(self.paths));
        self.features.sort_unstable();
        self.features.dedup();
        self
    }

    /// In thousandths, the share of the features of both that each has.
    fn likeness(&self, other: &Self) -> usize {
        let shared =
            self.features.iter().filter(|own| other.features.binary_search(own).is_ok()).count();
        shared * 1000 / (self.features.len() + other.features.len() - shared)
    }
}

/// The id of the directory that holds each of `wanted`. No directory is given twice, and the
/// earlier layers choose first.
pub(crate) fn identify(
    containerd: &Containerd,
    format: &'static Format,
    run: &Run,
    wanted: &[Wanted<'_>],
    candidates: &[Candidate],
) -> Result<Vec<Option<u64>>> {
    let rootless = containerd.idmap.is_some();
    let mut idmap = containerd.idmap.clone().unwrap_or_else(IdMap::identity);
    let (layers, contested) = sketch_layers(wanted, format);
    let reader = Reader { format, rootless, idmap: &idmap };
    let directories = parallel::map(run, candidates, |candidate| {
        // One that cannot be read is like no layer.
        Ok(sketch_directory(reader, &candidate.folder, &contested, run).unwrap_or_default())
    })?;
    let mut index = Index::new(&directories);

    if !idmap.complete {
        let mut likeliest = Vec::new();
        for (layer, sketch) in wanted.iter().zip(&layers) {
            if let (Some(position), Some(listing)) =
                (index.ranked(sketch).first(), layer.tree.layers.last())
            {
                likeliest.push((&candidates[*position].folder, &**listing));
            }
        }
        super::owners::learn(&mut idmap, likeliest.into_iter(), &containerd.host);
    }
    let reader = Reader { format, rootless, idmap: &idmap };

    let mut found = vec![None; wanted.len()];
    let mut fits = HashMap::new();
    for tolerated in [Fit::Exact, Fit::Emptied, Fit::Damaged] {
        for (layer, sketch) in layers.iter().enumerate() {
            if found[layer].is_some() {
                continue;
            }
            for position in index.ranked(sketch) {
                let fit = match fits.get(&(layer, position)) {
                    Some(fit) => *fit,
                    None => fit(reader, &wanted[layer], sketch, &candidates[position].folder, run)?,
                };
                fits.insert((layer, position), fit);
                if fit <= tolerated {
                    found[layer] = Some(candidates[position].id);
                    index.is_taken[position] = true;
                    break;
                }
            }
        }
    }
    Ok(found)
}

/// Also returns the sizes, by their features, that layers have with different bytes. Only those
/// files must be hashed to tell the layers apart.
fn sketch_layers(wanted: &[Wanted<'_>], format: &Format) -> (Vec<Sketch>, HashSet<Feature>) {
    let mut first_hashes: HashMap<Feature, &FileHash> = HashMap::new();
    let mut contested = HashSet::new();
    let mut sketches = Vec::new();
    for layer in wanted {
        let (mut sketch, mut files) = (Sketch::default(), Vec::new());
        let tree = &layer.tree;
        for (path, node) in own_nodes(tree, format.is_layered()) {
            let Some(node) = node else {
                sketch.add_whiteout(&path);
                continue;
            };
            let meta = tree.meta(node);
            let size = node.entry().map_or(0, |entry| tree.entry(entry).size);
            let sized = sketch.add(&path, tree.kind(node), meta.mode, (meta.uid, meta.gid), size);
            if let Node::Leaf { inode, .. } = node
                && let Some(hash) =
                    layer.hashes[usize::from(inode.layer)].and_then(|own| own.get(inode.index))
            {
                if *first_hashes.entry(sized).or_insert(hash) != hash {
                    contested.insert(sized);
                }
                files.push((sized, hash));
            }
        }
        sketches.push((sketch, files));
    }
    let mut finished = Vec::new();
    for (mut sketch, files) in sketches {
        let files = files.into_iter().filter(|(sized, _)| contested.contains(sized));
        sketch.features.extend(files.map(feature));
        finished.push(sketch.finish());
    }
    (finished, contested)
}

/// The paths that a snapshot's own directory holds. A whiteout has no node.
fn own_nodes(tree: &Tree, is_layered: bool) -> Vec<(Vec<u8>, Option<&Node>)> {
    let mut nodes = Vec::new();
    if !is_layered {
        tree.walk(|parent, name, node| nodes.push((path::join(parent, name), Some(node))));
        return nodes;
    }
    let top = tree.layers.len().saturating_sub(1);
    let mut pending = vec![(Vec::new(), &*tree.root)];
    while let Some((parent, directory)) = pending.pop() {
        if usize::from(directory.layer) != top {
            continue;
        }
        for (name, node) in directory.changes.iter() {
            let path = path::join(&parent, name);
            if let Some(Node::Directory(below)) = node {
                pending.push((path.clone(), below));
            }
            nodes.push((path, node.as_ref()));
        }
    }
    nodes
}

fn sketch_directory(
    reader: Reader<'_>,
    folder: &Folder,
    contested: &HashSet<Feature>,
    run: &Run,
) -> io::Result<Sketch> {
    let mut sketch = Sketch::default();
    let mut pending = vec![Vec::new()];
    while let Some(parent) = pending.pop() {
        run.proceed().map_err(io::Error::other)?;
        let directory = folder.open(&parent)?;
        for name in disk::names(&directory)?.iter().filter(|name| !reader.is_marker(name)) {
            let name = reader.meaning(name);
            let path = path::join(&parent, name);
            let Slot::Taken(inode) = reader.slot(&directory, name)? else {
                sketch.add_whiteout(&path);
                continue;
            };
            let meta = reader.idmap.inward(&inode, &Vec::new());
            let sized = sketch.add(&path, inode.kind, meta.mode, (meta.uid, meta.gid), inode.size);
            if inode.kind == Kind::Directory {
                pending.push(path);
            } else if inode.kind == Kind::File
                && contested.contains(&sized)
                && let Ok(hash) = hash(&directory, name)
            {
                sketch.features.push(feature((sized, &hash)));
            }
        }
    }
    Ok(sketch.finish())
}

fn hash(directory: impl AsFd, name: &[u8]) -> io::Result<FileHash> {
    let (mut file, _) = disk::open_file(directory, name)?;
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(&mut file)?;
    Ok(hasher.finalize().into())
}

/// The directories that have each feature.
struct Index<'a> {
    sketches: &'a [Sketch],
    holders: HashMap<Feature, VecDeque<usize>>,
    is_taken: Vec<bool>,
}

impl<'a> Index<'a> {
    fn new(sketches: &'a [Sketch]) -> Self {
        let mut holders: HashMap<_, VecDeque<_>> = HashMap::new();
        for (position, sketch) in sketches.iter().enumerate() {
            for feature in &sketch.features {
                holders.entry(*feature).or_default().push_back(position);
            }
        }
        Self { sketches, holders, is_taken: vec![false; sketches.len()] }
    }

    /// The free directories that are most like `layer`, from those that share its rarest features.
    /// Of equal ones the oldest is first: a container's copy comes after the layer.
    fn ranked(&mut self, layer: &Sketch) -> Vec<usize> {
        let mut features = layer.features.clone();
        features.retain(|feature| self.holders.contains_key(feature));
        features.sort_by_cached_key(|feature| self.holders[feature].len());
        let mut positions = Vec::new();
        for feature in features {
            let Some(holders) = self.holders.get_mut(&feature) else { continue };
            while holders.front().is_some_and(|first| self.is_taken[*first]) {
                holders.pop_front();
            }
            for position in holders.iter().copied().filter(|own| !self.is_taken[*own]) {
                if positions.len() == RANKED {
                    break;
                }
                if !positions.contains(&position) {
                    positions.push(position);
                }
            }
        }
        positions.sort_by_cached_key(|own| (Reverse(layer.likeness(&self.sketches[*own])), *own));
        positions.truncate(COMPARED);
        positions
    }
}

fn fit(
    reader: Reader<'_>,
    wanted: &Wanted<'_>,
    sketch: &Sketch,
    folder: &Folder,
    run: &Run,
) -> Result<Fit> {
    let has_layer: Vec<_> = wanted.hashes.iter().map(Option::is_some).collect();
    let comparison = Comparison {
        reader,
        folder: Some(folder),
        tree: &wanted.tree,
        has_layer: &has_layer,
        bodies: &|_| None,
        hashes: &|layer| *wanted.hashes.get(usize::from(layer))?,
        marks_hidden: marks_are_hidden(reader.rootless)
            && reader.format.marks.need_sys_admin(reader.rootless),
    };
    let (mut emptied, mut wrong) = (0, 0);
    for difference in comparison.run(run, 1)?.differences {
        match difference.fault {
            None => {}
            Some(Fault::Size(size)) if size.found == 0 => emptied += 1,
            Some(_) => wrong += 1,
        }
    }
    Ok(match (emptied, wrong) {
        (0, 0) => Fit::Exact,
        (_, 0) => Fit::Emptied,
        _ if wrong * TOLERATED_ONE_IN <= sketch.paths => Fit::Damaged,
        _ => Fit::None,
    })
}
