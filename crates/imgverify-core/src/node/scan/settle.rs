//! Live nodes move. Before anything is reported, the records are read again, and what has gone
//! from them in the meantime is left out.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Instance, Scan, Spare,
    cross::{self, Stray},
};
use crate::{
    Code, Result, Run, Severity,
    node::{containerd::Containerd, containerd::records::Records, settings::Settings, snapshotter},
    report::Draft,
};

/// containerd changes its databases and folders one after another. This is long enough for a step between them.
const GRACE: Duration = Duration::from_millis(250);
/// A new snapshot's directory has its number before the record is on disk, which a slow disk drags out.
const SLOW_COMMIT: Duration = Duration::from_secs(3);
/// Scans of a node on which an image that seems damaged keeps changing.
const ATTEMPTS: usize = 3;

/// Scans the node, and gives `finish` the scan.
pub(crate) fn settled<T>(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    finish: impl FnOnce(Scan<'_>) -> Result<T>,
) -> Result<T> {
    let spare = Spare::new(settings.against.as_deref(), run);
    let mut attempt = 1;
    loop {
        let mut scan = Scan::new(containerd, settings, run, &spare)?;
        let moved = scan.settle()?;
        if moved.is_empty() || attempt == ATTEMPTS {
            scan.give_up_on(&moved);
            return finish(scan);
        }
        attempt += 1;
    }
}

impl Scan<'_> {
    /// Marks what is gone. Returns the instances that are still there, seem damaged, and have changed.
    fn settle(&mut self) -> Result<Vec<usize>> {
        let mut strays = self.strays(&self.records);
        let damaged = self.snapshots.iter().filter(|snapshot| {
            snapshot.differences.iter().any(|difference| difference.what.is_some())
        });
        let claims = self
            .claims
            .iter()
            .filter(|claim| claim.draft.0.severity > Severity::Note || !claim.tenants.is_empty());
        let mut suspects: Vec<_> = damaged
            .flat_map(|snapshot| &snapshot.users)
            .chain(claims.clone().flat_map(|claim| &claim.instances))
            .copied()
            .collect();
        suspects.sort_unstable();
        suspects.dedup();
        if strays.is_empty()
            && suspects.is_empty()
            && claims.clone().all(|claim| claim.tenants.is_empty())
        {
            return Ok(Vec::new());
        }
        // A container's snapshot is removed just before its record.
        if !strays.is_empty()
            || claims.clone().any(|claim| {
                claim.draft.0.code == Code::SnapshotMissing && !claim.tenants.is_empty()
            })
        {
            std::thread::sleep(GRACE);
        }

        let mut now = self.confirm(&mut strays)?;
        if self.containerd.daemon.is_some()
            && strays.iter().any(|stray| matches!(stray, Stray::Obstacles(..)))
        {
            std::thread::sleep(SLOW_COMMIT);
            now = self.confirm(&mut strays)?;
        }
        cross::drafts(self.containerd, &strays).into_iter().for_each(|draft| self.claim(draft, []));
        for instance in &mut self.instances {
            let current = now
                .namespaces
                .get(&instance.namespace)
                .map_or(&[][..], |namespace| &namespace.images);
            instance.gone =
                !instance.records.iter().any(|record| current.iter().any(|other| other.is(record)));
        }
        for tenant in &mut self.tenants {
            let current = now
                .namespaces
                .get(&tenant.namespace)
                .map_or(&[][..], |namespace| &namespace.containers);
            tenant.gone = !current.iter().any(|other| {
                (&other.id, other.created) == (&tenant.record.id, tenant.record.created)
            });
        }
        suspects.retain(|index| {
            !self.instances[*index].gone && self.has_changed(&self.instances[*index], &now)
        });
        Ok(suspects)
    }

    /// Reads the records again, and keeps the `strays` that are still there.
    fn confirm(&self, strays: &mut BTreeSet<Stray>) -> Result<Records> {
        let mut now = self.containerd.records()?;
        snapshotter::read_databases(&mut now, &self.snapshotters)?;
        *strays = &*strays & &self.strays(&now);
        Ok(now)
    }

    fn has_changed(&self, instance: &Instance, now: &Records) -> bool {
        let (Some(before), Some(after)) = (
            self.records.namespaces.get(&instance.namespace),
            now.namespaces.get(&instance.namespace),
        ) else {
            return true;
        };
        let mut blobs = instance.image.blobs().chain(&instance.image.documents);
        let snapshot_changed = |name: &str, key: String| {
            let (old, new) = (before.snapshot(name, &key), after.snapshot(name, &key));
            old != new
                || old.is_some_and(|record| {
                    self.records.backend(name, record).is_some()
                        != now.backend(name, record).is_some()
                })
        };
        blobs.any(|blob| {
            before.content.contains_key(&blob.digest) != after.content.contains_key(&blob.digest)
        }) || self.snapshotters.iter().any(|snapshotter| {
            instance
                .image
                .layers
                .iter()
                .any(|layer| snapshot_changed(&snapshotter.name, layer.chain_id.to_string()))
        })
    }

    /// Withdraws what was found of `instances`, and says that they could not be checked.
    fn give_up_on(&mut self, instances: &[usize]) {
        if instances.is_empty() {
            return;
        }
        self.claims.retain_mut(|claim| {
            let about_images = !claim.instances.is_empty();
            claim.instances.retain(|index| !instances.contains(index));
            !about_images || !claim.instances.is_empty()
        });
        for snapshot in &mut self.snapshots {
            snapshot.users.retain(|index| !instances.contains(index));
            if snapshot.users.is_empty() {
                (snapshot.differences, snapshot.lost) = (Vec::new(), None);
            }
        }
        let draft = Draft::new(Code::Unverified, "images kept changing while they were checked");
        self.claim(
            draft.fix("run it again when the import or the pull has ended"),
            instances.iter().copied(),
        );
    }
}
