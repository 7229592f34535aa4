//! The text files that users hand over: image lists and checksum files.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use crate::{Digest, Limit, Result, error, limit, name};

/// Reads a text file. A byte-order mark selects its encoding.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(Limit::DocumentSize.value() + 1).read_to_end(&mut bytes))
        .map_err(error::reading(path))?;
    limit::check(Limit::DocumentSize, bytes.len() as u64)
        .map_err(|limit| limit::passed(limit, path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// Parses each line of `path` that holds more than a comment.
fn parse_lines<T>(path: &Path, what: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
    let text = read_text(path)?.replace("\r\n", "\n");
    let mut items = Vec::new();
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let comment = line
            .match_indices('#')
            .map(|(at, _)| at)
            .find(|&at| line[..at].chars().next_back().is_none_or(char::is_whitespace));
        // Files joined with cat keep a byte-order mark in the middle.
        let line = line[..comment.unwrap_or(line.len())].trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            let start: String = line.chars().take(100).collect();
            items.push(parse(line).ok_or_else(|| {
                let place = format!("{}, line {}", path.display(), index + 1);
                error::input(place, format!("{start:?} is not {what}; correct or remove the line"))
            })?);
        }
    }
    if items.is_empty() {
        return Err(error::input(path.display(), format!("no line holds {what}; check the file")));
    }
    Ok(items)
}

/// Images that must be present, such as the lines of `k3s-images.txt`.
#[derive(Clone, Debug)]
pub struct ImageList(Vec<String>);

impl ImageList {
    /// Reads one name a line. Blank lines and `#` comments are allowed.
    ///
    /// # Errors
    /// If the file cannot be read, holds no name, or has a line that is not a name.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        parse_lines(path.as_ref(), "an image name", valid_name).map(Self)
    }

    /// A list of the given names.
    ///
    /// # Errors
    /// If one is not an image name.
    pub fn from_names(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let parse =
            |name: &str| valid_name(name).ok_or_else(|| error::input(name, "not an image name"));
        names.into_iter().map(|name| parse(name.as_ref())).collect::<Result<_>>().map(Self)
    }

    /// The names, normalised as CRI does.
    pub fn names(&self) -> &[String] {
        &self.0
    }
}

fn valid_name(text: &str) -> Option<String> {
    let valid = name::Reference::parse(text).is_some() || name::image_id(text).is_some();
    valid.then(|| name::normalise(text))
}

/// A list in the format of `sha256sum`, such as `sha256sum-amd64.txt`.
#[derive(Clone, Debug)]
pub struct Checksums {
    path: PathBuf,
    lines: Vec<(String, Digest)>,
}

impl Checksums {
    /// Reads the list. Blank lines, `#` comments, `*name` and `sha256sum --tag` lines are allowed.
    ///
    /// # Errors
    /// If the file cannot be read, holds no checksum, or has a line that is not one.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let lines = parse_lines(path, "a SHA-256 checksum and a file name", checksum_line)?;
        Ok(Self { path: path.into(), lines })
    }

    /// The file that the list was read from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Each file's path, with `/` between its parts, and its checksum.
    pub fn entries(&self) -> impl Iterator<Item = (&str, Digest)> {
        self.lines.iter().map(|(name, digest)| (name.as_str(), *digest))
    }
}

pub(crate) fn checksum_line(line: &str) -> Option<(String, Digest)> {
    // sha256sum starts a line with a backslash when the name holds one.
    let line = line.trim_start_matches('\\');
    let (hex, name) = match line.strip_prefix("SHA256 (") {
        Some(tagged) => tagged.rsplit_once(") = ").map(|(name, hex)| (hex, name))?,
        None => line.split_once(char::is_whitespace)?,
    };
    let name = name.trim().trim_start_matches('*').replace('\\', "/");
    Some((name, name::image_id(hex)?))
}
