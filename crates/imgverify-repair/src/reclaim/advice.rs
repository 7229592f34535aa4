//! The size and the command for the space that `--reclaim` leaves.

use std::{cmp::Reverse, collections::BTreeMap, path::Path};

use imgverify_core::{
    containerd::{
        Containerd, commands,
        holdings::{self, Holding, IDLE, Lease, Owner},
        rebuild::Doubt,
    },
    inventory::{ImageId, Inventory},
    invocation::Invocation,
    scan::Scan,
    settings::Settings,
};
use imgverify_engine::{
    Error,
    report::{command::Command, repair::Advice, text},
};

use super::Obstacle;
use crate::plan::by_hand;

pub(super) fn held_back(settings: &Settings, obstacle: &Obstacle) -> Advice {
    let again = Invocation::of(settings).apply();
    let (why, step) = match obstacle {
        Obstacle::Databases(Doubt::Faulty) => (
            "the databases are not sound and in step, so what has no record may be the last copy"
                .into(),
            "have the records rebuilt first, as the metadata-corrupt finding says".into(),
        ),
        Obstacle::Databases(Doubt::LostTransaction) => (
            "a database may have lost its last transaction".into(),
            format!("once the metadata-corrupt warning is gone: {again}"),
        ),
        Obstacle::Databases(Doubt::LaterSchema) => (
            "meta.db is of a later containerd than this imgverify knows".into(),
            "use a later imgverify".into(),
        ),
        Obstacle::Databases(Doubt::Unfound(name)) => (
            format!(
                "the database of the {name} snapshotter was not found, so it may be out of step"
            ),
            format!("{again} --snapshotter-root DIR"),
        ),
        Obstacle::JustRebuilt => (
            "the records were rebuilt in this run".into(),
            format!("once you have seen that no image or container is missing: {again}"),
        ),
        Obstacle::InUse => (
            "a containerd is using this store".into(),
            "give its socket with --address, in place of --root".into(),
        ),
        Obstacle::PartialScan => (
            "a collection covers the whole store, and only a part of it was checked".into(),
            "run it again with no image, --pod, --namespace or --snapshotter".into(),
        ),
        Obstacle::MayMend(path) => (
            format!("{} may be the good copy of something that is damaged", path.display()),
            format!("mend the damage first, and then: {again}"),
        ),
        Obstacle::Needed { blob, image } => (
            format!("a collection would remove the blob {}, which {image} needs", blob.short()),
            format!("export that image and import it again, or remove it; and then: {again}"),
        ),
        Obstacle::ExpiredImage(name) => (
            format!("a collection would remove the image {name}, which has expired"),
            format!("remove that image, or its label containerd.io/gc.expire; and then: {again}"),
        ),
        Obstacle::Writing(path) => (
            format!("{} is still being written, although its lease has expired", path.display()),
            format!("once that pull or import has ended: {again}"),
        ),
    };
    Advice::new(format!("no space is reclaimed, because {why}"), vec![step])
}

/// For what somebody may still want, the largest first.
pub(super) fn undecided(
    containerd: &Containerd,
    inventory: &Inventory,
    all: &[Holding],
) -> Vec<Advice> {
    let mut by_owner: BTreeMap<&Owner, Vec<&Holding>> = BTreeMap::new();
    for holding in all {
        by_owner.entry(&holding.owner).or_default().push(holding);
    }
    let mut sized = Vec::new();
    for (owner, own) in by_owner {
        let bytes = holdings::total(own.iter().copied());
        let size = text::size(bytes);
        let advice = match owner {
            Owner::Lease(lease) => of_lease(inventory, lease, &size),
            Owner::Client => Advice::new(
                format!("unfinished downloads that a client may go on with take {size}"),
                vec![format!(
                    "once nothing has written to them for {} minutes: {}",
                    IDLE.as_secs() / 60,
                    inventory.runtime.invocation.apply()
                )],
            ),
            Owner::SetAside => {
                let paths = own.iter().map(|holding| containerd.on_host(&holding.path));
                let remove = paths.fold(Command::new("rm -r --one-file-system"), Command::path);
                Advice::new(
                    format!(
                        "the quarantine, and what was set aside on imgverify's advice, take {size}"
                    ),
                    vec![format!(
                        "they may hold evidence, or the last copy of an image or of a container's files, so move them to another disk; or, to delete them: {remove}"
                    )],
                )
            }
            _ => continue,
        };
        sized.push((Reverse(bytes), advice));
    }
    sized.sort_by_key(|(bytes, _)| *bytes);
    sized.into_iter().map(|(_, advice)| advice).collect()
}

