//! Folds findings about single paths as they arrive, so that damage does not multiply memory.

use std::{
    collections::{BTreeMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use super::cause::{self, Cause};
use crate::{
    Digest,
    report::{Code, Container, Finding, ImagePath, Origin, Severity},
};

/// How many paths are listed for one layer and code.
const MOST_IN_GROUP: usize = 100;

/// The total [`weight`] past which every layer lists fewer paths.
const MOST_WEIGHT: usize = 5_000;

/// The findings that name a path in a layer.
#[derive(Debug)]
pub struct PathFindings {
    groups: BTreeMap<(Code, Digest, Severity, Option<Origin>), Group>,
    /// How many paths each group may list.
    limit: usize,
    weight: usize,
}

#[derive(Debug, Default)]
struct Group {
    /// Sorted by rank.
    listed: Vec<Listed>,
    /// A hash of each cause that was taken off the list, so that one that arrives twice counts once.
    unlisted: HashSet<u64>,
    /// What the findings that are not listed affect.
    images: Vec<Digest>,
    containers: Vec<Arc<Container>>,
}

#[derive(Debug)]
struct Listed {
    finding: Box<Finding>,
    importance: Importance,
    /// The weight that it was counted with.
    weight: usize,
}

impl Listed {
    fn rank(&self) -> (Importance, Cause<'_>) {
        (self.importance, Cause::of(&self.finding))
    }
}

impl Default for PathFindings {
    fn default() -> Self {
        Self { groups: BTreeMap::new(), limit: MOST_IN_GROUP, weight: 0 }
    }
}

impl PathFindings {
    pub fn add(&mut self, layer: Digest, finding: Finding) {
        let key = (finding.code, layer, finding.severity, finding.origin);
        // As a rule a layer has one.
        let new = || Group { listed: Vec::with_capacity(1), ..Group::default() };
        let group = self.groups.entry(key).or_insert_with(new);
        self.weight += group.add(finding);
        self.weight -= group.shorten(self.limit);

        while self.weight > MOST_WEIGHT && self.limit > 1 {
            self.limit /= 2;
            for group in self.groups.values_mut() {
                self.weight -= group.shorten(self.limit);
            }
        }
    }

    /// False if `finding` would only be counted.
    pub fn may_list(&self, finding: &Finding) -> bool {
        let (Some(layer), Some(_)) = (finding.layer, &finding.path) else { return true };
        let key = (finding.code, layer, finding.severity, finding.origin);
        let Some(group) = self.groups.get(&key) else { return true };
        let Some(last) = group.listed.last() else { return true };
        let importance = Importance::of(finding);
        group.listed.len() < self.limit
            || importance == Importance::BreaksStart
            || (importance, Cause::of(finding)) <= last.rank()
    }

    /// The listed findings. The last of each group counts the others, and affects what they did.
    pub fn finish(self) -> impl Iterator<Item = Finding> {
        self.groups.into_values().flat_map(Group::finish)
    }
}

impl Group {
    /// Returns the weight that was added.
    fn add(&mut self, finding: Finding) -> usize {
        let importance = Importance::of(&finding);
        let rank = (importance, Cause::of(&finding));
        match self.listed.binary_search_by(|own| own.rank().cmp(&rank)) {
            Ok(position) => {
                cause::join(&mut self.listed[position].finding, finding);
                0
            }
            Err(position) => {
                let weight = weight(&finding);
                let finding = finding.into();
                self.listed.insert(position, Listed { finding, importance, weight });
                weight
            }
        }
    }

    /// Lists at most `limit` paths, and any that break a start. Returns the weight that was freed.
    fn shorten(&mut self, limit: usize) -> usize {
        let mut freed = 0;
        while self.listed.len() > limit
            && let Some(last) = self.listed.pop_if(|own| own.importance != Importance::BreaksStart)
        {
            self.unlisted.insert(hash(&Cause::of(&last.finding)));
            cause::extend_set(&mut self.images, last.finding.images);
            cause::extend_set(&mut self.containers, last.finding.containers);
            freed += last.weight;
        }
        freed
    }

    fn finish(mut self) -> Vec<Finding> {
        for listed in &self.listed {
            self.unlisted.remove(&hash(&Cause::of(&listed.finding)));
        }
        let mut findings: Vec<_> = self.listed.into_iter().map(|own| *own.finding).collect();
        if let Some(last) = findings.last_mut() {
            last.images.extend(self.images);
            last.containers.extend(self.containers);
            if !self.unlisted.is_empty() {
                *last.omitted.get_or_insert(0) += self.unlisted.len() as u64;
            }
        }
        findings
    }
}

fn hash(cause: &Cause<'_>) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(cause)
}

/// The room that a finding takes in a report, in units of a finding that affects one image.
fn weight(finding: &Finding) -> usize {
    1 + finding.images.len() / 64 + finding.containers.len() / 4
}

/// How likely a damaged path is to matter. Earlier variants are listed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Importance {
    BreaksStart,
    /// The finding is not about one path, so it may well explain those that are.
    NoPath,
    Program,
    Library,
    Configuration,
    Other,
    Documentation,
}

impl Importance {
    pub fn of(finding: &Finding) -> Self {
        if finding.symptom.is_some() {
            return Self::BreaksStart;
        }
        finding.path.as_ref().map_or(Self::NoPath, Self::of_path)
    }

    /// Judges by the name alone, because a missing or emptied file has no contents to judge by.
    fn of_path(path: &ImagePath) -> Self {
        let path = path.as_path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_below = |folders: &[&str]| {
            let mut parents = path.parent().into_iter().flatten();
            parents.any(|parent| folders.iter().any(|folder| parent == *folder))
        };
        // Images with one program often keep it at the top, with no suffix.
        let is_bare_at_top = path.iter().count() == 2 && !name.contains('.');

        if is_below(&["doc", "man", "info", "locale", "licenses"]) {
            Self::Documentation
        } else if is_below(&["bin", "sbin", "libexec"]) || is_bare_at_top || name.ends_with(".sh") {
            Self::Program
        } else if name.ends_with(".so") || name.contains(".so.") || name.ends_with(".jar") {
            Self::Library
        } else if is_below(&["etc"]) {
            Self::Configuration
        } else {
            Self::Other
        }
    }
}
