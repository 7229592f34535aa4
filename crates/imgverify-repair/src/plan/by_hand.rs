//! Saves the images of a layer that only containerd can unpack again, before they are removed.

use std::path::{Path, PathBuf};

use imgverify_core::{
    containerd::commands,
    inventory::{ImageId, Inventory},
    scan::Scan,
};
use imgverify_engine::report::command::Command;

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
pub(crate) fn saved(inventory: &Inventory, images: &[ImageId], root: &Path, label: &str) -> Saved {
    let namespace = &inventory.images[images[0]].namespace;
    let unused = unused_file(&inventory.runtime.root, label);
    let file = root.join(unused.file_name().unwrap_or_default());
    let is_new = Command::new("test ! -e").path(&file);
    let save = is_new.and(commands::save_images(inventory, namespace, images, &file));
    Saved { save, load: commands::load_images(inventory, namespace, &file) }
}

/// A name for saved images in `root`. An earlier file may be the only copy by now.
pub(crate) fn unused_file(root: &Path, label: &str) -> PathBuf {
    let mut file = root.join(format!("saved-{label}.tar"));
    let mut number = 1;
    while file.exists() {
        number += 1;
        file = root.join(format!("saved-{label}-{number}.tar"));
    }
    file
}
