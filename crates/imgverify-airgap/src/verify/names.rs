//! Whether the bundle's images can be asked for by the names that are expected.

use std::collections::{BTreeMap, BTreeSet};

use imgverify_core::{Code, name::Reference, report::Draft, text};

use super::{Bundle, Offer};

/// By each name that CRI could look up, the positions of the offers that have it.
pub type Present = BTreeMap<String, Vec<usize>>;

impl Bundle<'_> {
    pub(crate) fn check_names(&mut self) -> Present {
        let mut present = Present::new();
        for (position, offer) in self.offers.iter().enumerate() {
            let pinned = offer.names.iter().filter_map(|name| {
                Some(format!("{}@{}", Reference::parse(name)?.repository, offer.target?))
            });
            for name in
                offer.names.iter().cloned().chain(pinned).chain([offer.image.id.to_string()])
            {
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
        }
        for damage in self.unindexed.drain(..) {
            let absent: Vec<_> =
                self.run.expected().iter().filter(|name| !names.contains(*name)).collect();
            let which = if absent.is_empty() {
                String::new()
            } else {
                format!(": {}", text::some_of(absent, 20))
            };
            self.ledger
                .add(damage.cause(format!(
                    "its index was not reached, so all its images are lost{which}"
                )));
        }
        present
    }
}

/// The finding, if the entries that have `name` do not all hold the same images.
fn conflict(name: &str, offers: &[&Offer]) -> Option<Draft> {
    let mut entries: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    // A signature that has its image's name displaces the image.
    let is_known = |offer: &&&Offer| offer.image.config.is_some() || offer.image.artifact.is_some();
    for offer in offers.iter().filter(is_known) {
        entries.entry(&offer.origin).or_default().insert(offer.image.id);
    }
    let first = entries.values().next()?;
    let each = entries.iter().map(|((archive, _), ids)| {
        format!("{} in {archive}", text::some_of(ids.iter().map(|id| id.short()), 2))
    });
    entries.values().any(|ids| ids != first).then(|| {
        Draft::new(
            Code::ImageNameConflict,
            format!("{name} names different images, and the last one imported wins"),
        )
        .images(entries.values().flatten().copied())
        .found(text::some_of(each, 10))
        .fix("remove the older archive, or give the images different tags")
    })
}
