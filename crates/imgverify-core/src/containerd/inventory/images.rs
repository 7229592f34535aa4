//! From image records to images: reads their indexes, manifests and configs.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    io::Read,
    sync::Arc,
};

use imgverify_engine::{
    Digest, Platform, Result, Run,
    oci::image::{self, Blob},
    source::{self, BlobKind, Delivery, Need, Received},
};

use super::select;
use crate::{
    containerd::{Containerd, content::Content},
    inventory::{
        Table,
        model::{Container, FetchedDocument, Image, Inventory},
        records::ImageRecord,
    },
    settings::Settings,
};

pub(super) struct Images {
    pub(super) images: Vec<Image>,
    pub(super) platform: Option<Platform>,
    pub(super) fetched_documents: HashMap<Digest, FetchedDocument>,
}

/// The records of one namespace that share a target.
struct Group<'a> {
    namespace: &'a str,
    records: Vec<ImageRecord>,
}

struct Resolver<'a> {
    run: &'a Run,
    inventory: &'a Inventory,
    platforms: Vec<Platform>,
    fetched: HashMap<Digest, FetchedDocument>,
}

/// The images that are to be checked, not yet linked to their snapshots.
pub(super) fn read(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    inventory: &Inventory,
    containers: &[Container],
) -> Result<Images> {
    let mut groups = groups(inventory);
    let platforms = inventory.scope.platforms.clone();
    let mut resolver = Resolver { run, inventory, platforms, fetched: HashMap::new() };
    if run.platforms().is_empty() {
        resolver.platforms = vec![resolver.platform_of_containerd(containerd, &groups)?];
    }
    if inventory.scope.some_images {
        if groups.is_empty()
            && let Some(store) = containerd.classic_docker_store(&inventory.records)
        {
            return Err(imgverify_engine::run::error::input(
                store.folder.display(),
                store.message(),
            ));
        }
        groups = resolver.select(groups, &settings.images, containers)?;
    }

    let mut resolved = Vec::new();
    for group in &groups {
        run.proceed()?;
        resolved.push(resolver.resolve(group)?);
    }
    // A fetched index can lead to a manifest that is lacking too, and that to a config.
    let mut asked = HashSet::new();
    while resolver.fetch_documents(&resolved, &mut asked, settings, run)? {
        for (group, images) in groups.iter().zip(&mut resolved) {
            if images.iter().any(|image| !image.bad_documents.is_empty()) {
                *images = resolver.resolve(group)?;
            }
        }
    }
    let images = resolved.into_iter().flatten().collect();
    Ok(Images {
        images,
        platform: resolver.platforms.into_iter().next(),
        fetched_documents: resolver.fetched,
    })
}

fn groups(inventory: &Inventory) -> Vec<Group<'_>> {
    let mut groups = BTreeMap::new();
    for namespace in &inventory.scope.namespaces {
        for record in &inventory.namespace(namespace).images {
            let group = groups
                .entry((namespace, &record.target.digest))
                .or_insert_with(|| Group { namespace, records: Vec::new() });
            group.records.push(record.clone());
        }
    }
    groups.into_values().collect()
}

