//! Tells what a successful answer holds. Proxies and gateways answer 200 with a page of their own.

use std::collections::BTreeMap;

use imgverify_engine::Digest;
use reqwest::{StatusCode, Url, blocking::Response};
use serde::de::IgnoredAny;

use crate::{failure::Reason, http};

pub const DIGEST_HEADER: &str = "docker-content-digest";

/// The keys of which every index, manifest and image config has one.
const IMAGE_KEYS: [&str; 6] =
    ["schemaversion", "manifests", "layers", "config", "rootfs", "architecture"];

/// What the name of an image can stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Index,
    Manifest,
    Schema1,
}

/// The `Content-Type`s that a finding may quote, and what containerd takes each for. A host can put
/// anything in that header, a password too.
const MEDIA_TYPES: [(&str, Option<Kind>); 10] = [
    (Kind::Index.media_type(), Some(Kind::Index)),
    (Kind::Manifest.media_type(), Some(Kind::Manifest)),
    (Kind::Schema1.media_type(), Some(Kind::Schema1)),
    ("application/vnd.docker.distribution.manifest.list.v2+json", Some(Kind::Index)),
    ("application/vnd.docker.distribution.manifest.v2+json", Some(Kind::Manifest)),
    ("application/vnd.docker.distribution.manifest.v1+json", Some(Kind::Schema1)),
    ("text/plain", Some(Kind::Schema1)),
    ("application/json", None),
    ("application/octet-stream", None),
    ("text/html", None),
];

impl Kind {
    pub const fn media_type(self) -> &'static str {
        match self {
            Self::Index => "application/vnd.oci.image.index.v1+json",
            Self::Manifest => "application/vnd.oci.image.manifest.v1+json",
            Self::Schema1 => "application/vnd.docker.distribution.manifest.v1+prettyjws",
        }
    }

    /// What `document` is by its keys, if they leave no doubt.
    pub fn of(document: &[u8]) -> Option<Self> {
        let keys = keys_of(document)?;
        let has = |key: &str| keys.iter().any(|own| own == key);
        match (has("fslayers"), has("manifests"), has("config") || has("layers")) {
            (true, _, _) => Some(Self::Schema1),
            (false, true, false) => Some(Self::Index),
            (false, false, true) => Some(Self::Manifest),
            _ => None,
        }
    }
}

/// The keys of a JSON object that are not null, in lower case.
fn keys_of(bytes: &[u8]) -> Option<Vec<String>> {
    let mut object: BTreeMap<String, Option<IgnoredAny>> =
        serde_json::from_str(&String::from_utf8_lossy(bytes)).ok()?;
    object.retain(|_, value| value.is_some());
    Some(object.keys().map(|key| key.to_lowercase()).collect())
}

/// What an answer says about its body.
pub struct Head {
    /// Where it came from, after any redirects.
    pub url: Url,
    pub status: StatusCode,
    /// `Content-Length`, which counts the encoded bytes.
    pub length: Option<u64>,
    pub is_encoded: bool,
    /// `Content-Type`, as a finding may quote it.
    pub media_type: &'static str,
    /// What containerd takes a body of that type for.
    pub kind: Option<Kind>,
    pub digest: Option<Digest>,
}

impl Head {
    pub fn of(response: &Response) -> Self {
        let header = http::content_type(response);
        let known = MEDIA_TYPES.into_iter().find(|(name, _)| *name == header);
        let unknown = if header.is_empty() { "none" } else { "an unknown one" };
        let (media_type, kind) = known.unwrap_or((unknown, None));
        Self {
            url: response.url().clone(),
            status: response.status(),
            length: http::content_length(response),
            is_encoded: !http::encodings(response).is_empty(),
            media_type,
            kind,
            digest: http::text_header(response, DIGEST_HEADER).and_then(|text| text.parse().ok()),
        }
    }

    pub fn is_web_page(&self) -> bool {
        self.media_type == "text/html"
    }

    /// Why a body that is not the blob `wanted`, and begins with `start`, is no copy of it at all.
    /// `None` means that it is a damaged copy.
    pub fn stand_in(&self, start: &[u8], wanted: Option<Digest>) -> Option<Reason> {
        if self.is_web_page() {
            return Some(Reason::WebPage);
        }
        if ![StatusCode::OK, StatusCode::PARTIAL_CONTENT].contains(&self.status) {
            return Some(Reason::Status(self.status));
        }
        message_in(start, wanted.is_some() && self.digest == wanted)
    }
}

/// Whether `body` is a page or a message. If the host `vouches` for it with the wanted digest, then
/// plain text is what has become of the blob.
pub fn message_in(body: &[u8], vouches: bool) -> Option<Reason> {
    let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    let is_binary = text.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
    if text.is_empty() || is_binary {
        return None;
    }
    if text.starts_with(b"<") {
        return Some(Reason::WebPage);
    }
    let is_message = match keys_of(text) {
        Some(keys) => !keys.iter().any(|key| IMAGE_KEYS.contains(&key.as_str())),
        None => !vouches && !text.starts_with(b"{") && !text.ends_with(b"}"),
    };
    is_message.then_some(Reason::Message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_told_from_a_damaged_copy() {
        for (body, vouches, expected) in [
            ("\u{feff}\n<!DOCTYPE html>", true, Some(Reason::WebPage)),
            ("<?xml version='1.0'?><Error/>", false, Some(Reason::WebPage)),
            (r#"{"errors": [{"detail": {"layers": 1}}]}"#, true, Some(Reason::Message)),
            ("Access denied\r\n", false, Some(Reason::Message)),
            ("overwritten", true, None),
            (r#"{"schemaVersion": 2, "layers": []}"#, false, None),
            (r#"{"schemaVersion": 2, "lay"#, false, None),
            (r#"z"rootfs": {}}"#, false, None),
            ("\x1f\0\0\0", false, None),
            ("", false, None),
        ] {
            assert_eq!(message_in(body.as_bytes(), vouches), expected, "{body}");
        }
    }
}
