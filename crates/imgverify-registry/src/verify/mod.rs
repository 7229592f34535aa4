//! Verifies the images in a registry or a mirror, with the checks that archives get.

mod blobs;
mod sources;
mod urls;

use std::collections::{BTreeMap, BTreeSet};

use imgverify_bundle::{Bundle, Listed, Manifests};
use imgverify_engine::{
    Digest, ImageList, Options, Platform, Report, Result, Run,
    oci::{
        image::{self, Blob, Image, Problem},
        name::Reference,
    },
    report::{Mode, text},
    run::{error, parallel},
};

use self::blobs::{Blobs, Needed};
use crate::{
    documents::Documents, failure::Failures, findings, repository::Repository, resolve,
    search::HostSearch, settings::RegistryConfig,
};

/// Images in a registry or a mirror, to verify before anything is pulled from it.
///
/// They are named as pods name them. Where the config gives a registry mirrors, only those are
/// asked, so that the registry itself cannot hide what they lack.
#[derive(Clone, Debug, Default)]
pub struct Registry {
    config: RegistryConfig,
    images: Vec<String>,
    manifests: Vec<Manifests>,
    subids: Option<u32>,
    quick: bool,
}

/// What a name stands for.
struct Resolved {
    target: Option<Digest>,
    /// One for each platform. Empty if the name was only looked up.
    images: Vec<Image>,
}

impl Registry {
    /// The registries that `config` reaches. If it has no auth file, the caller's Docker login is used.
    pub fn new(config: RegistryConfig) -> Self {
        Self { config, ..Self::default() }
    }

    /// Adds an image to verify. The default is all that `Options::expect` and the manifests name.
    #[must_use]
    pub fn image(mut self, name: impl Into<String>) -> Self {
        self.images.push(name.into());
        self
    }

    /// Adds workloads that must be able to start from these images.
    #[must_use]
    pub fn manifests(mut self, manifests: Manifests) -> Self {
        self.manifests.push(manifests);
        self
    }

    /// Says that the target is rootless, with `count` subordinate ids.
    #[must_use]
    pub fn subids(mut self, count: u32) -> Self {
        self.subids = Some(count);
        self
    }

    /// Reads indexes, manifests and configs, and only asks whether each layer is there.
    #[must_use]
    pub fn quick(mut self, quick: bool) -> Self {
        self.quick = quick;
        self
    }

    /// Fetches every layer once, and reports on every image. Nothing is written to disk.
    ///
    /// # Errors
    /// If no image is named, a name is invalid, an image is past a limit, or the run is cancelled.
    /// A host that cannot be reached is not an error: the report says what was not verified.
    pub fn verify(&self, options: &Options) -> Result<Report> {
        parallel::apart(|| self.verify_here(options))
    }

    /// [`verify`](Self::verify) on a thread of its own, for any async runtime. Dropping the future
    /// stops the run.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub async fn verify_async(&self, options: &Options) -> Result<Report> {
        let registry = self.clone();
        parallel::unblock(options, move |options| registry.verify(options)).await
    }

    fn verify_here(&self, options: &Options) -> Result<Report> {
        let given = self.given_images()?;
        let run = Run::new(&options.clone().expect(given.clone()));
        if run.expected().is_empty() && self.manifests.is_empty() {
            return Err(error::input("registry", "name an image, or give --expect or --manifests"));
        }
        let mut bundle = Bundle::new(&run, &self.manifests, self.subids);
        bundle.pullable = true;
        bundle.collector.mode = if self.quick { Mode::Quick } else { Mode::Full };

        let mut names: BTreeSet<String> = run.expected().iter().cloned().collect();
        let platforms = bundle.platforms().to_vec();
        for name in self.manifests.iter().flat_map(|manifests| manifests.images(&platforms)) {
            if self.images.is_empty() {
                names.insert(name);
            } else if !names.contains(&name) {
                bundle.unknown_names.push(name);
            }
        }
        // The bundle reports the others as missing: no registry has an id or an invalid name.
        let names: Vec<_> = names.iter().filter_map(|name| Reference::parse(name)).collect();

        let client = self.config.client_for_check(&run);
        let search = HostSearch::new(&client);
        let documents = Documents::new(&search);
        let resolved = parallel::map(&run, &names, |name| {
            let chosen = self.images.is_empty() || given.names().contains(&name.to_string());
            images_of(&documents, name, if chosen { &platforms } else { &[] })
        })?;
        let blobs = Blobs::check(&search, needed_blobs(&names, &resolved), self.quick)?;
        run.proceed()?;

        bundle.collector.sources = sources::describe(&client, &names);
        add_images(&mut bundle, &names, resolved, &documents, &blobs)?;
        let mut passed_over = search.passed_over();
        passed_over.0.sort_by_cached_key(ToString::to_string);
        if !passed_over.0.is_empty() {
            bundle.collector.add(findings::passed_over(&passed_over));
        }
        bundle.finish(&|wanted| blobs.read_again(wanted))
    }

    fn given_images(&self) -> Result<ImageList> {
        for name in &self.images {
            if Reference::parse(name).is_none() {
                return Err(error::input(
                    name,
                    "not an image name; write HOST/PATH:TAG, with no scheme",
                ));
            }
        }
        ImageList::from_names(&self.images)
    }
}

