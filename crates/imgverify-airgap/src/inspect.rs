//! Verifies archives: each file by itself, and then their images as one bundle.

use std::collections::HashSet;

use imgverify_bundle::{Bundle, Listed, Manifests};
use imgverify_engine::{
    Digest, Report, Result, Run,
    oci::{
        image::{self, Blob, BlobType, Image},
        list::Checksums,
        name,
    },
    report::text,
    run::{error, limit},
    source::{Destination, ImportTool, Incoming, IncomingArchive},
};

use crate::{
    catalog::{self, Catalog, Entry, Format, zarf},
    checksum,
    contents::Contents,
    envelope::Envelope,
    folder::{Inputs, Item, Role},
    importer::{
        self, Importer, Refusal, ctr,
        k3s::{self, DefaultRegistry},
        rke2::RuntimeImages,
    },
    input::Input,
    outcome::{Loss, Outcome, Part, Problem},
    platforms,
};

/// What the archives are verified against.
#[derive(Debug, Default)]
pub struct Settings {
    /// The importer that the user chose.
    pub importer: Option<Importer>,
    pub default_registry: Option<String>,
    pub checksums: Option<Checksums>,
    pub manifests: Vec<Manifests>,
    pub subids: Option<u32>,
    pub trusts_page_cache: bool,
}

/// What is incoming is gathered only for a `node`.
pub fn verify(
    inputs: &Inputs,
    settings: &Settings,
    node: Option<&Destination>,
    run: &Run,
) -> Result<(Report, Incoming)> {
    let own_importer = node.map(|node| Importer::of_tool(node.tool));
    let is_k3s = settings.importer.or(own_importer).unwrap_or_default().is_k3s();
    let default_registry = match &settings.default_registry {
        Some(host) if !is_k3s => {
            return Err(error::input(
                host,
                "only the importers k3s and rke2 have a default registry",
            ));
        }
        Some(host) => Some(DefaultRegistry::parse(host)?),
        None => None,
    };
    let mut inspection = Inspection {
        settings,
        node,
        run,
        default_registry,
        is_one_file: inputs.items.iter().filter(|item| item.role != Role::Stray).count() <= 1,
        bundle: Bundle::new(run, &settings.manifests, settings.subids),
        runtime_images: RuntimeImages::default(),
        formats: Vec::new(),
        unindexed: HashSet::new(),
        incoming: Incoming::default(),
    };
    if let Some(node) = node {
        inspection.bundle.hold_against(node);
    }
    let mut read = Vec::new();
    for item in &inputs.items {
        read.push((&item.input, inspection.add_item(item)?));
    }

    let Inspection { mut bundle, runtime_images, formats, unindexed, mut incoming, .. } =
        inspection;
    if node.is_some() {
        incoming.images = bundle.incoming();
    }
    bundle.pullable = !formats.is_empty() && formats.iter().all(|format| format.goes_to_registry());
    for unread in runtime_images.unread() {
        bundle.collector.add(unread.word());
    }
    let present = bundle.check_names();
    let absent = bundle.absent(&present);
    // What is expected and absent may well have been in a damaged archive.
    for (input, contents) in &read {
        if unindexed.contains(&input.name()) {
            let problem = Problem::Damaged(Loss::Index(absent.clone()));
            bundle.collector.add(problem.word(input, contents));
        }
    }
    if unindexed.is_empty() {
        bundle.check_expected(&present);
    }
    if is_k3s && !bundle.pullable {
        for path in &inputs.pull_lists {
            if settings.importer.is_none() && importer::of_folder(path) == Some(Importer::K0s) {
                continue;
            }
            for problem in k3s::check_pull_list(path, &present)? {
                bundle.collector.add(problem.word(path));
            }
        }
    }
    let report = bundle.finish_with(&present, &|wanted| {
        let mut listings = Vec::new();
        for (input, contents) in &read {
            listings.extend(contents.read_again(input, run, wanted)?);
        }
        Ok(listings)
    })?;
    Ok((report, incoming))
}

struct Inspection<'a> {
    settings: &'a Settings,
    node: Option<&'a Destination>,
    run: &'a Run,
    default_registry: Option<DefaultRegistry<'a>>,
    is_one_file: bool,
    bundle: Bundle<'a>,
    runtime_images: RuntimeImages,
    /// The format of each archive that has images.
    formats: Vec<Format>,
    /// The names of the damaged archives whose index was not reached.
    unindexed: HashSet<String>,
    incoming: Incoming,
}

