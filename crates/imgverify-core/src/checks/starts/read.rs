//! Runs the start check on the tree that is on disk and, where that fails, on the tree that the
//! layers give.

use std::{cell::RefCell, collections::BTreeSet};

use imgverify_engine::{
    Platform, Result,
    layer::{Reread, Wanted, reread},
    oci::image::Config,
    rootfs::{
        Tree,
        tree::TreeView,
        view::{Stat, View},
    },
    run::parallel,
};
use imgverify_start::{
    Budget, Capabilities, Identity, Machine, Outcome, Overrides, Problem, Workload, platform,
};

use super::{
    roots::{self, EmptyRoot, Root, RootCause, open_root},
    volumes::{Unseen, Volumes},
};
use crate::{
    checks::host::read::HostState,
    containerd::Containerd,
    evidence::{
        contents::{self, Contents},
        context::Context,
        layers,
        rootfs::{ContainerOnDisk, Filesystems, OnDisk},
    },
    inventory::{
        Container, ContainerId, ImageId, Inventory, SnapshotId, SnapshotterId, Table, details::Exit,
    },
};

/// Stands in for a user whose name cannot be looked up yet.
const NOBODY: u32 = 65534;

#[derive(Default)]
pub(crate) struct Starts {
    pub(crate) images: Vec<ImageStart>,
    pub(crate) containers: Vec<ContainerStart>,
    /// The images whose programs are for this machine, although their configs name another.
    pub(crate) mislabelled: BTreeSet<ImageId>,
}

/// The start of an image's own command, in one snapshotter.
pub(crate) struct ImageStart {
    pub(crate) image: ImageId,
    /// Absent if it is not unpacked.
    pub(crate) top: Option<SnapshotId>,
    pub(crate) dry_run: DryRun,
    pub(crate) lockout: Option<Lockout>,
}

/// The start of a container's latest attempt.
pub(crate) struct ContainerStart {
    pub(crate) container: ContainerId,
    /// Without what the container has written itself.
    pub(crate) dry_run: DryRun,
    /// The failure, if only what it has written keeps it from starting.
    pub(crate) own_layer: Option<Box<Problem>>,
    /// Why some of its volumes were not looked into.
    pub(crate) unseen_volumes: BTreeSet<Unseen>,
    pub(crate) lockout: Option<Lockout>,
}

pub(crate) enum DryRun {
    /// `on_layers` is present if the start fails on disk, and the layers could be had.
    OnDisk { outcome: Box<Outcome>, on_layers: Option<Box<Outcome>> },
    /// There is no snapshot to read.
    OnLayers(Box<Outcome>),
    /// There is neither. At most the user is known.
    Untried(Box<Outcome>),
}

/// A user who may not enter the container's `/`.
#[derive(Clone, Debug)]
pub(crate) struct Lockout {
    pub(crate) root: Root,
    /// What the runtime would print.
    pub(crate) symptom: Option<String>,
}

impl DryRun {
    pub(crate) fn outcome(&self) -> &Outcome {
        match self {
            Self::OnDisk { outcome, .. } | Self::OnLayers(outcome) | Self::Untried(outcome) => {
                outcome
            }
        }
    }
}

