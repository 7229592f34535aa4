//! Container records: which image each came from, and whether its mounts, its age and its tag are right.

use std::collections::{BTreeMap, HashMap};

use super::{Claim, Scan, Tenant};
use crate::{
    Code, Result, Severity,
    name::{self, Reference},
    node::{
        containerd::{container::Details, records::Time},
        disk::{self, Folder},
    },
    report::Draft,
    text,
};

/// How far a clock may be off before a container counts as being from the future.
const CLOCK_SLACK: Time = 60_000_000_000;

impl Scan<'_> {
    pub(super) fn find_containers(&mut self) {
        let by_key: HashMap<_, _> = self
            .snapshots
            .iter()
            .enumerate()
            .map(|(index, snapshot)| {
                ((&snapshot.namespace, snapshot.snapshotter, snapshot.key()), index)
            })
            .collect();
        for name in &self.namespaces {
            let namespace = &self.records.namespaces[name];
            for record in &namespace.containers {
                let snapshotter = self
                    .snapshotters
                    .iter()
                    .position(|snapshotter| snapshotter.name == record.snapshotter);
                if snapshotter.is_none()
                    && !record.snapshot_key.is_empty()
                    && self.settings.snapshotter.name.is_some()
                {
                    continue;
                }
                let details = Details::read(&self.containerd.root, name, record);
                let base = namespace
                    .ancestry(&record.snapshotter, &record.snapshot_key)
                    .find_map(|(key, _)| by_key.get(&(name, snapshotter?, key.into())))
                    .copied();
                // Images can share all their layers, and a tag can move, so the best match wins.
                let likeness = |index: usize| {
                    let instance = &self.instances[index];
                    let by_id = details.image_id == Some(instance.image.id);
                    let by_name = details.image_id.is_none()
                        && instance.records.iter().any(|own| own.name == record.image);
                    let by_chain = base.is_some_and(|base| instance.tops().any(|top| top == base));
                    (instance.namespace == *name && (by_id || by_name)).then_some((by_chain, index))
                };
                let instance =
                    (0..self.instances.len()).filter_map(likeness).max().map(|(_, index)| index);
                if instance.is_some() || self.settings.images.is_empty() {
                    self.tenants.push(Tenant {
                        namespace: name.clone(),
                        record: record.clone(),
                        details,
                        instance,
                        base,
                        superseded: false,
                        gone: false,
                    });
                }
            }
        }
        for attempts in self.attempts() {
            attempts.iter().rev().skip(1).for_each(|index| self.tenants[*index].superseded = true);
        }
    }

    /// For each container of each pod, its attempts in order.
    fn attempts(&self) -> Vec<Vec<usize>> {
        let mut slots: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (index, tenant) in self.tenants.iter().enumerate() {
            tenant.details.slot.iter().for_each(|slot| slots.entry(slot).or_default().push(index));
        }
        let mut slots: Vec<_> = slots.into_values().collect();
        slots.iter_mut().for_each(|attempts| {
            attempts.sort_by_key(|index| {
                (self.tenants[*index].details.attempt, self.tenants[*index].details.created)
            })
        });
        slots
    }

    pub(super) fn tenant_claim(&self, draft: Draft, index: usize) -> Claim {
        Claim { tenants: vec![index], ..Claim::new(draft, self.tenants[index].instance) }
    }

    pub(super) fn snapshotter_of(&self, tenant: &Tenant) -> Option<usize> {
        self.snapshotters
            .iter()
            .position(|snapshotter| snapshotter.name == tenant.record.snapshotter)
    }

    /// The directories of a container's own snapshot and of each below it, if all are on record.
    pub(super) fn folders_of(&self, tenant: &Tenant) -> Option<Vec<Folder>> {
        let snapshotter = &self.snapshotters[self.snapshotter_of(tenant)?];
        let chain = self.records.namespaces[&tenant.namespace]
            .ancestry(&snapshotter.name, &tenant.record.snapshot_key);
        chain
            .map(|(_, record)| snapshotter.folder(self.records.backend(&snapshotter.name, record)?))
            .collect()
    }

    pub(super) fn check_containers(&mut self) -> Result<()> {
        let mut claims = Vec::new();
        let now = jiff::Timestamp::now().as_nanosecond();
        for (index, tenant) in self.tenants.iter().enumerate() {
            let mut drafts = Vec::new();
            if !tenant.superseded {
                drafts.extend(self.check_own_snapshot(tenant)?);
                drafts.extend(self.check_stale(tenant));
            }
            if tenant.details.created > now + CLOCK_SLACK {
                drafts.push(
                    skewed("a container was created in the future")
                        .found(time(tenant.details.created)),
                );
            }
            claims.extend(drafts.into_iter().map(|draft| self.tenant_claim(draft, index)));
        }
        for pair in self.attempts().iter().flat_map(|attempts| attempts.windows(2)) {
            let [earlier, later] = [pair[0], pair[1]].map(|index| &self.tenants[index].details);
            if later.attempt > earlier.attempt && later.created < earlier.created {
                let found = format!(
                    "attempt {} at {}, attempt {} at {}",
                    earlier.attempt,
                    time(earlier.created),
                    later.attempt,
                    time(later.created)
                );
                let draft = skewed(&format!(
                    "a later attempt of {} looks older than an earlier one",
                    later.label
                ))
                .found(found);
                claims.push(Claim { tenants: pair.to_vec(), ..self.tenant_claim(draft, pair[1]) });
            }
        }
        self.claims.extend(claims);
        Ok(())
    }

    /// Checks that the container's snapshot exists, and that its mounts hold the layers of its chain.
    fn check_own_snapshot(&self, tenant: &Tenant) -> Result<Option<Draft>> {
        let record = &tenant.record;
        if record.snapshot_key.is_empty() {
            let draft = Draft::new(
                Code::Unverified,
                "containers with no snapshot were not checked: something else, such as Docker, supplies their root",
            );
            return Ok(Some(draft.severity(Severity::Note)));
        }
        let lost = |what: &str| {
            let draft = Draft::new(
                Code::SnapshotMissing,
                format!("the snapshot of {} {what}", tenant.details.label),
            );
            Some(draft.fix("delete the pod or the container, so that it is created again"))
        };
        let namespace = &self.records.namespaces[&tenant.namespace];
        let Some(own) = namespace.snapshot(&record.snapshotter, &record.snapshot_key) else {
            return Ok(lost("is gone").filter(|_| self.records.health.is_whole()));
        };
        let Some(snapshotter) = self.snapshotter_of(tenant) else { return Ok(None) };
        let snapshotter = &self.snapshotters[snapshotter];
        let Some(database) = self
            .records
            .backends
            .get(&snapshotter.name)
            .filter(|database| database.health.is_whole())
        else {
            return Ok(None);
        };
        let Some(backend) = database.snapshots.get(&own.backend_key) else {
            return Ok(lost("has lost its record"));
        };
        if snapshotter.folder(backend).is_some_and(|folder| {
            snapshotter.format.is_readable()
                && folder.open(b"").is_err_and(|error| disk::is_absence(&error))
        }) {
            return Ok(lost("has lost its directory"));
        }
        // Damage to the image's own snapshots is already reported, and would show here again.
        if tenant
            .base
            .is_some_and(|base| self.ancestry(base).any(|snapshot| snapshot.lost.is_some()))
            || !self.records.health.is_whole()
        {
            return Ok(None);
        }

        let below = namespace.ancestry(&snapshotter.name, &own.parent);
        let expected: Vec<_> = below
            .filter_map(|(_, record)| {
                Some(database.snapshots.get(&record.backend_key)?.id.to_string())
            })
            .collect();
        let parents = std::iter::successors(database.snapshots.get(&backend.parent), |record| {
            database.snapshots.get(&record.parent)
        });
        let mut found: Vec<_> =
            parents.take(expected.len() + 1).map(|record| record.id.to_string()).collect();
        if let Some(daemon) =
            self.containerd.daemon.as_ref().filter(|_| snapshotter.format.is_layered())
        {
            let mounts =
                match daemon.mounts(&tenant.namespace, &snapshotter.name, &record.snapshot_key)? {
                    Ok(mounts) => mounts,
                    Err(message) => {
                        return Ok(lost("has no mounts").map(|draft| draft.found(message)));
                    }
                };
            let lower = mounts
                .iter()
                .flat_map(|mount| &mount.options)
                .filter_map(|option| option.strip_prefix("lowerdir="));
            // A read-only view of a single layer is a bind mount of that layer.
            let bound = mounts
                .iter()
                .filter(|mount| mount.kind == "bind" && !backend.parent.is_empty())
                .map(|mount| mount.source.as_str());
            found = lower
                .flat_map(|folders| folders.split(':'))
                .chain(bound)
                .filter_map(|folder| folder.rsplit('/').nth(1))
                .map(String::from)
                .collect();
        }
        let list = |ids: &[String]| {
            format!(
                "snapshots {}",
                if ids.is_empty() { "none".into() } else { text::some_of(ids, 20) }
            )
        };
        Ok(lost("does not hold the layers of its chain")
            .filter(|_| found != expected)
            .map(|draft| draft.expected(list(&expected)).found(list(&found))))
    }

    fn check_stale(&self, tenant: &Tenant) -> Option<Draft> {
        let (record, details) = (&tenant.record, &tenant.details);
        let stale = |message: String| {
            Draft::new(Code::ContainerImageStale, message)
                .fix("delete the pod, or the Job that owns it, so that it is created again")
        };
        let own = Reference::parse(&record.image)?;
        let siblings = self.run.expected().iter().filter(|name| {
            Reference::parse(name).is_some_and(|other| other.repository == own.repository)
        });
        let siblings: Vec<_> = siblings.collect();
        // An image can have several tags, and the record holds only one of them.
        let names =
            tenant.instance.map_or(vec![own.to_string()], |index| self.instances[index].names());
        if !siblings.is_empty()
            && !siblings.iter().any(|name| names.contains(name) || **name == own.to_string())
            && own.tag.is_some()
        {
            let draft = stale(format!(
                "containers still use {}, which is not the expected tag",
                record.image
            ));
            return Some(draft.expected(text::some_of(siblings, 3)).found(&record.image));
        }

        let tagged = |instance: &&super::Instance| {
            instance.namespace == tenant.namespace
                && instance
                    .records
                    .iter()
                    .any(|own| name::normalise(&own.name) == name::normalise(&record.image))
        };
        let current: Vec<_> = self
            .instances
            .iter()
            .filter(tagged)
            .filter(|instance| instance.image.config.is_some() && !instance.image.foreign)
            .collect();
        let chain: Vec<_> = self.records.namespaces[&tenant.namespace]
            .ancestry(&record.snapshotter, &record.snapshot_key)
            .map(|(key, _)| key)
            .collect();
        let made_from = |instance: &&super::Instance| match details.image_id {
            Some(id) => {
                id == instance.image.id
                    || instance.records.iter().any(|record| record.target.sha256() == Some(id))
            }
            None => {
                chain.is_empty()
                    || instance
                        .image
                        .layers
                        .last()
                        .is_none_or(|top| chain.contains(&&*top.chain_id.to_string()))
            }
        };
        let now = current.first().filter(|_| !current.iter().any(made_from))?;
        Some(
            stale(format!("the tag {} has moved since containers were made from it", record.image))
                .expected(now.image.id),
        )
    }
}

fn skewed(message: &str) -> Draft {
    Draft::new(Code::ContainerClockSkew, message)
        .cause("the node's clock has stepped back")
        .symptom("failed to reserve container name")
        .fix("remove the pod's exited containers with crictl rm, and start kubelet only after the clock is set")
}

fn time(nanoseconds: Time) -> String {
    let seconds = (nanoseconds / 1_000_000_000)
        .try_into()
        .ok()
        .and_then(|seconds| jiff::Timestamp::from_second(seconds).ok());
    seconds.map_or("an impossible time".into(), |time| time.to_string())
}
