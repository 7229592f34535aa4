//! What is known of the members of one archive: first what it claims, then what hashing shows.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use imgverify_engine::{
    Digest, Limit,
    fs::path,
    oci::image::{self, Document, json},
    source::{BlobKind, Wanted},
};

use crate::{catalog::Saved, contents::Contents};

/// A regular file in an archive. Its digests are claims until the archive has been hashed.
#[derive(Debug)]
pub struct Candidate {
    /// Its cleaned name.
    name: Vec<u8>,
    size: u64,
    digest: Option<Digest>,
    diff_id: Option<Digest>,
    /// Whether it is a document, or a document of the archive refers to it.
    explained: bool,
}

impl Candidate {
    /// A file of which only the header has been read.
    pub fn named(name: &[u8], size: u64) -> Self {
        let name = path::clean(name);
        // Layouts, docker save, crane and skopeo all put a blob's digest into its base name.
        let mut parts = path::split(&name).1.split(|byte| matches!(byte, b'.' | b':'));
        let digest = parts.find_map(Digest::from_hex);
        Self { name, size, digest, diff_id: None, explained: false }
    }

    pub fn document(name: &[u8], size: u64, digest: Digest) -> Self {
        Self { name: path::clean(name), size, digest: Some(digest), diff_id: None, explained: true }
    }

    /// The digests under which it may be wanted.
    pub fn digests(&self) -> impl Iterator<Item = Digest> + use<> {
        self.digest.into_iter().chain(self.diff_id)
    }

    /// Whether it claims to be what is wanted. A plain layer's digest is its diff ID.
    pub fn suits(&self, wanted: &Wanted<'_>) -> bool {
        self.digests().any(|digest| Some(digest) == wanted.diff_id())
            || self.digest == Some(wanted.digest())
            || (self.diff_id == Some(wanted.digest()) && Some(self.size) == wanted.size())
    }
}

/// How far an archive has been looked into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    #[default]
    Unread,
    /// Every header and document has been read.
    Listed,
    Hashed,
}

#[derive(Debug, Default)]
pub struct Index {
    /// The state of the input that this was learned from.
    pub stamp: Option<Vec<u8>>,
    pub depth: Depth,
    /// By their positions among the members.
    pub files: BTreeMap<usize, Candidate>,
    pub documents: HashMap<Digest, Arc<[u8]>>,
    /// What is wrong with the archive as a whole.
    pub damage: Option<String>,
}

impl Index {
    /// Gives each layer the diff ID that the archive's own documents state for it.
    pub fn read_claims(&mut self) {
        let mut configs = HashMap::new();
        let mut diff_ids_of = |config: Option<Digest>| -> Arc<[Digest]> {
            let read = || {
                let bytes = config.and_then(|digest| self.documents.get(&digest));
                bytes.map(|bytes| image::diff_ids(bytes)).unwrap_or_default().into()
            };
            Arc::clone(configs.entry(config).or_insert_with(read))
        };

        let (mut by_digest, mut referred) = (HashMap::new(), HashSet::new());
        for bytes in self.documents.values().filter(|bytes| is_within_limit(bytes)) {
            let Ok(manifest) = json::decode::<Document>(bytes) else { continue };
            referred.extend(manifest.layers.iter().filter_map(|layer| layer.sha256()));
            let diff_ids = diff_ids_of(manifest.config.and_then(|config| config.sha256()));
            let layers = manifest.layers.iter().filter(|layer| layer.is_layer());
            by_digest.extend(layers.map(|layer| layer.sha256()).zip(diff_ids.iter().copied()));
        }
        by_digest.remove(&None);

        let digests: HashMap<&[u8], Option<Digest>> =
            self.files.values().map(|file| (&file.name[..], file.digest)).collect();
        let digest_of = |name: &str| *digests.get(&path::clean(name.as_bytes())[..])?;
        let list = digest_of("manifest.json").and_then(|digest| self.documents.get(&digest));
        let saved: Vec<Saved> = list
            .filter(|bytes| is_within_limit(bytes))
            .and_then(|bytes| json::decode_first(bytes).ok())
            .unwrap_or_default();
        let mut by_name = HashMap::new();
        for image in saved {
            let names = image.layers.iter().map(|name| path::clean(name.as_bytes()));
            by_name.extend(names.zip(diff_ids_of(digest_of(&image.config)).iter().copied()));
        }

        for file in self.files.values_mut() {
            file.diff_id = by_digest.get(&file.digest).or(by_name.get(&file.name)).copied();
            file.explained |= file.diff_id.is_some()
                || file.digest.is_some_and(|digest| referred.contains(&digest));
        }
        self.depth = Depth::Listed;
    }

    /// Replaces the claims with what hashing found.
    pub fn correct(&mut self, contents: Contents) {
        for (position, file) in &mut self.files {
            if let Some(hashed) = contents.file_at(*position) {
                file.digest = Some(hashed.scan.digest);
                file.diff_id = hashed.scan.diff_id.or(file.diff_id);
            }
        }
        self.documents.extend(contents.made);
        self.depth = Depth::Hashed;
    }

    pub fn diff_ids(&self) -> impl Iterator<Item = Digest> {
        self.files.values().filter_map(|file| file.diff_id)
    }

    /// Whether some file that is large enough to be a layer is not known to be any.
    pub fn has_unexplained_file(&self) -> bool {
        self.files.values().any(|file| !file.explained && file.size >= SMALLEST_LAYER)
    }

    /// Whether hashing could find one of `open`, although no file claims to be it.
    pub fn may_hide(&self, open: &[Wanted<'_>]) -> bool {
        // containerd makes up the manifests of a docker-save archive, from its layers' digests.
        let makes_manifests = self.files.values().any(|file| file.name == b"manifest.json");
        let sizes: HashSet<u64> = self.files.values().map(|file| file.size).collect();
        let unexplained = self.has_unexplained_file();
        open.iter().any(|wanted| match wanted.kind() {
            BlobKind::Manifest => makes_manifests,
            BlobKind::Layer => {
                unexplained || wanted.size().is_some_and(|size| sizes.contains(&size))
            }
            _ => false,
        })
    }
}

fn is_within_limit(document: &[u8]) -> bool {
    json::cost(document) <= Limit::DocumentsTotal.value()
}

/// The size of an empty tar under zstd, roughly. The `VERSION` files of docker save are smaller.
const SMALLEST_LAYER: u64 = 9;