fn images_of(
    documents: &Documents<'_>,
    name: &Reference,
    platforms: &[Platform],
) -> Result<Result<Resolved, Failures>> {
    let target = match resolve::resolve(documents, name) {
        Ok(target) => target,
        Err(failures) => return Ok(Err(failures)),
    };
    let images = image::resolve(&documents.store(&Repository::of(name)), &target, platforms)?;
    Ok(Ok(Resolved { target: target.sha256(), images }))
}

fn needed_blobs(names: &[Reference], resolved: &[Result<Resolved, Failures>]) -> Needed {
    let mut needed = Needed::default();
    for (name, resolved) in names.iter().zip(resolved) {
        let Ok(resolved) = resolved else { continue };
        let repository = Repository::of(name);
        // An image that lacks the platform has failed already, and may have a dozen others.
        for image in resolved.images.iter().filter(|image| !image.foreign) {
            for blob in image.blobs() {
                needed.entry((blob.digest, blob.size)).or_default().insert(repository.clone());
            }
        }
    }
    needed
}

fn add_images(
    bundle: &mut Bundle<'_>,
    names: &[Reference],
    resolved: Vec<Result<Resolved, Failures>>,
    documents: &Documents<'_>,
    blobs: &Blobs<'_>,
) -> Result<()> {
    // One cause is one finding, so the names that failed alike are gathered.
    let mut unresolved: BTreeMap<String, (Failures, Vec<String>)> = BTreeMap::new();
    for (position, (name, resolved)) in names.iter().zip(resolved).enumerate() {
        let (repository, name) = (Repository::of(name), name.to_string());
        match resolved {
            Ok(resolved) if resolved.images.is_empty() => bundle.unknown_names.push(name),
            Ok(Resolved { target, images }) => {
                let listed = Listed {
                    names: vec![name],
                    target,
                    origin: (repository.registry.clone(), position),
                };
                let failures_of = |blob: &Blob| {
                    blobs
                        .failures_of(&repository, blob)
                        .or_else(|| documents.known(&repository, blob)?.err())
                };
                let scans = blobs.of(&repository);
                for image in images {
                    let id = image.id;
                    let with_urls = urls::hosts_by_blob(documents, &repository, &image);
                    for (blob, hosts) in &with_urls {
                        bundle.collector.add(findings::with_urls(*blob, hosts).images([id]));
                    }
                    for problem in bundle.add_image(image, listed.clone(), &scans)? {
                        // A registry need not have a blob that is to be had elsewhere.
                        if let Problem::Missing(blob) = &problem
                            && with_urls.contains_key(&blob.digest)
                            && failures_of(blob).is_some_and(|failures| failures.all_not_found())
                        {
                            continue;
                        }
                        let draft = findings::of_image(&problem, &repository, failures_of);
                        bundle.collector.add(draft.images([id]));
                    }
                }
            }
            // The bundle reports it as missing, with the pods that need it.
            Err(failures) if failures.all_not_found() => {}
            Err(failures) => {
                bundle.unknown_names.push(name.clone());
                let (_, alike) =
                    unresolved.entry(failures.to_string()).or_insert((failures, Vec::new()));
                alike.push(name);
            }
        }
    }
    for (failures, names) in unresolved.into_values() {
        bundle.collector.add(findings::of_names(&text::some_of(names, 20), &failures));
    }
    Ok(())
}
