//! Writes the members of an export. A blob is proved before its first byte goes out, because a
//! stream cannot take one back, and it is hashed again as it is written.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::{self, BufWriter, Read, Write},
    path::Path,
};

use imgverify_core::{
    containerd::content,
    inventory::BlobFault,
    supply::{
        files::Directories,
        layer::{Lack, RebuiltLayer},
    },
};
use imgverify_engine::{
    Digest, Result, Run,
    layer::{Pass, Source},
    oci::{
        digest::Hasher,
        image::{Blob, Descriptor},
    },
    run::error,
};
use serde_json::{Value, json};

const BUFFER: usize = 1 << 20;

/// Why a blob is not in the archive.
#[derive(Clone)]
pub(super) struct Unwritten {
    pub(super) fault: BlobFault,
    /// For a layer, why its snapshot cannot stand in.
    pub(super) lack: Option<Lack>,
}

pub(super) struct Writer<'a, W: Write> {
    pub(super) root: &'a Path,
    directories: Directories,
    run: &'a Run,
    tar: tar::Builder<BufWriter<W>>,
    /// By digest and diff ID, what came of each blob that was tried.
    tried: HashMap<(Digest, Option<Digest>), Result<Blob, Unwritten>>,
    written: HashSet<Digest>,
}

impl<'a, W: Write> Writer<'a, W> {
    pub(super) fn new(
        archive: W,
        root: &'a Path,
        directories: Directories,
        run: &'a Run,
    ) -> Result<Self> {
        let tar = tar::Builder::new(BufWriter::with_capacity(BUFFER, archive));
        let (tried, written) = Default::default();
        let mut writer = Self { root, directories, run, tar, tried, written };
        writer.append_json("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
        Ok(writer)
    }

    /// Announces that those of `blobs` that the node has will be read twice.
    pub(super) fn plan<'b>(&self, blobs: impl Iterator<Item = &'b Blob>) {
        for digest in HashSet::<Digest>::from_iter(blobs.map(|blob| blob.digest)) {
            if let Ok((_, size)) = content::open(self.root, digest) {
                self.run.plan(size.saturating_mul(2));
            }
        }
    }

    /// Writes `blob`, or else the plain layer `diff_id`, and says which it wrote.
    pub(super) fn copy(
        &mut self,
        blob: &Blob,
        diff_id: Option<Digest>,
    ) -> Result<Result<Blob, Unwritten>> {
        if let Some(outcome) = self.tried.get(&(blob.digest, diff_id)) {
            return Ok(outcome.clone());
        }
        let outcome = match (self.copy_blob(blob)?, diff_id) {
            (None, _) => Ok(*blob),
            (Some(fault), None) => Err(Unwritten { fault, lack: None }),
            (Some(fault), Some(diff_id)) => {
                match RebuiltLayer::find(self.run, &self.directories, diff_id)? {
                    Ok(layer) => {
                        self.run.plan(layer.size);
                        match self.append_blob(diff_id, layer.size, layer.read(self.run))? {
                            None => Ok(Blob { digest: diff_id, size: layer.size, ..*blob }),
                            Some(fault) => Err(Unwritten { fault, lack: None }),
                        }
                    }
                    Err(lack) => Err(Unwritten { fault, lack: Some(lack) }),
                }
            }
        };
        self.tried.insert((blob.digest, diff_id), outcome.clone());
        Ok(outcome)
    }

    fn copy_blob(&mut self, blob: &Blob) -> Result<Option<BlobFault>> {
        let (file, size) = match content::open_sized(self.root, blob) {
            Ok(opened) => opened,
            Err(fault) => return Ok(Some(fault)),
        };
        let reading = self.run.reading();
        let hashed = Pass::new(self.run, size).hash(&mut reading.stream(&file, size))?;
        match hashed {
            Ok((digest, _)) if digest == blob.digest => {
                self.append_blob(digest, size, reading.stream(&file, size))
            }
            Ok((digest, size)) => Ok(Some(BlobFault::Differs { size, digest: Some(digest) })),
            Err(error) => Ok(Some(BlobFault::of_error(&error))),
        }
    }

    /// Writes a blob unless it is there already. Gives the fault if `bytes` have changed since they
    /// were proved.
    pub(super) fn append_blob(
        &mut self,
        digest: Digest,
        size: u64,
        bytes: impl Read,
    ) -> Result<Option<BlobFault>> {
        if self.written.contains(&digest) {
            return Ok(None);
        }
        let mut source = Source::new(bytes.take(size), self.run);
        (source.hasher, source.metered) = (Some(Hasher::default()), true);
        // The header has stated the size, so a read that fails is made up with zeros.
        let padded = Padded { input: &mut source, run: self.run }.take(size);
        let name = format!("blobs/sha256/{}", digest.hex());
        let appended = self.tar.append_data(&mut header(size), name, padded);
        self.run.proceed()?;
        appended.map_err(unwritten)?;
        match source.finish() {
            Ok(found) if found == Some(digest) => {
                self.written.insert(digest);
                Ok(None)
            }
            Ok(found) => Ok(Some(BlobFault::Differs { size, digest: found })),
            Err(error) => Ok(Some(BlobFault::of_error(&error))),
        }
    }

    /// Writes the index of `targets`, by name, and ends the archive.
    pub(super) fn finish(mut self, targets: &BTreeMap<String, Descriptor>) -> Result<()> {
        let entries: Vec<_> = targets.iter().map(|(name, target)| entry(name, target)).collect();
        let media_type = "application/vnd.oci.image.index.v1+json";
        let index = json!({"schemaVersion": 2, "mediaType": media_type, "manifests": entries});
        self.append_json("index.json", &index)?;
        self.tar.into_inner().and_then(|mut archive| archive.flush()).map_err(unwritten)
    }

    fn append_json(&mut self, name: &str, document: &Value) -> Result<()> {
        let text = document.to_string();
        self.tar
            .append_data(&mut header(text.len() as u64), name, text.as_bytes())
            .map_err(unwritten)
    }
}

/// Gives zeros once `input` has failed or ended, and an error only if the run must end.
struct Padded<'a, R> {
    input: R,
    run: &'a Run,
}

impl<R: Read> Read for Padded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.run.proceed().map_err(io::Error::other)?;
        match self.input.read(buffer) {
            Ok(0) | Err(_) => io::repeat(0).read(buffer),
            Ok(size) => Ok(size),
        }
    }
}

fn header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_ustar();
    header.set_size(size);
    header.set_mode(0o444);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// containerd takes the name from the first annotation, and other tools from the second.
fn entry(name: &str, target: &Descriptor) -> Value {
    let annotations =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    json!({
        "mediaType": target.media_type,
        "digest": target.digest,
        "size": target.size,
        "annotations": annotations,
    })
}

fn unwritten(source: io::Error) -> imgverify_engine::Error {
    error::writing("the archive")(source)
}
