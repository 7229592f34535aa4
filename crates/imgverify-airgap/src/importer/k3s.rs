//! The `agent/images` folder of k3s and rke2.

use std::path::Path;

use imgverify_bundle::Present;
use imgverify_engine::{
    Result,
    oci::{list, name::Reference},
    run::error,
};

use super::Refusal;
use crate::{envelope::Envelope, input::Input, suffix};

/// The zstd window that k3s allows.
const WINDOW: u64 = 32 << 20;

pub fn refusal(input: &Input, envelope: &Envelope) -> Option<Refusal> {
    if envelope.largest_window > WINDOW {
        return Some(Refusal::K3sWindow);
    }
    let expected = suffix::compression(input.path()?.as_os_str().as_encoded_bytes());
    (expected != Some(envelope.compression)).then_some(Refusal::K3sSuffix(expected))
}

/// The value of `system-default-registry`, which may have a path after its host.
pub struct DefaultRegistry<'a>(&'a str);

impl<'a> DefaultRegistry<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let host = text.trim().trim_end_matches('/');
        let example = format!("{host}/rancher/pause");
        match Reference::parse(&example) {
            Some(reference) if reference.repository == example => Ok(Self(host)),
            _ => Err(error::input(
                text,
                "write a registry as registry.example.com:5000, with no scheme",
            )),
        }
    }

    /// The name that k3s adds for an image that it has imported as `name`. It needs a tag.
    pub fn second_name(&self, name: &str) -> Option<String> {
        let tagged = name.split('@').next()?;
        if !tagged.rsplit('/').next()?.contains(':') {
            return None;
        }
        let reference = Reference::parse(tagged)?;
        let (_, path) = reference.repository.split_once('/')?;
        Some(format!("{}/{path}:{}", self.0, reference.tag?))
    }
}

/// What is wrong with a list of images to pull.
pub enum ListProblem {
    Absent(Vec<Reference>),
    SkippedLines(Vec<usize>),
}

/// k3s pulls every image that a `.txt` file in its folder lists, unless it is present.
pub fn check_pull_list(path: &Path, present: &Present) -> Result<Vec<ListProblem>> {
    let (mut absent, mut skipped_lines) = (Vec::new(), Vec::new());
    for (index, line) in list::read_text(path)?.lines().map(str::trim).enumerate() {
        match Reference::parse(line) {
            Some(name) if present.contains_key(&name.to_string()) => {}
            Some(name) => absent.push(name),
            None if line.is_empty() => {}
            None => skipped_lines.push(index + 1),
        }
    }
    let mut problems = Vec::new();
    if !absent.is_empty() {
        problems.push(ListProblem::Absent(absent));
    }
    if !skipped_lines.is_empty() {
        problems.push(ListProblem::SkippedLines(skipped_lines));
    }
    Ok(problems)
}
