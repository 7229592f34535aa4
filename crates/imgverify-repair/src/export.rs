//! Copies a node's images into an OCI archive. Each blob is hashed as it is written, and the index,
//! which comes last, names only the images that proved whole.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Read, Write},
    path::Path,
};

use imgverify_core::{
    containerd::{
        content,
        inventory::stored::{self, StoredImage, Variant},
    },
    inventory::BlobFault,
};
use imgverify_engine::{
    Digest, Options, Result, Run,
    oci::{
        digest::Hasher,
        image::{Blob, Descriptor},
        name,
    },
    report::Verdict,
    run::error,
};
use serde_json::json;

use crate::Node;

/// What [`Node::export`] has written.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Export {
    /// The names in the archive.
    pub names: Vec<String>,
    /// What is not whole on the node, and so is not in the archive.
    pub left_out: Vec<LeftOut>,
}

/// An image, or one of its other platforms, that an export lacks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeftOut {
    /// The image's names.
    pub names: Vec<String>,
    /// Why, for a person to read.
    pub reason: String,
}

impl Export {
    /// It has failed if anything is left out, and is incomplete if the node has no image.
    pub fn verdict(&self) -> Verdict {
        if !self.left_out.is_empty() {
            Verdict::Failed
        } else if self.names.is_empty() {
            Verdict::Incomplete
        } else {
            Verdict::Ok
        }
    }
}

impl Node {
    /// Writes the node's images, or those chosen with [`image`](Self::image), to `archive` as an
    /// OCI archive. The daemon may be stopped, and its databases damaged or lost.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify); if `archive` cannot be written; and if two namespaces give
    /// one name to different images.
    pub fn export(&self, options: &Options, archive: impl Write + Send) -> Result<Export> {
        let mut settings = self.settings.clone();
        settings.against.clear();
        self.with_containerd(options, |containerd, run| {
            let images = stored::images(containerd, &settings, run)?;
            require_one_image_per_name(&images)?;
            if images.is_empty() {
                return Ok(Export::default());
            }
            let tar = tar::Builder::new(io::BufWriter::with_capacity(1 << 20, archive));
            Exporter { root: &containerd.root, run, tar, copied: HashMap::new() }.write(&images)
        })
    }
}

fn require_one_image_per_name(images: &[StoredImage]) -> Result<()> {
    let mut holders = HashMap::new();
    for image in images.iter().filter(|image| !image.variants.is_empty()) {
        for name in kept_names(image) {
            let first: &StoredImage = holders.entry(name.clone()).or_insert(image);
            if first.target.digest != image.target.digest {
                let problem = format!(
                    "it is one image in {} and another in {}; choose one with --namespace",
                    first.namespace, image.namespace
                );
                return Err(error::input(name, problem));
            }
        }
    }
    Ok(())
}

/// CRI names each image by its id too, and does so again at an import.
fn kept_names(image: &StoredImage) -> Vec<String> {
    let mut names = image.names.clone();
    names.retain(|own| name::image_id(own).is_none());
    if names.is_empty() { image.names.clone() } else { names }
}

struct Exporter<'a, W: Write> {
    root: &'a Path,
    run: &'a Run,
    tar: tar::Builder<W>,
    /// Each blob that was tried, with what was wrong with it.
    copied: HashMap<Digest, Option<BlobFault>>,
}

