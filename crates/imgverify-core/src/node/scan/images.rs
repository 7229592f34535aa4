//! From image records to images, and whether the expected ones are among them.

use std::collections::{BTreeMap, BTreeSet};

use super::{Instance, Scan};
use crate::{
    Code, Error, Platform, Result,
    image::{self, Image},
    name,
    node::containerd::{
        content::Content,
        records::{CRI_NAMESPACE, ImageRecord},
    },
    report,
};

/// The records of one namespace that share a target.
type Group = (String, Vec<ImageRecord>);

impl Scan<'_> {
    pub(super) fn find_images(&mut self) -> Result<()> {
        let mut groups: BTreeMap<_, Group> = BTreeMap::new();
        for namespace in &self.namespaces {
            for record in &self.records.namespaces[namespace].images {
                let group = groups
                    .entry((namespace, &record.target.digest))
                    .or_insert((namespace.clone(), Vec::new()));
                group.1.push(record.clone());
            }
        }
        let groups: Vec<_> = groups.into_values().collect();
        let platforms = self.platforms(&groups)?;
        for (namespace, records) in self.select(groups, &platforms)? {
            self.run.proceed()?;
            for mut image in self.resolve(&namespace, &records, &platforms)? {
                let index = self.instances.len();
                for problem in std::mem::take(&mut image.problems) {
                    let on_disk =
                        problem.0.location.is_some() && problem.0.code != Code::Unverified;
                    let blob = image
                        .documents
                        .iter()
                        .find(|blob| Some(blob.digest) == problem.0.blob && on_disk);
                    self.damaged_blobs.extend(blob.map(|blob| (blob.digest, *blob)));
                    // With meta.db damaged, a record that is not seen may only be out of reach.
                    if on_disk
                        || problem.0.code != Code::BlobMissing
                        || self.records.health.is_whole()
                    {
                        self.claim(problem, [index]);
                    }
                }
                let (namespace, records) = (namespace.clone(), records.clone());
                self.instances.push(Instance {
                    namespace,
                    records,
                    image,
                    chains: Vec::new(),
                    tree: None,
                    gone: false,
                });
            }
        }
        self.check_names();
        self.spare.check()
    }

    fn resolve(
        &self,
        namespace: &str,
        records: &[ImageRecord],
        platforms: &[Platform],
    ) -> Result<Vec<Image>> {
        let (namespace, whole) =
            (&self.records.namespaces[namespace], self.records.health.is_whole());
        let content = Content { root: &self.containerd.root, namespace, whole, spare: self.spare };
        records
            .first()
            .map_or(Ok(Vec::new()), |record| image::resolve(&content, &record.target, platforms))
    }

    /// The platforms to check for. A disk from another machine is judged by what was unpacked on it.
    fn platforms(&self, groups: &[Group]) -> Result<Vec<Platform>> {
        let host = vec![Platform::host()];
        if !self.run.platforms().is_empty() || self.containerd.sees_host() {
            return Ok(Some(self.run.platforms().to_vec())
                .filter(|given| !given.is_empty())
                .unwrap_or(host));
        }
        let mut unpacked: BTreeMap<Platform, usize> = BTreeMap::new();
        for (namespace, records) in groups {
            for image in self.resolve(namespace, records, &host)? {
                let key =
                    image.layers.last().map(|top| top.chain_id.to_string()).unwrap_or_default();
                let is_unpacked = self.records.namespaces[namespace]
                    .snapshots
                    .values()
                    .any(|snapshots| snapshots.contains_key(&key));
                match image.config.filter(|_| is_unpacked) {
                    Some(_) if !image.foreign => return Ok(host),
                    Some(config) => *unpacked.entry(config.platform).or_default() += 1,
                    None => {}
                }
            }
        }
        Ok(unpacked
            .into_iter()
            .max_by_key(|(_, count)| *count)
            .map_or(host, |(platform, _)| vec![platform]))
    }

    /// The groups that the user named, or all of them.
    fn select(&self, groups: Vec<Group>, platforms: &[Platform]) -> Result<Vec<Group>> {
        let mut chosen = BTreeSet::new();
        for typed in &self.settings.images {
            let hex = typed.strip_prefix("sha256:").unwrap_or(typed);
            let is_id = hex.len() >= 12 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
            let mut found = false;
            for (index, (namespace, records)) in groups.iter().enumerate() {
                let by_id = || {
                    self.resolve(namespace, records, platforms)
                        .map(|images| images.iter().any(|image| image.id.hex().starts_with(hex)))
                };
                if records.iter().any(|record| {
                    name::selects(typed, &record.name) || record.target.digest == *typed
                }) || (is_id && by_id()?)
                {
                    found = true;
                    chosen.insert(index);
                }
            }
            if !found && self.records.health.is_whole() {
                let names = groups
                    .iter()
                    .flat_map(|(_, records)| records)
                    .map(|record| record.name.clone());
                let known: BTreeSet<_> = names.filter(|name| !name.contains("sha256:")).collect();
                return Err(Error::Unknown {
                    kind: "image",
                    name: typed.clone(),
                    known: known.into_iter().collect(),
                });
            }
        }
        let all = self.settings.images.is_empty();
        Ok(groups
            .into_iter()
            .enumerate()
            .filter(|(index, _)| all || chosen.contains(index))
            .map(|(_, group)| group)
            .collect())
    }

    /// The names in one namespace, or in all that are checked.
    pub(super) fn names_in(&self, only: Option<&str>) -> BTreeSet<String> {
        let namespaces =
            self.namespaces.iter().filter(|name| only.is_none_or(|only| only == *name));
        namespaces
            .flat_map(|name| &self.records.namespaces[name].images)
            .map(|record| record.name.clone())
            .collect()
    }

    fn check_names(&mut self) {
        // Where Kubernetes is in use, only its own namespace can serve a pod.
        let anywhere = self.names_in(None);
        let mut present =
            self.names_in(self.namespaces.contains(CRI_NAMESPACE).then_some(CRI_NAMESPACE));
        present.extend(self.instances.iter().map(|instance| instance.image.id.to_string()));
        for wanted in self.run.expected().iter().filter(|wanted| !present.contains(*wanted)) {
            let missing = report::image_missing(wanted, &present);
            let misplaced = |draft: report::Draft| {
                draft
                    .cause("it is in another containerd namespace")
                    .fix("import it with ctr -n k8s.io")
            };
            self.claim(if anywhere.contains(wanted) { misplaced(missing) } else { missing }, []);
        }

        let mut tags: BTreeMap<_, (Vec<String>, Vec<usize>)> = BTreeMap::new();
        for (index, instance) in self
            .instances
            .iter()
            .enumerate()
            .filter(|(_, instance)| instance.namespace == CRI_NAMESPACE)
        {
            let (names, instances) = tags.entry(instance.image.id).or_default();
            // An image that has lost its tag to a newer one keeps only such names, and that is normal.
            names.extend(instance.names().into_iter().filter(|name| !name.contains("sha256:")));
            instances.push(index);
        }
        for (names, instances) in tags.into_values().filter(|(names, _)| !names.is_empty()) {
            name::unreachable(&names)
                .into_iter()
                .for_each(|draft| self.claim(draft, instances.clone()));
        }
    }
}
