//! Whether the bundle's images can be asked for by the names that are expected.

use std::collections::{BTreeMap, BTreeSet};

use imgverify_engine::{Digest, oci::name::Reference};

use crate::{Bundle, Member};

/// By each name that CRI could look up, the positions of the members that have it.
pub type Present = BTreeMap<String, Vec<usize>>;

impl Bundle<'_> {
    /// Reports the names that conflict, and gives those that are present.
    pub fn check_names(&mut self) -> Present {
        let mut present = Present::new();
        for (position, member) in self.members.iter().enumerate() {
            for name in all_names(member) {
                present.entry(name).or_default().push(position);
            }
        }
        for (name, positions) in &present {
            let members: Vec<_> =
                positions.iter().map(|position| &self.members[*position]).collect();
            if let Some(conflict) = conflict(&members) {
                self.collector.add(conflict.word(name));
            }
        }
        present
    }

    /// The names that are `present`, or that the source could not look up.
    pub(crate) fn known_names(&self, present: &Present) -> BTreeSet<String> {
        present.keys().chain(&self.unknown_names).cloned().collect()
    }

    /// The names that are expected, and not present.
    pub fn absent(&self, present: &Present) -> Vec<String> {
        let names = self.known_names(present);
        self.run.expected().iter().filter(|name| !names.contains(*name)).cloned().collect()
    }

    /// Reports each of the [`absent`](Self::absent) names.
    pub fn check_expected(&mut self, present: &Present) {
        self.collector.check_expected(self.run, &self.known_names(present));
    }
}

/// Its names, each of their repositories at its digest, and its id.
fn all_names(member: &Member) -> Vec<String> {
    let mut names = member.listed.names.clone();
    if let Some(target) = member.listed.target {
        for reference in member.listed.names.iter().filter_map(|name| Reference::parse(name)) {
            names.push(format!("{}@{target}", reference.repository));
        }
    }
    names.push(member.image.id.to_string());
    names
}

/// The ids of the images that one name stands for, by the entry that has them.
pub(crate) struct Conflict(pub BTreeMap<(String, usize), BTreeSet<Digest>>);

/// The problem, if the entries that have one name do not all hold the same images.
fn conflict(members: &[&Member]) -> Option<Conflict> {
    let mut entries: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for member in members {
        // A signature that has its image's name displaces the image.
        if member.image.config.is_some() || member.image.artifact.is_some() {
            entries.entry(member.listed.origin.clone()).or_default().insert(member.image.id);
        }
    }
    let first = entries.values().next()?;
    entries.values().any(|ids| ids != first).then_some(Conflict(entries))
}
