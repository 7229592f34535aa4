//! From a name to its index or manifest, by the requests and the decisions of containerd's resolver.
//!
//! It sends a HEAD to each host in turn. The first success decides the media type, the digest and
//! the size, and the document is then fetched by that digest, from the first host on.

use imgverify_engine::{
    Digest,
    oci::{image::Descriptor, name::Reference},
};
use reqwest::{Method, StatusCode, blocking::Response};

use crate::{
    client::{Client, Item, Remote},
    content::{self, DIGEST_HEADER, Head, Kind},
    documents::{self, Documents},
    failure::{Failure, Failures, Reason},
    http,
    repository::Repository,
};

/// containerd's `MaxManifestSize`. The 1048 is its own.
const LARGEST_MANIFEST: u64 = 4 * 1048 * 1048;

/// What one host says that a name stands for.
struct Target {
    host: String,
    kind: Kind,
    media_type: &'static str,
    digest: Digest,
    size: u64,
}

/// The index or manifest that containerd would pull for `name`.
pub fn resolve(documents: &Documents<'_>, name: &Reference) -> Result<Descriptor, Failures> {
    let (search, repository) = (documents.search, Repository::of(name));
    let ask_all = |item| search.resolving(&repository, item, |remote| ask(documents, remote, item));
    let item = Item::of(name);
    let target = match (ask_all(item), item) {
        (Ok(target), _) => target,
        (Err(failures), _) if failures.end_the_pull() => return Err(failures),
        // Old registries have manifests among their blobs.
        (Err(_), Item::Manifest(digest)) if let Ok(target) = ask_all(Item::Blob(digest)) => target,
        (Err(failures), _) => return Err(with_head_faults(documents, &repository, item, failures)),
    };

    let fault =
        |reason: Reason| Failure { host: target.host.clone(), reason: reason.ending_pull() };
    let bytes = match documents.get(&repository, Item::Manifest(target.digest), None) {
        Ok(bytes) => bytes,
        Err(mut failures) => {
            for failure in &mut failures.0 {
                if failure.host == target.host && failure.reason == Reason::NotFound {
                    *failure = fault(Reason::NotByDigest);
                }
            }
            return Err(failures);
        }
    };
    match disagreement(&target, &bytes, name) {
        Some(reason) => Err(Failures(vec![fault(reason)])),
        None => Ok(Descriptor::new(target.media_type, target.digest, target.size as i64)),
    }
}

/// What is wrong with `target`, given the `bytes` that have its digest.
fn disagreement(target: &Target, bytes: &[u8], name: &Reference) -> Option<Reason> {
    // A digest that the host has chosen can be that of its own error page.
    if name.digest.is_none()
        && let Some(reason) = content::message_in(bytes, true)
    {
        return Some(reason);
    }
    if Kind::of(bytes).is_some_and(|kind| kind != target.kind && kind != Kind::Schema1) {
        return Some(Reason::MediaType(target.media_type));
    }
    let size = bytes.len() as u64;
    (size != target.size).then_some(Reason::ManifestLength(target.size))
}

/// Names the hosts that have the manifest although they deny it, so that it is not called missing.
fn with_head_faults(
    documents: &Documents<'_>,
    repository: &Repository,
    item: Item<'_>,
    mut failures: Failures,
) -> Failures {
    let client = documents.search.client;
    for endpoint in client.route(&repository.registry).for_names(item) {
        let remote = Remote { endpoint, repository, is_last: false };
        let denial = remote.failure(Reason::NotFound);
        if let Some(failure) = failures.0.iter_mut().find(|failure| **failure == denial)
            && let Ok((_, bytes)) = documents::read(client, remote, item)
            && Kind::of(&bytes).is_some()
        {
            failure.reason = Reason::HeadNotFound.ending_pull();
        }
    }
    failures
}

