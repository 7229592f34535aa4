//! Images: layers and a config.

use std::io::Write;

use serde_json::{Value, json};
use sha2::Digest;

use crate::Layer;

pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    format!("sha256:{}", hex::encode(sha2::Sha256::digest(bytes)))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn gunzip(bytes: &[u8]) -> Vec<u8> {
    let mut decoder = flate2::write::GzDecoder::new(Vec::new());
    decoder.write_all(bytes).unwrap();
    decoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

/// This machine's architecture, as images name it.
pub fn architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
}

#[derive(Clone)]
pub struct Image {
    pub name: String,
    /// Each layer's media type and blob.
    pub layers: Vec<(String, Vec<u8>)>,
    pub config: Value,
}

impl Image {
    /// An empty image called `example.test/NAME:v1`.
    pub fn new(name: &str) -> Self {
        let config = json!({"os": "linux", "architecture": architecture(), "comment": name, "config": {}, "rootfs": {"type": "layers", "diff_ids": []}});
        Self { name: format!("example.test/{name}:v1"), layers: Vec::new(), config }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn layer(self, layer: &Layer) -> Self {
        let tar = layer.tar();
        self.blob("tar", tar.clone(), &tar)
    }

    pub fn gzip_layer(self, layer: &Layer) -> Self {
        let tar = layer.tar();
        self.blob("tar+gzip", gzip(&tar), &tar)
    }

    /// Adds a layer whose media type ends in `kind`, and whose diff ID is that of `uncompressed`.
    pub fn blob(mut self, kind: &str, blob: Vec<u8>, uncompressed: &[u8]) -> Self {
        self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest(uncompressed).into());
        self.layers.push((format!("application/vnd.oci.image.layer.v1.{kind}"), blob));
        self
    }

    /// Sets a field of the config's process, such as `User`.
    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config["config"][field] = value.into();
        self
    }

    pub fn command(self, words: &[&str]) -> Self {
        self.set("Entrypoint", words)
    }

    pub fn user(self, user: &str) -> Self {
        self.set("User", user)
    }

    pub fn env(self, entries: &[&str]) -> Self {
        self.set("Env", entries)
    }

    pub fn on(mut self, architecture: &str) -> Self {
        self.config["architecture"] = architecture.into();
        self
    }

    pub fn id(&self) -> String {
        digest(self.config.to_string())
    }

    pub fn diff_id(&self, layer: usize) -> String {
        self.config["rootfs"]["diff_ids"][layer].as_str().unwrap().into()
    }

    pub fn blob_digest(&self, layer: usize) -> String {
        digest(&self.layers[layer].1)
    }

    pub fn chain_id(&self, layer: usize) -> String {
        (1..=layer)
            .fold(self.diff_id(0), |chain, next| digest(format!("{chain} {}", self.diff_id(next))))
    }
}
