//! Verifies archives: each file by itself, and then their images as one bundle.

use std::{collections::HashSet, path::Path};

use imgverify_core::{
    Code, Digest, Report, Result, Run, Severity,
    image::{self, Blob},
    layer::Compression,
    list::{self, Checksums},
    name::{self, Reference},
    report::Draft,
    text,
};

use crate::{
    Importer, Manifests,
    catalog::Catalog,
    contents::Contents,
    envelope::{Damage, Envelope},
    folder::{Found, Role},
    identify, importer,
    input::Input,
    verify::{Bundle, Listed, Present},
};

/// What the archives are verified against.
#[derive(Debug, Default)]
pub struct Settings {
    pub importer: Importer,
    pub checksums: Option<Checksums>,
    pub manifests: Vec<Manifests>,
    pub subids: Option<u32>,
}

pub fn verify(found: &Found, settings: &Settings, run: &Run) -> Result<Report> {
    let bundle = Bundle::new(run, &settings.manifests, settings.subids);
    let mut inspection = Inspection { settings, run, bundle };
    let mut read = Vec::new();
    for (input, role) in &found.inputs {
        read.push((input, inspection.add_input(input, *role == Role::Stray)?));
    }
    let mut bundle = inspection.bundle;
    let present = bundle.check_names();
    if settings.importer == Importer::K3s {
        for path in &found.pull_lists {
            for draft in check_pull_list(path, &present)? {
                bundle.ledger.add(draft.location(path.display()));
            }
        }
    }
    bundle.finish_with(&present, &|wanted| {
        let mut listings = Vec::new();
        for (input, contents) in &read {
            listings.extend(contents.read_again(input, run, wanted)?);
        }
        Ok(listings)
    })
}

struct Inspection<'a> {
    settings: &'a Settings,
    run: &'a Run,
    bundle: Bundle<'a>,
}

/// What one archive holds, and what is wrong with it.
#[derive(Default)]
struct Outcome {
    /// The id of each image, and what to call it.
    images: Vec<(Digest, String)>,
    /// Findings about single images and blobs.
    of_images: Vec<Draft>,
    /// Findings about the file as a whole, and so about every image in it.
    of_file: Vec<Draft>,
}

impl Inspection<'_> {
    fn add_input(&mut self, input: &Input, stray: bool) -> Result<Contents> {
        let name = input.name();
        let mut contents = Contents::read(input, self.run, self.settings.checksums.is_some())?;
        let mut catalog = Catalog::read(input, &mut contents, self.bundle.platforms())?;
        let envelope = &contents.envelope;
        let damage = damage_finding(&name, &contents);
        if stray && catalog.entries.is_empty() && damage.is_none() {
            let message = format!("{name} is not an image archive, and importers pass over it");
            let skipped = Draft::new(Code::ArchiveNotImage, message).severity(Severity::Note);
            self.bundle.ledger.add(skipped.location(name));
            return Ok(contents);
        }

        let mut outcome = Outcome::default();
        outcome.of_file.append(&mut catalog.problems);
        if let Some(list) = &self.settings.checksums {
            outcome.of_file.extend(envelope.checksum_finding(input, list));
        }
        outcome.of_file.extend(envelope.joined_finding(&name));
        self.add_images(&name, &contents, &catalog, &mut outcome)?;

        if outcome.images.is_empty() {
            let explained =
                outcome.of_file.iter().any(|draft| draft.0.code == Code::ManifestInvalid);
            if let Some(damage) = damage {
                self.bundle.unindexed.push(damage.location(&name));
            } else if !explained {
                outcome.of_file.push(identify::not_image(input, &contents));
            }
            self.bundle.ledger.sources.push(name.clone());
        } else {
            if self.settings.importer != Importer::Any {
                outcome.of_file.extend(importer::refusal(self.settings.importer, input, envelope));
                // With the end of an archive gone, its other faults of form are only consequences.
                if envelope.is_harmless() {
                    outcome.of_file.append(&mut catalog.refusals);
                }
            }
            if let Some(damage) = damage {
                outcome.add_damage(damage, envelope);
            }
            self.bundle.ledger.sources.push(describe(input, &catalog, envelope));
        }
        for draft in outcome.into_findings() {
            self.bundle.ledger.add(draft.location(&name));
        }
        Ok(contents)
    }

    /// Adds the images of one archive to the bundle.
    fn add_images(
        &mut self,
        name: &str,
        contents: &Contents,
        catalog: &Catalog,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let importer = self.settings.importer;
        let mut used = HashSet::new();
        for (position, entry) in catalog.entries.iter().enumerate() {
            self.run.proceed()?;
            // k3s adds a record for each repository at the target's digest; ctr does so only with --digests.
            let by_digest = catalog.oci && importer != Importer::Ctr;
            let listed = Listed {
                names: entry.names.clone(),
                target: if by_digest { entry.target.sha256() } else { None },
                origin: (name.into(), position),
            };
            for image in image::resolve(contents, &entry.target, self.bundle.platforms())? {
                let id = image.id;
                used.extend(image.blobs().chain(&image.documents).map(|blob| blob.digest));
                outcome.of_images.extend(self.bundle.add_image(image, listed.clone(), contents)?);
                if let Some(mut draft) = name::unreachable(&entry.names) {
                    if catalog.displaced_tags {
                        draft = draft.cause(
                            "oci-layout makes the importer ignore the tags in manifest.json",
                        );
                    }
                    outcome.of_images.push(draft.images([id]));
                }
                let label = entry.names.first().cloned().unwrap_or_else(|| id.short());
                outcome.images.push((id, label));
            }
            // k3s opens the manifests of every platform, and one that is invalid ends the import.
            if importer == Importer::K3s && catalog.oci {
                let others = image::present(contents, &entry.target)?;
                for problem in others.into_iter().flat_map(|image| image.problems) {
                    let unreported = problem.0.blob.is_some_and(|blob| !used.contains(&blob));
                    if problem.0.code == Code::ManifestInvalid && unreported {
                        outcome.of_file.push(problem);
                    }
                }
            }
        }
        outcome.of_images.extend(unused_changed_blobs(contents, &used));
        Ok(())
    }
}

