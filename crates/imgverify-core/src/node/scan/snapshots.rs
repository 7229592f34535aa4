//! Finds the snapshots of the images, and a way to read the files of each.

use std::{collections::HashMap, path::Path};

use super::{Loss, Scan, Snapshot};
use crate::{
    Code, Result,
    node::{disk, snapshot::views, snapshotter::Storage},
    report::Draft,
};

impl Scan<'_> {
    pub(super) fn find_snapshots(&mut self) -> Result<()> {
        let mut known = HashMap::new();
        for (index, instance) in self.instances.iter_mut().enumerate() {
            let (namespace, layers) =
                (&self.records.namespaces[&instance.namespace], &instance.image.layers);
            for (snapshotter, name) in
                self.snapshotters.iter().map(|snapshotter| &snapshotter.name).enumerate()
            {
                let mut chain: Vec<usize> = Vec::new();
                for (depth, layer) in layers.iter().enumerate() {
                    let Some(record) = namespace.snapshot(name, &layer.chain_id.to_string()) else {
                        break;
                    };
                    let position = *known
                        .entry((instance.namespace.clone(), snapshotter, layer.chain_id))
                        .or_insert(self.snapshots.len());
                    if position == self.snapshots.len() {
                        let (files, lost, users, bodies, tree, compared, differences) =
                            Default::default();
                        let (namespace, layers, parent) = (
                            instance.namespace.clone(),
                            layers[..=depth].to_vec(),
                            chain.last().copied(),
                        );
                        let backend = self.records.backend(name, record).cloned();
                        self.snapshots.push(Snapshot {
                            namespace,
                            snapshotter,
                            layers,
                            parent,
                            backend,
                            files,
                            lost,
                            users,
                            bodies,
                            tree,
                            compared,
                            differences,
                        });
                    }
                    self.snapshots[position].users.push(index);
                    chain.push(position);
                }
                instance.chains.push(chain);
            }
        }
        for index in 0..self.snapshots.len() {
            if let Err(problem) = self.locate(index) {
                let (users, layer) = (
                    self.snapshots[index].users.clone(),
                    self.snapshots[index].layers.last().map(|layer| layer.diff_id),
                );
                let mut problem = *problem;
                problem.0.layer = layer.filter(|_| problem.0.code != Code::Unverified);
                self.claim(problem, users);
            }
        }
        if self.settings.mount_views { self.mount_views() } else { Ok(()) }
    }

    /// Finds a snapshot's directory, or says why its files cannot be read.
    fn locate(&mut self, index: usize) -> Result<(), Box<Draft>> {
        let snapshot = &self.snapshots[index];
        let snapshotter = &self.snapshotters[snapshot.snapshotter];
        let (name, form) = (&snapshotter.name, snapshotter.format);
        let gap = |why: &str, fix: &str| {
            Draft::new(Code::Unverified, format!("the {name} snapshots were not checked: {why}"))
                .fix(fix)
                .into()
        };
        let viewed = self.settings.mount_views && self.containerd.daemon.is_some();
        let unreadable = || {
            if viewed {
                Ok(())
            } else {
                Err(gap(
                    "only a mount can read them",
                    "give --mount-views, with containerd running",
                ))
            }
        };
        let Some(database) = self.records.backends.get(name) else {
            return match form.storage {
                Storage::Remote => Err(gap(
                    "reading them could start a download",
                    "accept that with --allow unverified",
                )),
                Storage::Unknown => unreadable(),
                _ => Err(gap("their folder was not found", "give it with --snapshotter-root")),
            };
        };

        let record = |snapshot: &Snapshot| {
            self.records.namespaces[&snapshot.namespace].snapshot(name, &snapshot.key())
        };
        let parent_key = snapshot
            .parent
            .and_then(|parent| record(&self.snapshots[parent]))
            .map_or("", |parent| &parent.backend_key);
        let short = snapshot.layers.last().map(|layer| layer.diff_id.short()).unwrap_or_default();
        let lost = |what: &str| {
            Draft::new(
                Code::SnapshotMissing,
                format!("the {name} snapshot of layer {short} has lost {what}"),
            )
        };
        let by_hand = "imgverify repair lists what to remove before the images are imported again";
        let (loss, draft) = match &snapshot.backend {
            // The damage to the database is the finding.
            None if !database.health.is_whole() => return Ok(()),
            None => (
                Loss::Record,
                lost("its record")
                    .location(database.health.path.display())
                    .symptom("missing parent bucket: not found")
                    .fix(by_hand),
            ),
            Some(backend) if backend.parent != parent_key => (
                Loss::Record,
                lost("its place in the chain")
                    .location(database.health.path.display())
                    .fix(by_hand),
            ),
            Some(backend) => {
                let Some(folder) = snapshotter.folder(backend) else { return unreadable() };
                let opened = folder.open(b"").and_then(|top| match form.storage {
                    Storage::ImageFile(file) => {
                        Ok(disk::open_file(top, file.as_bytes())?.1.size > 0)
                    }
                    _ => Ok(true),
                });
                let location = folder.locate(b"").unwrap_or_default();
                match opened {
                    Ok(true) if form.needs_view() => return unreadable(),
                    Ok(true) => {
                        self.snapshots[index].files = Some(folder);
                        return Ok(());
                    }
                    Err(error) if !disk::is_absence(&error) => {
                        return Err(disk::unreadable(
                            &format!("the {name} snapshot of layer {short}"),
                            &error,
                        )
                        .location(location)
                        .into());
                    }
                    _ if form.needs_view() => {
                        (Loss::Record, lost("its layer.erofs").location(location).fix(by_hand))
                    }
                    _ => (
                        Loss::Directory,
                        lost("its directory")
                            .location(location)
                            .symptom("failed to stat parent: no such file or directory")
                            .fix("imgverify repair"),
                    ),
                }
            }
        };
        self.snapshots[index].lost = Some(loss);
        Err(draft.into())
    }

    /// A view shows a whole tree, so one for each image's top snapshot covers all that a container sees.
    fn mount_views(&mut self) -> Result<()> {
        let containerd = self.containerd;
        let Some(daemon) = &containerd.daemon else { return Ok(()) };
        let mut tops: Vec<_> = self.instances.iter().flat_map(|instance| instance.tops()).collect();
        tops.sort_unstable();
        tops.dedup();
        for top in tops {
            self.run.proceed()?;
            let snapshot = &self.snapshots[top];
            let snapshotter = &self.snapshotters[snapshot.snapshotter];
            if !snapshotter.format.needs_view()
                || self.ancestry(top).any(|snapshot| snapshot.lost.is_some())
            {
                continue;
            }
            let reach = |path: &Path| containerd.reach(containerd.process.as_ref(), path);
            match views::mount_view(
                daemon,
                [&snapshot.namespace, &snapshotter.name, &snapshot.key()],
                &reach,
            )? {
                Ok((folder, lease)) => {
                    self.snapshots[top].files = Some(folder);
                    self.views.push(lease);
                }
                Err(problem) => self.claim(*problem, snapshot.users.clone()),
            }
        }
        Ok(())
    }

    /// The snapshot `index`, then its parent, and so on.
    pub(crate) fn ancestry(&self, index: usize) -> impl Iterator<Item = &Snapshot> {
        std::iter::successors(self.snapshots.get(index), |snapshot| {
            self.snapshots.get(snapshot.parent?)
        })
    }
}
