//! Infers the records of images. Only meta.db and the cache ever held their names.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use imgverify_engine::{Digest, Platform, oci::name};

use super::{
    backup::Backup,
    documents::{Documents, Manifest},
    schema::{self, BackendKey, Name},
    stamp::Stamp,
    store::Store,
};
use crate::{
    containerd::{
        bolt::{Bucket, StrayLeaf},
        docker::NAMESPACE as DOCKER_NAMESPACE,
    },
    inventory::inferred::ImageName,
};

pub(super) struct Images<'a> {
    pub(super) store: &'a Store,
    pub(super) documents: &'a Documents,
    /// Whether meta.db is whole, and of an earlier time.
    pub(super) is_older: bool,
    /// By chain ID, the namespaces in which a snapshotter has or had that layer.
    pub(super) unpacked_in: HashMap<Digest, BTreeSet<String>>,
    /// For an image of which nothing tells where it was.
    pub(super) usual_namespace: &'a str,
}

/// What became of the names.
#[derive(Default)]
pub(super) struct Names {
    /// The images that were named by their ids.
    pub(super) by_id: Vec<ImageName>,
    /// Names that survive without the image that they stood for.
    pub(super) lost: Vec<ImageName>,
}

/// The targets of a namespace's images.
pub(super) fn targets(namespace: &Bucket) -> Vec<Digest> {
    namespace.bucket("images").buckets.values().filter_map(schema::target).collect()
}

/// By chain ID, the namespaces that the keys of snapshots name.
pub(super) fn unpacked_in<'a>(
    keys: impl Iterator<Item = &'a str>,
) -> HashMap<Digest, BTreeSet<String>> {
    let mut namespaces: HashMap<_, BTreeSet<_>> = HashMap::new();
    for key in keys.filter_map(BackendKey::parse) {
        if let Some(chain_id) = key.name.chain_id() {
            namespaces.entry(chain_id).or_default().insert(key.name.namespace);
        }
    }
    namespaces
}