pub(crate) fn check(
    context: &Context<'_>,
    filesystems: &Filesystems<'_>,
    contents: &Table<SnapshotId, Contents>,
    next_roots: &Table<SnapshotterId, Option<Root>>,
    host: &HostState,
) -> Result<Starts> {
    let inventory = context.inventory;
    let images: Vec<_> = inventory.images.ids().collect();
    let mut containers: Vec<_> = inventory.containers.ids().collect();
    containers.retain(|id| inventory.containers[*id].is_current());
    let usual_platform = usual_platform(inventory);
    let budget = Budget::default();
    let mislabelled: BTreeSet<_> =
        inventory.images.ids().filter(|id| is_mislabelled(filesystems, *id, &budget)).collect();

    let volumes = Volumes::new(context.containerd);
    let check_all = |reread: &Reread| {
        let checker = || Checker {
            budget: &budget,
            containerd: context.containerd,
            volumes: &volumes,
            filesystems,
            contents,
            next_roots,
            host,
            usual_platform,
            mislabelled: &mislabelled,
            reread,
            wanted: RefCell::default(),
        };
        let of_images = parallel::map(context.run, &images, |id| {
            let checker = checker();
            Ok((checker.image(*id), checker.wanted.take()))
        })?;
        let of_containers = parallel::map(context.run, &containers, |id| {
            let checker = checker();
            Ok((checker.container(*id), checker.wanted.take()))
        })?;

        let (mut starts, mut wanted) = (Starts::default(), Wanted::default());
        for (start, lacked) in of_images {
            starts.images.extend(start);
            wanted.merge(&lacked);
        }
        for (start, lacked) in of_containers {
            starts.containers.extend(start);
            wanted.merge(&lacked);
        }
        Ok((starts, wanted))
    };
    let read_again = |wanted: &Wanted| layers::read_again(context, filesystems.layers, wanted);
    let starts = reread::until_complete(check_all, read_again)?;
    Ok(Starts { mislabelled, ..starts })
}

fn is_mislabelled(filesystems: &Filesystems<'_>, id: ImageId, budget: &Budget) -> bool {
    let image = &filesystems.inventory.images[id];
    let wanted = &filesystems.inventory.scope.platforms;
    if !image.content.foreign {
        return false;
    }
    let top = image.tops().next();
    let is_wrong = |view: &dyn View| {
        platform::is_wrong(&image.content, wanted, |workload, machine| {
            let meter = budget.meter(Payer::image(top, id));
            imgverify_start::check_within(view, workload, machine, &meter)
        })
    };
    if let Some(disk) = image.tops().find_map(|top| filesystems.on_disk(top)) {
        return is_wrong(&disk.view(open_root()));
    }
    let Some(tree) = filesystems.of_image(id, top) else { return false };
    is_wrong(&TreeView { tree, reread: &Reread::default() })
}

/// What a container whose image is gone is taken to be built for.
fn usual_platform(inventory: &Inventory) -> &Platform {
    for image in inventory.images.values() {
        if let (Some(config), false) = (&image.content.config, image.content.foreign) {
            return &config.platform;
        }
    }
    &inventory.scope.platforms[0]
}

/// Whose steps a check takes. Costly containers leave their image's own command its own.
#[derive(Clone, Copy, Hash)]
enum Payer {
    Unpacked(SnapshotId),
    Packed(ImageId),
    ContainersOn(Option<SnapshotId>),
}

impl Payer {
    fn image(top: Option<SnapshotId>, id: ImageId) -> Self {
        top.map_or(Self::Packed(id), Self::Unpacked)
    }
}

/// Checks one image or container.
struct Checker<'a> {
    budget: &'a Budget,
    containerd: &'a Containerd,
    volumes: &'a Volumes<'a>,
    filesystems: &'a Filesystems<'a>,
    contents: &'a Table<SnapshotId, Contents>,
    next_roots: &'a Table<SnapshotterId, Option<Root>>,
    host: &'a HostState,
    usual_platform: &'a Platform,
    mislabelled: &'a BTreeSet<ImageId>,
    reread: &'a Reread,
    /// The bytes that the checks on layers lacked.
    wanted: RefCell<Wanted>,
}

