//! Finds the snapshots of the images, and compares each with its layers.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
};

use rustix::thread::CapabilitySet;

use super::{Loss, Origin, Scan, Snapshot, read_each};
use crate::{
    Code, Result,
    node::{
        disk::{self, Folder},
        host::process::Process,
        snapshot::{
            Form,
            bodies::{Comparer, Places, Verdict},
            compare::{Comparison, Outcome, Unsettled},
            usage, views,
        },
    },
    parallel,
    report::Draft,
    rootfs::{Forest, Rules, Tree},
    text,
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
        if self.site.node.mount_views { self.mount_views() } else { Ok(()) }
    }

    /// Finds a snapshot's directory, or says why its files cannot be read.
    fn locate(&mut self, index: usize) -> Result<(), Box<Draft>> {
        let snapshot = &self.snapshots[index];
        let snapshotter = &self.snapshotters[snapshot.snapshotter];
        let (name, form) = (&snapshotter.name, snapshotter.form);
        let gap = |why: &str, fix: &str| {
            Draft::new(Code::Unverified, format!("the {name} snapshots were not checked: {why}"))
                .fix(fix)
                .into()
        };
        let viewed = self.site.node.mount_views && self.site.daemon.is_some();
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
            return match form {
                Form::Lazy => Err(gap(
                    "reading them could start a download",
                    "accept that with --allow unverified",
                )),
                Form::Other => unreadable(),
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
                let opened = folder.open(b"").and_then(|top| match form {
                    Form::Erofs => Ok(disk::open_file(top, b"layer.erofs")?.1.size > 0),
                    _ => Ok(true),
                });
                let location = folder.locate(b"").unwrap_or_default();
                match opened {
                    Ok(true) if form == Form::Erofs => return unreadable(),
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
                    _ if form == Form::Erofs => {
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
        let site = self.site;
        let Some(daemon) = &site.daemon else { return Ok(()) };
        let mut tops: Vec<_> = self.instances.iter().flat_map(|instance| instance.tops()).collect();
        tops.sort_unstable();
        tops.dedup();
        for top in tops {
            self.run.proceed()?;
            let snapshot = &self.snapshots[top];
            let snapshotter = &self.snapshotters[snapshot.snapshotter];
            if !matches!(snapshotter.form, Form::Erofs | Form::Other)
                || self.ancestry(top).any(|snapshot| snapshot.lost.is_some())
            {
                continue;
            }
            let reach = |path: &Path| site.reach(site.process.as_ref(), path);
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

    /// Whether each layer of a snapshot's chain has a reference.
    pub(crate) fn referenced(&self, snapshot: &Snapshot) -> Vec<bool> {
        snapshot.layers.iter().map(|layer| self.references.contains_key(&layer.diff_id)).collect()
    }

    pub(super) fn compare_snapshots(&mut self) -> Result<()> {
        if !self.idmap.complete {
            let listed = self.snapshots.iter().filter_map(|snapshot| {
                Some((
                    snapshot.files.as_ref()?,
                    &*self.references.get(&snapshot.layers.last()?.diff_id)?.listing,
                ))
            });
            self.idmap.learn(listed, &self.site.host);
        }
        self.build_trees();
        let blind = self.check_sight();
        let comparable = |snapshot: &Snapshot| {
            snapshot.files.is_some()
                && snapshot.tree.is_some()
                && self.referenced(snapshot).last() == Some(&true)
        };
        let (comparable, others): (Vec<_>, Vec<_>) =
            (0..self.snapshots.len()).partition(|index| comparable(&self.snapshots[*index]));
        let outcomes = parallel::map(self.run, &comparable, |index| {
            self.compare(&self.snapshots[*index], blind)
        })?;
        let mut unsettled = Vec::new();
        for (index, outcome) in comparable.into_iter().zip(outcomes) {
            let snapshot = &mut self.snapshots[index];
            (snapshot.compared, snapshot.differences, snapshot.bodies) =
                (true, outcome.differences, HashMap::new());
            unsettled.extend(outcome.unsettled.into_iter().map(|file| (index, file)));
        }
        self.settle_bodies(unsettled)?;
        self.check_uncompared(&others)
    }

    /// Compares a snapshot that has a tree. With no files, the outcome says how to rebuild it.
    pub(crate) fn compare(&self, snapshot: &Snapshot, blind: bool) -> Result<Outcome> {
        let Some(tree) = &snapshot.tree else { return Ok(Outcome::default()) };
        let bodies =
            |layer: u16| snapshot.bodies.get(&snapshot.layers.get(usize::from(layer))?.diff_id);
        let reader = self.reader(snapshot.snapshotter);
        let blind = blind && reader.form == Form::Overlay;
        Comparison {
            reader,
            folder: snapshot.files.as_ref(),
            tree,
            referenced: &self.referenced(snapshot),
            bodies: &bodies,
            blind,
        }
        .run(self.run)
    }

    fn build_trees(&mut self) {
        // A snapshot needs a tree if it, or any above it, has a layer to be compared with.
        let mut needed: Vec<_> = self
            .snapshots
            .iter()
            .map(|snapshot| self.referenced(snapshot).last() == Some(&true))
            .collect();
        for (index, snapshot) in self.snapshots.iter().enumerate().rev() {
            if let Some(parent) = snapshot.parent {
                needed[parent] |= needed[index];
            }
        }
        for index in (0..self.snapshots.len()).filter(|index| needed[*index]) {
            self.snapshots[index].tree = self.build_tree(&self.snapshots[index]).map(Arc::new);
        }

        let rootless = self.site.idmap.is_some();
        let mut forest = Forest::new(
            self.snapshotters
                .first()
                .map_or(Rules::Direct, |snapshotter| snapshotter.form.rules(rootless)),
        );
        for index in 0..self.instances.len() {
            let (instance, mut problems) = (&self.instances[index], Vec::new());
            let listing = |layer: &crate::image::Layer| {
                self.references.get(&layer.diff_id).map(|reference| reference.listing.clone())
            };
            if instance.tops().next().is_some()
                || !instance.image.config.as_ref().is_some_and(|config| config.platform.is_linux())
            {
                continue;
            }
            let unpacked = instance.chains.iter().map(Vec::len).max().unwrap_or(0);
            let pending = instance.image.layers.iter().skip(unpacked).filter(|_| rootless);
            problems.extend(
                pending.filter_map(|layer| self.idmap.check_layer(layer, &*listing(layer)?)),
            );
            let merged = forest.merge(&instance.image.layers, listing);
            self.instances[index].tree =
                merged.map_err(|refusal| problems.extend(refusal.map(|draft| *draft))).ok();
            problems.into_iter().for_each(|problem| self.claim(problem, [index]));
        }
    }

    fn build_tree(&self, snapshot: &Snapshot) -> Option<Tree> {
        let reader = self.reader(snapshot.snapshotter);
        let parent = match snapshot.parent {
            Some(parent) => Some(self.snapshots[parent].tree.clone()?),
            None => None,
        };
        let apply = |listing, rules| Tree::apply(parent.clone(), listing, rules).ok();
        match self.references.get(&snapshot.layers.last()?.diff_id) {
            // The snapshot exists, so if the usual way of unpacking refuses the layer, it went the other way.
            Some(reference) => apply(reference.listing.clone(), reader.form.rules(reader.rootless))
                .or_else(|| apply(reference.listing.clone(), Rules::Mounted)),
            None => apply(reader.stand_in(snapshot.files.as_ref()?).ok()?.into(), Rules::Mounted),
        }
    }

    /// Whether rootful overlayfs's opaque marks are hidden from this process, which is then a gap.
    fn check_sight(&mut self) -> bool {
        let admin = rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
        if self.site.idmap.is_some() || (admin && Process::own().id_maps().is_none()) {
            return false;
        }
        let upper = |snapshot: &&Snapshot| {
            self.snapshotters[snapshot.snapshotter].form == Form::Overlay
                && snapshot.parent.is_some()
                && snapshot.files.is_some()
        };
        let users: Vec<_> = self
            .snapshots
            .iter()
            .filter(upper)
            .flat_map(|snapshot| snapshot.users.clone())
            .collect();
        if !users.is_empty() {
            let draft = Draft::new(
                Code::Unverified,
                "opaque directories were not checked: trusted.* xattrs are hidden without CAP_SYS_ADMIN",
            );
            self.claim(draft.fix("run as root, or with CAP_SYS_ADMIN"), users);
        }
        true
    }

    /// Reads a layer a second time for files that are not at their entry's own path.
    fn settle_bodies(&mut self, unsettled: Vec<(usize, Unsettled)>) -> Result<()> {
        let mut by_layer: BTreeMap<Origin, (Vec<usize>, Places, Vec<(usize, Unsettled)>)> =
            BTreeMap::new();
        for (index, file) in unsettled {
            let Some(reference) = self
                .references
                .get(&self.snapshots[index].layers[usize::from(file.entry.layer)].diff_id)
            else {
                continue;
            };
            let (snapshots, places, files) = by_layer.entry(reference.origin).or_default();
            if snapshots.last() != Some(&index) {
                snapshots.push(index);
            }
            places
                .entry(file.entry.index)
                .or_default()
                .push((snapshots.len() - 1, file.path.clone()));
            files.push((snapshots.len() - 1, file));
        }
        let (origins, jobs): (Vec<_>, Vec<_>) = by_layer.into_iter().unzip();
        let results = read_each(
            &self.site.root,
            self.spare.supply,
            self.run,
            &origins,
            |position, pass, bytes| {
                let (snapshots, places, _) = &jobs[position];
                let mut comparer = Comparer::new(
                    snapshots.iter().filter_map(|index| self.snapshots[*index].files.as_ref()),
                    Some(places),
                );
                Ok(pass.scan(bytes, Some(&mut comparer))?.map(|scan| {
                    (scan.digest == origins[position].digest).then(|| comparer.finish())
                }))
            },
        )?;
        for ((snapshots, _, files), result) in jobs.into_iter().zip(results) {
            let compared = result.ok().flatten().unwrap_or_default();
            for (target, file) in files {
                let verdict = compared.get(target).map_or(Verdict::Unknown, |bodies| {
                    bodies.verdict(file.entry.index, file.inode)
                });
                let differences = &mut self.snapshots[snapshots[target]].differences;
                if let Some(difference) = file.settle(verdict) {
                    differences.retain(|other| other.path != difference.path);
                    differences.push(difference);
                }
            }
        }
        Ok(())
    }

    /// Says why each of these snapshots was not compared, and checks what can be checked without its layer.
    fn check_uncompared(&mut self, indices: &[usize]) -> Result<()> {
        let shrunk =
            parallel::map(
                self.run,
                indices,
                |index| Ok(self.check_usage(&self.snapshots[*index])),
            )?;
        for (index, shrunk) in indices.iter().zip(shrunk) {
            let snapshot = &self.snapshots[*index];
            let gap = self
                .coverage_gap(*index)
                .filter(|_| !self.site.node.quick && snapshot.files.is_some());
            let users = snapshot.users.clone();
            shrunk.into_iter().chain(gap).for_each(|draft| self.claim(draft, users.clone()));
        }
        Ok(())
    }

    fn coverage_gap(&self, index: usize) -> Option<Draft> {
        let snapshot = &self.snapshots[index];
        let recorded = |layer: &crate::image::Layer| {
            self.records.namespaces[&snapshot.namespace].content.contains_key(&layer.blob.digest)
        };
        let mut lacking = snapshot
            .layers
            .iter()
            .filter(|layer| !self.references.contains_key(&layer.diff_id))
            .peekable();
        if lacking.peek().is_none() && self.ancestry(index).all(|snapshot| snapshot.lost.is_none())
        {
            return Some(Draft::new(
                Code::Unverified,
                format!(
                    "the snapshot {} was not compared: its layers do not give a tree",
                    snapshot.key()
                ),
            ));
        }
        // A blob that is recorded and of no use has its own finding, as has a damaged database.
        lacking.any(|layer| !recorded(layer) && self.records.health.is_whole()).then(|| {
            let also = self.spare.supply.map(|supply| format!(", and {} does not hold them", supply.describe())).unwrap_or_default();
            Draft::new(Code::LayerDiscarded, format!("snapshots were not compared with their layers, which this node has discarded{also}"))
                .fix("supply the layers with --against ARCHIVE, or accept this with --allow layer-discarded")
        })
    }

    fn check_usage(&self, snapshot: &Snapshot) -> Option<Draft> {
        let (backend, layer) = (snapshot.backend.as_ref()?, snapshot.layers.last()?);
        let top = snapshot
            .files
            .as_ref()
            .filter(|files| matches!(files, Folder::Below(..)))?
            .locate(b"")?;
        let top = top.trim_end_matches('/');
        let name = format!("the snapshot of layer {}", layer.diff_id.short());
        let found = match usage::measure(Path::new(top)) {
            Ok(found) => found,
            Err(error) => return Some(disk::unreadable(&name, &error).location(top)),
        };
        let show = |bytes: u64, inodes: u64| {
            format!("{} in {}", text::count(bytes, "byte"), text::count(inodes, "inode"))
        };
        (found.bytes < backend.bytes || found.inodes < backend.inodes).then(|| {
            Draft::new(Code::SnapshotShrunk, format!("{name} is smaller than when it was unpacked"))
                .layer(layer.diff_id)
                .location(top)
                .expected(show(backend.bytes, backend.inodes))
                .found(show(found.bytes, found.inodes))
                .fix("compare it in full: without --quick, and with --against ARCHIVE if the layer is discarded")
        })
    }
}
