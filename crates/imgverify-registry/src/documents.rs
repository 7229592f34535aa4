//! Indexes, manifests and configs from a registry, each fetched once and held to its digest.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use imgverify_engine::{
    Digest, Limit,
    oci::{
        image::{Blob, BlobType, Descriptor, Problem, Store},
        name::Reference,
    },
    run::parallel::lock,
};
use reqwest::Method;

use crate::{
    client::{Item, Remote},
    failure::{Failures, Reason},
    http,
    repository::Repository,
    search::HostSearch,
};

/// Its digest is that of the manifest without its signature.
const SIGNED_SCHEMA_1: &str = "application/vnd.docker.distribution.manifest.v1+prettyjws";

const MEDIA_TYPES: [&str; 10] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.v1+json",
    SIGNED_SCHEMA_1,
    "application/json",
    "application/octet-stream",
    "text/html",
    "text/plain",
];

/// A finding quotes the media type, and a host can put anything in that header, a password too.
fn known_type(header: &str) -> &'static str {
    MEDIA_TYPES.into_iter().find(|known| *known == header).unwrap_or("an unknown Content-Type")
}

/// A document whose bytes have been hashed.
#[derive(Clone)]
pub struct Document {
    pub bytes: Arc<[u8]>,
    digest: Digest,
    media_type: &'static str,
}

type Fetched = Result<Document, Failures>;
/// Filled by the first thread that asks, while the others wait.
type Slot = Arc<OnceLock<Fetched>>;

/// The documents of one run.
pub struct Documents<'a> {
    search: &'a HostSearch<'a>,
    /// By repository, and by tag or digest.
    fetched: Mutex<BTreeMap<(Repository, String), Slot>>,
    total_size: AtomicU64,
}

impl<'a> Documents<'a> {
    pub fn new(search: &'a HostSearch<'a>) -> Self {
        Self { search, fetched: Mutex::default(), total_size: AtomicU64::new(0) }
    }

    /// The index or manifest that `name` stands for.
    pub fn resolve(&self, name: &Reference) -> Result<Descriptor, Failures> {
        let repository = Repository::of(name);
        let item = match name.digest {
            Some(digest) => Item::Manifest(digest),
            None => Item::Tag(name.tag.as_deref().unwrap_or("latest")),
        };
        let document = self.get(&repository, item)?;
        let target =
            Descriptor::new(document.media_type, document.digest, document.bytes.len() as i64);
        // Docker Hub counts each GET of a manifest against its limit.
        self.slot(&repository, Item::Manifest(document.digest)).get_or_init(|| Ok(document));
        Ok(target)
    }

    pub fn get(&self, repository: &Repository, item: Item<'_>) -> Fetched {
        let fetch = || self.search.first(repository, item, |remote| self.fetch(remote, item));
        self.slot(repository, item).get_or_init(fetch).clone()
    }

    /// The documents of `repository`, for a walk from an image's target.
    pub fn store(&'a self, repository: &'a Repository) -> impl Store + 'a {
        RepositoryStore { documents: self, repository }
    }

    /// Why `repository` did not give `document`, if it was asked and did not.
    pub fn failures_of(&self, repository: &Repository, document: &Blob) -> Option<Failures> {
        self.slot(repository, item_of(document)).get()?.clone().err()
    }

    /// Why documents of `repository` could not be had.
    pub fn failures(&self, repository: &Repository) -> Failures {
        let mut all = Failures::default();
        for ((owner, _), slot) in lock(&self.fetched).iter() {
            if let Some(Err(failures)) = slot.get()
                && owner == repository
            {
                all.append(failures);
            }
        }
        all
    }

    fn slot(&self, repository: &Repository, item: Item<'_>) -> Slot {
        lock(&self.fetched).entry((repository.clone(), item.path())).or_default().clone()
    }

    fn fetch(&self, remote: Remote<'_>, item: Item<'_>) -> Result<Document, Reason> {
        let document = match self.fetch_once(remote, item) {
            // A document is small, so it is asked for again and not resumed.
            Err(Reason::Cut(_)) => self.fetch_once(remote, item)?,
            result => result?,
        };
        let size = document.bytes.len() as u64;
        if self.total_size.fetch_add(size, Ordering::Relaxed) > Limit::DocumentsTotal.value() {
            return Err(Reason::Config(format!("the run is past the {}", Limit::DocumentsTotal)));
        }
        Ok(document)
    }

    fn fetch_once(&self, remote: Remote<'_>, item: Item<'_>) -> Result<Document, Reason> {
        let client = self.search.client;
        let response = client.request(remote, Method::GET, item, None)?;
        let media_type = known_type(http::content_type(&response));
        let expected = match item {
            Item::Manifest(digest) | Item::Blob(digest) => Some(digest),
            Item::Tag(_) if media_type == SIGNED_SCHEMA_1 => None,
            // containerd holds the bytes to this header.
            Item::Tag(_) => http::text_header(&response, "docker-content-digest")
                .and_then(|digest| digest.parse().ok()),
        };
        let bytes = http::read_body(response, Limit::DocumentSize.value(), client.http.timeout)?;
        let digest = Digest::of(&bytes);
        if media_type == "text/html" && expected != Some(digest) {
            return Err(Reason::WebPage);
        }
        // Findings quote these documents. A config can hold a login that its image was built with.
        if !matches!(item, Item::Blob(_)) && client.http.sent.is_repeated_in(&bytes) {
            return Err(Reason::Echo);
        }
        if let Some(expected) = expected
            && expected != digest
        {
            return Err(Reason::WrongDigest { expected, size: bytes.len() as u64, found: digest });
        }
        Ok(Document { bytes: bytes.into(), digest, media_type })
    }
}

struct RepositoryStore<'a> {
    documents: &'a Documents<'a>,
    repository: &'a Repository,
}

impl Store for RepositoryStore<'_> {
    fn claims(&self, digest: Digest) -> bool {
        let fetched = self.documents.get(self.repository, Item::Manifest(digest));
        !fetched.is_err_and(|failures| failures.all_not_found())
    }

    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<Problem>) {
        match self.documents.get(self.repository, item_of(blob)) {
            Ok(document) => {
                let wrong_size = blob.mismatch(document.bytes.len() as u64, None);
                (Some(document.bytes.to_vec().into()), wrong_size)
            }
            Err(_) => (None, Some(Problem::Missing(*blob))),
        }
    }
}

fn item_of(document: &Blob) -> Item<'static> {
    match document.kind {
        BlobType::Config => Item::Blob(document.digest),
        _ => Item::Manifest(document.digest),
    }
}
