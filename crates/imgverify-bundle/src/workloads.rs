//! Whether the bundle's images start, by themselves and in the pods of Kubernetes manifests.

use std::collections::HashMap;

use imgverify_engine::{
    Result,
    fs::idmap::Unmapped,
    layer::{Reread, Wanted, reread},
    report::{Container, Reach},
    rootfs::tree::TreeView,
    run::parallel,
};
use imgverify_start::{Budget, Handler, Machine, Outcome, Starter};

use crate::{
    Bundle, Member, ReadAgain,
    kubernetes::{Objects, PodContainer, Unstarted},
    names::Present,
};

pub(crate) enum Problem {
    Start(Box<imgverify_start::Problem>),
    Unstarted(Unstarted),
    /// A rootless daemon has no id for the user.
    UnmappedUser(Unmapped),
    /// The pod's own user namespace has no id for the owner of `path`.
    UnmappedOwner {
        path: Vec<u8>,
        id: u32,
        highest: u32,
    },
}

/// What came of checking one image and its containers.
#[derive(Default)]
struct Checked {
    /// Each with its container, unless it is the image's own.
    problems: Vec<(Problem, Option<Container>)>,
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
        let objects = Objects::new(self.manifests.iter().flat_map(|each| &each.found.objects));
        let work: Vec<_> = self.members.iter().zip(uses).collect();
        let budget = Budget::default();
        let check = |reread: &Reread| {
            let checked = parallel::map(self.run, &work, |(member, containers)| {
                Ok(self.check_member(member, containers, &objects, reread, &budget))
            })?;
            self.run.proceed()?;
            let mut wanted = Wanted::default();
            checked.iter().for_each(|each| wanted.merge(&each.wanted));
            Ok((checked, wanted))
        };
        let checked = reread::until_complete(check, read_again)?;
        for (member, checked) in self.members.iter().zip(checked) {
            if checked.reach.is_some() {
                self.collector.image(&member.image, &[]).start = checked.reach;
            }
            for (problem, container) in checked.problems {
                self.collector.add(problem.word().images([member.image.id]).containers(container));
            }
        }
        Ok(())
    }

    fn check_member(
        &self,
        member: &Member,
        containers: &[&PodContainer],
        objects: &Objects<'_>,
        reread: &Reread,
        budget: &Budget,
    ) -> Checked {
        let (Some(config), Some(tree)) = (&member.image.config, &member.tree) else {
            return Checked::default();
        };
        let mut machine = Machine::for_image(&self.wanted, &config.platform);
        if let Some(node) = self.destination {
            machine.handlers =
                node.binfmt_entries.iter().filter_map(|own| Handler::parse(own)).collect();
            if node.is_this_machine {
                machine = machine.on_this_host();
            }
        }
        let view = TreeView { tree, reread };
        let mut checked = Checked::default();

        // Images that differ only in their configs share their steps.
        let layers: Vec<_> = member.image.layers.iter().map(|layer| layer.diff_id).collect();
        let own = imgverify_start::check_image(config, |workload| {
            // Costly pods must not take the check away from the image's own command.
            let meter = budget.meter((&layers, "own"));
            let outcome = imgverify_start::check_within(&view, workload, &machine, &meter);
            imgverify_start::charge_run(self.run, &meter);
            checked.wanted.merge(&outcome.wanted);
            outcome
        });
        let starter = Starter::Container { own: &Vec::from_iter(&own.failure) };

        let containers = if config.platform.is_linux() { containers } else { &[] };
        let (mut owners, mut in_use) = (HashMap::new(), false);
        for container in containers {
            let mut add =
                |problem| checked.problems.push((problem, Some(container.subject.clone())));
            // The user's own manifests do not count against the limits on images.
            let meter = budget.meter(&layers);
            let workload = match container.workload(&config.process, objects, &meter) {
                Ok(workload) => workload,
                Err(why) => {
                    let why = if meter.is_spent() { Unstarted::OutOfBudget } else { why };
                    add(Problem::Unstarted(why));
                    continue;
                }
            };
            let mut outcome = imgverify_start::check_within(&view, &workload, &machine, &meter);
            if meter.is_spent() && !outcome.fails() {
                outcome.problem = None;
                add(Problem::Unstarted(Unstarted::OutOfBudget));
            } else if outcome.problem.is_none() && self.unmapped_user(&outcome).is_none() {
                in_use = true;
            }
            self.problems_of(&outcome, starter).for_each(&mut add);
            if let Some(highest) = workload.highest_id
                && let Some((path, id)) =
                    owners.entry(highest).or_insert_with(|| tree.owned_above(highest))
            {
                add(Problem::UnmappedOwner { path: path.clone(), id: *id, highest });
            }
            checked.wanted.merge(&outcome.wanted);
        }
        checked.problems.extend(
            self.problems_of(&own, Starter::Image { in_use }).map(|problem| (problem, None)),
        );
        Checked { reach: own.reach, ..checked }
    }

    fn problems_of(
        &self,
        outcome: &Outcome,
        starter: Starter<'_>,
    ) -> impl Iterator<Item = Problem> {
        let of_start = outcome.blame(starter).into_iter().chain(outcome.others.iter().cloned());
        let of_user = self.unmapped_user(outcome).map(Problem::UnmappedUser);
        of_user.into_iter().chain(of_start.map(|problem| Problem::Start(problem.into())))
    }

    fn unmapped_user(&self, outcome: &Outcome) -> Option<Unmapped> {
        outcome.unmapped_user(self.idmap.as_ref()?)
    }
}
