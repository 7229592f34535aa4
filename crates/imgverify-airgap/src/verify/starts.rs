//! Whether the bundle's images start, by themselves and in the pods of Kubernetes manifests.

use imgverify_core::{
    Result, parallel,
    report::Draft,
    start::{self, Machine, Outcome},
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
        let mut passes = 1;
        let findings = loop {
            let findings = parallel::map(self.run, &work, |(offer, containers)| {
                Ok(self.check_offer(offer, containers, &objects))
            })?;
            let again = passes < start::PASSES && read_again()?;
            passes += 1;
            if !again {
                break findings;
            }
        };
        findings.into_iter().flatten().for_each(|draft| self.ledger.add(draft));
        Ok(())
    }

    fn check_offer(
        &self,
        offer: &Offer,
        containers: &[&PodContainer],
        objects: &Objects<'_>,
    ) -> Vec<Draft> {
        let mut findings = Vec::new();
        if let (Some(config), Some(tree)) = (&offer.image.config, &offer.tree) {
            let machine = Machine::for_image(&self.wanted, &config.platform);
            let problems = |outcome: Outcome| {
                self.idmap
                    .as_ref()
                    .and_then(|idmap| idmap.check_user(&outcome))
                    .into_iter()
                    .chain(outcome.problem)
            };
            let mut in_use = false;
            for container in containers.iter().filter(|_| config.platform.is_linux()) {
                let found: Vec<_> = match container.workload(&config.process, objects) {
                    Ok(workload) => {
                        problems(start::judge_workload(start::check(tree, &workload, &machine)))
                            .collect()
                    }
                    Err(draft) => vec![*draft],
                };
                in_use |= found.is_empty();
                findings.extend(
                    found.into_iter().map(|draft| draft.containers([container.label.clone()])),
                );
            }
            findings.extend(problems(start::judge_image(config, in_use, |workload| {
                start::check(tree, workload, &machine)
            })));
        }
        findings.into_iter().map(|draft| draft.images([offer.image.id])).collect()
    }
}
