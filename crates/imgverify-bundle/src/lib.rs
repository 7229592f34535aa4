//! The checks on a set of images, whatever their source: layers, names, workloads and starts.

mod findings;
mod kubernetes;
mod manifests;
mod names;
pub mod pasting;
mod workloads;

use std::{collections::HashMap, sync::Arc};

use imgverify_engine::{
    Digest, Platform, Report, Result, Run,
    fs::idmap::IdMap,
    layer::{Listing, Scan, Wanted},
    oci::image::{Blob, Image, Problem},
    report::collector::Collector,
    rootfs::{Forest, Rules, Tree},
    source::{Destination, IncomingImage},
};

pub use self::{kubernetes::Manifests, names::Present};

/// What a source's one pass over the layers and other blobs of its images found.
pub trait Scans {
    /// The scan of `blob` if its bytes have the right digest, and what is wrong with it.
    /// With neither, the blob is taken as not read, and its image gets no start check.
    fn scan(&self, blob: &Blob) -> (Option<&Scan>, Option<Problem>);
}

/// How a source lists an image.
#[derive(Clone, Debug)]
pub struct Listed {
    /// The names under which CRI would find it.
    pub names: Vec<String>,
    /// The digest by which a pod can also ask for it, in the repository of each name.
    pub target: Option<Digest>,
    /// The source, and the position in it. The platforms of one image have the same.
    pub origin: (String, usize),
}

/// Passes again over each wanted layer that can be reached, and gives the new listings.
pub type ReadAgain<'a> = &'a dyn Fn(&Wanted) -> Result<Vec<Arc<Listing>>>;

/// An image of the bundle.
struct Member {
    image: Image,
    listed: Listed,
    /// Its root filesystem, if all its layers are sound.
    tree: Option<Arc<Tree>>,
}

/// The entries and uncompressed bytes of one layer.
#[derive(Default)]
struct LayerSize {
    entries: u64,
    bytes: u64,
}

/// The images that a site will have. A source adds each one, and then calls `finish`.
pub struct Bundle<'a> {
    /// The report in the making, for the source's own findings.
    pub collector: Collector,
    /// Whether the site can pull these images, so that a forced pull does no harm.
    pub pullable: bool,
    /// Normalised names that the source could not look up. They are not reported as missing.
    pub unknown_names: Vec<String>,
    run: &'a Run,
    manifests: &'a [Manifests],
    wanted: Vec<Platform>,
    idmap: Option<IdMap>,
    destination: Option<&'a Destination>,
    forest: Forest,
    members: Vec<Member>,
    /// By diff ID.
    layers: HashMap<Digest, LayerSize>,
}

impl<'a> Bundle<'a> {
    /// An empty bundle that must serve `manifests`. With `subids`, the target is rootless.
    pub fn new(run: &'a Run, manifests: &'a [Manifests], subids: Option<u32>) -> Self {
        let wanted = run.platforms_or_host();
        let mut collector = Collector::default();
        collector.scope.platforms = wanted.iter().map(ToString::to_string).collect();
        Self {
            collector,
            pullable: false,
            unknown_names: Vec::new(),
            run,
            manifests,
            wanted,
            idmap: subids.map(IdMap::with_subordinate_ids),
            destination: None,
            forest: Forest::new(if subids.is_some() { Rules::Rootless } else { Rules::Direct }),
            members: Vec::new(),
            layers: HashMap::new(),
        }
    }

    /// Judges the images for this node, as far as no platform and no ids were named. Call it first.
    pub fn hold_against(&mut self, destination: &'a Destination) {
        if self.run.platforms().is_empty() {
            self.wanted = vec![destination.platform.clone()];
            self.collector.scope.platforms = vec![destination.platform.to_string()];
        }
        if self.idmap.is_none() {
            self.idmap.clone_from(&destination.idmap);
            self.forest = Forest::new(destination.rules);
        }
        self.destination = Some(destination);
    }

    /// The images so far, for the node that is to take them.
    pub fn incoming(&self) -> Vec<IncomingImage> {
        let incoming = |member: &Member| IncomingImage {
            image: member.image.clone(),
            names: member.listed.names.clone(),
            tree: member.tree.clone(),
        };
        self.members.iter().map(incoming).collect()
    }

    /// The platforms to resolve each image for.
    pub fn platforms(&self) -> &[Platform] {
        &self.wanted
    }

    /// Checks the layers of a resolved image, and keeps it for the later checks. Returns what is
    /// wrong with it, for the source to word.
    pub fn add_image(
        &mut self,
        mut image: Image,
        listed: Listed,
        scans: &dyn Scans,
    ) -> Result<Vec<Problem>> {
        let mut of_layers = Vec::new();
        let tree = self.check_layers(&image, scans, &mut of_layers)?;
        if let Some(tree) = &tree {
            imgverify_start::platform::correct(self.run, &mut image, tree, &self.wanted);
        }
        let problems = [std::mem::take(&mut image.problems), of_layers].concat();
        self.collector.image(&image, &listed.names);
        self.members.push(Member { image, listed, tree });
        Ok(problems)
    }

    /// Checks names, workloads and starts across all the images.
    pub fn finish(mut self, read_again: ReadAgain<'_>) -> Result<Report> {
        let present = self.check_names();
        self.check_expected(&present);
        self.finish_with(&present, read_again)
    }

    /// [`finish`](Self::finish), for a source that has checked the names itself.
    pub fn finish_with(mut self, present: &Present, read_again: ReadAgain<'_>) -> Result<Report> {
        self.check_starts(present, read_again)?;
        self.run.finish_cache(&self.layers.keys().copied().collect());
        let totals = &mut self.collector.totals;
        totals.layers = self.layers.len() as u64;
        totals.files = self.layers.values().map(|layer| layer.entries).sum();
        totals.bytes = self.layers.values().map(|layer| layer.bytes).sum();
        Ok(self.collector.finish(self.run))
    }

    /// Returns the root filesystem, if every layer is sound and can be unpacked.
    fn check_layers(
        &mut self,
        image: &Image,
        scans: &dyn Scans,
        problems: &mut Vec<Problem>,
    ) -> Result<Option<Arc<Tree>>> {
        for blob in &image.opaque {
            problems.extend(scans.scan(blob).1);
        }
        let mut listings = HashMap::new();
        for layer in &image.layers {
            let size = self.layers.entry(layer.diff_id).or_default();
            let (scan, problem) = scans.scan(&layer.blob);
            problems.extend(problem);
            let Some(scan) = scan else { continue };
            if let Some(problem) = layer.check(scan)? {
                problems.push(problem);
            } else if let Ok(listing) = &scan.listing {
                *size = LayerSize { entries: listing.count().into(), bytes: scan.unpacked_size };
                if let Some(idmap) = &self.idmap {
                    problems.extend(idmap.check_layer(layer, listing));
                }
                listings.insert(layer.diff_id, listing.clone());
            }
        }
        // Windows layers follow other rules.
        let linux = image.config.as_ref().is_some_and(|config| config.platform.is_linux());
        let layers = if linux { &image.layers[..] } else { &[] };
        match self
            .forest
            .merge_within(self.run, layers, |layer| listings.get(&layer.diff_id).cloned())?
        {
            Ok(tree) => Ok(Some(tree)),
            Err(refusal) => {
                problems.extend(refusal.map(|problem| *problem));
                Ok(None)
            }
        }
    }
}