impl Resolver<'_> {
    fn resolve(&self, group: &Group<'_>) -> Result<Vec<Image>> {
        self.resolve_for(group, &self.platforms)
    }

    fn resolve_for(&self, group: &Group<'_>, platforms: &[Platform]) -> Result<Vec<Image>> {
        let Some(first) = group.records.first() else { return Ok(Vec::new()) };
        let fetched = |digest| self.fetched.get(&digest).map(|document| &*document.bytes);
        let store = Content::new(
            &self.inventory.runtime.root,
            self.run.reading(),
            self.inventory.namespace(group.namespace),
            &fetched,
        );
        let mut images = Vec::new();
        for mut content in image::resolve(&store, &first.target, platforms)? {
            // The walk calls every document missing that it cannot have. The store knows why.
            let mut bad_documents = Vec::new();
            for problem in std::mem::take(&mut content.problems) {
                if let image::Problem::Missing(blob) = &problem
                    && let Some(fault) = store.fault(blob.digest)
                {
                    bad_documents.push(fault);
                } else {
                    content.problems.push(problem);
                }
            }
            images.push(Image {
                namespace: group.namespace.into(),
                records: group.records.clone(),
                content,
                bad_documents,
                chains: Table::default(),
                containers: Vec::new(),
            });
        }
        Ok(images)
    }

    /// The platform that containerd was built for. A running one says it; for a stopped one the
    /// store must tell.
    fn platform_of_containerd(
        &self,
        containerd: &Containerd,
        groups: &[Group<'_>],
    ) -> Result<Platform> {
        if let Some(platform) = containerd.about.platform() {
            return Ok(platform.clone());
        }
        if !containerd.sees_host()
            && let Some(platform) = self.platform_of_another_machine(groups)?
        {
            return Ok(platform);
        }
        let kernel = Platform::kernel();
        Ok(if self.is_of_32_bits(groups, &kernel)? { kernel.in_32_bits() } else { kernel })
    }

    /// A disk from another machine is judged by the platform that most of its unpacked images have.
    fn platform_of_another_machine(&self, groups: &[Group<'_>]) -> Result<Option<Platform>> {
        let mut counts: BTreeMap<Platform, usize> = BTreeMap::new();
        for group in groups {
            for image in self.resolve(group)? {
                if !self.is_unpacked(&image) {
                    continue;
                }
                if !image.content.foreign {
                    return Ok(None);
                }
                if let Some(config) = image.content.config {
                    *counts.entry(config.platform).or_default() += 1;
                }
            }
        }
        Ok(counts.into_iter().max_by_key(|(_, count)| *count).map(|(platform, _)| platform))
    }

    /// Whether a 32-bit containerd filled the store. It takes other entries from an index than a
    /// 64-bit one does, so more of its own are unpacked, or else present.
    fn is_of_32_bits(&self, groups: &[Group<'_>], kernel: &Platform) -> Result<bool> {
        let platforms = [kernel.clone(), kernel.in_32_bits()];
        let mut unpacked = [0; 2];
        let mut present = [0; 2];
        for group in groups {
            if group.records.iter().any(|record| record.target.is_manifest()) {
                continue;
            }
            for (position, platform) in platforms.iter().enumerate() {
                for image in self.resolve_for(group, std::slice::from_ref(platform))? {
                    if image.content.config.is_some() && !image.content.foreign {
                        present[position] += 1;
                        unpacked[position] += usize::from(self.is_unpacked(&image));
                    }
                }
            }
            // A clear lead spares a usual node from reading every index twice more.
            if unpacked[0] >= unpacked[1] + 3 {
                return Ok(false);
            }
        }
        Ok((unpacked[1], present[1]) > (unpacked[0], present[0]))
    }

    fn is_unpacked(&self, image: &Image) -> bool {
        let Some(top) = image.content.layers.last() else { return false };
        let key = top.chain_id.to_string();
        let snapshots = &self.inventory.namespace(&image.namespace).snapshots;
        snapshots.values().any(|records| records.contains_key(&*key))
    }

    /// The groups that `typed_images` name, and those that the named pods use.
    fn select<'g>(
        &self,
        groups: Vec<Group<'g>>,
        typed_images: &[String],
        containers: &[Container],
    ) -> Result<Vec<Group<'g>>> {
        let mut chosen = BTreeSet::new();
        for typed in typed_images {
            let mut found = false;
            for (position, group) in groups.iter().enumerate() {
                if self.is_named(group, typed)? {
                    found = true;
                    chosen.insert(position);
                }
            }
            if !found && !self.inventory.is_inferred() {
                let records = groups.iter().flat_map(|group| &group.records);
                return Err(select::unknown_image(typed, records));
            }
        }

        let of_pods = select::images_of_pods(&self.inventory.scope, containers);
        let is_of_pod = |record: &ImageRecord| {
            of_pods.contains(&record.name) || of_pods.contains(&record.target.digest)
        };
        let mut selected = Vec::new();
        for (position, group) in groups.into_iter().enumerate() {
            if chosen.contains(&position) || group.records.iter().any(is_of_pod) {
                selected.push(group);
            }
        }
        Ok(selected)
    }

    fn is_named(&self, group: &Group<'_>, typed: &str) -> Result<bool> {
        if group.records.iter().any(|record| select::names_record(typed, record)) {
            return Ok(true);
        }
        let Some(prefix) = select::id_prefix(typed) else { return Ok(false) };
        Ok(self.resolve(group)?.iter().any(|image| image.content.id.hex().starts_with(prefix)))
    }

    /// Asks the layer sources for the bad documents that are not in `asked`. Says whether any came.
    fn fetch_documents(
        &mut self,
        resolved: &[Vec<Image>],
        asked: &mut HashSet<Digest>,
        settings: &Settings,
        run: &Run,
    ) -> Result<bool> {
        let mut needs: BTreeMap<Digest, Need> = BTreeMap::new();
        for image in resolved.iter().flatten() {
            for (blob, _) in &image.bad_documents {
                if !asked.contains(&blob.digest) {
                    let need = needs.entry(blob.digest).or_insert_with(|| need_for(blob));
                    need.image_names.extend(image.names());
                }
            }
        }
        asked.extend(needs.keys());
        let needs: Vec<_> = needs.into_values().collect();
        let receive = |position, _, bytes: &mut dyn Read| Ok(receive(&needs[position], bytes));
        let deliveries = source::fetch(&settings.against, run, &needs, receive)?;

        let before = self.fetched.len();
        for (need, delivery) in needs.iter().zip(deliveries) {
            if let Delivery::From(source, bytes) = delivery {
                self.fetched.insert(need.digest, FetchedDocument { bytes, source });
            }
        }
        Ok(self.fetched.len() > before)
    }
}

fn need_for(document: &Blob) -> Need {
    let kind = if document.kind == image::BlobType::Config {
        BlobKind::Config
    } else {
        BlobKind::Manifest
    };
    Need::blob(kind, document.digest, document.size)
}

/// The walk has checked the size of `need` against the limit on documents.
fn receive(need: &Need, input: &mut dyn Read) -> Received<Arc<[u8]>> {
    let mut bytes = Vec::new();
    match input.take(need.size.unwrap_or(0) + 1).read_to_end(&mut bytes) {
        Ok(_) if Digest::of(&bytes) == need.digest => Received::Accepted(bytes.into()),
        Ok(_) => Received::Wrong,
        Err(error) => Received::Broken(error),
    }
}
