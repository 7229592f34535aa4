//! Archives, kept as lists of members so that a test can break one thing.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{Image, Layer, image::digest};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

#[derive(Clone)]
pub enum Member {
    File(Vec<u8>),
    Symlink(String),
    HardLink(String),
}

#[derive(Clone, Default)]
pub struct Archive(pub Vec<(String, Member)>);

pub fn blob_name(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

pub fn named(mut descriptor: Value, name: &str) -> Value {
    descriptor["annotations"] = json!({"io.containerd.image.name": name});
    descriptor
}

impl Archive {
    /// What docker save wrote before Docker 25.
    pub fn docker(images: &[&Image]) -> Self {
        let (mut archive, mut manifest) = (Self::default(), Vec::new());
        for image in images {
            let config = format!("{}.json", &image.id()[7..]);
            let layers: Vec<_> = image
                .layers
                .iter()
                .map(|(_, blob)| format!("{}/layer.tar", &digest(blob)[7..]))
                .collect();
            layers.iter().zip(&image.layers).for_each(|(name, (_, blob))| archive.put(name, blob));
            archive.put(&config, image.config.to_string());
            manifest.push(json!({"Config": config, "RepoTags": [image.name], "Layers": layers}));
        }
        archive.with("manifest.json", Value::from(manifest).to_string())
    }

    pub fn oci(images: &[&Image]) -> Self {
        let mut archive = Self::default();
        let targets =
            images.iter().map(|image| named(archive.add_image(image), &image.name)).collect();
        archive.with_index(targets)
    }

    pub fn with_index(self, targets: Vec<Value>) -> Self {
        let index = json!({"schemaVersion": 2, "manifests": targets});
        self.with("index.json", index.to_string())
            .with("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#)
    }

    /// Adds a blob, and returns its descriptor.
    pub fn add_blob(&mut self, media_type: &str, bytes: impl AsRef<[u8]>) -> Value {
        self.put(&blob_name(&digest(&bytes)), &bytes);
        json!({"mediaType": media_type, "digest": digest(&bytes), "size": bytes.as_ref().len()})
    }

    /// Adds an image's blobs, and returns the descriptor of its manifest.
    pub fn add_image(&mut self, image: &Image) -> Value {
        self.add_edited(image, |_| {})
    }

    /// Like `add_image`, with a change to the manifest.
    pub fn add_edited(&mut self, image: &Image, edit: impl FnOnce(&mut Value)) -> Value {
        let layers: Vec<_> =
            image.layers.iter().map(|(media_type, blob)| self.add_blob(media_type, blob)).collect();
        let config =
            self.add_blob("application/vnd.oci.image.config.v1+json", image.config.to_string());
        let mut manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        edit(&mut manifest);
        let mut descriptor = self.add_blob(MANIFEST, manifest.to_string());
        descriptor["platform"] =
            json!({"os": image.config["os"], "architecture": image.config["architecture"]});
        descriptor
    }

    pub fn add_index(&mut self, children: Vec<Value>) -> Value {
        self.add_blob(
            INDEX,
            json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": children}).to_string(),
        )
    }

    fn put(&mut self, name: &str, bytes: impl AsRef<[u8]>) {
        let member = Member::File(bytes.as_ref().into());
        match self.0.iter_mut().find(|(own, _)| own == name) {
            Some(old) => old.1 = member,
            None => self.0.push((name.into(), member)),
        }
    }

    pub fn with(mut self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        self.put(name, bytes);
        self
    }

    pub fn with_member(mut self, name: &str, member: Member) -> Self {
        self.0.push((name.into(), member));
        self
    }

    /// Removes the members whose name holds `part`.
    pub fn without(mut self, part: &str) -> Self {
        let before = self.0.len();
        self.0.retain(|(name, _)| !name.contains(part));
        assert!(self.0.len() < before, "no member {part}");
        self
    }

    /// Changes the bytes of the first member whose name holds `part`.
    pub fn edit(mut self, part: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        match self.0.iter_mut().find(|(name, _)| name.contains(part)) {
            Some((_, Member::File(bytes))) => edit(bytes),
            _ => panic!("no file {part}"),
        }
        self
    }

    pub fn edit_json(self, part: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.edit(part, |bytes| {
            let mut value = serde_json::from_slice(bytes).unwrap();
            edit(&mut value);
            *bytes = value.to_string().into();
        })
    }

    pub fn prefixed(self, prefix: &str) -> Self {
        Self(self.0.into_iter().map(|(name, member)| (format!("{prefix}{name}"), member)).collect())
    }

    pub fn reversed(self) -> Self {
        Self(self.0.into_iter().rev().collect())
    }

    pub fn tar(&self) -> Vec<u8> {
        let add = |tar: Layer, (name, member): &(String, Member)| match member {
            Member::File(bytes) => tar.file(name, bytes),
            Member::Symlink(target) => tar.symlink(name, target),
            Member::HardLink(target) => tar.hard_link(name, target),
        };
        self.0.iter().fold(Layer::new(), add).tar()
    }

    pub fn save(&self, folder: impl AsRef<Path>, name: &str) -> PathBuf {
        save(folder, name, self.tar())
    }
}

pub fn save(folder: impl AsRef<Path>, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.as_ref().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, bytes).unwrap();
    path
}