/// Only for the images that can be saved whole first.
pub(super) fn idle_images(scan: &Scan) -> Vec<Advice> {
    let inventory = &scan.inventory;
    let can_go = |id: &ImageId| !inventory.is_pinned(*id) && by_hand::can_be_saved(scan, *id);
    let mut advice = Vec::new();
    for namespace in &inventory.scope.namespaces {
        let mut idle = inventory.idle_images(namespace);
        idle.retain(|_, images| images.iter().all(can_go));
        let count = text::count(idle.len(), "image");
        let images: Vec<_> = idle.into_values().flatten().collect();
        if images.is_empty() {
            continue;
        }
        let size = text::size(inventory.bytes_only_of(&images));
        let file = Path::new("/OTHER-DISK").join(format!("{namespace}.tar"));
        let save = commands::save_images(inventory, namespace, &images, &file);
        let remove = commands::remove_images(inventory, namespace, &images);
        advice.push(Advice::new(
            format!("{size} is in {count} of namespace {namespace} that no container uses now"),
            vec![format!(
                "leave out those that a pod may need later, and save the others to another disk before you remove them: {}",
                save.and(remove)
            )],
        ));
    }
    advice
}

fn of_lease(inventory: &Inventory, lease: &Lease, size: &str) -> Advice {
    let Lease { namespace, id, expiry } = lease;
    let until = match expiry {
        Some(expiry) => {
            format!("until {expiry:.0}, for a pull or an import that may have been cut off")
        }
        None => "and has no expiry".into(),
    };
    let step = format!(
        "only if no pull, import or build is running, as this deletes what the lease alone keeps: {}",
        commands::remove_lease(inventory, namespace, id)
    );
    Advice::new(format!("lease {namespace}/{id} keeps {size} {until}"), vec![step])
}

/// For the waste that can only be freed with containerd stopped, or only with it running.
pub(super) fn waiting(
    containerd: &Containerd,
    inventory: &Inventory,
    waste: &[Holding],
) -> Option<Advice> {
    if waste.is_empty() {
        return None;
    }
    let (runtime, what) = (&inventory.runtime, describe(waste));
    if !runtime.is_running {
        let problem = format!("only a running containerd can free {what}");
        let again = "then run imgverify repair --reclaim --apply, without --root";
        return Some(Advice::new(problem, vec![runtime.service.start(), again.into()]));
    }
    let offline = runtime.invocation.stopped(&containerd.on_host(&runtime.root)).apply();
    Some(Advice::new(
        format!(
            "this snapshotter never removes a directory with no record, so containerd must be stopped to free {what}"
        ),
        vec![runtime.service.stop(), offline.to_string(), runtime.service.start()],
    ))
}

pub(super) fn not_freed(
    settings: &Settings,
    left: &[Holding],
    failure: Option<&Error>,
) -> Option<Advice> {
    if left.is_empty() {
        return None;
    }
    let (what, again) = (describe(left), Invocation::of(settings).apply());
    Some(match failure {
        Some(error) => Advice::new(
            format!("could not free {what}: {error}"),
            vec![format!(
                "if the disk is full, free 1 MiB for containerd to work in; then: {again}"
            )],
        ),
        None => Advice::new(
            format!("containerd's collection has left {what}"),
            vec!["stop containerd, and run this repair on its store with --root".into()],
        ),
    })
}

/// `3.0 MiB in A, B and 2 more`.
fn describe(waste: &[Holding]) -> String {
    let names = holdings::by_name(waste).into_iter().map(|(name, _)| name);
    format!("{} in {}", text::size(holdings::total(waste)), text::some_of(names, 3))
}
