//! Writes an image's manifest and indexes anew, for layers that are exported as plain tars.

use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
};

use imgverify_core::containerd::{content, inventory::stored::StoredImage};
use imgverify_engine::{
    Digest, Result,
    oci::image::{Blob, BlobType, Descriptor, json},
    run::error,
};
use serde_json::{Map, Value};

use super::archive::Writer;

/// By its digest on the node, what stands for a blob in the archive.
#[derive(Default)]
pub(super) struct Replacements(HashMap<Digest, Blob>);

impl Replacements {
    pub(super) fn add_layer(&mut self, on_node: &Blob, written: Blob) {
        if on_node.kind == BlobType::Layer && written != *on_node {
            self.0.insert(on_node.digest, written);
        }
    }

    /// Writes each document of `image` that leads to a replaced layer. Gives the new target, if
    /// there is one.
    pub(super) fn write_documents(
        mut self,
        writer: &mut Writer<'_, impl Write>,
        image: &StoredImage,
    ) -> Result<Option<Blob>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        // An index comes once for each platform below it, and the last time has them all.
        let mut documents = BTreeMap::new();
        for blob in image.variants.iter().flat_map(|variant| variant.blobs.iter().rev()) {
            if !matches!(blob.kind, BlobType::Index | BlobType::Manifest) {
                continue;
            }
            let mut document = content::read_json(writer.root, blob.digest)
                .and_then(|bytes| serde_json::from_str(&String::from_utf8_lossy(&bytes)).ok())
                .ok_or_else(|| error::source_changed(format!("the {blob}")))?;
            if self.replace_children(&mut document) {
                let text = Value::Object(document).to_string();
                let new =
                    Blob { digest: Digest::of(text.as_bytes()), size: text.len() as u64, ..*blob };
                self.0.insert(blob.digest, new);
                documents.insert(blob.digest, (new, text));
            }
        }
        for (blob, text) in documents.values() {
            writer.append_blob(blob.digest, blob.size, text.as_bytes())?;
        }
        Ok(image.target.sha256().and_then(|digest| self.0.remove(&digest)))
    }

    /// Says whether any was replaced. Go matches a key in any case, so this does too.
    fn replace_children(&self, document: &mut Map<String, Value>) -> bool {
        let mut has_changed = false;
        for (key, value) in document {
            if !["layers", "manifests"].iter().any(|own| key.eq_ignore_ascii_case(own)) {
                continue;
            }
            let Some(children) = value.as_array_mut() else { continue };
            for child in children {
                let old: Descriptor =
                    json::decode(child.to_string().as_bytes()).unwrap_or_default();
                if let Some(new) = old.sha256().and_then(|digest| self.0.get(&digest))
                    && let Some(fields) = child.as_object_mut()
                {
                    describe(fields, &old, new);
                    has_changed = true;
                }
            }
        }
        has_changed
    }
}

/// Turns the `fields` of the descriptor `old` into those of `new`.
fn describe(fields: &mut Map<String, Value>, old: &Descriptor, new: &Blob) {
    let media_type = if new.kind != BlobType::Layer {
        &old.media_type
    } else if old.media_type.starts_with("application/vnd.docker.") {
        "application/vnd.docker.image.rootfs.diff.tar"
    } else {
        "application/vnd.oci.image.layer.v1.tar"
    };
    // A layer's annotations and URLs are of its compressed form.
    fields.retain(|key, _| {
        let is_kept = ["platform", "annotations"].iter().any(|own| key.eq_ignore_ascii_case(own));
        is_kept && new.kind != BlobType::Layer
    });
    fields.insert("mediaType".into(), media_type.into());
    fields.insert("digest".into(), new.digest.to_string().into());
    fields.insert("size".into(), new.size.into());
}