impl Checker<'_> {
    fn machine(&self, image: Option<ImageId>) -> Machine {
        let inventory = self.filesystems.inventory;
        let config = image.and_then(|id| inventory.images[id].content.config.as_ref());
        let mut platform = config.map_or(self.usual_platform, |config| &config.platform);
        if image.is_some_and(|id| self.mislabelled.contains(&id)) {
            platform = &inventory.scope.platforms[0];
        }
        let machine = Machine {
            handlers: self.host.handlers.clone(),
            ..Machine::for_image(&inventory.scope.platforms, platform)
        };
        if self.containerd.sees_host() { machine.on_this_host() } else { machine }
    }

    fn check(&self, view: &dyn View, workload: &Workload, on: &Machine, payer: Payer) -> Outcome {
        imgverify_start::check_within(view, workload, on, &self.budget.meter(payer))
    }

    fn on_tree(&self, tree: &Tree, workload: &Workload, on: &Machine, payer: Payer) -> Outcome {
        let mut outcome = self.check(&TreeView { tree, reread: self.reread }, workload, on, payer);
        outcome.wanted.widen(&tree.layers, self.reread);
        self.wanted.borrow_mut().merge(&outcome.wanted);
        outcome
    }

    /// Intact snapshots fail as their layers would. That spares reading layers that came from the cache.
    fn dry_run(
        &self,
        mut outcome: Outcome,
        top: Option<SnapshotId>,
        on_layers: impl FnOnce() -> Option<Outcome>,
    ) -> DryRun {
        if !outcome.fails() {
            // They only serve to find the damage behind a failure.
            outcome.touched = Vec::new();
            return DryRun::OnDisk { outcome: outcome.into(), on_layers: None };
        }
        let inventory = self.filesystems.inventory;
        let is_intact = top.is_some_and(|top| contents::are_intact(inventory, self.contents, top));
        let on_layers = if is_intact { Some(outcome.clone()) } else { on_layers() };
        DryRun::OnDisk { outcome: outcome.into(), on_layers: on_layers.map(Box::new) }
    }

    fn image(&self, id: ImageId) -> Vec<ImageStart> {
        let image = &self.filesystems.inventory.images[id];
        let Some(config) = &image.content.config else { return Vec::new() };
        if !image.is_unpacked() {
            return vec![self.image_on(id, config, None)];
        }
        image.tops().map(|top| self.image_on(id, config, Some(top))).collect()
    }

    fn image_on(&self, id: ImageId, config: &Config, top: Option<SnapshotId>) -> ImageStart {
        let machine = self.machine(Some(id));
        let payer = Payer::image(top, id);
        let own = Workload::new(&config.process, &Overrides::default());
        let disk = top.and_then(|top| self.filesystems.on_disk(top));
        let tree = self.filesystems.of_image(id, top);
        let on_layers = |tree: &Tree| {
            imgverify_start::check_image(config, |workload| {
                self.on_tree(tree, workload, &machine, payer)
            })
        };
        let dry_run = match (&disk, tree) {
            (Some(disk), _) => {
                let view = disk.view(open_root());
                let check = |workload: &Workload| self.check(&view, workload, &machine, payer);
                let outcome = imgverify_start::check_image(config, check);
                self.dry_run(outcome, top, || tree.map(on_layers))
            }
            (None, Some(tree)) => DryRun::OnLayers(on_layers(tree).into()),
            (None, None) => {
                let identity = self.on_tree(&Tree::default(), &own, &machine, payer).identity;
                DryRun::Untried(Outcome { identity, ..Outcome::default() }.into())
            }
        };

        let mut lockout = None;
        if let Some(root) = roots::root_for_image(self.filesystems, self.next_roots, top)
            && let Some(user) = user_of_image(config, dry_run.outcome())
            && !user.may_enter(&root.stat)
        {
            let workload = own.with_capabilities(Capabilities::default());
            let stat = root.stat.clone();
            let outcome = match &disk {
                Some(disk) => self.check(&disk.view(stat), &workload, &machine, payer),
                None => self.check(&EmptyRoot(stat), &workload, &machine, payer),
            };
            lockout = Some(Lockout { root, symptom: symptom_of_lockout(outcome) });
        }
        ImageStart { image: id, top, dry_run, lockout }
    }

    fn container(&self, id: ContainerId) -> Option<ContainerStart> {
        let container = &self.filesystems.inventory.containers[id];
        let (workload, unseen_volumes) = self.workload_of(container)?;
        let workload = &workload;
        let snapshotter = container.snapshotter?;
        let machine = self.machine(container.image);
        let payer = Payer::ContainersOn(container.base);
        let on_layers = || {
            let tree = self.filesystems.of_layers(container.base?)?;
            Some(self.on_tree(tree, workload, &machine, payer))
        };
        let on_disk =
            |disk: &OnDisk<'_>, root| self.check(&disk.view(root), workload, &machine, payer);

        let ContainerOnDisk { current, unwritten } = self.filesystems.of_container(container);
        let disk = current.as_ref().or(unwritten.as_ref());
        let mut own_layer = None;
        let dry_run = match disk {
            Some(disk) => {
                let mut outcome = on_disk(disk, open_root());
                if let (Some(_), Some(unwritten), true) = (&current, &unwritten, outcome.fails()) {
                    let written = std::mem::replace(&mut outcome, on_disk(unwritten, open_root()));
                    if outcome.problem.is_none() {
                        own_layer = written.problem.map(Box::new);
                    }
                }
                self.dry_run(outcome, container.base, on_layers)
            }
            None => on_layers()
                .map(Box::new)
                .map_or_else(|| DryRun::Untried(Box::default()), DryRun::OnLayers),
        };

        let lockout = self.closed_root(container, dry_run.outcome()).map(|stat| {
            let symptom = disk.and_then(|disk| symptom_of_lockout(on_disk(disk, stat.clone())));
            // What every new container would get is the better thing to mend.
            let next = self.next_roots[snapshotter].clone();
            Lockout { root: next.unwrap_or(Root { stat, cause: RootCause::Past }), symptom }
        });
        Some(ContainerStart { container: id, dry_run, own_layer, unseen_volumes, lockout })
    }

    /// A container's process, with its volumes if they may show why it does not start.
    fn workload_of(&self, container: &Container) -> Option<(Workload, BTreeSet<Unseen>)> {
        let details = &container.details;
        let mut workload = details.workload()?;
        let mut unseen = BTreeSet::new();
        if !container.is_running
            && !details.is_sandbox
            && matches!(details.exit, Exit::NotYet | Exit::Failed)
        {
            unseen = self.volumes.attach(details, &mut workload);
        }
        workload.asks_for_change_time = details.start_error.is_some();
        Some((workload, unseen))
    }

    /// The `/` that a container has, if its user may not enter it.
    fn closed_root(&self, container: &Container, outcome: &Outcome) -> Option<Stat> {
        if container.details.remapped || container.details.is_sandbox {
            return None;
        }
        let root = match &self.next_roots[container.snapshotter?] {
            Some(Root { stat, cause: RootCause::NoAcls(_) }) => stat.clone(),
            _ => self.filesystems.root_of(container)?,
        };
        if outcome.identity.as_ref()?.may_enter(&root) { None } else { Some(root) }
    }
}

