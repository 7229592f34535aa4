//! Decodes settings files. They hold passwords, so a message gives a line and never quotes one.

use std::path::Path;

use imgverify_bundle::pasting;
use imgverify_engine::{Error, Result, report::text, run::error};
use serde::de::DeserializeOwned;
use serde_saphyr::options::DuplicateKeyPolicy;

fn invalid(path: &Path, line: Option<u64>, message: &str) -> Error {
    let problem = format!("{}; correct the file", text::without_values(message).trim());
    match line {
        Some(line) => error::input(format!("{}, line {line}", path.display()), problem),
        None => error::input(path.display(), problem),
    }
}

/// TOML and JSON take a tab, so only this false space can be the cause of their error.
fn no_break_space(text: &str, line: Option<u64>) -> Option<&'static str> {
    let line = text.lines().nth(line?.checked_sub(1)? as usize)?;
    if line.contains(text::is_no_break_space) { text::false_space(line) } else { None }
}

pub fn toml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.map(|before| before.matches('\n').count() as u64 + 1);
        invalid(path, line, no_break_space(text, line).unwrap_or(error.message()))
    })
}

pub fn json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let message = message.split(" at line ").next().unwrap_or_default();
        let line = Some(error.line() as u64);
        invalid(path, line, no_break_space(text, line).unwrap_or(message))
    })
}

/// Decodes the documents of a YAML text, of which JSON is a part. Empty ones are left out.
pub fn yaml<T: DeserializeOwned>(
    path: &Path,
    text: &str,
    repeated_keys: DuplicateKeyPolicy,
) -> Result<Vec<T>> {
    if let Some((line, cause)) = pasting::misleading_space(text) {
        return Err(invalid(path, Some(line), cause));
    }
    let options = serde_saphyr::options! { duplicate_keys: repeated_keys };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let line = error.location().map(|location| location.line());
        let cause = line.and_then(|line| pasting::cause_of_error(text, line));
        // The decoder's own words can hold a value without quotes, such as a password after a `*`.
        invalid(path, line, cause.unwrap_or("not valid YAML, or a value has the wrong type"))
    })
}
