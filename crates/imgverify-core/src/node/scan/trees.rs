//! Builds the tree that each snapshot should hold, and compares the snapshot with it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use rustix::thread::CapabilitySet;

use super::{Origin, Scan, Snapshot, read_each};
use crate::{
    Code, Result,
    node::{
        host::process::Process,
        snapshot::{
            bodies::{Comparer, Places, Verdict},
            compare::{Comparison, Outcome, Unsettled},
        },
    },
    parallel,
    report::Draft,
    rootfs::{Forest, Rules, Tree},
};

/// What a second pass over one layer is to compare.
#[derive(Default)]
struct SecondLook {
    snapshots: Vec<usize>,
    places: Places,
    /// Each with its position in `snapshots`.
    files: Vec<(usize, Unsettled)>,
}

impl Scan<'_> {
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
            self.idmap.learn(listed, &self.containerd.host);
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
        let blind = blind && reader.format.marks.need_sys_admin(reader.rootless);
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

        let rootless = self.containerd.idmap.is_some();
        let mut forest = Forest::new(
            self.snapshotters
                .first()
                .map_or(Rules::Direct, |snapshotter| snapshotter.format.rules(rootless)),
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
            Some(reference) => {
                apply(reference.listing.clone(), reader.format.rules(reader.rootless))
                    .or_else(|| apply(reference.listing.clone(), Rules::Mounted))
            }
            None => apply(reader.stand_in(snapshot.files.as_ref()?).ok()?.into(), Rules::Mounted),
        }
    }

    /// Whether rootful overlayfs's opaque marks are hidden from this process, which is then a gap.
    fn check_sight(&mut self) -> bool {
        let admin = rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));
        if self.containerd.idmap.is_some() || (admin && Process::own().id_maps().is_none()) {
            return false;
        }
        let upper = |snapshot: &&Snapshot| {
            self.snapshotters[snapshot.snapshotter].format.marks.need_sys_admin(false)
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
        let mut by_layer: BTreeMap<Origin, SecondLook> = BTreeMap::new();
        for (index, file) in unsettled {
            let Some(reference) = self
                .references
                .get(&self.snapshots[index].layers[usize::from(file.entry.layer)].diff_id)
            else {
                continue;
            };
            let SecondLook { snapshots, places, files } =
                by_layer.entry(reference.origin).or_default();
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
            &self.containerd.root,
            self.spare.supply,
            self.run,
            &origins,
            |position, pass, bytes| {
                let SecondLook { snapshots, places, .. } = &jobs[position];
                let mut comparer = Comparer::new(
                    snapshots.iter().filter_map(|index| self.snapshots[*index].files.as_ref()),
                    Some(places),
                );
                Ok(pass.scan(bytes, Some(&mut comparer))?.map(|scan| {
                    (scan.digest == origins[position].digest).then(|| comparer.finish())
                }))
            },
        )?;
        for (SecondLook { snapshots, files, .. }, result) in jobs.into_iter().zip(results) {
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
}
