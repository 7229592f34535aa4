//! Whether the bundle's images start, by themselves and in the pods of Kubernetes manifests.

use std::collections::HashMap;

use imgverify_engine::{
    Code, Result, Severity,
    fs::path,
    layer::{Reread, Wanted, reread},
    report::{Draft, Origin, Reach},
    rootfs::Tree,
    run::parallel,
};
use imgverify_start::{Budget, Machine, Outcome, Workload};

use crate::{
    Bundle, Offer, ReadAgain,
    kubernetes::{Objects, PodContainer},
    names::Present,
};

/// What came of checking one image and its containers.
#[derive(Default)]
struct Checked {
    findings: Vec<Draft>,
    /// How far the image's own command was followed.
    reach: Option<Reach>,
    /// The bytes that the check lacked.
    wanted: Wanted,
}

impl Bundle<'_> {
    pub(crate) fn check_starts(
        &mut self,
        present: &Present,
        read_again: ReadAgain<'_>,
    ) -> Result<()> {
        let uses = self.check_manifests(present);
        let objects = Objects::new(self.manifests.iter().flat_map(|each| &each.objects));
        let work: Vec<_> = self.offers.iter().zip(uses).collect();
        let budget = Budget::default();
        let check = |reread: &Reread| {
            let checked = parallel::map(self.run, &work, |(offer, containers)| {
                Ok(self.check_offer(offer, containers, &objects, reread, &budget))
            })?;
            self.run.proceed()?;
            let mut wanted = Wanted::default();
            checked.iter().for_each(|each| wanted.merge(&each.wanted));
            Ok((checked, wanted))
        };
        let checked = reread::until_complete(check, read_again)?;
        for (offer, checked) in self.offers.iter().zip(checked) {
            if checked.reach.is_some() {
                self.ledger.image(&offer.image, &[]).start = checked.reach;
            }
            for draft in checked.findings {
                self.ledger.add(draft.images([offer.image.id]));
            }
        }
        Ok(())
    }

    fn check_offer(
        &self,
        offer: &Offer,
        containers: &[&PodContainer],
        objects: &Objects<'_>,
        reread: &Reread,
        budget: &Budget,
    ) -> Checked {
        let (Some(config), Some(tree)) = (&offer.image.config, &offer.tree) else {
            return Checked::default();
        };
        let machine = Machine::for_image(&self.wanted, &config.platform);
        let mut wanted = Wanted::default();

        let containers = if config.platform.is_linux() { containers } else { &[] };
        // Images that differ only in their configs share their steps.
        let layers: Vec<_> = offer.image.layers.iter().map(|layer| layer.diff_id).collect();
        let mut owners = HashMap::new();
        let mut outcomes = Vec::new();
        for container in containers {
            let meter = budget.meter(&layers);
            let mut outcome = Outcome::default();
            match container.workload(&config.process, objects, &meter) {
                Ok(workload) => {
                    // The user's own manifests do not count against the limits on images.
                    outcome = imgverify_start::judge_workload(imgverify_start::check_within(
                        tree, reread, &workload, &machine, &meter,
                    ));
                    wanted.merge(&outcome.wanted);
                    if let Some(highest) = workload.highest_id {
                        let owner =
                            owners.entry(highest).or_insert_with(|| unmapped_owner(tree, highest));
                        outcome.others.extend(owner.clone());
                    }
                }
                Err(draft) => outcome.problem = Some(*draft),
            }
            if meter.is_spent() && !outcome.fails() {
                outcome.problem =
                    Outcome::out_of_budget().problem.map(|draft| draft.origin(Origin::Workload));
            }
            outcomes.push(outcome);
        }
        let in_use = outcomes
            .iter()
            .any(|outcome| outcome.problem.is_none() && self.unmapped_user(outcome).is_none());
        let own = imgverify_start::judge_image(config, in_use, |workload: &Workload| {
            // Costly pods must not take the check away from the image's own command.
            let meter = budget.meter((&layers, "own"));
            let outcome = imgverify_start::check_within(tree, reread, workload, &machine, &meter);
            imgverify_start::count_as_unpacked(self.run, &meter);
            wanted.merge(&outcome.wanted);
            outcome
        });

        let mut findings = Vec::new();
        for (container, mut outcome) in containers.iter().zip(outcomes) {
            outcome.blame_workload_unless(&own);
            for draft in self
                .unmapped_user(&outcome)
                .into_iter()
                .chain(outcome.problem)
                .chain(outcome.others)
            {
                findings.push(draft.containers([container.label.clone()]));
            }
        }
        findings.extend(self.unmapped_user(&own));
        findings.extend(own.problem);
        Checked { findings, reach: own.reach, wanted }
    }

    fn unmapped_user(&self, outcome: &Outcome) -> Option<Draft> {
        outcome.unmapped_user(self.idmap.as_ref()?)
    }
}

/// The finding, if a pod whose user namespace ends at `highest` cannot hold an owner in `tree`.
fn unmapped_owner(tree: &Tree, highest: u32) -> Option<Draft> {
    let (owned, id) = tree.owned_above(highest)?;
    let message = format!(
        "{} has the owner {id}, and with hostUsers: false the ids end at {highest}",
        path::show(&owned)
    );
    let draft = Draft::new(Code::IdmapTooSmall, message)
        .severity(Severity::Warning)
        .origin(Origin::Workload)
        .path(&owned)
        .cause("with id-mapped mounts the file belongs to nobody; without them the container cannot be created")
        .symptom(format!("container ID {id} cannot be mapped to a host ID"))
        .fix(format!("use ids up to {highest} in the image, or remove hostUsers: false"));
    Some(draft)
}
