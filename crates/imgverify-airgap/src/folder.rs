//! A folder of archives, such as `agent/images` of k3s.

use std::{
    collections::HashSet,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Digest, Limit, Result,
    oci::list,
    run::{error, limit},
};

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

/// An input, and where it was found.
#[derive(Debug)]
pub struct Item {
    pub input: Input,
    pub role: Role,
    /// Its path below the folder that the user named. It is empty if the user named the input.
    pub relative: PathBuf,
    /// Whether that path leads through a link to a folder.
    pub behind_link: bool,
}

impl Item {
    pub fn named(input: Input) -> Self {
        Self { input, role: Role::Named, relative: PathBuf::new(), behind_link: false }
    }
}

/// What some paths hold.
#[derive(Debug, Default)]
pub struct Inputs {
    /// The paths and streams, as they were given.
    pub given: Vec<String>,
    pub items: Vec<Item>,
    /// The `.txt` files, which k3s reads as lists of images to pull.
    pub pull_lists: Vec<PathBuf>,
}

fn is_zarf_package(folder: &Path) -> bool {
    folder.join("zarf.yaml").is_file() && folder.join("checksums.txt").is_file()
}

fn is_unpacked(folder: &Path) -> bool {
    let has = |name| folder.join(name).is_file();
    // A Hauler store need not have an oci-layout.
    let has_blobs = has("index.json") && folder.join("blobs").is_dir();
    if has("oci-layout") || has_blobs || is_zarf_package(folder) {
        return true;
    }
    // Many programs write a manifest.json. Docker's is a list, and skopeo's has a version beside it.
    let is_object = || {
        list::read_text(&folder.join("manifest.json"))
            .is_ok_and(|text| text.trim_start().starts_with('{'))
    };
    has("manifest.json") && (has("version") || !is_object())
}

/// Whether `path`, at the top of an unpacked archive, is an archive of its own. The one that was
/// unpacked there often lies beside its members.
fn is_archive_beside_members(path: &Path) -> bool {
    let name = Path::new(path.file_name().unwrap_or_default());
    let is_blob = Digest::from_hex(suffix::stem(name).as_os_str().as_bytes()).is_some();
    let has_suffix = suffix::compression(name.as_os_str().as_bytes()).is_some();
    has_suffix && !is_blob && path.is_file() && !path.is_symlink()
}

/// Adds all that k3s would come across in `top`, and what it would overlook. Like k3s it follows
/// links to folders, but it enters each folder only once.
pub fn collect(top: &Path, inputs: &mut Inputs) -> Result<()> {
    let mut entered = HashSet::new();
    let mut count = 0;
    // Links wait until the end, so that a folder is known by its own path if it has one here.
    let (mut pending, mut links) = (vec![top.to_owned()], Vec::new());
    let mut behind_link = false;
    loop {
        if pending.is_empty() {
            pending.extend(links.drain(..).rev());
            behind_link = true;
        }
        let Some(path) = pending.pop() else { return Ok(()) };
        let relative = path.strip_prefix(top).unwrap_or(&path).to_owned();
        let mut add = |input, role| {
            inputs.items.push(Item { input, role, relative: relative.clone(), behind_link });
        };
        let Some(folder) = path.metadata().ok().filter(|metadata| metadata.is_dir()) else {
            let name = path.file_name().unwrap_or_default().as_bytes();
            if name.ends_with(b".txt") && path.is_file() {
                inputs.pull_lists.push(path);
            } else if name != b".cache.json" && (path.is_file() || !path.exists()) {
                let role = if suffix::stem(&path) == path { Role::Stray } else { Role::InFolder };
                add(Input::File(path), role);
            }
            continue;
        };
        if !behind_link && path != top && path.is_symlink() {
            links.push(path);
            continue;
        }
        if !entered.insert((folder.dev(), folder.ino())) {
            continue;
        }
        let mut children = Vec::new();
        for entry in path.read_dir().map_err(error::reading(&path))? {
            children.push(entry.map_err(error::reading(&path))?.path());
            count += 1;
            limit::check(Limit::Members, count)
                .map_err(|limit| error::past_limit(limit, top.display()))?;
        }
        if is_unpacked(&path) {
            let is_zarf = is_zarf_package(&path);
            children.retain(|child| !is_zarf && is_archive_beside_members(child));
            add(Input::Unpacked(path), Role::InFolder);
        }
        children.sort();
        pending.extend(children.into_iter().rev());
    }
}