/// For an image that is not on the node yet: whether its user may not enter `root`.
pub(crate) fn lockout_on_layers(config: &Config, tree: &Tree, root: &Root) -> Option<Lockout> {
    let (machine, budget) = (Machine::new(config.platform.clone()), Budget::default());
    let check = |view: &dyn View, workload: &Workload| {
        imgverify_start::check_within(view, workload, &machine, &budget.meter(0))
    };
    let workload = Workload::new(&config.process, &Overrides::default());
    let outcome = check(&TreeView { tree, reread: &Reread::default() }, &workload);
    if user_of_image(config, &outcome)?.may_enter(&root.stat) {
        return None;
    }
    let workload = workload.with_capabilities(Capabilities::default());
    let symptom = symptom_of_lockout(check(&EmptyRoot(root.stat.clone()), &workload));
    Some(Lockout { root: root.clone(), symptom })
}

/// A name that cannot be looked up, as the image is not unpacked, is taken for an ordinary user's.
fn user_of_image(config: &Config, outcome: &Outcome) -> Option<Identity> {
    if outcome.identity.is_some() {
        return outcome.identity.clone();
    }
    if outcome.problem.is_some() || config.process.user.split(':').next() == Some("root") {
        return None;
    }
    Some(Identity { uid: NOBODY, gid: NOBODY, groups: Vec::new() })
}

fn symptom_of_lockout(outcome: Outcome) -> Option<String> {
    outcome.problem.filter(Problem::is_of_access)?.symptom()
}
