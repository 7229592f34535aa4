//! Which containers are running. Mounts do not tell: they may be in another namespace.

use std::{collections::BTreeSet, fs, path::PathBuf, time::Duration};

use crate::{Result, node::site::Site, report::Container};

/// A crash-looping container has a process for a moment, and must not hold a repair up.
const SECOND_LOOK: Duration = Duration::from_millis(1200);

/// Containerd namespaces and container ids.
#[derive(Default)]
pub(super) struct Running(BTreeSet<(String, String)>);

impl Running {
    pub(super) fn of(&self, tenants: &[(String, Container)]) -> Vec<Container> {
        let running = tenants.iter().filter(|(namespace, container)| {
            container.id.clone().is_some_and(|id| self.0.contains(&(namespace.clone(), id)))
        });
        running.map(|(_, container)| container.clone()).collect()
    }
}

/// Those of `tenants` that are running now, and still are a moment later.
pub(super) fn among<'a>(
    site: &Site<'_>,
    tenants: impl Iterator<Item = &'a (String, Container)>,
) -> Result<Running> {
    let mut candidates = tenants
        .filter_map(|(namespace, container)| Some((namespace.clone(), container.id.clone()?)))
        .collect();
    keep_running(site, &mut candidates)?;
    if !candidates.is_empty() {
        std::thread::sleep(SECOND_LOOK);
        keep_running(site, &mut candidates)?;
    }
    Ok(Running(candidates))
}

fn keep_running(site: &Site<'_>, candidates: &mut BTreeSet<(String, String)>) -> Result<()> {
    if let Some(daemon) = &site.daemon {
        for namespace in
            candidates.iter().map(|(namespace, _)| namespace.clone()).collect::<BTreeSet<_>>()
        {
            let running = daemon.running(&namespace)?;
            candidates.retain(|(own, id)| *own != namespace || running.contains(id));
        }
    } else if !candidates.is_empty() {
        let folders = task_folders(site);
        candidates.retain(|(namespace, id)| {
            folders.iter().any(|(tasks, proc)| {
                let pid = fs::read_to_string(tasks.join(namespace).join(id).join("init.pid"))
                    .ok()
                    .and_then(|text| text.trim().parse::<u32>().ok());
                pid.is_some_and(|pid| proc.join(pid.to_string()).exists())
            })
        });
    }
    Ok(())
}

/// Containers outlive a stopped daemon. Their bundles are in its state folder, which is also
/// where each shim has its working directory. Each comes with the /proc that its pids belong to.
fn task_folders(site: &Site<'_>) -> Vec<(PathBuf, PathBuf)> {
    let shims =
        site.host.processes().filter(|process| process.name().starts_with("containerd-shim"));
    let of_shims = shims.map(|shim| (shim.folder.join("cwd/../.."), shim.folder.join("root/proc")));
    of_shims
        .chain(
            site.state().map(|state| {
                (state.join("io.containerd.runtime.v2.task"), site.host.0.join("proc"))
            }),
        )
        .collect()
}
