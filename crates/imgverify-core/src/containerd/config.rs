//! The few settings of containerd's config.toml that matter here, read as each release reads them.
//!
//! The files are merged into one table with the keys of config version 3. A key that the daemon
//! would ignore does not reach those.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
};

use imgverify_engine::fs::host::Unread;
use toml::{Table, Value};

use super::config_file;
pub(crate) use super::release::Release;

/// CRI's one section up to config version 2, and the two that version 3 moves its keys to.
const CRI: &str = "io.containerd.grpc.v1.cri";
const CRI_IMAGES: &str = "io.containerd.cri.v1.images";
const CRI_RUNTIME: &str = "io.containerd.cri.v1.runtime";
/// A bound on the files of one config.
const MOST_FILES: usize = 256;

/// Turns the daemon's paths into this process's.
pub(crate) type Find<'a> = &'a dyn Fn(&Path) -> Option<PathBuf>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    /// The main file and those that it imports, as they are written.
    files: Vec<Table>,
    /// What the daemon makes of them.
    merged: Table,
    /// The files that the daemon would refuse, or that cannot be read.
    pub(crate) unread: Vec<Unread>,
    /// The imports that are not there, with which the daemon does not start.
    pub(crate) absent: Vec<Unread>,
}

impl Config {
    /// Reads the file that a daemon of `release` calls `path`, and its imports.
    pub(crate) fn read(path: &Path, release: Release, find: Find<'_>) -> Self {
        let mut files = Vec::new();
        let (mut seen, mut unread, mut absent) = (Vec::new(), Vec::new(), Vec::new());
        let mut pending = VecDeque::from([path.to_path_buf()]);
        while let Some(path) = pending.pop_front() {
            if seen.contains(&path) || seen.len() == MOST_FILES {
                continue;
            }
            if let Some(found) = find(&path).filter(|found| found.try_exists().unwrap_or(true)) {
                let (file, fault) = config_file::read(&found, release);
                unread.extend(fault);
                if let Some(file) = file {
                    pending.extend(imports(&path, &file, release, find));
                    files.push(file);
                }
            } else if !seen.is_empty() {
                let why = "containerd's config imports it, and it is not there".into();
                absent.push(Unread { path: path.clone(), why });
            }
            seen.push(path);
        }
        let merged = match files.first().and_then(version) {
            Some(4..) => merge_as_2_3(&files),
            _ if release >= Release(2, 3, 0) => merge_as_2_3(&files),
            Some(3) => merge_as_2_0(&files),
            _ if release >= Release(2, 0, 0) => merge_as_2_0(&files),
            _ => merge_as_1_x(&files),
        };
        Self { files, merged, unread, absent }
    }

    /// Whether all its files could be read.
    pub(crate) fn is_known(&self) -> bool {
        !self.files.is_empty() && self.unread.is_empty()
    }

    pub(crate) fn root(&self) -> Option<&str> {
        text(&self.merged, &["root"])
    }

    pub(crate) fn state(&self) -> Option<&str> {
        text(&self.merged, &["state"])
    }

    pub(crate) fn address(&self) -> Option<&str> {
        text(&self.merged, &["plugins", "io.containerd.server.v1.grpc", "address"])
            .or(text(&self.merged, &["grpc", "address"]))
    }

    /// Whether `disabled_plugins` names CRI.
    pub(crate) fn disables_cri(&self) -> bool {
        let lists = self.files.iter().filter_map(|file| file.get("disabled_plugins")?.as_array());
        lists.flatten().any(|name| matches!(name.as_str(), Some("cri" | CRI | CRI_IMAGES)))
    }

    /// A key of CRI's image service, by its path in config version 3.
    pub(crate) fn cri_images(&self, keys: &[&str]) -> Option<&Value> {
        get(get(&self.merged, &["plugins", CRI_IMAGES])?.as_table()?, keys)
    }

    pub(crate) fn sandbox_image(&self) -> Option<&str> {
        text(&self.merged, &["plugins", CRI_IMAGES, "pinned_images", "sandbox"])
    }

    /// A sandbox image that a file names to no effect.
    pub(crate) fn ignored_sandbox_image(&self) -> Option<&str> {
        let written = self.written(&["sandbox_image"], &["pinned_images", "sandbox"]);
        written.into_iter().rfind(|name| Some(*name) != self.sandbox_image())
    }

