//! What a correct registry would answer, for a [`Server`](super::Server) to spoil.

use std::collections::HashMap;

use serde_json::Value;

use super::{Request, Response};
use crate::{
    Archive, Image,
    archive::{Member, blob_name},
};

/// Every repository has every blob.
#[derive(Clone, Default)]
pub struct Storage {
    pub blobs: Archive,
    /// Descriptors by `path:tag`.
    tags: HashMap<String, Value>,
}

impl Storage {
    pub fn with(mut self, path_and_tag: &str, image: &Image) -> Self {
        let target = self.blobs.add_image(image);
        self.tagged(path_and_tag, target)
    }

    pub fn tagged(mut self, path_and_tag: &str, target: Value) -> Self {
        self.tags.insert(path_and_tag.into(), target);
        self
    }

    fn bytes(&self, digest: &str) -> Option<Vec<u8>> {
        match self.blobs.0.iter().find(|(name, _)| *name == blob_name(digest))? {
            (_, Member::File(bytes)) => Some(bytes.clone()),
            _ => None,
        }
    }

    pub fn answer(&self, request: &Request) -> Response {
        self.find(request).unwrap_or(Response::status(404))
    }

    fn find(&self, request: &Request) -> Option<Response> {
        let path = request.path().strip_prefix("/v2/")?;
        if let Some((repository, reference)) = path.split_once("/manifests/") {
            let tagged = self.tags.get(&format!("{repository}:{reference}"));
            let digest = tagged.and_then(|target| target["digest"].as_str()).unwrap_or(reference);
            let bytes = self.bytes(digest)?;
            let document: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let media_type = document["mediaType"].as_str().unwrap_or_default();
            let response = Response::ok(bytes.clone()).header("Content-Type", media_type);
            return Some(response.header("Docker-Content-Digest", digest));
        }
        let bytes = self.bytes(path.split_once("/blobs/")?.1)?;
        let Some(range) = request.header("range") else { return Some(Response::ok(bytes)) };
        let (start, end) = range.strip_prefix("bytes=")?.split_once('-')?;
        let start: usize = start.parse().ok()?;
        // As crane's registry does, it refuses a range with no end.
        let Some(part) = end.parse().ok().and_then(|end: usize| bytes.get(start..=end)) else {
            return Some(Response::status(416));
        };
        let partial = Response { status: 206, ..Response::ok(part) };
        Some(partial.header("Content-Range", format!("bytes {start}-{end}/{}", bytes.len())))
    }
}
