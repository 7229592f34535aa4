//! The steps for a store that cannot be rebuilt: they save its images, set it aside and start a
//! new one. They delete nothing.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use imgverify_core::{
    containerd::{Containerd, commands},
    inventory::Inventory,
};
use imgverify_engine::{fs::files::Files, report::command::Command};
use rustix::fs::{self, AtFlags, StatxAttributes, StatxFlags};

use crate::plan::by_hand;

/// The daemon must be stopped first.
pub(super) fn steps(containerd: &Containerd, inventory: &Inventory) -> Vec<String> {
    let runtime = &inventory.runtime;
    let stopped = runtime.invocation.stopped(&runtime.root);
    let (mut steps, mut imports) = (Vec::new(), Vec::new());
    for namespace in &inventory.scope.namespaces {
        if inventory.image_names(namespace).is_empty() {
            continue;
        }
        let file = by_hand::unused_file(&runtime.root, namespace);
        steps.push(stopped.export(namespace).literal("--output").path(&file).to_string());
        imports.push(
            commands::load_images(inventory, namespace, &containerd.on_host(&file)).to_string(),
        );
    }
    let moves = set_aside(inventory, |path| containerd.on_host(path));
    steps.extend(moves.iter().map(Command::to_string));
    if let Some(folder) =
        containerd.layout.and_then(|layout| layout.images_folder(&containerd.root))
        && folder.join(".cache.json").symlink_metadata().is_ok()
    {
        let empty =
            Command::new("truncate -s 0").path(containerd.on_host(&folder.join(".cache.json")));
        steps.push(format!(
            "a restart does not import the archives that .cache.json lists, so empty it first: {empty}"
        ));
    }
    if inventory.containers.values().iter().any(|container| container.is_running) {
        steps.push("end the containers that still run, as containerd will not know them; a reboot does that".into());
    }
    steps.push(runtime.service.start());
    steps.extend(imports);
    steps.push("import or pull each image that is still missing; until then, keep each folder damaged.XXXXXX, which holds the old store".into());
    steps
}

/// The commands that move the whole store out of containerd's sight. Each folder may be a mount
/// point, so its contents move to a new folder inside it. `on_host` gives the host's name for a path.
fn set_aside(inventory: &Inventory, on_host: impl Fn(&Path) -> PathBuf) -> Vec<Command> {
    let root = &inventory.runtime.root;
    let mut plugins = names(root);
    plugins.retain(|name| name.as_encoded_bytes().starts_with(b"io.containerd."));
    let (apart, plain): (Vec<_>, Vec<_>) =
        plugins.into_iter().partition(|name| is_elsewhere(&root.join(name)));

    let mut others: BTreeSet<_> = apart.iter().map(|name| root.join(name)).collect();
    for folder in inventory.snapshotters.values().iter().filter_map(|own| own.root.as_ref()) {
        if !plain.iter().any(|name| folder.starts_with(root.join(name))) {
            others.insert(folder.clone());
        }
    }
    let mut moves = vec![(root.clone(), plain)];
    for folder in others {
        let mut inside = names(&folder);
        inside.retain(|name| {
            name != "lost+found" && !name.as_encoded_bytes().starts_with(b"damaged.")
        });
        moves.push((folder, inside));
    }

    let mut commands = Vec::new();
    for (folder, names) in moves {
        if !names.is_empty() {
            let moving =
                Command::new("mv --").args(names).literal(r#""$(mktemp -d damaged.XXXXXX)""#);
            commands.push(Command::new("(cd").path(on_host(&folder)).and(moving).suffix(")"));
        }
    }
    commands
}

fn names(folder: &Path) -> Vec<OsString> {
    let paths = Files::default().list(folder);
    paths.iter().filter_map(|path| path.file_name()).map(OsString::from).collect()
}

/// Whether `path` is a mount point, or a link that puts its folder on another disk.
fn is_elsewhere(path: &Path) -> bool {
    let stat = |path: &Path| fs::statx(fs::CWD, path, AtFlags::empty(), StatxFlags::TYPE).ok();
    let (Some(own), Some(parent)) = (stat(path), path.parent().and_then(stat)) else {
        return false;
    };
    path.is_symlink()
        || own.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        || (own.stx_dev_major, own.stx_dev_minor) != (parent.stx_dev_major, parent.stx_dev_minor)
}
