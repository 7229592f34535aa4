//! Decodes settings files. They hold passwords, so a message gives a line and never quotes one.

use std::path::Path;

use imgverify_core::{Error, Result, error, text};
use serde::de::DeserializeOwned;

fn invalid(path: &Path, line: Option<u64>, message: &str) -> Error {
    let problem = format!("{}; correct the file", text::without_values(message).trim());
    match line {
        Some(line) => error::input(format!("{}, line {line}", path.display()), problem),
        None => error::input(path.display(), problem),
    }
}

pub fn toml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.map(|before| before.matches('\n').count() as u64 + 1);
        invalid(path, line, error.message())
    })
}

pub fn json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let message = message.split(" at line ").next().unwrap_or_default();
        invalid(path, Some(error.line() as u64), message)
    })
}

/// Decodes YAML, of which JSON is a part.
pub fn yaml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_saphyr::from_str(text).map_err(|error| {
        // The decoder's own words can hold a value without quotes, such as a password after a `*`.
        let message = "not valid YAML, or a key is repeated, or a value has the wrong type";
        invalid(path, error.location().map(|location| location.line()), message)
    })
}