/// An archive that has been read.
struct Archive<'a> {
    item: &'a Item,
    contents: &'a Contents,
    catalog: &'a Catalog,
    importer: Importer,
}

impl Archive<'_> {
    fn incoming(&self) -> IncomingArchive {
        let Self { item, contents, importer, .. } = self;
        let files = contents.members.iter().filter_map(|member| member.file());
        IncomingArchive {
            path: item.input.path().map(Into::into),
            size: contents.envelope.size,
            goes_to_folder: importer.is_k3s() || *importer == Importer::K0s,
            keeps_all_platforms: !importer.filters_platforms(),
            files: files.map(|file| (file.scan.digest, file.scan.size)).collect(),
            made_manifests: contents.made.keys().copied().collect(),
        }
    }
}

impl Inspection<'_> {
    fn add_item(&mut self, item: &Item) -> Result<Contents> {
        let input = &item.input;
        let mut contents = Contents::read(input, self.run, self.settings.checksums.is_some())?;
        let own = self.node.map(|node| Importer::of_tool(node.tool));
        let chosen = self.settings.importer.or(own).or_else(|| importer::of_path(input.path()?));
        let for_import = chosen.is_some_and(|importer| importer != Importer::Any);
        let catalog = Catalog::read(item, &mut contents, self.bundle.platforms(), for_import)?;
        let is_archive = !catalog.entries.is_empty() || catalog.format.goes_to_registry();
        if item.role == Role::Stray && !is_archive && !contents.is_damaged() {
            self.bundle.collector.add(Problem::PassedOver.word(input, &contents));
            return Ok(contents);
        }

        // skopeo reads only a folder, so a tar of one must be meant for an importer.
        let is_packed_dir =
            catalog.format == Format::SkopeoDir && !matches!(input, Input::Unpacked(_));
        let importer = if for_import || is_packed_dir || !catalog.format.goes_to_registry() {
            chosen.unwrap_or_default()
        } else {
            Importer::Any
        };
        let archive = Archive { item, contents: &contents, catalog: &catalog, importer };
        if self.node.is_some() && is_archive {
            self.incoming.archives.push(archive.incoming());
        }
        for (problem, images) in self.check_archive(&archive)?.into_problems() {
            self.bundle.collector.add(problem.word(input, &contents).images(images));
        }
        Ok(contents)
    }

    fn check_archive(&mut self, archive: &Archive<'_>) -> Result<Outcome> {
        let &Archive { item, contents, catalog, importer } = archive;
        let (input, name, envelope) = (&item.input, item.input.name(), &contents.envelope);
        let mut outcome = Outcome::default();
        outcome.add_of_catalog(&catalog.problems);
        if let Some(list) = &self.settings.checksums {
            let problem = checksum::check(list, input, envelope.checksum, self.is_one_file);
            outcome.of_file.extend(problem.map(Problem::Checksum));
        }
        if envelope.joined {
            outcome.of_file.push(Problem::Joined);
        }
        for (position, entry) in catalog.entries.iter().enumerate() {
            self.run.proceed()?;
            self.add_entry(archive, position, entry, &mut outcome)?;
        }
        self.check_platforms(archive, &mut outcome)?;
        outcome.add(unused_changed_blobs(contents, &outcome.checked), &Part::Unused, None);
        if catalog.format == Format::Zarf && envelope.is_harmless() {
            for problem in zarf::check(&name, contents, catalog, &outcome.checked)? {
                outcome.of_parts.push((Problem::Catalog(problem), Vec::new()));
            }
        }

        if catalog.entries.is_empty() {
            let is_invalid = |own: &_| matches!(own, catalog::Problem::Invalid { .. });
            let is_explained =
                catalog.format == Format::Zarf || catalog.problems.iter().any(is_invalid);
            if contents.is_damaged() {
                self.unindexed.insert(name.clone());
            } else if !is_explained {
                outcome.of_file.push(Problem::NotImage);
            }
            self.bundle.collector.sources.push(name);
            return Ok(outcome);
        }
        let is_ctr_2 = self.node.is_some_and(|node| node.tool == ImportTool::Ctr2);
        match importer::refusal(importer, item, catalog.format, envelope) {
            Some(Refusal::CtrCompression)
                if is_ctr_2 && ctr::is_taken_by_2(envelope.compression) => {}
            refusal => outcome.of_file.extend(refusal.map(Problem::Refused)),
        }
        // With the end of an archive gone, its other faults of form are only consequences.
        if importer != Importer::Any && envelope.is_harmless() {
            outcome.add_of_catalog(&catalog.refusals);
        }
        if contents.is_damaged() {
            outcome.add_damage(envelope);
        } else if envelope.diverged && !outcome.has_corrupt_blob() {
            outcome.of_file.push(Problem::Diverged);
        }
        self.formats.push(catalog.format);
        let line = describe(input, catalog.format, envelope, outcome.artifacts);
        self.bundle.collector.sources.push(line);
        Ok(outcome)
    }

    /// Checks the platforms that were not asked for, and the one in the file's name.
    fn check_platforms(&self, archive: &Archive<'_>, outcome: &mut Outcome) -> Result<()> {
        let &Archive { item, contents, catalog, .. } = archive;
        let mut images = Vec::new();
        let entries = catalog.entries.iter().map(|entry| (&entry.target, entry.names.first()));
        for (target, name) in entries.chain(catalog.parts.iter().map(|part| (part, None))) {
            for image in image::present(contents, target)? {
                self.spend(archive, (image.layers.len() * size_of::<image::Layer>()) as u64)?;
                images.push(platforms::Named { name: name.map(String::as_str), image });
            }
        }
        let held = platforms::held(&images, contents, &outcome.checked);
        if let Some(path) = item.input.path() {
            let misnamed = platforms::against_name(path, &held, self.bundle.platforms());
            outcome.of_file.extend(misnamed.map(Problem::Misnamed));
        }
        for named in held {
            let Some(config) = &named.image.config else { continue };
            let problems = platforms::check(&named.image, contents, &mut outcome.checked)?;
            outcome.add(problems, &Part::OtherPlatform(config.platform.clone()), None);
        }
        Ok(())
    }

    /// Adds the images below one entry of an archive's index to the bundle.
    fn add_entry(
        &mut self,
        archive: &Archive<'_>,
        position: usize,
        entry: &Entry,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let &Archive { contents, catalog, importer, .. } = archive;
        let listed = self.listed(archive, position, entry);
        let names_size: usize =
            listed.names.iter().map(|name| size_of_val(name) + name.len()).sum();
        let known_problems = outcome.of_parts.len();
        for image in image::resolve(contents, &entry.target, self.bundle.platforms())? {
            self.spend(archive, names_size as u64)?;
            outcome.checked.extend(image.blobs().chain(&image.documents).map(|blob| blob.digest));
            if image.artifact.is_some() && catalog.format.goes_to_registry() {
                outcome.artifacts += 1;
                let part = Part::Artifact(entry.names.first().cloned());
                outcome.add(hash_only(image, contents), &part, None);
            } else {
                self.add_image(archive, entry, image, &listed, outcome)?;
            }
        }
        let is_sound = outcome
            .of_images(known_problems)
            .all(|own| !matches!(own, image::Problem::Missing(_)) && !own.is_of_platform());
        if importer == Importer::Ctr && catalog.format == Format::Oci && is_sound {
            let refusal = ctr::sparse_index(contents, &entry.target, self.bundle.platforms())?;
            outcome.of_file.extend(refusal.map(Problem::Refused));
        }
        check_other_platforms(archive, entry, outcome)?;
        let problems = outcome.of_parts.len() - known_problems;
        self.spend(archive, 2 * problems as u64 * limit::FINDING_SIZE)
    }

    fn listed(&self, archive: &Archive<'_>, position: usize, entry: &Entry) -> Listed {
        let mut names = entry.names.clone();
        if let Some(registry) = &self.default_registry
            && archive.importer.is_k3s()
        {
            names.extend(entry.names.iter().filter_map(|name| registry.second_name(name)));
        }
        // k3s adds a record for each repository at the target's digest. ctr does so only with
        // --digests, and containerd makes up the digests of a docker-save archive.
        let by_digest = archive.catalog.format != Format::DockerSave
            && !matches!(archive.importer, Importer::Ctr | Importer::K0s);
        let target = if by_digest { entry.target.sha256() } else { None };
        Listed { names, target, origin: (archive.item.input.name(), position) }
    }

    fn add_image(
        &mut self,
        archive: &Archive<'_>,
        entry: &Entry,
        image: Image,
        listed: &Listed,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let &Archive { item, contents, catalog, importer } = archive;
        let (id, artifact) = (image.id, image.artifact);
        // containerd gives the entries of a docker-save archive the platforms of their configs.
        let is_foreign_entry = match catalog.format {
            Format::DockerSave => image.foreign,
            _ => entry.target.is_foreign(self.bundle.platforms()),
        };
        let part = if is_foreign_entry && importer.filters_platforms() {
            Part::Dropped
        } else {
            Part::Wanted
        };
        outcome.add(self.bundle.add_image(image, listed.clone(), contents)?, &part, Some(id));
        match (artifact, entry.names.first()) {
            (Some(kind), Some(name)) if importer == Importer::Ctr => {
                let refusal = Refusal::CtrArtifact { name: name.clone(), kind };
                outcome.of_parts.push((Problem::Refused(refusal), vec![id]));
            }
            (None, _)
                if !catalog.format.goes_to_registry() && !name::is_reachable(&listed.names) =>
            {
                let ignores_tags = catalog.format == Format::Oci && !catalog.saved_tags.is_empty();
                let problem = Problem::Unreachable { names: listed.names.clone(), ignores_tags };
                outcome.of_parts.push((problem, vec![id]));
            }
            _ => {}
        }
        if importer.is_k3s() && !catalog.format.goes_to_registry() {
            self.runtime_images.add(item, catalog, &entry.names, id);
        }
        outcome.images.push((id, entry.names.first().cloned().unwrap_or_else(|| id.short())));
        Ok(())
    }

    /// Counts the JSON that was parsed, and `kept` bytes of memory, against the expansion limit.
    /// Any number of entries can name one large document.
    fn spend(&self, archive: &Archive<'_>, kept: u64) -> Result<()> {
        let cost = archive.contents.take_json_cost() * limit::PARSED_BYTE + kept * limit::KEPT_BYTE;
        self.run.charge(cost).map_err(|limit| error::past_limit(limit, archive.item.input.name()))
    }
}

