//! Gets a node's discarded and damaged blobs from where the node would pull them.

use std::{cmp::Reverse, collections::BTreeSet};

use imgverify_engine::{
    Digest, Platform, Result,
    oci::{
        image::{self, Blob},
        name::Reference,
    },
    run::parallel,
    source::{BlobKind, PullConfig, Reply, Request, Wanted},
};

use crate::{
    client::{Item, Remote},
    documents::Documents,
    download::Download,
    failure::{Failure, Failures, Reason},
    repository::Repository,
    search::{HostSearch, OnDamage},
    settings::RegistryConfig,
};

/// Offers the wanted blobs from the hosts that a node with the settings `node` would ask.
pub fn fetch(config: &RegistryConfig, node: PullConfig, request: &Request<'_>) -> Result<()> {
    let run = imgverify_engine::source::run_of(request);
    let mut wanted: Vec<_> = request.wanted().collect();
    let client = match config.client_for_node(run, node) {
        Ok(client) => client,
        Err(problem) => {
            wanted.iter().for_each(|wanted| wanted.give_up(&problem));
            return Ok(());
        }
    };
    let search = HostSearch::new(&client, OnDamage::NextHost);
    let fetcher = Fetcher { search: &search, documents: Documents::new(&search) };
    // The largest come first, so that the threads end together.
    wanted.sort_by_key(|wanted| Reverse(wanted.size()));
    parallel::map(run, &wanted, |wanted| fetcher.supply(wanted))?;
    Ok(())
}

struct Fetcher<'a> {
    search: &'a HostSearch<'a>,
    documents: Documents<'a>,
}

impl Fetcher<'_> {
    fn supply(&self, wanted: &Wanted<'_>) -> Result<()> {
        let names: Vec<_> =
            wanted.image_names().iter().filter_map(|name| Reference::parse(name)).collect();
        if names.is_empty() {
            wanted.give_up("its image has no name, so no registry can be asked");
            return Ok(());
        }
        let mut failures = Failures::default();
        let repositories: BTreeSet<_> = names.iter().map(Repository::of).collect();
        for repository in &repositories {
            self.offer_exact(wanted, repository, &mut failures)?;
            if wanted.is_delivered() {
                return Ok(());
            }
        }
        // An imported image's layers are often compressed differently from the registry's.
        if let Some(diff_id) = wanted.diff_id() {
            for name in &names {
                let Some(blob) = self.find_layer(name, diff_id, &mut failures) else { continue };
                if (blob.digest, Some(blob.size)) != (wanted.digest(), wanted.size()) {
                    let repository = Repository::of(name);
                    self.offer_blob(wanted, &repository, blob.digest, blob.size, &mut failures)?;
                }
                if wanted.is_delivered() {
                    return Ok(());
                }
            }
        }
        wanted.give_up(failures.to_string());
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
        match self.documents.get(repository, item) {
            Ok(document) => {
                let reply = wanted.offer(document.bytes.len() as u64, &mut &document.bytes[..])?;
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
        self.search.first(repository, Item::Blob(digest), offer).unwrap_or_else(|more| {
            failures.append(&more);
            Ok(())
        })
    }

    /// The blob of the layer `diff_id` in the image that the registry has under `name`.
    fn find_layer(
        &self,
        name: &Reference,
        diff_id: Digest,
        failures: &mut Failures,
    ) -> Option<Blob> {
        let target = self.documents.resolve(name).map_err(|more| failures.append(&more)).ok()?;
        let repository = Repository::of(name);
        let mut platforms = self.search.client.run.platforms().to_vec();
        platforms.push(Platform::host());
        // An index that is past a limit is one more place that does not have the layer.
        let images = image::resolve(&self.documents.store(&repository), &target, &platforms)
            .unwrap_or_default();
        let mut layers = images.iter().flat_map(|image| &image.layers);
        if let Some(layer) = layers.find(|layer| layer.diff_id == diff_id) {
            return Some(layer.blob);
        }
        let unfetched = self.documents.failures(&repository);
        if images.iter().any(|image| image.config.is_none()) && !unfetched.0.is_empty() {
            failures.append(&unfetched);
        } else {
            failures.push(Failure { host: repository.registry, reason: Reason::OtherImage });
        }
        None
    }
}
