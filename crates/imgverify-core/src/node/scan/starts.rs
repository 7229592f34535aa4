//! Runs the start check on the tree that is on disk and on the tree that the layers give. Where
//! only the first fails, this node's copy is at fault; where both do, the image is.

use std::{cell::RefCell, collections::HashSet};

use super::{Claim, Scan, Snapshot, Tenant};
use crate::{
    Code, Platform, Result, Severity,
    layer::{
        Reread, Wanted,
        meta::{IMPLICIT_DIRECTORY, Kind},
        reread,
    },
    node::{disk::Folder, host::checks, snapshot::stack::Stack},
    parallel, path,
    report::{Area, Draft},
    rootfs::{Tree, view::Stat},
    start::{self, Handler, Machine, Outcome, Workload},
};

/// A root directory that keeps nobody out.
pub(super) fn open_root() -> Stat {
    Stat { kind: Kind::Directory, meta: IMPLICIT_DIRECTORY.clone(), link: Vec::new() }
}

/// A snapshotter's folders, top first, that a container's tree is read from.
#[derive(Clone)]
pub(super) struct Disk {
    snapshotter: usize,
    folders: Vec<Folder>,
}

/// Runs start checks on trees of layers, and collects what they lack.
struct TreeChecks<'a> {
    reread: &'a Reread,
    wanted: RefCell<Wanted>,
}

impl<'a> TreeChecks<'a> {
    fn new(reread: &'a Reread) -> Self {
        Self { reread, wanted: RefCell::default() }
    }

    fn check(&self, tree: &Tree, workload: &Workload, machine: &Machine) -> Outcome {
        let outcome = start::check(tree, self.reread, workload, machine);
        self.wanted.borrow_mut().merge(&outcome.wanted);
        outcome
    }
}