impl<W: Write> Exporter<'_, W> {
    fn write(mut self, images: &[StoredImage]) -> Result<Export> {
        let variants = images.iter().flat_map(|image| &image.variants);
        let sizes: HashMap<_, _> =
            variants.flat_map(|own| &own.blobs).map(|blob| (blob.digest, blob.size)).collect();
        self.run.plan(sizes.into_values().fold(0, u64::saturating_add));
        self.append_json("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;

        let mut targets = BTreeMap::new();
        let mut left_out = Vec::new();
        for image in images {
            let (is_whole, reasons) = self.copy_image(image)?;
            let names = kept_names(image);
            left_out
                .extend(reasons.into_iter().map(|reason| LeftOut { names: names.clone(), reason }));
            if is_whole {
                targets.extend(names.into_iter().map(|name| (name, &image.target)));
            }
        }
        let entries: Vec<_> = targets.iter().map(|(name, target)| entry(name, target)).collect();
        let media_type = "application/vnd.oci.image.index.v1+json";
        let index = json!({"schemaVersion": 2, "mediaType": media_type, "manifests": entries});
        self.append_json("index.json", &index)?;
        self.tar.into_inner().and_then(|mut archive| archive.flush()).map_err(unwritten)?;
        Ok(Export { names: targets.into_keys().collect(), left_out })
    }

    /// Says whether the image can be imported, and why anything of it is left out.
    fn copy_image(&mut self, image: &StoredImage) -> Result<(bool, Vec<String>)> {
        if let Some((blob, fault)) = &image.bad_document {
            return Ok((false, vec![word(blob, *fault)]));
        }
        if image.variants.is_empty() {
            return Ok((false, vec!["the node has no valid manifest and config of it".into()]));
        }
        let mut reasons = Vec::new();
        for variant in &image.variants {
            let Some(reason) = self.copy_variant(variant)? else { continue };
            match &variant.other_platform {
                Some(platform) => reasons.push(format!("for {platform} only, {reason}")),
                None => return Ok((false, vec![reason])),
            }
        }
        Ok((reasons.len() < image.variants.len(), reasons))
    }

    /// Gives the reason if it is not whole.
    fn copy_variant(&mut self, variant: &Variant) -> Result<Option<String>> {
        // What shows without reading keeps all of its blobs out of the archive.
        for blob in &variant.blobs {
            if let Err(fault) = content::open_sized(self.root, blob) {
                return Ok(Some(word(blob, fault)));
            }
        }
        for blob in &variant.blobs {
            if !self.copied.contains_key(&blob.digest) {
                let fault = self.copy_blob(blob)?;
                self.copied.insert(blob.digest, fault);
            }
            if let Some(fault) = self.copied[&blob.digest] {
                return Ok(Some(word(blob, fault)));
            }
        }
        Ok(None)
    }

    fn copy_blob(&mut self, blob: &Blob) -> Result<Option<BlobFault>> {
        let (file, size) = match content::open_sized(self.root, blob) {
            Ok(opened) => opened,
            Err(fault) => return Ok(Some(fault)),
        };
        let input = self.run.reading().stream(file, size);
        let mut hashed = Hashed { input, run: self.run, hasher: Hasher::default(), failure: None };
        // The header has stated the size, so a read that fails is made up with zeros.
        let bytes = hashed.by_ref().chain(io::repeat(0)).take(size);
        let name = format!("blobs/sha256/{}", blob.digest.hex());
        let appended = self.tar.append_data(&mut header(size), name, bytes);
        self.run.proceed()?;
        appended.map_err(unwritten)?;
        if let Some(failure) = hashed.failure {
            return Ok(Some(BlobFault::of_error(&failure)));
        }
        let digest = hashed.hasher.finish();
        Ok((digest != blob.digest).then_some(BlobFault::Differs { size, digest: Some(digest) }))
    }

    fn append_json(&mut self, name: &str, document: &serde_json::Value) -> Result<()> {
        let text = document.to_string();
        self.tar
            .append_data(&mut header(text.len() as u64), name, text.as_bytes())
            .map_err(unwritten)
    }
}

/// Hashes what it reads, and ends at the first failure.
struct Hashed<'a, R> {
    input: R,
    run: &'a Run,
    hasher: Hasher,
    failure: Option<io::Error>,
}

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.run.proceed().map_err(io::Error::other)?;
        let size = self.input.read(buffer).unwrap_or_else(|failure| {
            self.failure = Some(failure);
            0
        });
        self.hasher.update(&buffer[..size]);
        self.run.advance(size as u64);
        Ok(size)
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
fn entry(name: &str, target: &Descriptor) -> serde_json::Value {
    let annotations =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    json!({
        "mediaType": target.media_type,
        "digest": target.digest,
        "size": target.size,
        "annotations": annotations,
    })
}

fn word(blob: &Blob, fault: BlobFault) -> String {
    match fault {
        BlobFault::Unrecorded | BlobFault::Gone => {
            format!("the node has discarded or lost its {blob}")
        }
        BlobFault::NotAFile | BlobFault::Differs { .. } => format!("its {blob} is damaged"),
        BlobFault::Unreadable(_) => format!("its {blob} cannot be read"),
    }
}

fn unwritten(source: io::Error) -> imgverify_engine::Error {
    error::writing("the archive")(source)
}
