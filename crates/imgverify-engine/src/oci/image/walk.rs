//! From a name's target down to the image that containerd would run.

use std::{borrow::Cow, collections::BTreeSet};

use base64::Engine;

use super::{
    BlobType, Descriptor, Document, Image, PlatformProof, PlatformStop, Problem, Store,
    document::Role, json, manifest,
};
use crate::{
    Digest, Limit, Platform, Result,
    run::{error, limit},
};

/// The images below `target`: for each of the `wanted` platforms, the one that containerd would
/// choose. Where it would find none, every image that is there stands in, marked as foreign.
pub fn resolve(store: &dyn Store, target: &Descriptor, wanted: &[Platform]) -> Result<Vec<Image>> {
    let mut images: Vec<Image> = Vec::new();
    for platform in wanted {
        for image in Walk::new(store, target).for_platform(platform)? {
            match images.iter_mut().find(|known| known.id == image.id) {
                Some(known) => known.problems.extend(image.problems),
                None => images.push(image),
            }
        }
    }
    Ok(images)
}

/// Every image below `target` whose manifest is there, whatever its platform.
pub fn present(store: &dyn Store, target: &Descriptor) -> Result<Vec<Image>> {
    let mut walk = Walk::new(store, target);
    let mut images = Vec::new();
    walk.gather(target, &walk.blank(), &mut images)?;
    Ok(images)
}

/// The first entry below `target` that one of the `wanted` platforms accepts, and that is not there.
pub fn first_absent(
    store: &dyn Store,
    target: &Descriptor,
    wanted: &[Platform],
) -> Result<Option<Descriptor>> {
    let mut walk = Walk::new(store, target);
    walk.first_absent(target, wanted, walk.blank())
}

struct Walk<'a> {
    store: &'a dyn Store,
    target: &'a Descriptor,
    visits: u64,
    /// The work so far, in bytes of JSON. An index can name one large document many times.
    cost: u64,
}

/// Where a walk for one platform ends.
enum Choice {
    Found(Box<Image>),
    /// The index lists the platform, and this manifest is not there.
    Absent(Box<Image>, Digest),
    NoMatch,
}

impl<'a> Walk<'a> {
    fn new(store: &'a dyn Store, target: &'a Descriptor) -> Self {
        Self { store, target, visits: 0, cost: 0 }
    }

    fn for_platform(&mut self, platform: &Platform) -> Result<Vec<Image>> {
        let absent = match self.choose(self.target, platform, self.blank())? {
            Choice::Found(image) => return Ok(vec![*image]),
            Choice::Absent(image, manifest) => Some((*image, manifest)),
            Choice::NoMatch => None,
        };
        let mut present = present(self.store, self.target)?;
        let platforms = present.iter().filter_map(|image| Some(&image.config.as_ref()?.platform));
        let platforms: BTreeSet<_> = platforms.cloned().collect();
        // containerd makes no second try, even if a platform that it could run is there.
        let runnable = platforms.iter().any(|other| platform.rank(other).is_some());
        let same_os = platforms.iter().any(|other| other.os == platform.os);
        let stop = match absent {
            Some((image, _)) if present.is_empty() || runnable => return Ok(vec![image]),
            Some((_, manifest)) => PlatformStop::ManifestAbsent(manifest),
            None if self.target.is_manifest() && same_os => PlatformStop::Exec,
            None => PlatformStop::NotListed,
        };
        let missing = Problem::NoPlatform { wanted: platform.clone(), found: platforms, stop };
        if present.is_empty() {
            present.push(self.blank());
        }
        for image in &mut present {
            image.foreign = true;
            image.problems.push(missing.clone());
        }
        Ok(present)
    }

    fn blank(&self) -> Image {
        Image {
            id: self.target.sha256().unwrap_or_else(|| Digest::of(self.target.digest.as_bytes())),
            config: None,
            layers: Vec::new(),
            opaque: Vec::new(),
            documents: Vec::new(),
            foreign: false,
            artifact: None,
            problems: Vec::new(),
        }
    }

    fn choose(
        &mut self,
        node: &Descriptor,
        platform: &Platform,
        mut image: Image,
    ) -> Result<Choice> {
        let Some(document) = self.open(node, &mut image)? else {
            let is_child = !std::ptr::eq(node, self.target);
            if is_child
                && !self.holds(node)
                && let Some(digest) = node.sha256()
            {
                return Ok(Choice::Absent(image.into(), digest));
            }
            return Ok(Choice::Found(image.into()));
        };
        if node.is_manifest() {
            self.read_manifest(&document, &mut image)?;
            return Ok(match_manifest(node, image, platform));
        }
        // An entry with no platform suits any, and comes last.
        let rank =
            |child: &Descriptor| child.platform().map_or(Some(u32::MAX), |own| platform.rank(&own));
        let candidates = document.manifests.iter().filter_map(|child| Some((rank(child)?, child)));
        match candidates.min_by_key(|(rank, _)| *rank) {
            Some((_, child)) => self.choose(child, platform, image),
            None => Ok(Choice::NoMatch),
        }
    }

    /// Collects every image whose manifest is present, attestations aside.
    fn gather(&mut self, node: &Descriptor, above: &Image, found: &mut Vec<Image>) -> Result<()> {
        if !self.holds(node) || node.platform().is_some_and(|platform| platform.is_attestation()) {
            return Ok(());
        }
        let mut image = above.clone();
        match self.open(node, &mut image)? {
            Some(index) if node.role() == Role::Index => {
                for child in &index.manifests {
                    self.gather(child, &image, found)?;
                }
            }
            Some(manifest) => {
                self.read_manifest(&manifest, &mut image)?;
                found.push(image);
            }
            None => found.push(image),
        }
        Ok(())
    }

