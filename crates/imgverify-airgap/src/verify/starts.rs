//! Whether the bundle's images start, by themselves and in the pods of Kubernetes manifests.

use std::collections::{BTreeSet, HashSet};

use imgverify_core::{
    Code, Result, name, parallel,
    report::{self, Draft},
    start::{self, Machine, Outcome},
};

use super::{Bundle, Offer, names::Present};
use crate::{contents::Contents, input::Input, kubernetes::PodContainer};

impl Bundle<'_> {
    pub(super) fn check_starts(
        &mut self,
        present: &Present,
        read: &[(&Input, Contents)],
    ) -> Result<()> {
        let names: BTreeSet<_> = present.keys().cloned().collect();
        let mut uses = vec![Vec::new(); self.offers.len()];
        for manifests in &self.archive.manifests {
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
                let Some(positions) = present.get(&wanted) else {
                    let missing = match container.image.is_empty() {
                        true => Draft::new(Code::ImageMissing, "a container names no image")
                            .fix("set its image; if a template made it, a value is missing"),
                        false => report::image_missing(&wanted, &names),
                    };
                    self.ledger.add(missing.containers([container.label.clone()]));
                    continue;
                };
                positions
                    .iter()
                    .collect::<HashSet<_>>()
                    .into_iter()
                    .for_each(|position| uses[*position].push(container));
            }
        }

        let work: Vec<_> = self.offers.iter().zip(uses).collect();
        let mut passes = 1;
        let findings = loop {
            let findings = parallel::map(self.run, &work, |(offer, containers)| {
                Ok(self.check_offer(offer, containers))
            })?;
            let mut again = false;
            for (input, contents) in read.iter().filter(|_| passes < start::PASSES) {
                again |= contents.read_again(input, self.run)?;
            }
            passes += 1;
            if !again {
                break findings;
            }
        };
        findings.into_iter().flatten().for_each(|draft| self.ledger.add(draft));
        Ok(())
    }

    fn check_offer(&self, offer: &Offer, containers: &[&PodContainer]) -> Vec<Draft> {
        let pulls = containers.iter().filter_map(|container| {
            Some(container.forced_pull()?.containers([container.label.clone()]))
        });
        let mut findings: Vec<_> = pulls.collect();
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
                let found: Vec<_> = match container.workload(&config.process) {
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
