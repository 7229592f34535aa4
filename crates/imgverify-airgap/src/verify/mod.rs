//! Verifies a bundle: each archive by itself, then names and workloads across all of them.

mod manifests;
mod names;
mod starts;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use imgverify_core::{
    Code, Digest, Platform, Report, Result, Run, Severity,
    idmap::IdMap,
    image::{self, Blob, Image},
    name,
    report::{Draft, Ledger},
    rootfs::{Forest, Rules, Tree},
    text,
};

use crate::{
    Archive, Importer, catalog::Catalog, contents::Contents, envelope::Damage, identify, importer,
    input::Input,
};

/// An image that some archive of the bundle offers.
struct Offer {
    image: Image,
    /// The names that the importer would store.
    names: Vec<String>,
    /// The digest by which a pod can ask for it too.
    target: Option<Digest>,
    /// Its root filesystem, if all its layers are sound.
    tree: Option<Arc<Tree>>,
    /// The archive and the entry in it, which tell one image's platforms from different images.
    origin: (String, usize),
}

struct Bundle<'a> {
    archive: &'a Archive,
    run: &'a Run,
    wanted: Vec<Platform>,
    idmap: Option<IdMap>,
    forest: Forest,
    ledger: Ledger,
    offers: Vec<Offer>,
    /// Entries and uncompressed bytes, by diff ID.
    layers: HashMap<Digest, (u64, u64)>,
    /// Damage to an archive that took its index with it, so that its images are unknown.
    unindexed: Vec<Draft>,
}

pub fn verify(archive: &Archive, run: &Run) -> Result<Report> {
    let mut bundle = Bundle {
        archive,
        run,
        wanted: if run.platforms().is_empty() {
            vec![Platform::host()]
        } else {
            run.platforms().to_vec()
        },
        idmap: archive.subids.map(IdMap::with_subordinate_ids),
        forest: Forest::new(if archive.subids.is_some() { Rules::Rootless } else { Rules::Direct }),
        ledger: Ledger::default(),
        offers: Vec::new(),
        layers: HashMap::new(),
        unindexed: Vec::new(),
    };
    let mut read = Vec::new();
    for (input, stray) in &archive.found.inputs {
        read.push((input, bundle.add_input(input, *stray)?));
    }
    let present = bundle.check_names()?;
    bundle.check_starts(&present, &read)?;

    let Bundle { mut ledger, layers, .. } = bundle;
    ledger.totals.layers = layers.len() as u64;
    ledger.totals.files = layers.values().map(|(files, _)| files).sum();
    ledger.totals.bytes = layers.values().map(|(_, bytes)| bytes).sum();
    Ok(ledger.finish(run))
}

