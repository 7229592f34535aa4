//! Reads the files that a summary is given: reports, folders of them, and the list of nodes.

use std::{fs, path::Path};

use imgverify_engine::{Result, oci::list, run::error};
use walkdir::{DirEntry, WalkDir};

use super::read::Reports;

impl Reports {
    /// Adds the reports in a file, or in every file below a folder that is not hidden.
    ///
    /// # Errors
    /// If a file or a folder cannot be read.
    pub fn read(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if !path.is_dir() {
            let bytes = fs::read(path).map_err(error::reading(path))?;
            self.add(&path.display().to_string(), &bytes);
            return Ok(());
        }
        let is_shown = |entry: &DirEntry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        let mut is_empty = true;
        let entries = WalkDir::new(path).follow_links(true).sort_by_file_name();
        for entry in entries.into_iter().filter_entry(is_shown) {
            let entry = entry.map_err(error::reading(path))?;
            if entry.file_type().is_file() && !self.is_node_list(entry.path()) {
                self.read(entry.path())?;
                is_empty = false;
            }
        }
        if is_empty {
            self.add_silent(&path.display().to_string(), "the folder is empty");
        }
        Ok(())
    }

    /// Adds the nodes that must have reported, from a file of names or the output of
    /// `kubectl get nodes`. Call it first if that file lies in a folder of reports.
    ///
    /// # Errors
    /// If the file cannot be read, names no node, or has a line that is no name.
    pub fn expect_nodes(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let names = node_names(path, &list::read_text(path)?)?;
        if names.is_empty() {
            return Err(error::input(path.display(), "it lists no node; check the file"));
        }
        self.expected.extend(names);
        self.node_lists.extend(path.canonicalize());
        Ok(())
    }

    fn is_node_list(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| self.node_lists.contains(&path))
    }
}

/// Every word is a name, since kubectl's jsonpath puts them all on one line. In kubectl's table,
/// with or without its heading, only the first word of a line is.
fn node_names(path: &Path, text: &str) -> Result<Vec<String>> {
    // A node's name has no capital letter.
    const STATUSES: [&str; 3] = ["Ready", "NotReady", "Unknown"];
    let mut is_table = false;
    let lines = list::parse_lines(path.display(), text, "a node's name", |line| {
        let words = line.split(|c: char| c.is_whitespace() || c == ',');
        let words = words.filter(|word| !word.is_empty());
        is_table |= words.clone().nth(1).is_some_and(|word| STATUSES.contains(&word));
        let mut names = Vec::new();
        for word in words.take(if is_table { 1 } else { usize::MAX }) {
            if word == "NAME" {
                is_table = true;
                break;
            }
            let name = word.strip_prefix("node/").unwrap_or(word);
            if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "-._".contains(c)) {
                return None;
            }
            names.push(name.to_owned());
        }
        Some(names)
    })?;
    Ok(lines.concat())
}