impl Scan<'_> {
    pub(super) fn check_starts(&mut self) -> Result<()> {
        let handlers = if self.containerd.sees_host() {
            checks::binfmt_handlers(&self.containerd.host)
        } else {
            Vec::new()
        };
        for claim in
            self.claims.iter_mut().filter(|claim| claim.draft.0.code == Code::PlatformMissing)
        {
            // Someone unpacked it on purpose, and an emulator can run it.
            if !handlers.is_empty()
                && claim
                    .instances
                    .iter()
                    .all(|index| self.instances[*index].tops().next().is_some())
            {
                claim.draft.0.severity = Severity::Warning;
            }
        }
        self.claims.extend(self.standing_locks());

        let tenants: Vec<_> =
            (0..self.tenants.len()).filter(|index| !self.tenants[*index].superseded).collect();
        let instances: Vec<_> = (0..self.instances.len()).collect();
        let check = |reread: &Reread| {
            let (mut claims, mut wanted) = (Vec::new(), Wanted::default());
            let of_tenants = parallel::map(self.run, &tenants, |index| {
                let trees = TreeChecks::new(reread);
                Ok((self.start_tenant(*index, &handlers, &trees), trees.wanted.take()))
            })?;
            let mut in_use = HashSet::new();
            for (index, ((starts, found), lacked)) in tenants.iter().zip(of_tenants) {
                if let (true, Some(instance)) = (starts, self.tenants[*index].instance) {
                    in_use.insert(self.instances[instance].image.id);
                }
                claims.extend(found);
                wanted.merge(&lacked);
            }
            let of_images = parallel::map(self.run, &instances, |index| {
                let trees = TreeChecks::new(reread);
                let in_use = in_use.contains(&self.instances[*index].image.id);
                Ok((self.start_image(*index, in_use, &handlers, &trees), trees.wanted.take()))
            })?;
            for (found, lacked) in of_images {
                claims.extend(found);
                wanted.merge(&lacked);
            }
            Ok((claims, wanted))
        };
        let claims = reread::until_complete(check, |wanted| self.read_again(wanted))?;
        self.claims.extend(claims);
        Ok(())
    }

    fn machine(&self, instance: Option<usize>, handlers: &[Handler]) -> Machine {
        let wanted = Some(self.run.platforms().to_vec())
            .filter(|given| !given.is_empty())
            .unwrap_or_else(|| vec![Platform::host()]);
        let own =
            instance.and_then(|index| Some(&self.instances[index].image.config.as_ref()?.platform));
        // A container whose image is gone is judged like the others.
        let own = own.or_else(|| {
            self.instances.iter().find_map(|instance| {
                Some(&instance.image.config.as_ref().filter(|_| !instance.image.foreign)?.platform)
            })
        });
        Machine {
            handlers: handlers.to_vec(),
            ..Machine::for_image(&wanted, own.unwrap_or(&wanted[0]))
        }
    }

    /// The snapshots whose files a container on `top` would see.
    fn visible(&self, top: usize) -> impl Iterator<Item = &Snapshot> {
        self.ancestry(top).take(
            if self.snapshotters[self.snapshots[top].snapshotter].format.is_layered() {
                usize::MAX
            } else {
                1
            },
        )
    }

    fn disk(&self, top: usize) -> Option<Disk> {
        let folders =
            self.visible(top).map(|snapshot| snapshot.files.clone()).collect::<Option<_>>()?;
        Some(Disk { snapshotter: self.snapshots[top].snapshotter, folders })
    }

    /// The tree of `top`, if every layer of it is the image's own and no stand-in.
    fn true_tree(&self, top: usize) -> Option<&Tree> {
        let snapshot = &self.snapshots[top];
        snapshot.tree.as_deref().filter(|_| self.referenced(snapshot).iter().all(|known| *known))
    }

    fn stack<'s>(&'s self, disk: &'s Disk, root: Stat) -> Stack<'s> {
        Stack::new(self.reader(disk.snapshotter), &disk.folders, root)
    }

    fn start_image(
        &self,
        index: usize,
        in_use: bool,
        handlers: &[Handler],
        trees: &TreeChecks<'_>,
    ) -> Vec<Claim> {
        let instance = &self.instances[index];
        let Some(config) = &instance.image.config else { return Vec::new() };
        let machine = self.machine(Some(index), handlers);
        let on_tree = |tree: &Tree| {
            start::judge_image(config, in_use, |workload| trees.check(tree, workload, &machine))
        };
        let own = Workload::new(&config.process, &Default::default());
        let mut drafts = Vec::new();
        let tops: Vec<_> = instance.tops().map(Some).collect();
        for top in if tops.is_empty() { vec![None] } else { tops } {
            let tree = top.map_or(instance.tree.as_deref(), |top| self.true_tree(top));
            let disk = top.and_then(|top| self.disk(top));
            let outcome = match (&disk, tree) {
                (Some(disk), _) => {
                    let stack = self.stack(disk, open_root());
                    start::judge_image(config, in_use, |workload| {
                        start::check_view(&stack, workload, &machine)
                    })
                }
                (None, Some(tree)) => on_tree(tree),
                // All that can be told is who it runs as.
                (None, None) => Outcome {
                    problem: None,
                    failure: None,
                    ..trees.check(&Tree::default(), &own, &machine)
                },
            };
            drafts.extend(
                self.containerd.idmap.as_ref().and_then(|_| self.idmap.check_user(&outcome)),
            );
            let symptom = |root: Stat| {
                let dropped = own.clone().with_capabilities(Default::default());
                match &disk {
                    Some(disk) => start::check_view(&self.stack(disk, root), &dropped, &machine),
                    None => start::check_view(&super::locked::Shut(root), &dropped, &machine),
                }
            };
            drafts.extend(self.image_lock(index, top, &outcome, symptom));
            match top.filter(|_| disk.is_some()) {
                Some(top) => drafts.extend(self.attribute(outcome, top, || tree.map(on_tree))),
                None => drafts.extend(outcome.problem),
            }
        }
        drafts.into_iter().map(|draft| Claim::new(draft, [index])).collect()
    }

    /// The claims about one container, and whether it starts.
    fn start_tenant(
        &self,
        index: usize,
        handlers: &[Handler],
        trees: &TreeChecks<'_>,
    ) -> (bool, Vec<Claim>) {
        let tenant = &self.tenants[index];
        let (Some(workload), Some(snapshotter)) =
            (&tenant.details.workload, self.snapshotter_of(tenant))
        else {
            return (false, Vec::new());
        };
        let machine = self.machine(tenant.instance, handlers);
        let tree = tenant.base.and_then(|base| self.true_tree(base));
        let on_tree =
            || tree.map(|tree| start::judge_workload(trees.check(tree, workload, &machine)));
        let on_disk = |disk: &Disk, root: Stat| {
            start::judge_workload(start::check_view(&self.stack(disk, root), workload, &machine))
        };
        let (own, below) = self.disks_of(tenant, snapshotter);

        let mut drafts = Vec::new();
        let mut outcome = match own.as_ref().or(below.as_ref()) {
            Some(disk) => on_disk(disk, open_root()),
            None => on_tree().unwrap_or_default(),
        };
        if let (Some(_), Some(below), true) = (&own, &below, outcome.fails()) {
            let unwritten = on_disk(below, open_root());
            if unwritten.problem.is_none() {
                let note = |draft: Draft| {
                    draft.severity(Severity::Note).cause("the container changed this in its own layer; a new container is not affected").fix("create the container again")
                };
                drafts.extend(outcome.problem.take().map(note).filter(|_| !tenant.details.running));
            }
            outcome = unwritten;
        }
        drafts.extend(self.tenant_lock(tenant, snapshotter, &outcome, |root| {
            own.as_ref().or(below.as_ref()).map(|disk| on_disk(disk, root))
        }));
        let examined = outcome.identity.is_some();
        let mut problems = match tenant.base.filter(|_| own.is_some() || below.is_some()) {
            Some(base) => self.attribute(outcome, base, on_tree),
            None => outcome.problem.into_iter().collect(),
        };
        // It runs, so a hook or the like has supplied what the image lacks.
        problems.retain(|draft| !tenant.details.running || draft.0.code.area() != Area::Start);
        let starts = examined && problems.is_empty();
        drafts.extend(problems);
        if drafts.is_empty() && examined && tenant.details.label.error.is_some() {
            let draft = Draft::new(
                Code::Unverified,
                "containers failed to start, and their images do not show why",
            );
            drafts.push(draft.severity(Severity::Note).fix(
                "read the recorded error; if its cause has been mended, the next attempt will run",
            ));
        }
        (starts, drafts.into_iter().map(|draft| self.tenant_claim(draft, index)).collect())
    }

    /// A container's tree with its own layer, and without it.
    fn disks_of(&self, tenant: &Tenant, snapshotter: usize) -> (Option<Disk>, Option<Disk>) {
        let of_image = || tenant.base.and_then(|base| self.disk(base));
        let form = self.snapshotters[snapshotter].format;
        // Under a pod's own user namespace, its snapshots have shifted owners.
        let Some(mut folders) =
            self.folders_of(tenant).filter(|_| form.is_readable() && !tenant.details.remapped)
        else {
            return (None, of_image());
        };
        folders.truncate(if form.is_layered() { usize::MAX } else { 2 });
        if folders.is_empty() || folders.iter().any(|folder| folder.open(b"").is_err()) {
            return (None, of_image());
        }
        let below =
            (folders.len() > 1).then(|| Disk { snapshotter, folders: folders[1..].to_vec() });
        (Some(Disk { snapshotter, folders }), below)
    }

    /// Turns a failure on disk into findings that say what is at fault.
    fn attribute(
        &self,
        on_disk: Outcome,
        top: usize,
        on_tree: impl FnOnce() -> Option<Outcome>,
    ) -> Vec<Draft> {
        let Some(problem) = on_disk
            .problem
            .clone()
            .filter(|problem| on_disk.fails() && problem.0.code != Code::CommandUnset)
        else {
            return on_disk.problem.into_iter().collect();
        };
        let remark = |draft: Draft, remark: &str| {
            let cause = draft
                .0
                .cause
                .iter()
                .map(String::as_str)
                .chain([remark])
                .collect::<Vec<_>>()
                .join("; ");
            draft.cause(cause)
        };
        let on_tree = on_tree().filter(|outcome| outcome.problem.is_none() || outcome.fails());
        let of_image = on_tree
            .as_ref()
            .and_then(|outcome| outcome.problem.clone())
            .map(|draft| remark(draft, "the image itself is at fault, not this node's copy"));
        if on_tree.as_ref().is_some_and(|own| own.failure == on_disk.failure) {
            return of_image.into_iter().collect();
        }

        let touched = |path: &Vec<u8>| {
            [Some(&on_disk), on_tree.as_ref()]
                .into_iter()
                .flatten()
                .any(|outcome| outcome.touched.binary_search(path).is_ok())
        };
        let failing =
            problem.0.path.as_ref().map(|path| path.as_path().as_os_str().as_encoded_bytes());
        let damage = self.visible(top).flat_map(|snapshot| {
            snapshot.differences.iter().map(move |difference| (snapshot, difference))
        });
        let culprit = damage
            .filter(|(_, difference)| difference.what.is_some() && touched(&difference.path))
            .max_by_key(|(_, difference)| {
                // The path that the failure names; else a name on its way; else one that it came to; else the deepest.
                let name = path::split(&difference.path).1;
                let on_way = on_disk.way.iter().any(|step| step.file_name() == name);
                let reached = on_disk.touched.binary_search(&difference.path).is_ok();
                (Some(&difference.path[..]) == failing, on_way, reached, difference.path.len())
            });
        let blamed = match culprit
            .and_then(|(snapshot, difference)| self.difference_draft(snapshot, difference))
        {
            Some(mut draft) => {
                (draft.0.symptom, draft.0.way) = (problem.0.symptom, problem.0.way);
                draft
            }
            None if on_tree.is_some() => remark(
                problem,
                "this node's copy is at fault, as the image itself has no such problem",
            )
            .fix("imgverify repair"),
            None => {
                let otherwise =
                    problem.0.fix.iter().map(|fix| format!("; if nothing differs, {fix}"));
                let fix = format!(
                    "imgverify repair --against ARCHIVE, with the archive that the image came from{}",
                    String::from_iter(otherwise)
                );
                remark(
                    problem,
                    "the snapshot was not compared with its layers, so the image or this node's copy may be at fault",
                ).fix(fix)
            }
        };
        [blamed].into_iter().chain(of_image).collect()
    }
}