    fn first_absent(
        &mut self,
        node: &Descriptor,
        wanted: &[Platform],
        mut image: Image,
    ) -> Result<Option<Descriptor>> {
        if node.is_foreign(wanted) {
            return Ok(None);
        }
        if !self.holds(node) {
            return Ok(Some(node.clone()));
        }
        if node.role() != Role::Index {
            return Ok(None);
        }
        let index = self.open(node, &mut image)?.unwrap_or_default();
        for child in &index.manifests {
            if let Some(absent) = self.first_absent(child, wanted, image.clone())? {
                return Ok(Some(absent));
            }
        }
        Ok(None)
    }

    fn holds(&self, node: &Descriptor) -> bool {
        !node.data.is_empty() || node.sha256().is_none_or(|digest| self.store.claims(digest))
    }

    fn check(&self, limit: Limit, value: u64) -> Result<()> {
        limit::check(limit, value)
            .map_err(|limit| error::past_limit(limit, format!("image {}", self.blank().id.short())))
    }

    fn spend(&mut self, cost: u64) -> Result<()> {
        self.cost += cost;
        self.check(Limit::DocumentsTotal, self.cost)
    }

    /// Reads an index or a manifest. If that fails, `image` has the problem.
    fn open(&mut self, node: &Descriptor, image: &mut Image) -> Result<Option<Document>> {
        self.visits += 1;
        self.check(Limit::Manifests, self.visits)?;
        self.check(Limit::IndexDepth, image.documents.len() as u64)?;
        let kind = if node.role() == Role::Index { BlobType::Index } else { BlobType::Manifest };
        let Some(bytes) = self.fetch(node, kind, image)? else { return Ok(None) };
        match json::decode(&bytes).and_then(|document| validate(node, document)) {
            Ok(document) => Ok(Some(document)),
            Err(why) => {
                let invalid = |digest| Problem::InvalidDocument { kind, digest, why };
                image.problems.extend(node.sha256().map(invalid));
                Ok(None)
            }
        }
    }

    fn fetch(
        &mut self,
        node: &Descriptor,
        kind: BlobType,
        image: &mut Image,
    ) -> Result<Option<Cow<'a, [u8]>>> {
        let Some(blob) = manifest::blob(node, kind, image) else { return Ok(None) };
        limit::check(Limit::DocumentSize, blob.size)
            .map_err(|limit| error::past_limit(limit, blob.to_string()))?;
        image.documents.push(blob);
        let inline =
            base64::engine::general_purpose::STANDARD.decode(&node.data).unwrap_or_default();
        let is_inline = !inline.is_empty()
            && blob.mismatch(inline.len() as u64, Some(Digest::of(&inline))).is_none();
        let (bytes, problem) =
            if is_inline { (Some(inline.into()), None) } else { self.store.document(&blob) };
        image.problems.extend(problem);
        self.spend(bytes.as_deref().map_or(0, json::cost))?;
        Ok(bytes)
    }

    fn read_manifest(&mut self, manifest: &Document, image: &mut Image) -> Result<()> {
        let Some(config) = &manifest.config else { return Ok(()) };
        image.id = config.sha256().unwrap_or(image.id);
        self.check(Limit::Layers, manifest.layers.len() as u64)?;
        let bytes = self.fetch(config, BlobType::Config, image)?;
        manifest::read(manifest, config, bytes.as_deref(), image);
        self.spend(image.problems.len() as u64 * limit::FINDING_SIZE)
    }
}

/// containerd trusts the platform in a manifest's descriptor, and reads the config's only if there is none.
fn match_manifest(node: &Descriptor, mut image: Image, wanted: &Platform) -> Choice {
    let suits = |platform: &Platform| wanted.rank(platform).is_some();
    let in_config = image.config.as_ref().map(|config| config.platform.clone());
    match (node.platform(), in_config) {
        (Some(listed), _) if !suits(&listed) => return Choice::NoMatch,
        (None, Some(in_config)) if !suits(&in_config) => return Choice::NoMatch,
        (Some(listed), Some(in_config)) if !suits(&in_config) && in_config.os == listed.os => {
            image.correct_platform(listed, PlatformProof::Index);
        }
        _ => {}
    }
    Choice::Found(image.into())
}

/// containerd's own checks that a document is what its descriptor says.
fn validate(node: &Descriptor, document: Document) -> Result<Document, String> {
    let own = Descriptor::new(&document.media_type, "", 0).role();
    let has_manifest_fields = document.config.is_some() || !document.layers.is_empty();
    let why = match node.role() {
        role if role == Role::Schema1 || !document.fs_layers.is_empty() => {
            "it is a Docker schema 1 manifest, which containerd does not import"
        }
        Role::Manifest if own == Role::Index || !document.manifests.is_empty() => {
            "media-type: expected manifest but found index"
        }
        Role::Index if own == Role::Manifest || has_manifest_fields => {
            "media-type: expected index but found manifest"
        }
        Role::Manifest if document.config.is_none() => "it has no config",
        Role::Manifest | Role::Index => return Ok(document),
        _ => {
            return Err(format!(
                "{:?} is not the media type of an index or a manifest",
                node.media_type
            ));
        }
    };
    Err(why.into())
}
