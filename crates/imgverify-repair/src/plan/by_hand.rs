//! The steps for a store whose records are lost, and for a layer that only containerd can unpack
//! again. Neither deletes an image of which no copy has been saved.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::{Path, PathBuf},
};

use imgverify_core::{
    containerd::commands,
    inventory::{ImageId, Inventory},
    scan::Scan,
};
use imgverify_engine::report::command::Command;
use rustix::fs::{self, AtFlags, StatxAttributes, StatxFlags};

/// The commands that save some images to a file, and that load them again.
pub(crate) struct Saved {
    pub(crate) save: Command,
    pub(crate) load: Command,
}

/// Whether the node has every blob of `image`, so that an export is a whole copy.
pub(crate) fn can_be_saved(scan: &Scan, image: ImageId) -> bool {
    let image = &scan.inventory.images[image];
    let recorded = &scan.inventory.namespace(&image.namespace).content;
    let is_good = |digest| {
        recorded.contains_key(&digest) && !scan.evidence.layers.bad_blobs.contains_key(&digest)
    };
    image.bad_documents.is_empty()
        && image.content.config.is_some()
        && image.content.layers.iter().all(|layer| is_good(layer.blob.digest))
}

/// For `images` of one namespace. The file is in containerd's root, and has `label` in its name.
/// No earlier file is overwritten: it may be the only copy by now.
pub(crate) fn saved(inventory: &Inventory, images: &[ImageId], root: &Path, label: &str) -> Saved {
    let namespace = &inventory.images[images[0]].namespace;
    let mut file = root.join(format!("saved-{label}.tar"));
    for number in 2.. {
        if inventory.runtime.root.join(file.file_name().unwrap_or_default()).exists() {
            file = root.join(format!("saved-{label}-{number}.tar"));
        } else {
            break;
        }
    }
    let is_new = Command::new("test ! -e").path(&file);
    let save = is_new.and(commands::save_images(inventory, namespace, images, &file));
    Saved { save, load: commands::load_images(inventory, namespace, &file) }
}

/// By namespace, the images that a running daemon can save whole.
pub(crate) fn savable(scan: &Scan) -> BTreeMap<&str, Vec<ImageId>> {
    let inventory = &scan.inventory;
    let mut images: BTreeMap<_, Vec<_>> = BTreeMap::new();
    if inventory.runtime.is_running && inventory.has_whole_records() {
        for (id, image) in inventory.images.iter() {
            if can_be_saved(scan, id) {
                images.entry(&*image.namespace).or_default().push(id);
            }
        }
    }
    images
}

/// The commands that move the whole store out of containerd's sight. Each folder may be a mount
/// point, so its contents move to a new folder inside it. `on_host` gives the host's name for a path.
pub(crate) fn set_aside(inventory: &Inventory, on_host: impl Fn(&Path) -> PathBuf) -> Vec<Command> {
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
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name()).collect();
    names.sort();
    names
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
