//! Copies a node's images into an OCI archive. The index comes last, and names only the images
//! that proved whole.

mod archive;
mod documents;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    io::Write,
    path::{Path, PathBuf},
};

use imgverify_core::{
    containerd::inventory::stored::{self, StoredImage},
    inventory::BlobFault,
    supply::layer::Lack,
};
use imgverify_engine::{
    Digest, Options, Result,
    fs::{output, path},
    oci::{
        image::{Blob, Descriptor},
        name,
    },
    report::{Verdict, text},
    run::error,
};

use self::{
    archive::{Unwritten, Writer},
    documents::Replacements,
};
use crate::Node;

/// How many names or paths a message has.
const NAMED: usize = 3;

/// What [`Node::export`] has written.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Export {
    /// The names in the archive.
    pub names: Vec<String>,
    /// What is not whole on the node, and so is not in the archive.
    pub left_out: Vec<LeftOut>,
    /// The images that have another digest in the archive than on the node.
    pub new_digests: Vec<NewDigest>,
    /// The file that [`Node::export_to`] has made, if it made one.
    pub file: Option<PathBuf>,
}

/// An image, or one of its other platforms, that an export lacks. It displays as one sentence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeftOut {
    /// The image's names.
    pub names: Vec<String>,
    /// Why, for a person to read.
    pub reason: String,
}

/// An image with a layer that was made again from its snapshot. That gives a plain tar, so the
/// manifest changes. The image's id and its diff IDs do not. It displays as one sentence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewDigest {
    /// The image's names in the archive. None has the old digest in it.
    pub names: Vec<String>,
    /// The digest of its manifest or index in the archive.
    pub digest: Digest,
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

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "left out {}: {}", text::some_of(&self.names, NAMED), self.reason)
    }
}

impl fmt::Display for NewDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "rebuilt {} from snapshots: its id and diff IDs are the same, but its manifest's digest changes to {}, so a pod that pins the old digest will not find it",
            text::some_of(&self.names, NAMED),
            self.digest
        )
    }
}

impl Node {
    /// Writes the node's images, or those chosen with [`image`](Self::image), to `archive` as an
    /// OCI archive. The daemon may be stopped, and its databases damaged or lost.
    ///
    /// A layer whose blob is discarded or damaged is made again from its snapshot, if the
    /// [cache](Options::cache) has its tar headers.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify); if `archive` cannot be written; and if two namespaces give
    /// one name to different images.
    pub fn export(&self, options: &Options, archive: impl Write + Send) -> Result<Export> {
        let mut settings = self.settings.clone();
        settings.against.clear();
        self.with_containerd(options, |containerd, run| {
            let stored::Stored { images, directories, absent } =
                stored::images(containerd, &settings, run)?;
            require_one_image_per_name(&images)?;
            if images.is_empty() {
                return Ok(Export::default());
            }
            let mut writer = Writer::new(archive, &containerd.root, directories, run)?;
            writer.plan(images.iter().flat_map(|own| &own.variants).flat_map(|own| &own.blobs));
            let (mut export, mut targets) = (Export::default(), BTreeMap::new());
            for name in absent {
                let reason = "this node does not have it".into();
                export.left_out.push(LeftOut { names: vec![name], reason });
            }
            for image in &images {
                if let Some((names, target)) = copy_image(&mut writer, image, &mut export)? {
                    targets.extend(names.into_iter().map(|name| (name, target.clone())));
                }
            }
            writer.finish(&targets)?;
            Ok(Export { names: targets.into_keys().collect(), ..export })
        })
    }

    /// Like [`export`](Self::export), to a regular file that is replaced in one step. A new file
    /// is private, as an image can hold secrets. With no whole image, none is made.
    ///
    /// An earlier file may have the last copy of an image that is left out now. It is then kept,
    /// and the archive goes to `path` with `.partial` added.
    ///
    /// # Errors
    /// As for [`export`](Self::export).
    pub fn export_to(&self, options: &Options, path: impl AsRef<Path>) -> Result<Export> {
        let mut path = path.as_ref().to_owned();
        let file = output::beside(&path, output::PRIVATE).map_err(error::writing(&path))?;
        let export = self.export(options, file.as_file())?;
        if export.names.is_empty() {
            return Ok(export);
        }
        while !export.left_out.is_empty() && path.metadata().is_ok_and(|old| old.len() > 0) {
            path.as_mut_os_string().push(".partial");
        }
        output::put_in_place(file, &path).map_err(error::writing(&path))?;
        Ok(Export { file: Some(path), ..export })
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

/// Gives the image's names and target in the archive, if it can be imported. Its sound blobs are
/// written even if it cannot: they may be what the repair of another node needs.
fn copy_image(
    writer: &mut Writer<'_, impl Write>,
    image: &StoredImage,
    export: &mut Export,
) -> Result<Option<(Vec<String>, Descriptor)>> {
    let mut names = kept_names(image);
    let mut leave_out = |reason| export.left_out.push(LeftOut { names: names.clone(), reason });
    if let Some((blob, fault)) = &image.bad_document {
        leave_out(word_fault(blob, *fault));
        return Ok(None);
    }
    if image.variants.is_empty() {
        leave_out("the node has no valid manifest and config of it".into());
        return Ok(None);
    }

    let mut replacements = Replacements::default();
    let mut has_whole_variant = false;
    for variant in &image.variants {
        let mut reason = None;
        for blob in &variant.blobs {
            match writer.copy(blob, variant.diff_ids.get(&blob.digest).copied())? {
                Ok(written) => replacements.add_layer(blob, written),
                Err(why) => reason = reason.or(Some(word(blob, &why))),
            }
        }
        match (reason, &variant.other_platform) {
            (None, _) => has_whole_variant = true,
            (Some(reason), Some(platform)) => leave_out(format!("for {platform} only, {reason}")),
            (Some(reason), None) => {
                leave_out(reason);
                return Ok(None);
            }
        }
    }
    if !has_whole_variant {
        return Ok(None);
    }

    let Some(target) = replacements.write_documents(writer, image)? else {
        return Ok(Some((names, image.target.clone())));
    };
    // A name with a digest in it promises that very manifest.
    names.retain(|name| !name.contains('@'));
    if names.is_empty() {
        names.push(image.id.unwrap_or(target.digest).to_string());
    }
    export.new_digests.push(NewDigest { names: names.clone(), digest: target.digest });
    Ok(Some((names, Descriptor::new(&image.target.media_type, target.digest, target.size as i64))))
}

fn word(blob: &Blob, why: &Unwritten) -> String {
    let fault = word_fault(blob, why.fault);
    match &why.lack {
        None => fault,
        Some(Lack::Headers) => {
            format!(
                "{fault}, and no cache has its tar headers; `imgverify airgap ARCHIVE` adds them"
            )
        }
        Some(Lack::Files(paths)) => {
            let paths = text::some_of(paths.iter().map(|own| path::show(own)), NAMED);
            format!("{fault}, and no snapshot has a sound copy of {paths}")
        }
    }
}

fn word_fault(blob: &Blob, fault: BlobFault) -> String {
    match fault {
        BlobFault::Unrecorded | BlobFault::Gone => {
            format!("the node has discarded or lost its {blob}")
        }
        BlobFault::NotAFile | BlobFault::Differs { .. } => format!("its {blob} is damaged"),
        BlobFault::Unreadable(_) => format!("its {blob} cannot be read"),
    }
}
