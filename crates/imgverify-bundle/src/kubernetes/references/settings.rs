//! The fields, variables, flags and config lines that may hold one part of an image's name.

use std::collections::HashMap;

use super::hint;
use crate::kubernetes::{template, yaml::Node};

/// Words that do not tell one image from another. `defaultImageVersion` is the tag of `image`.
const NEUTRAL: [&str; 12] = [
    "base",
    "common",
    "container",
    "default",
    "defaults",
    "docker",
    "global",
    "image",
    "images",
    "img",
    "private",
    "system",
];
/// Words that say that a repository is one of images.
const OF_IMAGES: [&str; 5] = ["container", "docker", "image", "images", "img"];
/// No key of a ConfigMap is longer, and no image's name.
const LONGEST: usize = 255;

/// Which part a setting holds, by the end of its name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Registry,
    /// A weaker name for a registry.
    Base,
    Repository,
    Image,
    /// This and `Version` are most often those of something else.
    Name,
    Tag,
    Version,
    Digest,
    /// What Istio adds to its tag, such as `distroless`.
    Variant,
    Enabled,
    /// Beside it, a repository is one of charts.
    Chart,
}

pub struct Setting {
    pub role: Role,
    /// The words that tell its image from others: `agent` for `AGENT_IMAGE_TAG`.
    pub stem: Vec<String>,
    pub text: String,
    pub line: u64,
    /// Its place among the fields or the items.
    pub position: usize,
    /// Whether its name has a word such as "image".
    pub says_image: bool,
    /// Whether it is a field such as `tag`, in a map that may describe one image.
    pub is_field: bool,
}

impl Setting {
    fn new(name: &str, text: &str, line: u64, position: usize) -> Option<Self> {
        // A URL is that of a chart or of source code.
        if text.is_empty() || text.contains("://") || name.len().max(text.len()) > LONGEST {
            return None;
        }
        let words = hint::words(name);
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let (role, before) = match words[..] {
            [ref before @ .., "registry", "url" | "host" | "prefix"] => (Role::Registry, before),
            [ref before @ .., "registry" | "hub"] => (Role::Registry, before),
            [ref before @ .., "repository" | "repo", "url"] => (Role::Repository, before),
            [ref before @ .., "repository" | "repo"] => (Role::Repository, before),
            [ref before @ .., "base"] | [ref before @ .., "image", "prefix"]
                if starts_with_host(text) =>
            {
                (Role::Base, before)
            }
            [ref before @ .., "image" | "img", "name"] => (Role::Image, before),
            [ref before @ .., "image" | "img"] => (Role::Image, before),
            [ref before @ .., "image" | "img", "version"] => (Role::Tag, before),
            [ref before @ .., "tag"] => (Role::Tag, before),
            [ref before @ .., "version"] => (Role::Version, before),
            [ref before @ .., "digest" | "sha" | "sha256"] => (Role::Digest, before),
            [ref before @ .., "enabled"] if !before.iter().all(|word| NEUTRAL.contains(word)) => {
                (Role::Enabled, before)
            }
            ["name"] => (Role::Name, &[][..]),
            ["chart"] => (Role::Chart, &[][..]),
            ["variant"] => (Role::Variant, &[][..]),
            _ => return None,
        };
        let stem = before.iter().filter(|word| !NEUTRAL.contains(word));
        Some(Self {
            role,
            stem: stem.map(|word| (*word).to_owned()).collect(),
            text: text.trim_end_matches('/').into(),
            line,
            position,
            says_image: words.iter().any(|word| OF_IMAGES.contains(word) || *word == "hub"),
            is_field: false,
        })
    }
}

/// Whether a map of this name, such as `global`, holds what all images beside it have in common.
pub fn is_for_all(name: &str) -> bool {
    hint::words(name).iter().all(|word| NEUTRAL.contains(&word.as_str()))
}

/// Whether `name` is a host, or a path at one.
pub fn starts_with_host(name: &str) -> bool {
    let first = name.split('/').next().unwrap_or_default();
    first == "localhost" || first.contains(['.', ':'])
}

/// The fields of a map, other than those that are `done`. `image` comes before `baseImage`.
pub fn in_map(map: &Node, done: &[&str]) -> Vec<Setting> {
    let mut settings = Vec::new();
    for (position, field) in map.fields().iter().enumerate() {
        if !done.contains(&&*field.key)
            && let Some(text) = field.value.scalar()
            && let Some(setting) = Setting::new(&field.key, &text, field.value.line, position)
        {
            // Capitals are those of variables, in a ConfigMap.
            let is_field = setting.stem.is_empty() && field.key.starts_with(char::is_lowercase);
            settings.push(Setting { is_field, ..setting });
        }
    }
    settings.sort_by_cached_key(|setting| hint::words(&map.fields()[setting.position].key).len());
    settings
}

/// The variables or the arguments of a container, with `$(VARIABLE)` expanded.
pub fn in_list(items: &[Node], variables: &HashMap<String, String>) -> Vec<Setting> {
    let mut settings = Vec::new();
    let mut previous = "";
    for (position, item) in items.iter().enumerate() {
        let word = item.as_str().unwrap_or_default();
        let mut add = |name: &str, text: &str, line: u64| {
            settings.extend(Setting::new(name, &template::expand(text, variables), line, position));
        };
        if let Some(name) = item.get("name").as_str() {
            let value = item.get("value");
            // What only the cluster knows must spoil the name that it is a part of.
            let unknown = item.get("valueFrom").is_map().then(|| "$".into());
            add(name, &value.scalar().or(unknown).unwrap_or_default(), value.line);
        } else if let Some((name, text)) = pair(previous, word) {
            add(name, text, item.line);
        }
        previous = word;
    }
    settings
}

/// The settings of a script or a config file, for each `[section]`. Lines count from 0.
pub fn in_text(text: &str) -> Vec<Vec<Setting>> {
    let mut sections = Vec::new();
    let mut settings = Vec::new();
    for (number, line) in (0..).zip(text.lines().map(str::trim)) {
        if line.starts_with('[') && !settings.is_empty() {
            sections.push(std::mem::take(&mut settings));
        }
        if line.starts_with('#') {
            continue;
        }
        let line = line.replacen(" = ", "=", 1).replacen(": ", "=", 1).replace(['"', '\''], "");
        let mut previous = "";
        for word in line.split(|c: char| c.is_whitespace() || ",;".contains(c)) {
            if let Some((name, text)) = pair(previous, word) {
                settings.extend(Setting::new(name, text, number, 0));
            }
            previous = word;
        }
    }
    sections.push(settings);
    sections
}

/// The name and the value in `NAME=VALUE`, `--set=NAME=VALUE` and `--NAME VALUE`.
fn pair<'a>(previous: &'a str, word: &'a str) -> Option<(&'a str, &'a str)> {
    if let Some((names, value)) = word.rsplit_once('=') {
        if names.contains("://") {
            return None;
        }
        return Some((names.rsplit('=').next()?, value));
    }
    let is_flag = |word: &str| word.starts_with('-') && !word.contains('=');
    (is_flag(previous) && !is_flag(word)).then_some((previous, word))
}
