//! The text files that users hand over: image lists and checksum files.

mod checksum;

use std::{
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

pub use self::checksum::checksum_line;
use crate::{
    Digest, Error, Limit, Result,
    oci::name,
    report::text,
    run::{error, limit},
};

/// Reads a text file. A byte-order mark selects its encoding.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(Limit::DocumentSize.value() + 1).read_to_end(&mut bytes))
        .map_err(error::reading(path))?;
    limit::check(Limit::DocumentSize, bytes.len() as u64)
        .map_err(|limit| error::past_limit(limit, path.display()))?;
    text::decode(&bytes).map_err(|problem| error::input(path.display(), problem))
}

/// Parses each line of `text` that holds more than a comment. `source` names it in errors.
pub fn parse_lines<T>(
    source: impl Display,
    text: &str,
    what: &str,
    mut parse: impl FnMut(&str) -> Option<T>,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        // Files joined with cat keep a byte-order mark in the middle.
        let line = without_comment(line.trim_start_matches('\u{feff}')).trim();
        if line.is_empty() {
            continue;
        }
        let Some(item) = parse(line) else {
            let start: String = line.chars().take(100).collect();
            let cause =
                text::false_space(line).map_or(String::new(), |cause| format!(" ({cause})"));
            let problem = format!("{start:?} is not {what}{cause}; correct or remove the line");
            return Err(error::input(format!("{source}, line {}", index + 1), problem));
        };
        items.push(item);
    }
    if items.is_empty() {
        return Err(no_line(source, what));
    }
    Ok(items)
}

fn no_line(source: impl Display, what: &str) -> Error {
    error::input(source, format!("no line holds {what}; check the file"))
}

/// A comment starts with a `#` at the start of a word.
fn without_comment(line: &str) -> &str {
    for (at, _) in line.match_indices('#') {
        if at == 0 || line[..at].ends_with(char::is_whitespace) {
            return &line[..at];
        }
    }
    line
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
        let path = path.as_ref();
        Self::parse(path.display(), &read_text(path)?)
    }

    /// Like [`read`](Self::read), for a list in memory. Errors call it `name`.
    ///
    /// # Errors
    /// If it holds no name, or has a line that is not a name.
    pub fn parse(name: impl Display, text: &str) -> Result<Self> {
        parse_lines(name, text, "an image name", valid_name).map(Self)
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
    /// Reads the list. A line is what `sha256sum`, `sha256sum --tag` or `openssl sha256` writes,
    /// or a bare hash. So is the output of `Get-FileHash` and `certutil -hashfile`. Blank lines and `#` comments are allowed.
    ///
    /// # Errors
    /// If the file cannot be read, holds no checksum, or has a line that is not one.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(path, &read_text(path)?)
    }

    /// Like [`read`](Self::read), for a list in memory. Errors and findings call it `name`.
    ///
    /// # Errors
    /// If it holds no checksum, or has a line that is not one.
    pub fn parse(name: impl AsRef<Path>, text: &str) -> Result<Self> {
        let path = name.as_ref();
        let (mut reader, what) = (checksum::Reader::default(), "a SHA-256 checksum");
        parse_lines(path.display(), text, what, |line| reader.line(line))?;
        if reader.entries.is_empty() {
            return Err(no_line(path.display(), what));
        }
        Ok(Self { path: path.into(), lines: reader.entries })
    }

    /// The file that the list was read from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Each file's path, with `/` between its parts, and its checksum. The path is empty for a
    /// bare hash, and for one of standard input.
    pub fn entries(&self) -> impl Iterator<Item = (&str, Digest)> {
        self.lines.iter().map(|(name, digest)| (name.as_str(), *digest))
    }
}