    /// CRI's snapshotter, if any file speaks of it. An ignored key leaves the default.
    pub(crate) fn cri_snapshotter(&self) -> Option<&str> {
        if let Some(name) = self.cri_images(&["snapshotter"]).and_then(Value::as_str)
            && !name.is_empty()
        {
            return Some(name);
        }
        let written = self.written(&["containerd", "snapshotter"], &["snapshotter"]);
        if written.is_empty() { None } else { Some("overlayfs") }
    }

    /// Whether CRI gives containers SELinux labels.
    pub(crate) fn enable_selinux(&self) -> bool {
        get(&self.merged, &["plugins", CRI_RUNTIME, "enable_selinux"]) == Some(&true.into())
    }

    pub(crate) fn snapshotter_root(&self, name: &str) -> Option<&str> {
        let plugin = format!("io.containerd.snapshotter.v1.{name}");
        text(&self.merged, &["plugins", &plugin, "root_path"])
    }

    pub(crate) fn proxy_address(&self, name: &str) -> Option<&str> {
        text(&self.merged, &["proxy_plugins", name, "address"])
    }

    /// Every value that any file gives a setting of CRI, under its old keys or its new ones.
    fn written(&self, old: &[&str], new: &[&str]) -> Vec<&str> {
        let mut values = Vec::new();
        for file in &self.files {
            for section in ["cri", CRI, CRI_IMAGES] {
                for keys in [old, new] {
                    values.extend(text(file, &[&["plugins", section], keys].concat()));
                }
            }
        }
        values
    }
}

/// Up to 1.7 a file replaces each plugin's section whole. The last `version` that is given decides
/// whether sections go by their short names or their full ones.
fn merge_as_1_x(files: &[Table]) -> Table {
    let mut merged = Table::new();
    for file in files {
        merge_file(&mut merged, file);
        if let Some(Value::Table(sections)) = file.get("plugins") {
            table(&mut merged, "plugins").extend(sections.clone());
        }
    }
    let has_short_names = version(&merged).unwrap_or(1) == 1;
    let plugins = table(&mut merged, "plugins");
    plugins.retain(|name, _| name.contains('.') != has_short_names);
    plugins.retain(|name, _| name != CRI_IMAGES && name != CRI_RUNTIME);
    expand_names(plugins);
    migrate_cri(plugins, true);
    merged
}

/// From 2.0 to 2.2 files are merged key by key, and CRI's old keys count only if the last `version`
/// is 2. A file of version 1 takes on the version so far, which starts at 3.
fn merge_as_2_0(files: &[Table]) -> Table {
    let mut merged = Table::new();
    let mut last_version = 3;
    for file in files {
        let mut file = file.clone();
        match version(&file) {
            None | Some(1) => expand_names(table(&mut file, "plugins")),
            Some(version) => last_version = version,
        }
        merge_file(&mut merged, &file);
    }
    if last_version < 3 {
        migrate_cri(table(&mut merged, "plugins"), false);
    }
    merged
}

/// From 2.3 each file is brought to version 4 by itself, and then merged key by key.
fn merge_as_2_3(files: &[Table]) -> Table {
    let mut merged = Table::new();
    for file in files {
        let mut file = file.clone();
        let version = version(&file).unwrap_or(1);
        if version == 1 {
            expand_names(table(&mut file, "plugins"));
        }
        if version < 4 {
            migrate_cri(table(&mut file, "plugins"), false);
        }
        merge_file(&mut merged, &file);
    }
    merged
}

/// Gives the sections of config version 1 their full names.
fn expand_names(plugins: &mut Table) {
    for (name, section) in std::mem::take(plugins) {
        let full = match name.as_str() {
            "cri" => CRI.into(),
            "btrfs" | "devmapper" | "native" | "overlayfs" | "zfs" => {
                format!("io.containerd.snapshotter.v1.{name}")
            }
            _ => name,
        };
        plugins.insert(full, section);
    }
}

