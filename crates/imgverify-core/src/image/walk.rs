//! From a name's target down to the image that containerd would run.

use std::{borrow::Cow, collections::BTreeSet};

use base64::Engine;

use super::{
    Blob, Config, Descriptor, Document, Image, Layer, Store,
    document::{ConfigDocument, Role},
    json,
};
use crate::{Code, Digest, Limit, Platform, Result, digest, limit, report::Draft, text};

/// The images below `target`: for each of the `wanted` platforms, the one that containerd would
/// choose. Where it would find none, every image that is there stands in, marked as foreign.
pub fn resolve(store: &dyn Store, target: &Descriptor, wanted: &[Platform]) -> Result<Vec<Image>> {
    let mut images: Vec<Image> = Vec::new();
    for platform in wanted {
        let mut walk = Walk { store, target, visits: 0 };
        for image in walk.for_platform(platform)? {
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
    let (mut walk, mut images) = (Walk { store, target, visits: 0 }, Vec::new());
    walk.gather(target, walk.blank(), &mut images)?;
    Ok(images)
}

struct Walk<'a> {
    store: &'a dyn Store,
    target: &'a Descriptor,
    visits: u64,
}

/// Where a walk for one platform ends.
enum Choice {
    Found(Box<Image>),
    /// The index lists the platform, and its manifest is not there.
    Absent(Box<Image>),
    NoMatch,
}

impl Walk<'_> {
    fn for_platform(&mut self, platform: &Platform) -> Result<Vec<Image>> {
        let absent = match self.choose(self.target, platform, self.blank())? {
            Choice::Found(image) => return Ok(vec![*image]),
            Choice::Absent(image) => Some(*image),
            Choice::NoMatch => None,
        };
        let mut present = present(self.store, self.target)?;
        let platforms = present.iter().filter_map(|image| Some(&image.config.as_ref()?.platform));
        let platforms: BTreeSet<_> = platforms.collect();
        // containerd makes no second try, even if a platform that it could run is there.
        let runnable = platforms.iter().any(|other| platform.rank(other).is_some());
        let symptom = match absent {
            Some(image) if present.is_empty() || runnable => return Ok(vec![image]),
            Some(image) => image.problems.last().and_then(|problem| problem.0.symptom.clone()),
            None => None,
        };
        let found = if platforms.is_empty() { "none".into() } else { text::some_of(platforms, 20) };
        let missing =
            Draft::new(Code::PlatformMissing, format!("no image for {platform}, only for {found}"))
                .expected(platform)
                .found(found)
                .symptom(
                    symptom.as_deref().unwrap_or("no match for platform in manifest: not found"),
                )
                .fix(format!(
                    "get the {platform} image; to check one for another machine, give --platform"
                ));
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
            let listed = !std::ptr::eq(node, self.target) && !self.holds(node);
            return Ok(if listed {
                Choice::Absent(image.into())
            } else {
                Choice::Found(image.into())
            });
        };
        if node.role() == Role::Manifest {
            self.read_manifest(&document, &mut image)?;
            let own =
                node.platform().or(image.config.as_ref().map(|config| config.platform.clone()));
            let suits = own.is_none_or(|own| platform.rank(&own).is_some());
            return Ok(if suits { Choice::Found(image.into()) } else { Choice::NoMatch });
        }
        let rank =
            |child: &Descriptor| child.platform().map_or(Some(u32::MAX), |own| platform.rank(&own));
        let candidates = document.manifests.iter().filter_map(|child| Some((rank(child)?, child)));
        match candidates.min_by_key(|(rank, _)| *rank) {
            Some((_, child)) => self.choose(child, platform, image),
            None => Ok(Choice::NoMatch),
        }
    }

    /// Collects every image whose manifest is present, attestations aside.
    fn gather(
        &mut self,
        node: &Descriptor,
        mut image: Image,
        found: &mut Vec<Image>,
    ) -> Result<()> {
        if !self.holds(node) || node.platform().is_some_and(|platform| platform.is_attestation()) {
            return Ok(());
        }
        match self.open(node, &mut image)? {
            Some(index) if node.role() == Role::Index => {
                for child in &index.manifests {
                    self.gather(child, image.clone(), found)?;
                }
            }
            manifest => {
                if let Some(manifest) = manifest {
                    self.read_manifest(&manifest, &mut image)?;
                }
                found.push(image);
            }
        }
        Ok(())
    }

    fn holds(&self, node: &Descriptor) -> bool {
        !node.data.is_empty() || node.sha256().is_none_or(|digest| self.store.claims(digest))
    }

    /// Reads an index or a manifest. If that fails, `image` has the problem.
    fn open(&mut self, node: &Descriptor, image: &mut Image) -> Result<Option<Document>> {
        self.visits += 1;
        limit::check(Limit::Manifests, self.visits)
            .and(limit::check(Limit::IndexDepth, image.documents.len() as u64))
            .map_err(|limit| limit::passed(limit, format!("image {}", image.id.short())))?;
        let role = node.role();
        let noun = if role == Role::Index { "index" } else { "manifest" };
        let Some(bytes) = self.fetch(node, noun, image)? else { return Ok(None) };
        match json::decode(&bytes).and_then(|document| validate(node, document)) {
            Ok(document) => return Ok(Some(document)),
            Err(why) => image.problems.push(invalid(Code::ManifestInvalid, noun, node, why)),
        }
        Ok(None)
    }

    fn fetch(
        &self,
        node: &Descriptor,
        noun: &'static str,
        image: &mut Image,
    ) -> Result<Option<Cow<'_, [u8]>>> {
        let Some(blob) = blob(node, noun, image) else { return Ok(None) };
        limit::check(Limit::DocumentSize, blob.size)
            .map_err(|limit| limit::passed(limit, format!("{noun} {}", blob.digest.short())))?;
        image.documents.push(blob);
        let inline =
            base64::engine::general_purpose::STANDARD.decode(&node.data).unwrap_or_default();
        if !inline.is_empty()
            && blob.mismatch(inline.len() as u64, Some(Digest::of(&inline))).is_none()
        {
            return Ok(Some(inline.into()));
        }
        let (bytes, problem) = self.store.document(&blob);
        image.problems.extend(problem);
        Ok(bytes)
    }

    fn read_manifest(&self, manifest: &Document, image: &mut Image) -> Result<()> {
        let Some(config) = &manifest.config else { return Ok(()) };
        image.id = config.sha256().unwrap_or(image.id);
        limit::check(Limit::Layers, manifest.layers.len() as u64)
            .map_err(|limit| limit::passed(limit, format!("image {}", image.id.short())))?;
        let is_layer = |node: &Descriptor| matches!(node.role(), Role::Layer | Role::PlainLayer);
        let bytes = self.fetch(config, "config", image)?;
        // Charts and signatures are stored as images too; they have blobs to check and nothing to run.
        let artifact = config.role() != Role::Config
            || !(manifest.layers.is_empty() || manifest.layers.iter().any(is_layer));
        let mut diff_ids = Vec::new();
        if manifest.layers.iter().any(|node| node.role() == Role::EncryptedLayer) {
            let message = "the image's layers are encrypted, so only their digests were checked";
            image.problems.push(Draft::new(Code::Unverified, message));
        } else if let Some(bytes) = bytes.filter(|_| !artifact) {
            match read_config(&bytes, manifest.layers.iter().filter(|node| is_layer(node)).count())
            {
                Ok(read) => (image.config, diff_ids) = (Some(read.0), read.1),
                Err(why) => {
                    image.problems.push(invalid(Code::ConfigInvalid, "config", config, why))
                }
            }
        }

        let mut diff_ids = diff_ids.into_iter();
        for node in &manifest.layers {
            let Some(blob) = blob(node, if is_layer(node) { "layer" } else { "blob" }, image)
            else {
                image.opaque.extend(image.layers.drain(..).map(|layer| layer.blob));
                (image.config, diff_ids) = (None, Vec::new().into_iter());
                continue;
            };
            match is_layer(node).then(|| diff_ids.next()).flatten() {
                Some(diff_id) => {
                    let chain_id =
                        digest::chain_id(image.layers.last().map(|below| below.chain_id), diff_id);
                    image.layers.push(Layer {
                        blob,
                        diff_id,
                        chain_id,
                        plain: node.role() == Role::PlainLayer,
                    });
                }
                None => image.opaque.push(blob),
            }
        }
        Ok(())
    }
}