impl Outcome {
    /// Reports damage to the file in place of the findings that only follow from it.
    fn add_damage(&mut self, damage: Draft, envelope: &Envelope) {
        let is_consequence = |problem: &mut Draft| {
            matches!(
                problem.0.code,
                Code::BlobMissing
                    | Code::BlobCorrupt
                    | Code::ManifestInvalid
                    | Code::ConfigInvalid
                    | Code::DiffIdMismatch
                    | Code::LayerInvalid
            )
        };
        let consequences = self.of_images.extract_if(.., is_consequence);
        let lost: HashSet<Digest> = consequences.flat_map(|problem| problem.0.images).collect();
        let damage = if !lost.is_empty() {
            let images = self.images.iter().filter(|(id, _)| lost.contains(id));
            let labels = text::some_of(images.map(|(_, label)| label), 20);
            damage.cause(format!("lost: {labels}")).images(lost)
        } else if envelope.is_harmless() {
            damage
                .severity(Severity::Warning)
                .cause("every image is whole, and importers do not notice")
        } else {
            damage.cause("every image is whole, but the import can fail")
        };
        self.of_file.push(damage);
    }

    fn into_findings(self) -> Vec<Draft> {
        let mut findings = self.of_images;
        for mut draft in self.of_file {
            if draft.0.images.is_empty() {
                draft = draft.images(self.images.iter().map(|(id, _)| *id));
            }
            findings.push(draft);
        }
        findings
    }
}

/// The finding for a damaged archive. A file that never was one is not called damaged.
fn damage_finding(name: &str, contents: &Contents) -> Option<Draft> {
    let envelope = &contents.envelope;
    let undecodable = envelope.compression != Compression::None
        && matches!(envelope.damage, Some(Damage::Undecodable { .. } | Damage::Cut { .. }));
    if undecodable || identify::is_tar(contents) { envelope.damage_finding(name) } else { None }
}

/// A changed blob of another platform does not stop the import, but the file is not what was saved.
fn unused_changed_blobs(contents: &Contents, used: &HashSet<Digest>) -> Vec<Draft> {
    let mut findings = Vec::new();
    for (digest, file) in contents.changed_files() {
        if used.contains(&digest) || used.contains(&file.scan.digest) {
            continue;
        }
        let blob = Blob { digest, size: file.scan.size, noun: "blob" };
        if let Some(draft) = blob.mismatch(file.scan.size, Some(file.scan.digest)) {
            let draft = draft.cause("no image that was verified needs it");
            findings.push(draft.fix("copy or save the archive again"));
        }
    }
    findings
}

/// The line for this archive among the report's sources.
fn describe(input: &Input, catalog: &Catalog, envelope: &Envelope) -> String {
    let name = input.name();
    if let Input::Unpacked(_) = input {
        let format = if catalog.oci { "OCI layout" } else { "docker-save" };
        return format!("{name}: {format}, unpacked");
    }
    let format = if catalog.oci { "OCI" } else { "docker-save" };
    format!("{name}: {format}, {}, {}", envelope.compression, text::size(envelope.size))
}

/// k3s pulls every image that a `.txt` file in its folder lists, unless it is present.
fn check_pull_list(path: &Path, present: &Present) -> Result<Vec<Draft>> {
    let (mut absent, mut skipped_lines) = (Vec::new(), Vec::new());
    for (index, line) in list::read_text(path)?.lines().map(str::trim).enumerate() {
        match Reference::parse(line) {
            Some(name) if present.contains_key(&name.to_string()) => {}
            Some(name) => absent.push(name),
            None if line.is_empty() => {}
            None => skipped_lines.push(index + 1),
        }
    }
    let (file, mut findings) = (path.display(), Vec::new());
    if !absent.is_empty() {
        let names = text::some_of(absent, 20);
        let message = format!("k3s will try to pull {names}, which {file} lists");
        let fix = "add those images, or move the list out of the folder";
        findings.push(Draft::new(Code::PullForced, message).fix(fix));
    }
    if !skipped_lines.is_empty() {
        let numbers = text::some_of(skipped_lines, 10);
        let message = format!("k3s reads {file} as a list of images, and skips line {numbers}");
        findings.push(Draft::new(Code::ArchiveImportRefused, message).severity(Severity::Note));
    }
    Ok(findings)
}
