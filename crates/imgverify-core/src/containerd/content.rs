//! The blobs of a node. They are read from their files, because the daemon's `Read` hides appended bytes.

use std::{
    borrow::Cow,
    cell::RefCell,
    collections::HashMap,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Digest, Limit, Result,
    fs::{disk, reading::Reading},
    oci::{
        digest,
        image::{self, Blob, BlobType, Document, Store},
    },
};

use crate::inventory::{BlobFault, records::Namespace};

pub const FOLDER: &str = "io.containerd.content.v1.content";

/// The file of the blob `digest` in the containerd root `root`.
pub fn blob_path(root: &Path, digest: Digest) -> PathBuf {
    root.join(FOLDER).join("blobs/sha256").join(digest.hex())
}

/// Opens a blob, and gives its size.
pub fn open(root: &Path, digest: Digest) -> io::Result<(File, u64)> {
    let file = disk::open_regular(&blob_path(root, digest))?;
    let size = file.metadata()?.len();
    Ok((file, size))
}

/// Opens a blob that has the size in its descriptor. containerd reads a document whatever its size.
pub fn open_sized(root: &Path, blob: &Blob) -> Result<(File, u64), BlobFault> {
    let (file, size) = open(root, blob.digest).map_err(|error| BlobFault::of_error(&error))?;
    if size != blob.size && matches!(blob.kind, BlobType::Layer | BlobType::Other) {
        return Err(BlobFault::Differs { size, digest: None });
    }
    Ok((file, size))
}

/// The bytes of a blob, if it is an intact JSON object.
pub fn read_json(root: &Path, digest: Digest) -> Option<Vec<u8>> {
    let (mut file, size) = open(root, digest).ok()?;
    let mut bytes = vec![0];
    file.read_exact(&mut bytes).ok()?;
    if bytes != b"{" || size > Limit::DocumentSize.value() {
        return None;
    }
    file.take(size).read_to_end(&mut bytes).ok()?;
    (Digest::of(&bytes) == digest).then_some(bytes)
}

/// One layer of a manifest that no image need have.
pub(crate) struct ManifestLayer {
    pub(crate) chain_id: Digest,
    pub(crate) diff_id: Digest,
    /// Absent if its descriptor is not valid.
    pub(crate) blob: Option<Blob>,
    pub(crate) is_tar: bool,
}

/// The layers of `manifest`, if the store has its config.
pub(crate) fn layers_of(root: &Path, manifest: &Document) -> Option<Vec<ManifestLayer>> {
    let config = read_json(root, manifest.config.as_ref()?.sha256()?)?;
    let mut layers: Vec<ManifestLayer> = Vec::new();
    for (diff_id, layer) in image::diff_ids(&config).into_iter().zip(&manifest.layers) {
        let chain_id = digest::chain_id(layers.last().map(|parent| parent.chain_id), diff_id);
        let blob = match (layer.sha256(), layer.size.try_into()) {
            (Some(digest), Ok(size)) => Some(Blob { digest, size, kind: BlobType::Layer }),
            _ => None,
        };
        layers.push(ManifestLayer { chain_id, diff_id, blob, is_tar: layer.is_layer() });
    }
    Some(layers)
}

/// The digests of all the blob files that can be listed.
pub(crate) fn files(root: &Path) -> Vec<Digest> {
    let entries = root.join(FOLDER).join("blobs/sha256").read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| Digest::from_hex(entry.file_name().as_encoded_bytes())).collect()
}

/// The documents of one namespace.
pub(crate) struct Content<'a> {
    root: &'a Path,
    reading: &'a Reading,
    namespace: &'a Namespace,
    /// Gives a good copy, from elsewhere, of a document that the node cannot read.
    fetched: &'a dyn Fn(Digest) -> Option<&'a [u8]>,
    faults: RefCell<HashMap<Digest, (Blob, BlobFault)>>,
}

impl<'a> Content<'a> {
    pub(crate) fn new(
        root: &'a Path,
        reading: &'a Reading,
        namespace: &'a Namespace,
        fetched: &'a dyn Fn(Digest) -> Option<&'a [u8]>,
    ) -> Self {
        Self { root, reading, namespace, fetched, faults: RefCell::default() }
    }

    /// What was wrong with a document that was asked for.
    pub(crate) fn fault(&self, digest: Digest) -> Option<(Blob, BlobFault)> {
        self.faults.borrow().get(&digest).copied()
    }

    fn read(&self, blob: &Blob) -> Result<Vec<u8>, BlobFault> {
        if !self.claims(blob.digest) {
            return Err(BlobFault::Unrecorded);
        }
        let unreadable = |error| BlobFault::of_error(&error);
        let (file, size) = open(self.root, blob.digest).map_err(unreadable)?;
        // The cache has no record of documents, so each run must see what an earlier one saw.
        let mut disk = self.reading.stream_from_disk(file, size);
        let bytes = read_document(&mut disk, size, blob.digest)?;
        if disk.divergence().is_some() {
            let (file, size) = open(self.root, blob.digest).map_err(unreadable)?;
            read_document(self.reading.stream_from_memory(file, size), size, blob.digest)?;
        }
        Ok(bytes)
    }
}

/// The bytes of `file`, if they have the digest `expected`.
fn read_document(file: impl Read, size: u64, expected: Digest) -> Result<Vec<u8>, BlobFault> {
    let mut bytes = Vec::new();
    // containerd reads the whole file, whatever size the descriptor states.
    let read = file.take(Limit::DocumentSize.value() + 1).read_to_end(&mut bytes);
    read.map_err(|error| BlobFault::of_error(&error))?;
    let digest = Digest::of(&bytes);
    if digest != expected {
        return Err(BlobFault::Differs { size, digest: Some(digest) });
    }
    Ok(bytes)
}

impl Store for Content<'_> {
    fn claims(&self, digest: Digest) -> bool {
        self.namespace.content.contains_key(&digest)
    }

    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<image::Problem>) {
        match self.read(blob) {
            Ok(bytes) => {
                let warning = blob.misstated_size(bytes.len() as u64);
                (Some(bytes.into()), warning)
            }
            Err(fault) => {
                self.faults.borrow_mut().insert(blob.digest, (*blob, fault));
                ((self.fetched)(blob.digest).map(Cow::from), Some(image::Problem::Missing(*blob)))
            }
        }
    }
}
