//! The few settings of containerd's config.toml that matter here.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

/// The CRI plugin's names in config versions 3 and later, 2, and 1.
const CRI_PLUGINS: [&str; 3] = ["io.containerd.cri.v1.images", "io.containerd.grpc.v1.cri", "cri"];
/// A bound on files that import each other.
const FILES: usize = 64;

/// The main file and those that it imports. Later ones win.
#[derive(Clone, Debug, Default)]
pub(crate) struct Config(Vec<Table>);

impl Config {
    /// Reads the file that the daemon calls `path`. `find` turns its paths into this process's.
    pub(crate) fn read(path: &Path, find: impl Fn(&Path) -> Option<PathBuf>) -> Self {
        let (mut config, mut pending) = (Self::default(), vec![path.to_path_buf()]);
        while let Some(path) = pending.pop().filter(|_| config.0.len() < FILES) {
            let text = find(&path)
                .filter(|file| file.is_file())
                .and_then(|file| std::fs::read_to_string(file).ok());
            let Some(table) = text.and_then(|text| text.parse::<Table>().ok()) else { continue };
            for import in table
                .get("imports")
                .and_then(Value::as_array)
                .into_iter()
                .flatten()
                .rev()
                .filter_map(Value::as_str)
            {
                pending.extend(
                    matches(&path.with_file_name("").join(import), &find).into_iter().rev(),
                );
            }
            config.0.push(table);
        }
        config
    }

    fn get(&self, keys: &[&str]) -> Option<&str> {
        let (first, rest) = keys.split_first()?;
        let value = |table| {
            rest.iter().try_fold(Table::get(table, *first)?, |value, key| value.get(key))?.as_str()
        };
        self.0.iter().rev().filter_map(value).find(|text| !text.is_empty())
    }

    fn cri(&self, keys: &[&str]) -> Option<&str> {
        CRI_PLUGINS.iter().find_map(|plugin| self.get(&[&["plugins", plugin], keys].concat()))
    }

    pub(crate) fn root(&self) -> Option<&str> {
        self.get(&["root"])
    }

    pub(crate) fn state(&self) -> Option<&str> {
        self.get(&["state"])
    }

    pub(crate) fn address(&self) -> Option<&str> {
        self.get(&["grpc", "address"]).or(self.get(&[
            "plugins",
            "io.containerd.server.v1.grpc",
            "address",
        ]))
    }

    pub(crate) fn sandbox_image(&self) -> Option<&str> {
        self.cri(&["pinned_images", "sandbox"]).or(self.cri(&["sandbox_image"]))
    }

    pub(crate) fn cri_snapshotter(&self) -> Option<&str> {
        self.cri(&["snapshotter"]).or(self.cri(&["containerd", "snapshotter"]))
    }

    pub(crate) fn snapshotter_root(&self, name: &str) -> Option<&str> {
        self.get(&["plugins", &format!("io.containerd.snapshotter.v1.{name}"), "root_path"])
    }

    pub(crate) fn proxy_address(&self, name: &str) -> Option<&str> {
        self.get(&["proxy_plugins", name, "address"])
    }
}

/// The files that an import names. Its last name may hold one `*`.
fn matches(pattern: &Path, find: impl Fn(&Path) -> Option<PathBuf>) -> Vec<PathBuf> {
    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
    let Some((start, end)) = name.split_once('*') else { return vec![pattern.into()] };
    let entries = pattern
        .parent()
        .and_then(find)
        .and_then(|folder| folder.read_dir().ok())
        .into_iter()
        .flatten()
        .flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut files: Vec<_> = names
        .filter(|name| name.starts_with(start) && name.ends_with(end))
        .map(|name| pattern.with_file_name(name))
        .collect();
    files.sort();
    files
}
