//! The `agent/images` folder of k3s and rke2.

use std::path::Path;

use imgverify_bundle::Present;
use imgverify_engine::{
    Code, Result, Severity,
    layer::Compression,
    oci::{list, name::Reference},
    report::{Draft, text},
    run::error,
};

use super::refused;
use crate::{envelope::Envelope, input::Input, remedy, suffix};

/// The zstd window that k3s allows.
const WINDOW: u64 = 32 << 20;

pub fn refusal(input: &Input, envelope: &Envelope) -> Option<Draft> {
    let (name, actual) = (input.name(), envelope.compression);
    if envelope.largest_window > WINDOW {
        let window = text::size(envelope.largest_window);
        let draft = refused(format!("{name} has a zstd window of {window}, and k3s allows 32 MiB"));
        return Some(draft.symptom("window size exceeded").fix(remedy::recompress(input, actual)));
    }
    let file = input.path()?;
    let draft = match suffix::compression(name.as_bytes()) {
        Some(expected) if expected == actual => return None,
        Some(expected) => {
            let symptom = match expected {
                Compression::None => "archive/tar: invalid tar header",
                Compression::Gzip => "gzip: invalid header",
                Compression::Zstd => "invalid input: magic number mismatch",
                _ => "bad magic number",
            };
            refused(format!(
                "{name} is {actual}, and k3s reads it as {expected} because of its suffix"
            ))
            .symptom(symptom)
        }
        None => refused(format!("k3s skips {name}, because of its suffix"))
            .expected(text::some_of(suffix::K3S.map(|(suffix, _)| suffix), 8))
            .symptom("none: the images are just not there"),
    };
    Some(draft.fix(match suffix::usual(actual) {
        Some(suffix) => remedy::rename(file, suffix),
        None => remedy::recompress(input, actual),
    }))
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

/// k3s pulls every image that a `.txt` file in its folder lists, unless it is present.
pub fn check_pull_list(path: &Path, present: &Present) -> Result<Vec<Draft>> {
    let (mut absent, mut skipped_lines) = (Vec::new(), Vec::new());
    for (index, line) in list::read_text(path)?.lines().map(str::trim).enumerate() {
        match Reference::parse(line) {
            Some(name) if present.contains_key(&name.to_string()) => {}
            Some(name) => absent.push(name),
            None if line.is_empty() => {}
            None => skipped_lines.push(index + 1),
        }
    }
    let (file, mut findings) = (path.display(), Vec::new());
    if !absent.is_empty() {
        let names = text::some_of(absent, 20);
        let message = format!("k3s will try to pull {names}, which {file} lists");
        let fix = "add those images, or move the list out of the folder";
        findings.push(Draft::new(Code::PullForced, message).fix(fix));
    }
    if !skipped_lines.is_empty() {
        let numbers = text::some_of(skipped_lines, 10);
        let message = format!("k3s reads {file} as a list of images, and skips line {numbers}");
        findings.push(refused(message).severity(Severity::Note));
    }
    Ok(findings)
}
