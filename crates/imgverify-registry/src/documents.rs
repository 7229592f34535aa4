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
    oci::image::{Blob, BlobType, Problem, Store},
    run::parallel::lock,
};
use reqwest::Method;

use crate::{
    client::{Client, Item, Remote},
    content::Head,
    download::{FRUITLESS_RESUMES, RESUMES, range_start},
    failure::{Failures, Reason},
    http::{self, Body, Pace},
    repository::Repository,
    search::HostSearch,
};

type Fetched = Result<Arc<[u8]>, Failures>;
/// Filled by the first thread that asks, while the others wait.
type Slot = Arc<OnceLock<Fetched>>;

/// The documents of one run.
pub struct Documents<'a> {
    pub search: &'a HostSearch<'a>,
    /// By repository, and by path below that.
    fetched: Mutex<BTreeMap<(Repository, String), Slot>>,
    total_size: AtomicU64,
}

impl<'a> Documents<'a> {
    pub fn new(search: &'a HostSearch<'a>) -> Self {
        Self { search, fetched: Mutex::default(), total_size: AtomicU64::new(0) }
    }

    /// The manifest or the blob `item`, whose descriptor says `size`.
    pub fn get(&self, repository: &Repository, item: Item<'_>, size: Option<u64>) -> Fetched {
        let fetch = || self.search.first(repository, |remote| self.fetch(remote, item, size));
        self.slot(repository, item).get_or_init(fetch).clone()
    }

    /// Keeps a manifest that was fetched by a name, and gives its digest.
    pub fn keep(&self, repository: &Repository, bytes: Vec<u8>) -> Result<Digest, Reason> {
        let digest = Digest::of(&bytes);
        let slot = self.slot(repository, Item::Manifest(digest));
        if slot.get().is_none() {
            let bytes = self.counted(bytes)?;
            slot.get_or_init(|| Ok(bytes));
        }
        Ok(digest)
    }

    /// The documents of `repository`, for a walk from an image's target.
    pub fn store(&'a self, repository: &'a Repository) -> impl Store + 'a {
        RepositoryStore { documents: self, repository }
    }

    /// What `repository` gave for `document`, if it was asked.
    pub fn known(&self, repository: &Repository, document: &Blob) -> Option<Fetched> {
        self.slot(repository, item_of(document)).get().cloned()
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

    fn fetch(
        &self,
        remote: Remote<'_>,
        item: Item<'_>,
        size: Option<u64>,
    ) -> Result<Arc<[u8]>, Reason> {
        let (head, bytes) = read(self.search.client, remote, item)?;
        let found = Digest::of(&bytes);
        let expected = match item {
            Item::Manifest(expected) | Item::Blob(expected) if expected != found => expected,
            _ => return self.counted(bytes),
        };
        let found_size = bytes.len() as u64;
        match head.stand_in(&bytes, Some(expected)) {
            Some(reason) if size != Some(found_size) => {
                Err(http::blame(remote.endpoint, &head.url, reason).ending_pull())
            }
            _ => Err(Reason::WrongDigest { expected, size: found_size, found }),
        }
    }

    fn counted(&self, bytes: Vec<u8>) -> Result<Arc<[u8]>, Reason> {
        let before = self.total_size.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        if before > Limit::DocumentsTotal.value() {
            return Err(Reason::Config(format!("the run is past the {}", Limit::DocumentsTotal)));
        }
        Ok(bytes.into())
    }
}

/// What one host answers to a GET of `item`.
pub fn read(
    client: &Client<'_>,
    remote: Remote<'_>,
    item: Item<'_>,
) -> Result<(Head, Vec<u8>), Reason> {
    let (head, bytes) = read_resuming(client, remote, item)?;
    // Findings quote these documents. A config can hold a login that its image was built with.
    if !matches!(item, Item::Blob(_)) && client.http.sent.is_repeated_in(&bytes) {
        return Err(Reason::Echo.ending_pull());
    }
    Ok((head, bytes))
}

/// Its size is not known in advance, so it is no [`Download`](crate::download::Download).
fn read_resuming(
    client: &Client<'_>,
    remote: Remote<'_>,
    item: Item<'_>,
) -> Result<(Head, Vec<u8>), Reason> {
    let (limit, pace) = (Limit::DocumentSize.value(), Pace::new(client.http.timeout));
    let mut response = client.request(remote, Method::GET, item, None)?;
    let head = Head::of(&response);
    let mut bytes = Vec::new();
    let (mut resumes, mut fruitless_resumes) = (0, 0);
    loop {
        let before = bytes.len() as u64;
        if range_start(&response) != Some(before) {
            bytes.clear();
        }
        let reason = match Body::open(response, limit, pace.clone())?.fill(&mut bytes, limit + 1) {
            Ok(()) if bytes.len() as u64 <= limit => return Ok((head, bytes)),
            Ok(()) => Reason::TooLarge,
            Err(reason) => reason,
        };
        let offset = bytes.len() as u64;
        resumes += 1;
        fruitless_resumes = if offset > before { 0 } else { fruitless_resumes + 1 };
        if !matches!(reason, Reason::Cut(_))
            || resumes > RESUMES
            || fruitless_resumes > FRUITLESS_RESUMES
        {
            return Err(reason.ending_pull());
        }
        let length = head.length.filter(|length| *length > offset && !head.is_encoded);
        response =
            client.request(remote, Method::GET, item, length.map(|length| offset..=length - 1))?;
    }
}

struct RepositoryStore<'a> {
    documents: &'a Documents<'a>,
    repository: &'a Repository,
}

impl Store for RepositoryStore<'_> {
    fn claims(&self, digest: Digest) -> bool {
        let fetched = self.documents.get(self.repository, Item::Manifest(digest), None);
        !fetched.is_err_and(|failures| failures.all_not_found())
    }

    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<Problem>) {
        match self.documents.get(self.repository, item_of(blob), Some(blob.size)) {
            Ok(bytes) => {
                let wrong_size = blob.mismatch(bytes.len() as u64, None);
                (Some(bytes.to_vec().into()), wrong_size)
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
