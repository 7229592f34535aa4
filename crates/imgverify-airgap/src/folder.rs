//! A folder of archives, such as `agent/images` of k3s.

use std::path::{Path, PathBuf};

use imgverify_core::{Digest, Result, error, list};

use crate::{input::Input, suffix};

/// How an input came to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The user named it.
    Named,
    /// It lies in a folder, and has the name or the form of an archive.
    InFolder,
    /// It lies in a folder, and need not be an archive.
    Stray,
}

/// What some paths hold.
#[derive(Debug, Default)]
pub struct Found {
    /// The paths and streams, as they were given.
    pub given: Vec<String>,
    pub inputs: Vec<(Input, Role)>,
    /// The `.txt` files, which k3s reads as lists of images to pull.
    pub pull_lists: Vec<PathBuf>,
}

fn is_unpacked(folder: &Path) -> bool {
    let has = |name| folder.join(name).is_file();
    // Many programs write a manifest.json. Docker's is a list, and skopeo's has a version beside it.
    let is_object = || {
        list::read_text(&folder.join("manifest.json"))
            .is_ok_and(|text| text.trim_start().starts_with('{'))
    };
    has("oci-layout") || (has("manifest.json") && (has("version") || !is_object()))
}

/// Adds all that k3s would come across in `folder`, and what it would overlook.
pub fn collect(folder: &Path, found: &mut Found) -> Result<()> {
    let mut unpacked: Option<PathBuf> = None;
    for entry in walkdir::WalkDir::new(folder).max_open(16).sort_by_file_name() {
        let path = entry.map_err(error::reading(folder))?.into_path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(top) = unpacked.as_deref().filter(|top| path.starts_with(top)) {
            // The archive that was unpacked here often lies beside its own members.
            let member =
                Digest::from_hex(suffix::stem(Path::new(&*name)).as_os_str().as_encoded_bytes())
                    .is_some()
                    || path.parent() != Some(top);
            if member || suffix::compression(name.as_bytes()).is_none() || path.is_symlink() {
                continue;
            }
        }
        if path.is_dir() {
            if is_unpacked(&path) && (path == folder || !path.is_symlink()) {
                found.inputs.push((Input::Unpacked(path.clone()), Role::InFolder));
                unpacked = Some(path);
            }
        } else if name.ends_with(".txt") && path.is_file() {
            found.pull_lists.push(path);
        } else if name != ".cache.json" && (path.is_file() || !path.exists()) {
            let role = if suffix::stem(&path) == path { Role::Stray } else { Role::InFolder };
            found.inputs.push((Input::File(path), role));
        }
    }
    Ok(())
}
