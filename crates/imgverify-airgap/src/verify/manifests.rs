//! Whether the bundle has every image that the Kubernetes manifests ask for.

use std::collections::BTreeSet;

use imgverify_core::{
    Code, name,
    report::{self, Draft},
};

use super::{Bundle, names::Present};
use crate::kubernetes::{self, PodContainer};

impl<'a> Bundle<'a> {
    /// Returns, for each offer, the containers that would start from it.
    pub(super) fn check_manifests(&mut self, present: &Present) -> Vec<Vec<&'a PodContainer>> {
        let names: BTreeSet<_> = present.keys().chain(&self.unknown_names).cloned().collect();
        let mut uses = vec![Vec::new(); self.offers.len()];
        for manifests in self.manifests {
            if manifests.containers.is_empty() {
                let draft = Draft::new(
                    Code::Unverified,
                    format!("{} has no container, so no workload was checked", manifests.source),
                );
                self.ledger.add(draft.fix(
                    "give rendered manifests, as helm template or kubectl kustomize writes them",
                ));
            }
            *self.ledger.totals.containers.get_or_insert(0) += manifests.containers.len() as u64;
            for (label, image) in &manifests.volumes {
                let wanted = name::normalise(image);
                if !names.contains(&wanted) {
                    self.ledger
                        .add(report::image_missing(&wanted, &names).containers([label.clone()]));
                }
            }
            for container in &manifests.containers {
                let wanted = name::normalise(&container.image);
                if self.unknown_names.contains(&wanted) {
                    continue;
                }
                let Some(positions) = present.get(&wanted) else {
                    let missing = match container.image.is_empty() {
                        true => Draft::new(Code::ImageMissing, "a container names no image")
                            .fix("set its image; if a template made it, a value is missing"),
                        false => report::image_missing(&wanted, &names),
                    };
                    self.ledger.add(missing.containers([container.label.clone()]));
                    continue;
                };
                for position in positions.iter().copied().collect::<BTreeSet<_>>() {
                    uses[position].push(container);
                    if !self.pullable
                        && let Some(draft) = kubernetes::forced_pull(container)
                    {
                        let image = self.offers[position].image.id;
                        self.ledger
                            .add(draft.containers([container.label.clone()]).images([image]));
                    }
                }
            }
        }
        uses
    }
}
