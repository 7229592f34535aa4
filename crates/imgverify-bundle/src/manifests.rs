//! Whether the bundle has every image that the Kubernetes manifests ask for.

use std::collections::{BTreeMap, BTreeSet};

use imgverify_engine::{
    oci::name::{self, Reference},
    report::Container,
};

use crate::{
    Bundle, Member,
    kubernetes::{self, ForcedPull, Gap, ImageUse, Named, Otherwise, PodContainer},
    names::Present,
};

/// Who asks for an image that is absent.
#[derive(Default)]
struct Askers {
    subjects: Vec<Container>,
    /// Whether one of them is a pod, which is certain to fail.
    has_pod: bool,
}

/// What it means that an image is absent.
#[derive(Clone, Copy)]
pub(crate) enum Absence {
    Unnamed,
    Needed,
    /// Only a controller names it, which may never use it.
    Referenced,
    /// The same, for a repository with no tag.
    NoTag,
    /// A registry is asked for names, so it has not told whether it has some tag.
    NotLookedUp,
}

type Absent = BTreeMap<Named, Askers>;

/// `app:v1` for `example.com/team/app:v1`.
fn last_word(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

impl<'a> Bundle<'a> {
    /// Returns, for each member, the containers that would start from it.
    pub(crate) fn check_manifests(&mut self, present: &Present) -> Vec<Vec<&'a PodContainer>> {
        let names = self.known_names(present);
        let repositories: BTreeSet<_> =
            names.iter().filter_map(|name| Some(Reference::parse(name)?.repository)).collect();
        let last_words: BTreeSet<_> =
            names.iter().chain(&repositories).map(|name| last_word(name)).collect();
        let has = |image: &Named| match image {
            Named::Exact(name) => names.contains(name),
            Named::AnyTag(repository) => repositories.contains(repository),
        };
        let mut uses = vec![Vec::new(); self.members.len()];
        let mut absent = Absent::new();
        for manifests in self.manifests {
            self.collector.sources.push(manifests.describe(&self.wanted));
            for gap in &manifests.found.gaps {
                self.collector.add(gap.word());
            }

            let containers = manifests.containers(&self.wanted);
            *self.collector.totals.containers.get_or_insert(0) += containers.len() as u64;
            for container in containers {
                let image = name::normalise(&container.image);
                if names.contains(&image) {
                    for position in self.check_container(container, present.get(&image)) {
                        uses[position].push(container);
                    }
                } else {
                    let askers = absent.entry(Named::Exact(image)).or_default();
                    askers.subjects.push(container.subject.clone());
                    askers.has_pod = true;
                }
            }

            for other in manifests.other_uses(&self.wanted) {
                let is_present_otherwise = match &other.otherwise {
                    Some(Otherwise::As(image)) => has(image),
                    Some(Otherwise::AtAnyRegistry) => {
                        last_words.contains(last_word(other.image.as_str()))
                    }
                    None => false,
                };
                if has(&other.image) || is_present_otherwise {
                    self.check_other_use(other, present);
                } else {
                    let askers = absent.entry(other.image.clone()).or_default();
                    askers.subjects.push(other.subject.clone());
                    askers.has_pod |= other.is_needed;
                }
            }
        }
        let has_pods = self.manifests.iter().any(|each| !each.found.containers.is_empty());
        if has_pods && self.collector.totals.containers == Some(0) {
            self.collector.add(Gap::NoPodFor(self.wanted.clone()).word());
        }
        for (image, askers) in absent {
            let absence = self.absence(&image, askers.has_pod);
            self.collector.add(absence.word(image.as_str(), &names).containers(askers.subjects));
        }
        uses
    }

    /// Returns those of `positions` whose members the container would start from.
    fn check_container(
        &mut self,
        container: &PodContainer,
        positions: Option<&Vec<usize>>,
    ) -> BTreeSet<usize> {
        let mut positions: BTreeSet<_> = positions.into_iter().flatten().copied().collect();
        positions.retain(|position| !self.is_ruled_out(container, &self.members[*position]));
        let policy = container.spec["imagePullPolicy"].as_str();
        if let Some(pull) = ForcedPull::of(&container.image, "imagePullPolicy", policy) {
            self.warn_of_pull(pull, &container.image, &container.subject, &positions);
        }
        positions
    }

    /// Whether the member is for one of several wanted platforms, which the pod keeps away from.
    fn is_ruled_out(&self, container: &PodContainer, member: &Member) -> bool {
        member.image.config.as_ref().is_some_and(|config| {
            self.wanted.contains(&config.platform)
                && !kubernetes::admits(&container.pod, &config.platform)
        })
    }

    fn check_other_use(&mut self, other: &ImageUse, present: &Present) {
        let name = other.image.as_str();
        if let (Some(pull), Some(positions)) = (other.forced_pull, present.get(name)) {
            let positions = positions.iter().copied().collect();
            self.warn_of_pull(pull, name, &other.subject, &positions);
        }
    }

    fn warn_of_pull(
        &mut self,
        pull: ForcedPull,
        image: &str,
        user: &Container,
        positions: &BTreeSet<usize>,
    ) {
        if self.pullable || positions.is_empty() {
            return;
        }
        let images = positions.iter().map(|position| self.members[*position].image.id);
        self.collector.add(pull.word(image).containers([user.clone()]).images(images));
    }

    fn absence(&self, image: &Named, has_pod: bool) -> Absence {
        match image {
            Named::Exact(name) if name.is_empty() => Absence::Unnamed,
            Named::Exact(name) if has_pod || self.run.expected().contains(name) => Absence::Needed,
            Named::Exact(_) => Absence::Referenced,
            Named::AnyTag(_) if self.pullable => Absence::NotLookedUp,
            Named::AnyTag(_) => Absence::NoTag,
        }
    }
}
