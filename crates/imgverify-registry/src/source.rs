//! Gets a node's discarded and damaged blobs from where the node would pull them.

use std::{cmp::Reverse, collections::BTreeSet};

use imgverify_engine::{
    Digest, Platform, Result,
    oci::{
        image::{self, Blob, Descriptor},
        name::Reference,
    },
    run::parallel,
    source::{BlobKind, PullConfig, Reply, Request, Wanted},
};

use crate::{
    client::{Item, Remote},
    content::Kind,
    documents::{self, Documents},
    download::Download,
    failure::{Failure, Failures, Reason},
    repository::Repository,
    search::HostSearch,
    settings::RegistryConfig,
};

/// Offers the wanted blobs from the hosts that the daemons of a node would ask.
pub fn fetch(
    config: &RegistryConfig,
    daemons: Vec<PullConfig>,
    request: &Request<'_>,
) -> Result<()> {
    let run = imgverify_engine::source::run_of(request);
    let mut wanted: Vec<_> = request.wanted().collect();
    let (mut clients, mut problems) = (Vec::new(), Vec::new());
    for daemon in daemons {
        match config.client_for_node(run, daemon) {
            Ok(client) => clients.push(client),
            Err(problem) => problems.push(problem),
        }
    }
    let searches: Vec<_> = clients.iter().map(HostSearch::new).collect();
    let fetchers: Vec<_> = searches
        .iter()
        .map(|search| Fetcher { search, documents: Documents::new(search) })
        .collect();
    // The largest come first, so that the threads end together.
    wanted.sort_by_key(|wanted| Reverse(wanted.size()));
    parallel::map(run, &wanted, |wanted| supply(wanted, &fetchers, &problems))?;
    Ok(())
}

/// Asks each of the `fetchers` in turn. `problems` say why there are not more.
fn supply(wanted: &Wanted<'_>, fetchers: &[Fetcher<'_>], problems: &[String]) -> Result<()> {
    let names: Vec<_> =
        wanted.image_names().iter().filter_map(|name| Reference::parse(name)).collect();
    if names.is_empty() {
        wanted.give_up("its image has no name, so no registry can be asked");
        return Ok(());
    }
    let mut failures = Failures::default();
    for fetcher in fetchers {
        fetcher.offer(wanted, &names, &mut failures)?;
        if wanted.is_delivered() {
            return Ok(());
        }
    }
    let mut reasons = problems.to_vec();
    reasons.extend(failures.0.iter().map(Failure::to_string));
    wanted.give_up(reasons.join("; "));
    Ok(())
}

struct Fetcher<'a> {
    search: &'a HostSearch<'a>,
    documents: Documents<'a>,
}

impl Fetcher<'_> {
    /// Offers what the hosts have under `names`, until the blob is delivered.
    fn offer(
        &self,
        wanted: &Wanted<'_>,
        names: &[Reference],
        failures: &mut Failures,
    ) -> Result<()> {
        let repositories: BTreeSet<_> = names.iter().map(Repository::of).collect();
        for repository in &repositories {
            self.offer_exact(wanted, repository, failures)?;
            if wanted.is_delivered() {
                return Ok(());
            }
        }
        // An imported image's layers are often compressed differently from the registry's.
        if let Some(diff_id) = wanted.diff_id() {
            for name in names {
                let Some(blob) = self.find_layer(name, diff_id, failures) else { continue };
                if (blob.digest, Some(blob.size)) != (wanted.digest(), wanted.size()) {
                    let repository = Repository::of(name);
                    self.offer_blob(wanted, &repository, blob.digest, blob.size, failures)?;
                }
                if wanted.is_delivered() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Offers the blob that has the wanted digest.
    fn offer_exact(
        &self,
        wanted: &Wanted<'_>,
        repository: &Repository,
        failures: &mut Failures,
    ) -> Result<()> {
        let digest = wanted.digest();
        let item = match (wanted.kind(), wanted.size()) {
            (BlobKind::Manifest, _) => Item::Manifest(digest),
            (BlobKind::Config, _) => Item::Blob(digest),
            (_, Some(size)) => return self.offer_blob(wanted, repository, digest, size, failures),
            // No manifest names it, so the digest is only a diff ID.
            (_, None) => return Ok(()),
        };
        match self.documents.get(repository, item, wanted.size()) {
            Ok(bytes) => {
                let reply = wanted.offer(bytes.len() as u64, &mut &bytes[..])?;
                if !matches!(reply, Reply::Accepted) {
                    failures.push(Failure {
                        host: repository.registry.clone(),
                        reason: Reason::WrongBytes,
                    });
                }
            }
            Err(more) => failures.append(&more),
        }
        Ok(())
    }

    /// Offers each host's copy of a blob, until one is accepted.
    fn offer_blob(
        &self,
        wanted: &Wanted<'_>,
        repository: &Repository,
        digest: Digest,
        size: u64,
        failures: &mut Failures,
    ) -> Result<()> {
        let client = self.search.client;
        let offer = |remote: Remote<'_>| {
            let mut download = Download::open(client, remote, digest, size)?;
            client.run.plan(size);
            match wanted.offer(size, &mut download) {
                Ok(Reply::Accepted) => Ok(Ok(())),
                Ok(Reply::Broken(error)) => Err(download.reason(&error)),
                Ok(_) => Err(Reason::WrongBytes),
                // It ends the search, and the run.
                Err(error) => Ok(Err(error)),
            }
        };
        self.search.first(repository, offer).unwrap_or_else(|more| {
            failures.append(&more);
            Ok(())
        })
    }

    /// The blob of the layer `diff_id` in the first image that has it, of those that the hosts
    /// have under `name`.
    fn find_layer(
        &self,
        name: &Reference,
        diff_id: Digest,
        failures: &mut Failures,
    ) -> Option<Blob> {
        let (repository, item) = (Repository::of(name), Item::of(name));
        let find = |remote: Remote<'_>| self.find_layer_at(remote, item, diff_id);
        match self.search.resolving(&repository, item, find) {
            Ok(blob) => Some(blob),
            Err(more) => {
                failures.append(&more);
                failures.append(&self.documents.failures(&repository));
                None
            }
        }
    }

    /// The diff ID proves the layer, so it does not matter what the host says about the manifest.
    fn find_layer_at(
        &self,
        remote: Remote<'_>,
        name: Item<'_>,
        diff_id: Digest,
    ) -> Result<Blob, Reason> {
        let client = self.search.client;
        let (head, bytes) = documents::read(client, remote, name)?;
        let Some(kind) = Kind::of(&bytes) else {
            return Err(head.stand_in(&bytes, None).unwrap_or(Reason::WrongBytes));
        };
        let size = bytes.len() as i64;
        let digest = self.documents.keep(remote.repository, bytes)?;
        let target = Descriptor::new(kind.media_type(), digest, size);
        let mut platforms = client.run.platforms().to_vec();
        platforms.push(Platform::host());
        // An index that is past a limit is one more place that does not have the layer.
        let images = image::resolve(&self.documents.store(remote.repository), &target, &platforms)
            .unwrap_or_default();
        let mut layers = images.iter().flat_map(|image| &image.layers);
        match layers.find(|layer| layer.diff_id == diff_id) {
            Some(layer) => Ok(layer.blob),
            None if images.iter().any(|image| image.config.is_none()) => Err(Reason::PartOfImage),
            None => Err(Reason::OtherImage),
        }
    }
}
