//! Which containers are running. Mounts do not tell: they may be in another namespace.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    Result,
    node::containerd::{Containerd, tasks},
    report::Container,
};

/// A crash-looping container has a process for a moment, and must not hold a repair up.
const SECOND_LOOK: Duration = Duration::from_millis(1200);

/// Containerd namespaces and container ids.
#[derive(Default)]
pub(super) struct Running(BTreeSet<(String, String)>);

impl Running {
    pub(super) fn of(&self, containers: &[(String, Container)]) -> Vec<Container> {
        let running = containers.iter().filter(|(namespace, container)| {
            container.id.clone().is_some_and(|id| self.0.contains(&(namespace.clone(), id)))
        });
        running.map(|(_, container)| container.clone()).collect()
    }
}

/// Those of `containers` that are running now, and still are a moment later.
pub(super) fn among<'a>(
    containerd: &Containerd,
    containers: impl Iterator<Item = &'a (String, Container)>,
) -> Result<Running> {
    let mut candidates = containers
        .filter_map(|(namespace, container)| Some((namespace.clone(), container.id.clone()?)))
        .collect();
    keep_running(containerd, &mut candidates)?;
    if !candidates.is_empty() {
        std::thread::sleep(SECOND_LOOK);
        keep_running(containerd, &mut candidates)?;
    }
    Ok(Running(candidates))
}

fn keep_running(
    containerd: &Containerd,
    candidates: &mut BTreeSet<(String, String)>,
) -> Result<()> {
    let namespaces: BTreeSet<_> =
        candidates.iter().map(|(namespace, _)| namespace.clone()).collect();
    for namespace in namespaces {
        let running = tasks::running(containerd, &namespace)?;
        candidates.retain(|(own, id)| *own != namespace || running.contains(id));
    }
    Ok(())
}