impl Images<'_> {
    /// `v1` is what is left of meta.db, and `strays` are the leaves that it no longer reaches.
    pub(super) fn restore(&self, v1: &mut Bucket, strays: &[StrayLeaf]) -> Names {
        let mut namespaces: BTreeSet<_> = v1.children().map(|(name, _)| name).collect();
        namespaces.extend(self.unpacked_in.values().flatten().cloned());
        let mut broken = BTreeSet::new();
        for namespace in &namespaces {
            let Some(bucket) = v1.buckets.get_mut(namespace.as_bytes()) else { continue };
            bucket.retain_in("images", |name, record| {
                let is_usable = !record.bucket("target").bytes("digest").is_empty();
                if !is_usable || !record.is_whole() {
                    broken.insert(ImageName { namespace: namespace.clone(), name: name.into() });
                }
                is_usable
            });
        }
        let unreached: BTreeSet<_> =
            namespaces.iter().filter(|name| v1.may_lack_keys(&[name, "images"])).cloned().collect();
        let unreached = Unreached {
            strays: unreached
                .into_iter()
                .filter(|name| targets(v1.bucket(name)).is_empty())
                .collect(),
            is_top_lost: v1.has_lost_page,
        };

        self.take_from_backup(v1, &broken);
        self.take_from_strays(v1, strays, &unreached);
        if self.is_older {
            self.drop_removed(v1);
        }
        for image in &broken {
            self.take_from_name(v1, image);
        }
        let by_id = self.name_the_rest(v1);
        broken.retain(|own| v1.bucket(&own.namespace).bucket("images").get(&own.name).is_none());
        Names { by_id, lost: broken.into_iter().collect() }
    }

    /// Whether `namespace` may have had a name that meta.db does not show.
    fn may_lack_names(&self, namespace: &str) -> bool {
        self.is_older || self.store.meta.root.may_lack_keys(&["v1", namespace, "images"])
    }

    fn may_lack_images(&self, namespace: &str) -> bool {
        let images = self.store.meta.root.bucket("v1").bucket(namespace).bucket("images");
        self.may_lack_names(namespace) || !images.is_whole()
    }

    /// Where meta.db shows that a name is absent, its owner has removed it since the last scan.
    fn take_from_backup(&self, v1: &mut Bucket, broken: &BTreeSet<ImageName>) {
        let Some(backup) = &self.store.backup else { return };
        for (namespace, kept) in backup.namespaces() {
            let labels = kept.bucket("labels");
            if !labels.values.is_empty() && v1.may_lack_keys(&[&namespace, "labels"]) {
                *v1.bucket_mut(&namespace).bucket_mut("labels") = labels.clone();
            }
            for (name, record) in backup.images(self.store, &namespace, Stamp::is_same_or_copy) {
                let image = ImageName { namespace: namespace.clone(), name };
                let is_wanted = match v1.bucket(&namespace).bucket("images").get(&image.name) {
                    Some(own) if own.is_whole() => own.time("updatedat") < record.time("updatedat"),
                    Some(own) => schema::target(own) == schema::target(&record),
                    None if broken.contains(&image) => true,
                    None => {
                        self.may_lack_names(&namespace)
                            && !self.has_left(backup, &namespace, &record)
                    }
                };
                if is_wanted && self.may_lack_images(&namespace) {
                    *v1.bucket_mut(&namespace).bucket_mut("images").bucket_mut(&image.name) =
                        record;
                }
            }
        }
    }

    /// Whether an image was removed from `namespace`, and another namespace keeps its blobs.
    fn has_left(&self, backup: &Backup, namespace: &str, image: &Bucket) -> bool {
        let manifests = self.documents.manifests_below(schema::target(image));
        manifests.iter().filter_map(|manifest| manifest.layers.last()).any(|top| {
            self.unpacked_in.get(&top.chain_id).is_some_and(|now| !now.contains(namespace))
                && backup.had_layer(&Name::new(namespace, top.chain_id))
        })
    }

    /// A freed leaf can point at a page that another image has now. So a stray leaf is used only
    /// where the live leaves are strays too, and a page with two names gives none.
    fn take_from_strays(&self, v1: &mut Bucket, strays: &[StrayLeaf], unreached: &Unreached) {
        let is_image = |record: &Bucket| record.is_whole() && schema::target(record).is_some();
        let mut leaves: Vec<_> = strays.iter().map(|leaf| &leaf.buckets).collect();
        // A leaf may point at a page that is lost, and at nothing else but images.
        leaves.retain(|leaf| {
            leaf.values().any(|(_, own)| is_image(own))
                && leaf.values().all(|(_, own)| is_image(own) || *own == Bucket::lost())
        });
        let mut names_by_page: HashMap<u64, HashSet<&str>> = HashMap::new();
        for (name, (page, _)) in leaves.iter().copied().flatten() {
            names_by_page.entry(*page).or_default().insert(name);
        }
        let first_end = leaves.iter().filter_map(|leaf| leaf.keys().next_back()).min();
        let last_start = leaves.iter().filter_map(|leaf| leaf.keys().next()).max();
        let has_several_leaves = first_end < last_start;
        let last_scan = self.store.backup.as_ref().map_or(0, |backup| backup.newest_time());

        for leaf in leaves {
            let Some(namespace) = self.namespace_of_leaf(v1, leaf, unreached) else { continue };
            let read = self.store.meta.root.bucket("v1").bucket(&namespace);
            // If the bucket itself was reached, its lost page may have been its only leaf.
            if read.get("images").is_some() && !has_several_leaves {
                continue;
            }
            for (name, (page, record)) in leaf {
                let is_there =
                    schema::target(record).is_some_and(|own| self.store.blobs.contains(&own));
                let known = v1.bucket(&namespace).bucket("images").bucket(name).time("updatedat");
                let is_newer = record.time("updatedat") > known.max(last_scan);
                if is_there && is_newer && names_by_page[page].len() == 1 {
                    *v1.bucket_mut(&namespace).bucket_mut("images").bucket_mut(name) =
                        record.clone();
                }
            }
        }
    }

    /// The one namespace with unreached images that can have had all those of `leaf`.
    fn namespace_of_leaf(
        &self,
        v1: &Bucket,
        leaf: &BTreeMap<String, (u64, Bucket)>,
        unreached: &Unreached,
    ) -> Option<String> {
        let mut candidates = unreached.strays.clone();
        if candidates.is_empty() && unreached.is_top_lost && v1.buckets.is_empty() {
            candidates.insert(self.usual_namespace.into());
        }
        for target in leaf.values().filter_map(|(_, record)| schema::target(record)) {
            let seen_in = self.seen_in(v1, target);
            if candidates.len() > 1 && !seen_in.is_empty() {
                candidates.retain(|namespace| seen_in.contains(namespace));
            }
        }
        if candidates.len() == 1 { candidates.pop_first() } else { None }
    }

    /// The namespaces that have a record of `target`, or else a snapshot of its top layer.
    fn seen_in(&self, v1: &Bucket, target: Digest) -> BTreeSet<String> {
        let mut namespaces = BTreeSet::new();
        for (name, namespace) in v1.children() {
            if schema::blob_records(namespace).get(&target.to_string()).is_some() {
                namespaces.insert(name);
            }
        }
        if namespaces.is_empty() {
            for top in
                self.documents.manifests_below([target]).iter().filter_map(|own| own.layers.last())
            {
                namespaces
                    .extend(self.unpacked_in.get(&top.chain_id).into_iter().flatten().cloned());
            }
        }
        namespaces
    }

    /// An older meta.db has the images that were removed since.
    fn drop_removed(&self, v1: &mut Bucket) {
        let last_scan = self.store.backup.as_ref().map(|backup| (backup, backup.newest_time()));
        for (namespace, bucket) in v1.buckets.iter_mut() {
            let namespace = String::from_utf8_lossy(namespace);
            let was_removed = |name: &str, record: &Bucket| {
                last_scan.is_some_and(|(backup, time)| {
                    backup.transaction > self.store.meta.transaction
                        && record.time("updatedat") <= time
                        && !backup.had_image(&namespace, name)
                })
            };
            // A board with no clock dates new images in the past, so an image keeps its last name.
            let images = bucket.bucket("images").children();
            let kept = images.filter(|(name, record)| !was_removed(name, record));
            let named: HashSet<_> = kept.filter_map(|(_, record)| schema::target(record)).collect();
            bucket.retain_in("images", |name, record| match schema::target(record) {
                Some(target) if !self.store.blobs.contains(&target) => false,
                Some(target) => !(was_removed(name, record) && named.contains(&target)),
                None => true,
            });
        }
    }

    /// A name by digest or by id says itself what its target was.
    fn take_from_name(&self, v1: &mut Bucket, image: &ImageName) {
        let namespace = v1.bucket(&image.namespace);
        if namespace.bucket("images").get(&image.name).is_some() {
            return;
        }
        let target = match (image.name.split_once('@'), name::image_id(&image.name)) {
            (Some((_, digest)), _) => digest.parse().ok(),
            (None, Some(id)) => targets(namespace).into_iter().find(|target| {
                self.documents.manifests_below([*target]).iter().any(|own| own.config == id)
            }),
            (None, None) => None,
        };
        if let Some(record) = target.and_then(|target| self.new_record(target)) {
            *v1.bucket_mut(&image.namespace).bucket_mut("images").bucket_mut(&image.name) = record;
        }
    }

    /// Gives its id as a name to each image on the disk that may have lost all its names.
    fn name_the_rest(&self, v1: &mut Bucket) -> Vec<ImageName> {
        let mut reached: BTreeMap<String, BTreeSet<Digest>> = BTreeMap::new();
        for (name, namespace) in v1.children() {
            reached.insert(name, self.documents.below(targets(namespace)));
        }
        let mut known: BTreeSet<_> = reached.keys().cloned().collect();
        known.extend(self.unpacked_in.values().flatten().cloned());
        let incomplete: Vec<_> = known.iter().filter(|name| self.may_lack_images(name)).collect();
        let fallback = match incomplete[..] {
            [only] => only,
            [first, ..] if !self.may_lack_images(self.usual_namespace) => first,
            _ => self.usual_namespace,
        };

        let mut named = Vec::new();
        for target in self.documents.targets() {
            let Some(manifest) = self.main_manifest(target) else { continue };
            let Some(record) = self.new_record(target) else { continue };
            // An import leaves an index of its archive, which adds nothing to the image in it.
            let mut manifests = self.documents.below([target]);
            manifests.retain(|digest| self.documents.manifest(*digest).is_some());
            let mut namespaces = self.seen_in(v1, target);
            if namespaces.is_empty() && !reached.values().any(|own| own.is_superset(&manifests)) {
                namespaces.insert(fallback.into());
            }
            for namespace in namespaces.into_iter().filter(|name| self.may_lack_images(name)) {
                let reached = reached.entry(namespace.clone()).or_default();
                if reached.is_superset(&manifests) {
                    continue;
                }
                reached.extend(self.documents.below([target]));
                let images = v1.bucket_mut(&namespace).bucket_mut("images");
                let name = if namespace == DOCKER_NAMESPACE {
                    // Docker lists only this form as an image with no name.
                    format!("moby-dangling@{target}")
                } else if images.get(&manifest.config.to_string()).is_none() {
                    manifest.config.to_string()
                } else {
                    target.to_string()
                };
                *images.bucket_mut(&name) = record.clone();
                named.push(ImageName { namespace, name });
            }
        }
        named
    }

    /// The manifest below `target` whose config gives the image its id, if that config is there.
    fn main_manifest(&self, target: Digest) -> Option<&Manifest> {
        let mut manifests = self.documents.manifests_below([target]);
        manifests.retain(|manifest| {
            self.store.blobs.contains(&manifest.config)
                && !manifest.platform.as_ref().is_some_and(Platform::is_attestation)
        });
        let host = Platform::kernel();
        let rank = |own: &&Manifest| {
            own.platform.as_ref().and_then(|own| host.rank(own)).unwrap_or(u32::MAX)
        };
        manifests.into_iter().min_by_key(rank)
    }

    fn new_record(&self, target: Digest) -> Option<Bucket> {
        let descriptor = self.documents.descriptor(target)?;
        let mut record = Bucket::created_at(self.store.blob_stamp(target)?.modified);
        let fields = record.bucket_mut("target");
        fields.put("digest", target.to_string());
        fields.put("mediatype", &*descriptor.media_type);
        fields.put_signed("size", descriptor.size);
        Some(record)
    }
}

/// Where meta.db reaches no image at all.
struct Unreached {
    /// The namespaces whose images may lie in stray leaves.
    strays: BTreeSet<String>,
    /// Whether the list of namespaces is lost.
    is_top_lost: bool,
}