/// Copies CRI's old keys to their places in version 3. The image service's replace any new ones.
fn migrate_cri(plugins: &mut Table, is_1_x: bool) {
    let Some(Value::Table(old)) = plugins.remove(CRI) else { return };
    let images = table(plugins, CRI_IMAGES);
    if let Some(name) = old.get("sandbox_image") {
        table(images, "pinned_images").insert("sandbox".into(), name.clone());
    }
    if let Some(registry) = old.get("registry") {
        images.insert("registry".into(), registry.clone());
    }
    // The migration of containerd 2 returns early from a section that lists no runtimes.
    if is_1_x || get(&old, &["containerd", "runtimes"]).is_some() {
        for key in ["snapshotter", "discard_unpacked_layers"] {
            if let Some(value) = get(&old, &["containerd", key]) {
                images.insert(key.into(), value.clone());
            }
        }
    }
    if let Some(enabled) = old.get("enable_selinux") {
        table(plugins, CRI_RUNTIME).entry("enable_selinux").or_insert(enabled.clone());
    }
}

fn merge_file(merged: &mut Table, file: &Table) {
    for (key, value) in file {
        match (key.as_str(), value) {
            ("plugins", Value::Table(plugins)) => merge_keys(table(merged, key), plugins),
            // An empty string leaves one of the daemon's own settings as it was.
            (_, Value::String(text)) if text.is_empty() => {}
            ("grpc", Value::Table(settings)) => merge_file(table(merged, key), settings),
            (_, Value::Table(entries)) => table(merged, key).extend(entries.clone()),
            _ => drop(merged.insert(key.clone(), value.clone())),
        }
    }
}

fn merge_keys(merged: &mut Table, later: &Table) {
    for (key, value) in later {
        match value {
            Value::Table(inner) => merge_keys(table(merged, key), inner),
            _ => drop(merged.insert(key.clone(), value.clone())),
        }
    }
}

fn version(file: &Table) -> Option<i64> {
    file.get("version")?.as_integer().filter(|version| *version > 0)
}

/// The table at `key`, which is made if there is none.
fn table<'a>(parent: &'a mut Table, key: &str) -> &'a mut Table {
    let value = parent.entry(key).or_insert(Table::new().into());
    if !value.is_table() {
        *value = Table::new().into();
    }
    let Value::Table(inner) = value else { unreachable!("it was just made a table") };
    inner
}

fn get<'a>(table: &'a Table, keys: &[&str]) -> Option<&'a Value> {
    let (first, rest) = keys.split_first()?;
    let mut value = table.get(*first)?;
    for key in rest {
        value = value.get(key)?;
    }
    Some(value)
}

fn text<'a>(table: &'a Table, keys: &[&str]) -> Option<&'a str> {
    get(table, keys)?.as_str().filter(|text| !text.is_empty())
}

/// The files that `file`, which lies at `path`, imports.
fn imports(path: &Path, file: &Table, release: Release, find: Find<'_>) -> Vec<PathBuf> {
    let Some(Value::Array(imports)) = file.get("imports") else { return Vec::new() };
    let mut paths = Vec::new();
    for import in imports.iter().filter_map(Value::as_str) {
        let beside_file = path.with_file_name("").join(import);
        if !import.contains('*') {
            paths.push(beside_file);
        } else if release.globs_beside_file() {
            paths.extend(glob(&beside_file, find));
        } else {
            // It starts at the daemon's working directory, which for a service is the root.
            paths.extend(glob(&Path::new("/").join(import), find));
        }
    }
    paths
}

/// The paths that match `pattern`, sorted. Each folder is looked up as the daemon would.
fn glob(pattern: &Path, find: Find<'_>) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::new()];
    for name in pattern {
        let text = name.to_string_lossy();
        if !text.contains(['*', '?', '[']) {
            paths.iter_mut().for_each(|path| path.push(name));
            continue;
        }
        // Go spells a negated class with ^.
        let Ok(name) = glob::Pattern::new(&text.replace("[^", "[!")) else { return Vec::new() };
        let mut matches = Vec::new();
        for folder in &paths {
            let Some(Ok(entries)) = find(folder).map(|folder| folder.read_dir()) else { continue };
            for entry in entries.flatten() {
                if name.matches(&entry.file_name().to_string_lossy()) {
                    matches.push(folder.join(entry.file_name()));
                }
            }
        }
        matches.sort();
        matches.truncate(MOST_FILES);
        paths = matches;
    }
    paths
}

#[cfg(test)]
#[path = "config_tests.rs"]
mod tests;
