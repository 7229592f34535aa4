//! Whether the bundle's images start, by themselves and in the pods of Kubernetes manifests.

use imgverify_core::{
    Result,
    layer::{Reread, Wanted, reread},
    parallel,
    report::Draft,
    start::{self, Machine, Outcome, Workload},
};

use super::{Bundle, Offer, ReadAgain, names::Present};
use crate::kubernetes::{Objects, PodContainer};

impl Bundle<'_> {
    pub(super) fn check_starts(
        &mut self,
        present: &Present,
        read_again: ReadAgain<'_>,
    ) -> Result<()> {
        let uses = self.check_manifests(present);
        let objects = Objects::new(self.manifests.iter().flat_map(|each| &each.objects));
        let work: Vec<_> = self.offers.iter().zip(uses).collect();
        let check = |reread: &Reread| {
            let results = parallel::map(self.run, &work, |(offer, containers)| {
                Ok(self.check_offer(offer, containers, &objects, reread))
            })?;
            let (mut findings, mut wanted) = (Vec::new(), Wanted::default());
            for (found, lacked) in results {
                findings.extend(found);
                wanted.merge(&lacked);
            }
            Ok((findings, wanted))
        };
        for draft in reread::until_complete(check, read_again)? {
            self.ledger.add(draft);
        }
        Ok(())
    }

    /// The findings of one image and its containers, and the bytes that the check lacked.
    fn check_offer(
        &self,
        offer: &Offer,
        containers: &[&PodContainer],
        objects: &Objects<'_>,
        reread: &Reread,
    ) -> (Vec<Draft>, Wanted) {
        let (mut findings, mut wanted) = (Vec::new(), Wanted::default());
        let (Some(config), Some(tree)) = (&offer.image.config, &offer.tree) else {
            return (findings, wanted);
        };
        let machine = Machine::for_image(&self.wanted, &config.platform);
        let mut check = |workload: &Workload| {
            let outcome = start::check(tree, reread, workload, &machine);
            wanted.merge(&outcome.wanted);
            outcome
        };
        let containers = if config.platform.is_linux() { containers } else { &[] };
        let mut in_use = false;
        for container in containers {
            let found = match container.workload(&config.process, objects) {
                Ok(workload) => self.problems(start::judge_workload(check(&workload))),
                Err(draft) => vec![*draft],
            };
            in_use |= found.is_empty();
            for draft in found {
                findings.push(draft.containers([container.label.clone()]));
            }
        }
        findings.extend(self.problems(start::judge_image(config, in_use, check)));
        (findings.into_iter().map(|draft| draft.images([offer.image.id])).collect(), wanted)
    }

    fn problems(&self, outcome: Outcome) -> Vec<Draft> {
        let unmapped = self.idmap.as_ref().and_then(|idmap| idmap.check_user(&outcome));
        unmapped.into_iter().chain(outcome.problem).collect()
    }
}