fn blob(node: &Descriptor, noun: &'static str, image: &mut Image) -> Option<Blob> {
    if let (Some(digest), Ok(size)) = (node.sha256(), node.size.try_into()) {
        return Some(Blob { digest, size, noun });
    }
    image.problems.push(if node.digest.starts_with("sha512:") && node.size >= 0 {
        Draft::new(
            Code::Unverified,
            format!("{noun} {} is not named by SHA-256, so it was not checked", node.digest),
        )
        .fix("copy the image with SHA-256 digests; containerd imports no others from an archive")
    } else {
        invalid(
            Code::ManifestInvalid,
            noun,
            node,
            "its descriptor has an invalid digest or size".into(),
        )
    });
    None
}

fn invalid(code: Code, noun: &str, node: &Descriptor, why: String) -> Draft {
    let name = node.sha256().map_or_else(|| format!("{:?}", node.digest), |digest| digest.short());
    let mut draft = Draft::new(code, format!("{noun} {name} is invalid")).cause(why);
    draft.0.blob = node.sha256();
    draft.fix("build or save the image again")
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

fn read_config(bytes: &[u8], layers: usize) -> Result<(Config, Vec<Digest>), String> {
    let document: ConfigDocument = json::decode(bytes)?;
    let diff_ids = document.rootfs.diff_ids.iter().map(|text| text.parse());
    let diff_ids: Vec<Digest> =
        diff_ids.collect::<Result<_, _>>().map_err(|error| format!("a diff ID is {error}"))?;
    if diff_ids.len() != layers {
        return Err(format!(
            "it has {} for {}",
            text::count(diff_ids.len(), "diff ID"),
            text::count(layers, "layer")
        ));
    }
    Ok((Config { platform: document.platform.normalised(), process: document.config }, diff_ids))
}
