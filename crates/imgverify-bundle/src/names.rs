//! Whether the bundle's images can be asked for by the names that are expected.

use std::collections::{BTreeMap, BTreeSet};

use imgverify_engine::{
    Code,
    oci::name::Reference,
    report::{Draft, text},
};

use crate::{Bundle, Offer};

/// By each name that CRI could look up, the positions of the offers that have it.
pub type Present = BTreeMap<String, Vec<usize>>;

impl Bundle<'_> {
    /// Reports the names that conflict or are missing, and gives those that are present.
    pub fn check_names(&mut self) -> Present {
        let mut present = Present::new();
        for (position, offer) in self.offers.iter().enumerate() {
            for name in all_names(offer) {
                present.entry(name).or_default().push(position);
            }
        }
        for (name, positions) in &present {
            let offers: Vec<_> = positions.iter().map(|position| &self.offers[*position]).collect();
            if let Some(draft) = conflict(name, &offers) {
                self.ledger.add(draft);
            }
        }

        let names: BTreeSet<_> = present.keys().chain(&self.unknown_names).cloned().collect();
        if self.unindexed.is_empty() {
            self.ledger.check_expected(self.run, &names);
            return present;
        }
        // What is expected and absent may well have been in a damaged archive.
        let mut cause = String::from("its index was not reached, so all its images are lost");
        let absent: Vec<_> =
            self.run.expected().iter().filter(|name| !names.contains(*name)).collect();
        if !absent.is_empty() {
            cause = format!("{cause}: {}", text::some_of(absent, 20));
        }
        for damage in self.unindexed.drain(..) {
            self.ledger.add(damage.cause(&cause));
        }
        present
    }
}

/// Its names, each of their repositories at its digest, and its id.
fn all_names(offer: &Offer) -> Vec<String> {
    let mut names = offer.names.clone();
    if let Some(target) = offer.target {
        for reference in offer.names.iter().filter_map(|name| Reference::parse(name)) {
            names.push(format!("{}@{target}", reference.repository));
        }
    }
    names.push(offer.image.id.to_string());
    names
}

/// The finding, if the entries that have `name` do not all hold the same images.
fn conflict(name: &str, offers: &[&Offer]) -> Option<Draft> {
    let mut entries: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for offer in offers {
        // A signature that has its image's name displaces the image.
        if offer.image.config.is_some() || offer.image.artifact.is_some() {
            entries.entry(&offer.origin).or_default().insert(offer.image.id);
        }
    }
    let first = entries.values().next()?;
    if entries.values().all(|ids| ids == first) {
        return None;
    }
    let each = entries.iter().map(|((archive, _), ids)| {
        format!("{} in {archive}", text::some_of(ids.iter().map(|id| id.short()), 2))
    });
    let message = format!("{name} names different images, and the last one imported wins");
    let draft = Draft::new(Code::ImageNameConflict, message)
        .images(entries.values().flatten().copied())
        .found(text::some_of(each, 10));
    Some(draft.fix("remove the older archive, or give the images different tags"))
}
