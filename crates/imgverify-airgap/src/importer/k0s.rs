//! k0s hands each file at the top of its `images` folder to containerd as it is, whatever its name.

use std::{os::unix::ffi::OsStrExt, path::Path};

use imgverify_engine::layer::Compression;

use super::Refusal;
use crate::folder::Item;

/// What k0s keeps beside `images`, wherever `--data-dir` has put them.
const NEIGHBOUR: &str = "worker-profile.yaml";

/// How many levels below k0s's `images` folder `path` lies, if it does.
pub fn depth_in_images_folder(path: &Path) -> Option<usize> {
    let is_images_folder = |folder: &Path| {
        folder.ends_with("k0s/images")
            || (folder.ends_with("images") && folder.with_file_name(NEIGHBOUR).exists())
    };
    let depth = |path: &Path| path.ancestors().position(is_images_folder);
    // The folder is resolved apart from the file, which may be a link to elsewhere.
    let path = std::path::absolute(path).ok()?;
    let resolved = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
    depth(&resolved).or_else(|| depth(&path))
}

/// Whether `path` has the name under which k0s publishes its images.
pub fn is_release_bundle(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"k0s-airgap-bundle-"))
}

pub fn refusal(item: &Item, compression: Compression) -> Option<Refusal> {
    let depth = item.input.path().and_then(depth_in_images_folder);
    let depth = depth.unwrap_or(item.relative.components().count());
    if depth > 1 {
        let file = std::path::absolute(item.input.path()?).ok()?;
        let top = file.ancestors().nth(depth)?.into();
        return Some(Refusal::K0sSubfolder { file, top });
    }
    (compression != Compression::None).then_some(Refusal::K0sCompression)
}