/// Asks one host what `item` stands for.
fn ask(documents: &Documents<'_>, remote: Remote<'_>, item: Item<'_>) -> Result<Target, Reason> {
    let (response, length) = head(documents.search.client, remote, item)?;
    let target =
        describe(documents, remote, item, &response, length).map_err(Reason::ending_pull)?;
    match target.size {
        0 => Err(Reason::ManifestLength(0).ending_pull()),
        size if size > LARGEST_MANIFEST => Err(Reason::ManifestTooLarge),
        _ => Ok(target),
    }
}

/// The answer to a HEAD, and the length that Go finds in it.
fn head(
    client: &Client<'_>,
    remote: Remote<'_>,
    item: Item<'_>,
) -> Result<(Response, Option<u64>), Reason> {
    let reason = match client.request(remote, Method::HEAD, item, None) {
        Ok(response) => {
            let length = http::content_length(&response);
            return Ok((response, length));
        }
        Err(reason) => reason,
    };
    match reason.status() {
        Some(StatusCode::METHOD_NOT_ALLOWED) if !matches!(item, Item::Blob(_)) => {
            let response = client.request(remote, Method::GET, item, None)?;
            let is_plain = http::encodings(&response).is_empty();
            let length = if is_plain { http::content_length(&response) } else { None };
            Ok((response, length))
        }
        Some(status) if status.is_redirection() => Err(reason.ending_pull()),
        _ => Err(reason),
    }
}

/// The target that a successful HEAD gives, with a GET for what it leaves open.
fn describe(
    documents: &Documents<'_>,
    remote: Remote<'_>,
    item: Item<'_>,
    response: &Response,
    length: Option<u64>,
) -> Result<Target, Reason> {
    let mut head = Head::of(response);
    let digest = match item {
        Item::Manifest(digest) | Item::Blob(digest) => Some(digest),
        Item::Tag(_) if length.is_some() => stated_digest(response)?,
        Item::Tag(_) => None,
    };
    let (digest, size) = match (digest, length) {
        (Some(digest), Some(size)) if head.kind != Some(Kind::Schema1) => (digest, size),
        _ => {
            let (of_get, bytes) = documents::read(documents.search.client, remote, item)?;
            if Kind::of(&bytes) == Some(Kind::Schema1) {
                return schema_1(documents, remote, bytes);
            }
            if let Some(reason) = of_get.stand_in(&bytes, digest) {
                return Err(http::blame(remote.endpoint, &of_get.url, reason));
            }
            if digest.is_none() || length.is_none() {
                head = of_get;
            }
            (digest.unwrap_or_else(|| Digest::of(&bytes)), bytes.len() as u64)
        }
    };
    match head.kind {
        Some(kind @ (Kind::Index | Kind::Manifest)) => {
            let host = remote.endpoint.host();
            Ok(Target { host, kind, media_type: head.media_type, digest, size })
        }
        _ if head.is_web_page() => Err(http::blame(remote.endpoint, &head.url, Reason::WebPage)),
        _ => Err(Reason::MediaType(head.media_type)),
    }
}

/// The digest in the header. One of another algorithm counts as absent, so that the bytes are hashed.
fn stated_digest(response: &Response) -> Result<Option<Digest>, Reason> {
    let Some(value) = response.headers().get(DIGEST_HEADER).filter(|value| !value.is_empty())
    else {
        return Ok(None);
    };
    let text = value.to_str().unwrap_or_default();
    let (algorithm, hex) = text.split_once(':').unwrap_or_default();
    let is_hex = hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    match (algorithm, hex.len()) {
        ("sha256", 64) | ("sha384", 96) | ("sha512", 128) if is_hex => Ok(text.parse().ok()),
        _ => Err(Reason::DigestHeader),
    }
}

/// A schema 1 manifest is kept for the image's own finding. Its digest is not that of its bytes.
fn schema_1(
    documents: &Documents<'_>,
    remote: Remote<'_>,
    bytes: Vec<u8>,
) -> Result<Target, Reason> {
    let (kind, size) = (Kind::Schema1, bytes.len() as u64);
    let digest = documents.keep(remote.repository, bytes)?;
    Ok(Target { host: remote.endpoint.host(), kind, media_type: kind.media_type(), digest, size })
}
