//! The one pass over the layers and other blobs of a registry's images.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use imgverify_bundle::Scans;
use imgverify_engine::{
    Digest, Result,
    layer::{Listing, Pass, Scan, Wanted},
    oci::image::{Blob, Problem},
    run::parallel,
};

use crate::{
    client::Remote,
    download::{self, Download},
    failure::{Failures, Reason},
    repository::Repository,
    search::HostSearch,
};

/// A blob's digest, and the size that a manifest gives for it.
type Key = (Digest, u64);

/// The blobs to check, each with the repositories that must have it.
pub type Needed = BTreeMap<Key, BTreeSet<Repository>>;

/// What became of one blob.
#[derive(Default)]
struct Checked {
    /// The pass over an intact copy, and the repository that has it.
    scan: Option<(Scan, Repository)>,
    failures: HashMap<Repository, Failures>,
}

pub struct Blobs<'a> {
    search: &'a HostSearch<'a>,
    checked: HashMap<Key, Checked>,
}

impl<'a> Blobs<'a> {
    /// Reads each blob once from each host that serves it. If `quick`, it only asks for it.
    pub fn check(search: &'a HostSearch<'a>, needed: Needed, quick: bool) -> Result<Self> {
        let run = search.client.run;
        let work: Vec<_> = needed.into_iter().collect();
        if !quick {
            run.plan(work.iter().fold(0, |sum, ((_, size), _)| size.saturating_add(sum)));
        }
        let checked = parallel::map_by_size(
            run,
            &work,
            |((_, size), _)| *size,
            |(key, repositories), threads| {
                let pass =
                    Pass { two_threads: threads > 1, metered: false, ..Pass::new(run, key.1) };
                let pass = if quick { None } else { Some(pass) };
                Ok((*key, check_blob(search, *key, repositories, pass)?))
            },
        )?;
        Ok(Self { search, checked: checked.into_iter().collect() })
    }

    /// The results for the images of `repository`.
    pub fn of(&'a self, repository: &'a Repository) -> impl Scans + 'a {
        RepositoryScans { blobs: self, repository }
    }

    /// Why `repository` did not give `blob`, if it was asked and did not.
    pub fn failures_of(&self, repository: &Repository, blob: &Blob) -> Option<Failures> {
        self.checked.get(&(blob.digest, blob.size))?.failures.get(repository).cloned()
    }

    /// Makes another pass over the layers that the start check needs more of.
    pub fn read_again(&self, wanted: &Wanted) -> Result<Vec<Arc<Listing>>> {
        let run = self.search.client.run;
        let mut work = BTreeMap::new();
        for (scan, repository) in self.checked.values().filter_map(|checked| checked.scan.as_ref())
        {
            if let Some(diff_id) = scan.diff_id
                && let Some(requests) = wanted.of(diff_id)
            {
                work.insert(diff_id, (scan, repository, requests));
            }
        }
        let work: Vec<_> = work.into_values().collect();
        let listings = parallel::map(run, &work, |(first, repository, requests)| {
            run.plan(first.size);
            let pass =
                Pass { requests: Some(requests), metered: false, ..Pass::new(run, first.size) };
            let read = |remote: Remote<'_>| read(self.search, remote, first.digest, pass);
            match self.search.first(repository, read) {
                Ok(scan) => Ok(scan?.listing.ok()),
                // The start check then says what it could not look at.
                Err(_) => Ok(None),
            }
        })?;
        Ok(listings.into_iter().flatten().collect())
    }
}

/// A registry stores a blob once, and links it into each repository. So the bytes are read in one
/// repository of a host, and the others are only asked whether they have it.
fn check_blob(
    search: &HostSearch<'_>,
    (digest, size): Key,
    repositories: &BTreeSet<Repository>,
    pass: Option<Pass<'_>>,
) -> Result<Checked> {
    let mut checked = Checked::default();
    let mut by_host: HashMap<String, Result<(), Reason>> = HashMap::new();
    for repository in repositories {
        let found = search.first(repository, |remote| {
            let host = remote.endpoint.host();
            let known = by_host.get(&host).cloned();
            let (Some(pass), None) = (pass, &known) else {
                download::probe(search.client, remote, digest, size)?;
                return known.unwrap_or(Ok(())).map(|()| None);
            };
            let scan = read(search, remote, digest, pass);
            match &scan {
                Ok(_) => by_host.insert(host, Ok(())),
                Err(reason) if reason.is_damage() => by_host.insert(host, Err(reason.clone())),
                Err(_) => None,
            };
            scan.map(Some)
        });
        match found {
            Ok(Some(scan)) => checked.scan = Some((scan?, repository.clone())),
            Ok(None) => {}
            Err(failures) => {
                checked.failures.insert(repository.clone(), failures);
            }
        }
    }
    Ok(checked)
}

/// Makes `pass` over one host's copy. The inner error ends the run.
fn read(
    search: &HostSearch<'_>,
    remote: Remote<'_>,
    digest: Digest,
    pass: Pass<'_>,
) -> Result<Result<Scan>, Reason> {
    let mut download = Download::open(search.client, remote, digest, pass.size)?;
    match pass.scan(&mut download, None) {
        Ok(Ok(scan)) if scan.digest == digest => Ok(Ok(scan)),
        Ok(Ok(scan)) => {
            Err(Reason::WrongDigest { expected: digest, size: scan.size, found: scan.digest })
        }
        Ok(Err(error)) => Err(download.reason(&error)),
        Err(error) => Ok(Err(error)),
    }
}

struct RepositoryScans<'a> {
    blobs: &'a Blobs<'a>,
    repository: &'a Repository,
}

impl Scans for RepositoryScans<'_> {
    fn scan(&self, blob: &Blob) -> (Option<&Scan>, Option<Problem>) {
        let Some(checked) = self.blobs.checked.get(&(blob.digest, blob.size)) else {
            return (None, None);
        };
        match checked.failures.get(self.repository) {
            Some(_) => (None, Some(Problem::Missing(*blob))),
            None => (checked.scan.as_ref().map(|(scan, _)| scan), None),
        }
    }
}