impl Bundle<'_> {
    fn add_input(&mut self, input: &Input, stray: bool) -> Result<Contents> {
        let (name, importer) = (input.name(), self.archive.importer);
        let mut contents = Contents::read(input, self.run, self.archive.checksums.is_some())?;
        let mut catalog = Catalog::read(input, &mut contents, &self.wanted)?;
        let envelope = &contents.envelope;
        let undecodable =
            matches!(envelope.damage, Some(Damage::Undecodable { .. } | Damage::Cut { .. }))
                && envelope.compression != Default::default();
        let damage =
            envelope.damage_finding(&name).filter(|_| undecodable || identify::is_tar(&contents));
        if stray && catalog.entries.is_empty() && damage.is_none() {
            let skipped = Draft::new(
                Code::ArchiveNotImage,
                format!("{name} is not an image archive, and importers pass over it"),
            );
            self.ledger.add(skipped.severity(Severity::Note).location(name));
            return Ok(contents);
        }

        // What concerns the file as a whole, and so every image in it.
        let mut whole = std::mem::take(&mut catalog.problems);
        whole.extend(
            self.archive.checksums.as_ref().and_then(|list| envelope.checksum_finding(input, list)),
        );
        whole.extend(envelope.joined_finding(&name));
        let first = self.offers.len();
        let mut problems = self.add_images(&name, &contents, &catalog, &mut whole)?;
        let offers = &self.offers[first..];
        if importer != Importer::Any && !offers.is_empty() {
            whole.extend(importer::refusal(importer, input, envelope));
            // With the end of an archive gone, its other faults of form are only consequences.
            whole.extend(catalog.refusals.into_iter().filter(|_| envelope.is_harmless()));
        }
        match damage {
            Some(damage) if offers.is_empty() => self.unindexed.push(damage.location(&name)),
            Some(damage) => {
                let consequence = |problem: &mut Draft| {
                    problem.0.code.explain().area == "content"
                        && problem.0.code != Code::PlatformMissing
                };
                let lost: HashSet<_> = problems
                    .extract_if(.., consequence)
                    .flat_map(|problem| problem.0.images)
                    .collect();
                let names =
                    offers.iter().filter(|offer| lost.contains(&offer.image.id)).map(Offer::label);
                whole.push(match (lost.is_empty(), envelope.is_harmless()) {
                    (true, true) => damage
                        .severity(Severity::Warning)
                        .cause("every image is whole, and importers do not notice"),
                    (true, false) => damage.cause("every image is whole, but the import can fail"),
                    (false, _) => {
                        damage.cause(format!("lost: {}", text::some_of(names, 20))).images(lost)
                    }
                });
            }
            None if offers.is_empty()
                && whole.iter().all(|draft| draft.0.code != Code::ManifestInvalid) =>
            {
                whole.push(identify::not_image(input, &contents));
            }
            None => {}
        }

        for draft in whole {
            let all =
                offers.iter().map(|offer| offer.image.id).filter(|_| draft.0.images.is_empty());
            problems.push(draft.clone().images(all));
        }
        problems.into_iter().for_each(|problem| self.ledger.add(problem.location(&name)));
        self.ledger.sources.push(match input {
            _ if offers.is_empty() => name,
            Input::Unpacked(_) => format!(
                "{name}: {}, unpacked",
                if catalog.oci { "OCI layout" } else { "docker-save" }
            ),
            _ => format!(
                "{name}: {}, {}, {}",
                if catalog.oci { "OCI" } else { "docker-save" },
                envelope.compression,
                text::size(envelope.size)
            ),
        });
        Ok(contents)
    }

    /// Offers the images of one archive, and returns what is wrong with each.
    fn add_images(
        &mut self,
        name: &str,
        contents: &Contents,
        catalog: &Catalog,
        whole: &mut Vec<Draft>,
    ) -> Result<Vec<Draft>> {
        let (mut problems, mut used) = (Vec::new(), HashSet::new());
        for (position, entry) in catalog.entries.iter().enumerate() {
            self.run.proceed()?;
            for mut image in image::resolve(contents, &entry.target, &self.wanted)? {
                let mut found = std::mem::take(&mut image.problems);
                let tree = self.check_layers(contents, &image, &mut found)?;
                used.extend(image.blobs().chain(&image.documents).map(|blob| blob.digest));
                found.extend(name::unreachable(&entry.names).map(|draft| {
                    match catalog.displaced_tags {
                        true => draft.cause(
                            "oci-layout makes the importer ignore the tags in manifest.json",
                        ),
                        false => draft,
                    }
                }));
                problems.extend(found.into_iter().map(|draft| draft.images([image.id])));
                self.ledger.image(&image, &entry.names);
                let target = entry.target.sha256().filter(|_| catalog.oci);
                self.offers.push(Offer {
                    image,
                    names: entry.names.clone(),
                    target,
                    tree,
                    origin: (name.into(), position),
                });
            }
            // k3s opens the manifests of every platform, and one that is invalid ends the import.
            if self.archive.importer == Importer::K3s && catalog.oci {
                let others = image::present(contents, &entry.target)?
                    .into_iter()
                    .flat_map(|image| image.problems);
                let new = |draft: &Draft| {
                    draft.0.code == Code::ManifestInvalid
                        && draft.0.blob.is_some_and(|blob| !used.contains(&blob))
                };
                whole.extend(others.filter(new));
            }
        }
        // A changed blob of another platform does not stop the import, but the file is not what was saved.
        for (digest, file) in contents
            .changed_files()
            .filter(|(named, file)| !used.contains(named) && !used.contains(&file.scan.digest))
        {
            let changed = Blob { digest, size: file.scan.size, noun: "blob" }
                .mismatch(file.scan.size, Some(file.scan.digest));
            problems.extend(changed.map(|draft| {
                draft
                    .cause("no image that was verified needs it")
                    .fix("copy or save the archive again")
            }));
        }
        Ok(problems)
    }

    fn check_layers(
        &mut self,
        contents: &Contents,
        image: &Image,
        problems: &mut Vec<Draft>,
    ) -> Result<Option<Arc<Tree>>> {
        problems.extend(image.blobs().filter_map(|blob| contents.blob(blob).1));
        let mut listings = HashMap::new();
        for layer in &image.layers {
            let totals = self.layers.entry(layer.diff_id).or_default();
            let Some(file) = contents.blob(&layer.blob).0 else { continue };
            match (layer.check(&file.scan)?, &file.scan.listing) {
                (None, Ok(listing)) => {
                    *totals = (listing.count().into(), file.scan.unpacked_size);
                    problems.extend(
                        self.idmap.as_ref().and_then(|idmap| idmap.check_layer(layer, listing)),
                    );
                    listings.insert(layer.diff_id, listing.clone());
                }
                (problem, _) => problems.extend(problem),
            }
        }
        // Windows layers follow other rules.
        let linux = image.config.as_ref().is_some_and(|config| config.platform.is_linux());
        let merged = self.forest.merge(if linux { &image.layers } else { &[] }, |layer| {
            listings.get(&layer.diff_id).cloned()
        });
        Ok(merged.map_err(|refusal| problems.extend(refusal.map(|draft| *draft))).ok())
    }
}

impl Offer {
    fn label(&self) -> String {
        self.names.first().cloned().unwrap_or_else(|| self.image.id.short())
    }
}