/// What is wrong with the documents and blobs of `image`, whatever is inside its layers.
fn hash_only(image: Image, contents: &Contents) -> Vec<image::Problem> {
    let of_blobs: Vec<_> = image.blobs().filter_map(|blob| contents.blob(blob).1).collect();
    [image.problems, of_blobs].concat()
}

/// k3s opens the manifests of every platform, and one that is invalid ends the import. A push to
/// a registry needs all their blobs too.
fn check_other_platforms(
    archive: &Archive<'_>,
    entry: &Entry,
    outcome: &mut Outcome,
) -> Result<()> {
    let is_pushed = archive.catalog.format.goes_to_registry();
    let is_opened = archive.importer.is_k3s() && archive.catalog.format == Format::Oci;
    if entry.target.is_manifest() || !(is_pushed || is_opened) {
        return Ok(());
    }
    for image in image::present(archive.contents, &entry.target)? {
        let blobs: Vec<Digest> =
            image.blobs().chain(&image.documents).map(|blob| blob.digest).collect();
        let problems = if is_pushed { hash_only(image, archive.contents) } else { image.problems };
        for problem in problems {
            if problem.blob().is_none_or(|blob| outcome.checked.contains(&blob)) {
                continue;
            }
            if is_pushed {
                outcome.add(vec![problem], &Part::Pushed, None);
            } else if problem.is_invalid_manifest()
                || matches!(problem, image::Problem::MisstatedSize(..))
            {
                outcome.of_file.push(Problem::Image(problem, Part::Wanted));
            }
        }
        if is_pushed {
            outcome.checked.extend(blobs);
        }
    }
    Ok(())
}

/// A changed blob of another platform does not stop the import, but the file is not what was saved.
pub fn unused_changed_blobs(contents: &Contents, checked: &HashSet<Digest>) -> Vec<image::Problem> {
    let mut problems = Vec::new();
    for (digest, file) in contents.changed_files() {
        if checked.contains(&digest) || checked.contains(&file.scan.digest) {
            continue;
        }
        let blob = Blob { digest, size: file.scan.size, kind: BlobType::Other };
        problems.extend(blob.mismatch(file.scan.size, Some(file.scan.digest)));
    }
    problems
}

/// The line for this archive among the report's sources.
fn describe(input: &Input, format: Format, envelope: &Envelope, artifacts: usize) -> String {
    let name = input.name();
    let line = match (input, format) {
        (Input::Unpacked(_), Format::Oci) => format!("{name}: OCI layout, unpacked"),
        (Input::Unpacked(_), Format::Hauler | Format::SkopeoDir) => format!("{name}: {format}"),
        (Input::Unpacked(_), _) => format!("{name}: {format}, unpacked"),
        _ => format!("{name}: {format}, {}, {}", envelope.compression, text::size(envelope.size)),
    };
    if artifacts == 0 { line } else { format!("{line}, {}", text::count(artifacts, "artifact")) }
}
